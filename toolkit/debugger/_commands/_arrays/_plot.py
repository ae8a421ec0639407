"""`plot`: tensors across the steps of the run."""

from __future__ import annotations

import dataclasses
import functools
import re

from ...._compat import Value
from ...._display import Document
from ....errors import ToolkitError, UsageError
from ....graph import Tensor
from ....replay import loops_around
from ..._base import BaseDebugger
from ..._series import REDUCTIONS, Reduction, Steps, by_iteration, reduction, usual_reduction
from .._parsing import Argument, Option, command, read_index
from .._shared import find_tensor
from ._expression import evaluated

_COMMA = re.compile(r",(?![^][{}]*[]}])")  # One that is outside any brackets.


def _reduce(text: str) -> Reduction:
    if text.isidentifier():
        return reduction(text)
    if not callable(fn := evaluated(text, _no_tensors)):
        raise UsageError(f"{text[:80]!r} is no function. Try max, jnp.median or 'lambda x: x[0]'.")
    return Reduction(text[:40], fn)


def _no_tensors(name: str) -> Value:
    raise UsageError("a reduction is a function of one value, and names no tensor.")


def _steps(text: str) -> Steps:
    try:
        index = read_index(text, (2**62,) * (text.count(",") + 1))
    except UsageError:
        index = ()
    if len(index) == 1 and isinstance(index[0], slice):
        return index[0]
    if not index or not all(isinstance(part, int) for part in index):
        raise UsageError(f"{text[:80]!r} picks no steps. Try 100:200, ::10, -50: or 0,10,20.")
    return [part for part in index if isinstance(part, int)]


@command(
    "plot",
    Argument("name", "A tensor or a slice, gradients/NAME, a pattern, or several with commas."),
    Option("-r", "--reduce", f"{', '.join(REDUCTIONS)}, or a JAX function.", "FN", _reduce),
    Option("-s", "--steps", "Such as 100:200, or ::10 for every tenth.", "SLICE", _steps),
)
def plot(debugger: BaseDebugger, name: str, reduce: Reduction | None, steps: Steps) -> Document:
    """Plot a tensor across the steps of the run, with a line for each layer of a scan or a pattern.

    Without -r, an array shows its lowest, mean and highest value, and each of several its RMS.
    Where there is only one step, a tensor in a loop is plotted across its iterations.
    """
    tensor, cut = _sliced(debugger, name)
    if (across := debugger.across) is None or len(across.timeline) == 1:
        if tensor is None or not loops_around(tensor.node):
            raise UsageError(
                "There is nothing to plot this across: the debugger is on no run with steps, and "
                f"{name[:80]} is not a tensor in a loop. Run the training loop in lazy mode, and "
                "open one of its results, as in `%dbg loss`."
            )
        how = _after_slice(reduce, cut, tensor, is_alone=True)
        return Document(name, [by_iteration(debugger.replay, name, tensor, how)])
    if tensor and cut is not None:
        found, is_group = across.finder.follow(debugger.recording, {name: tensor}), False
    else:
        names = _COMMA.split(name)
        found, is_group = across.find(names if names[1:] else name, debugger.recording)
    is_alone = len(found) == 1 and not loops_around(found[0].tensor.node)
    largest = max((x.tensor for x in found), key=lambda t: len(t.shape))
    series = across.series(
        name, found, is_group, _after_slice(reduce, cut, largest, is_alone), steps
    )
    is_curve = is_alone and not largest.shape and not series.reduce
    drawn = series.drawn(across.marks(found[0], series) if is_curve else ())
    return dataclasses.replace(series.document, blocks=[drawn, *series.notes()])


def _sliced(debugger: BaseDebugger, name: str) -> tuple[Tensor | None, str | None]:
    """Nothing for a pattern, in which brackets have another meaning."""
    try:
        return find_tensor(debugger, name)
    except ToolkitError:
        if debugger.across is None:
            raise
        return None, None


def _after_slice(
    reduce: Reduction | None, cut: str | None, tensor: Tensor, is_alone: bool
) -> Reduction:
    index = () if cut is None else read_index(cut, tensor.shape)
    rank = len(tensor.shape) + index.count(None) - sum(isinstance(part, int) for part in index)
    how = reduce or usual_reduction(rank, is_alone)
    return how if cut is None else Reduction(how.name, functools.partial(_of_slice, how, cut))


def _of_slice(reduce: Reduction, cut: str, x: Value) -> Value:
    part = x[read_index(cut, x.shape)]  # It is checked for each shape, as JAX would clamp it.
    return reduce.fn(part) if reduce.fn else part
