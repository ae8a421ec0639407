"""Links and phrases that several commands show."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._display import Link, Span
from ...graph import Frame, Node, Tensor

if TYPE_CHECKING:
    from .._debugger import Debugger


def exact(part: Node | Tensor) -> str:
    """A name that no command can take for a flag, or for a slot of another node."""
    name = part.name
    if (
        isinstance(part, Node)
        and part.outputs
        and name.rpartition(":")[2].isdigit()
        and ":" in name
    ):
        name += ":0"
    return "^" + name if name.startswith(("-", "^")) else name


def node_link(part: Node | Tensor) -> Link:
    """A name that opens the node."""
    return Link(part.name, ("ni", exact(part)))


def tensor_link(tensor: Tensor, iteration: tuple[int, ...] = ()) -> Link:
    """A name that prints the tensor."""
    number = ("-n", ",".join(map(str, iteration))) if iteration else ()
    return Link(tensor.name, ("pt", exact(tensor), *number))


def source_link(debugger: Debugger, frame: Frame | None) -> Span:
    """Such as `model.py:12`, which opens the source there."""
    if frame is None:
        return ""
    words = ("ps", debugger.sources.label(frame.file), "-b", str(max(frame.line, 1)))
    return Link(f"{debugger.sources.short_label(frame.file)}:{frame.line}", words)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size_text(nbytes: float) -> str:
    """Such as `512 B` or `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
