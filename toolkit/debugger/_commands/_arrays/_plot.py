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
from ..._series import (
    REDUCTIONS,
    Named,
    Reduction,
    Steps,
    find_each,
    has_iterations,
    reduction,
    series_within,
    usual_reduction,
)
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
    names = parts if len(parts := _COMMA.split(name)) > 1 else name
    if (across := debugger.across) is None or len(across.timeline) == 1:
        named = Named({name: tensor}, False) if tensor and cut else find_each(debugger.graph, names)
        return _by_iteration(debugger, name, named, cut, reduce)
    if tensor and cut is not None:
        found, is_group = across.finder.follow(debugger.recording, {name: tensor}), False
    else:
        found, is_group = across.find(names, debugger.recording)
    is_alone = len(found) == 1 and not loops_around(found[0].tensor.node)
    largest = max((x.tensor for x in found), key=lambda t: len(t.shape))
    series = across.series(
        name, found, is_group, _after_slice(reduce, cut, largest, is_alone), steps
    )
    is_curve = is_alone and not largest.shape and not series.reduce
    drawn = series.drawn(across.marks(found[0], series) if is_curve else ())
    return dataclasses.replace(series.document, blocks=[drawn, *series.notes()])


def _by_iteration(
    debugger: BaseDebugger, title: str, named: Named, cut: str | None, reduce: Reduction | None
) -> Document:
    largest = max(named.tensors.values(), key=lambda t: len(t.shape))
    if all(loops_around(tensor.node) for tensor in named.tensors.values()):
        how = _after_slice(reduce, cut, largest, is_alone=len(named.tensors) == 1)
    elif all(map(has_iterations, named.tensors.values())) and not (cut or reduce):
        how = Reduction()
    else:
        raise UsageError(
            "There is nothing to plot this across: the debugger is on no run with steps, and "
            f"{title[:80]} is not a tensor in a loop. Run the training loop in lazy mode, and "
            "open one of its results, as in `%dbg loss`."
        )
    return series_within(debugger.graph, debugger.replay, title, named, how).document


def _sliced(debugger: BaseDebugger, name: str) -> tuple[Tensor | None, str | None]:
    """Nothing for a pattern, in which brackets have another meaning."""
    try:
        return find_tensor(debugger.graph, name)
    except ToolkitError:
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
