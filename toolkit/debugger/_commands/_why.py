"""`why`."""

from __future__ import annotations

from ..._display import Document, Row, Table, plain
from .._base import BaseDebugger
from .._why import why_run, why_tensor
from ._parsing import Argument, Option, command, integers, read_index
from ._shared import find_sliced


@command(
    "why",
    Argument("name", "A tensor to start from, or a slice of one.", required=False),
    Option("-n", "--number", "The iteration, or K,K for nested loops.", "K", integers),
)
def why(debugger: BaseDebugger, name: str | None, number: tuple[int, ...] | None) -> Document:
    """Follow a NaN or inf back to its cause.

    It starts from the step's results, or from the tensor that you name.
    """
    if name is None:
        found, clean = why_run(debugger), "The results hold no NaN or inf."
    else:
        node, slot, cut = find_sliced(debugger, name)
        tensor = debugger.graph.tensor(f"{node.name}:{slot or 0}")
        part = ... if cut is None else read_index(cut, tensor.shape)
        found, clean = why_tensor(debugger, tensor, number, part), f"{name} holds no NaN or inf."
    if found is None:
        return Document(clean)
    blocks = found.document.blocks
    if found.debugger is not debugger:  # A link would show this step's value, and not that one's.
        blocks = [
            Table((), [list(map(plain, row)) for row in block.rows])
            if isinstance(block, Table)
            else Row(plain(block))
            for block in blocks
        ]
        blocks += [Row(), Row("That is an earlier step. `debugger.why().debugger` opens it.")]
    return Document(found.document.title, blocks, found)
