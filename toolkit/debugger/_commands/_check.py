"""`check`."""

from __future__ import annotations

from ..._display import Document, Table
from ...analysis import RULES
from .._base import BaseDebugger
from .._report import check_run
from ._parsing import Option, command


@command(
    "check",
    Option("-i", "--ignore", "Rules or tensors to leave out, with commas between.", "NAMES"),
    Option("-l", "--list", "List the rules."),
)
def check(debugger: BaseDebugger, ignore: str | None, list: bool) -> Document:
    """Find the faults that raise nothing.

    Such as a clamped index, a key that is used twice, or a parameter that gets no gradient.
    """
    if list:
        rows = [[name, (rule.__doc__ or "").partition("\n")[0]] for name, rule in RULES.items()]
        return Document("The rules of check", [Table(("Rule", "Finds"), rows)])
    return check_run(debugger, ignore.split(",") if ignore else ()).document
