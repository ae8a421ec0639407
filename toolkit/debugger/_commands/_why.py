"""`why`."""

from __future__ import annotations

from ... import runtime
from ..._display import Document, Link, Row, Table, plain
from ...errors import UsageError
from ...replay import Recording
from .._base import BaseDebugger
from .._diagnosis import Diagnosis
from .._finite import spikes_of_run, why_step
from .._why import why_run, why_tensor
from ._parsing import Argument, Option, command, count, integers, read_index
from ._shared import find_sliced


@command(
    "why",
    Argument("name", "A tensor to start from, or a slice of one.", required=False),
    Option("-n", "--number", "The iteration, or K,K for nested loops.", "K", integers),
    Option("-s", "--step", "Explain a spike, or whatever is unusual, in this step.", "N", count),
)
def why(
    debugger: BaseDebugger, name: str | None, number: tuple[int, ...] | None, step: int | None
) -> Document:
    """Follow a NaN or inf back to its cause, or with `--step` a spike in the loss.

    It starts from the step's results, or from the tensor that you name.
    """
    timeline, hints = debugger.recording.timeline, list[Row]()
    if step is not None:
        if name is not None:
            raise UsageError("`why --step N` is about the run's loss, and takes no name.")
        found, clean = _why_step(debugger, step), f"Nothing is unusual in step {step:,}."
    elif name is None:
        found, clean = why_run(debugger), "The results hold no NaN or inf."
        for at, words in () if found else spikes_of_run(timeline):
            hints.append(Row(f"{words}  ", Link("Why?", ("why", "--step", str(at)))))
    else:
        node, slot, cut = find_sliced(debugger.graph, name)
        tensor = debugger.graph.tensor(f"{node.name}:{slot or 0}")
        part = ... if cut is None else read_index(cut, tensor.shape)
        found, clean = why_tensor(debugger, tensor, number, part), f"{name} holds no NaN or inf."
    if found is None:
        return Document(clean, hints)
    blocks = found.document.blocks
    if found.debugger is not debugger:  # A link would show this step's value, and not that one's.
        blocks = [
            Table((), [list(map(plain, row)) for row in block.rows])
            if isinstance(block, Table)
            else Row(plain(block))
            if isinstance(block, Row)
            else block
            for block in blocks
        ]
        how = "`debugger.why().debugger`" if step is None else f"`step {found.start.step}`"
        blocks += [
            Row(),
            Row(f"That is {'an earlier' if step is None else 'another'} step. {how} opens it."),
        ]
    return Document(found.document.title, blocks, found)


def _why_step(debugger: BaseDebugger, step: int) -> Diagnosis | None:
    own = debugger.recording
    if not isinstance(timeline := own.timeline, runtime.RunSteps):
        raise UsageError(
            "This debugger is on no run with steps. Run the loop in lazy mode, and open its "
            "history, as in `%history loss`."
        )

    def opener(recording: Recording) -> BaseDebugger:
        is_open = timeline.whole and recording.step == own.step
        return debugger if is_open else type(debugger)(recording)

    return why_step(timeline, step, opener)
