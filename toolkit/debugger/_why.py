"""`why`: the line, the element and the step behind a NaN or an infinity."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .. import runtime
from .._compat import patches
from .._source import is_user_file
from .._values import has_inf_or_nan, is_inexact
from ..analysis import PASSING, Position, Suspects, failed_check, search, search_from, to_host
from ..errors import UsageError
from ..graph import INPUT, Tensor
from ..replay import Iteration, available, choose, enclosing, renumber, replaying, runs
from ._diagnosis import Diagnosis, diagnose

if TYPE_CHECKING:
    from ._debugger import Debugger

_CARRYING = {*PASSING, "device_put", "dynamic_update_slice", "max", "min", "scatter", "select_n"}


def why(target: Any, /, *args: Any, **kwargs: Any) -> Diagnosis | None:
    """Where the NaN or inf in a result came from, or None when the result is finite.

    `why(fn, *args, **kwargs)` calls `fn` once. `why(arrays)` looks at the history of lazy arrays,
    and goes back to the step at which they went bad. When a `checkify.check` or an
    `equinox.error_if` fails, the answer is about the values that failed it.
    """
    from ._debugger import Debugger

    if isinstance(target, Debugger):
        return target.why()
    leaves = jax.tree.leaves(target)  # A model can be both a function and a tree of arrays.
    if not callable(target) or (not args and not kwargs and any(map(runtime.is_lazy, leaves))):
        if args or kwargs:
            raise UsageError(
                f"`why` takes a function and its arguments, or one tree of lazy arrays, but it was "
                f"given a {type(target).__name__} and more. For several arrays, try `why((a, b))`."
            )
        return _why_arrays(target)
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        patches.backward_rule_lines.applied(is_user_file),
    ):
        if any(map(_is_nan, jax.tree.leaves((args, kwargs)))):  # A number would be a literal.
            args, kwargs = jax.tree.map(_nan_as_array, (args, kwargs))
        recording = runtime.record(target, *args, **kwargs)[1]
    diagnosis = why_run(Debugger(recording))
    if diagnosis is None and recording.error is not None:
        raise recording.error
    return diagnosis


def why_run(debugger: Debugger) -> Diagnosis | None:
    """The diagnosis of a run's failed check, or else of its results."""
    with _looking():
        if failed := failed_check(Position(debugger.replay), debugger.recording):
            scope, flag = failed
            finding = search_from(debugger, scope, flag, Suspects(scope.array(flag)))
        else:
            finding = search(debugger) if debugger.recording.error is None else None
        return diagnose(finding) if finding else None


def why_tensor(
    debugger: Debugger, tensor: Tensor, iteration: Iteration = None, part: Any = ...
) -> Diagnosis | None:
    """The diagnosis of any tensor, or of the `part` that an index picks, in its first bad run."""
    if not is_inexact(tensor.dtype):
        return None
    mask = np.zeros(tensor.shape, bool)
    mask[part] = True
    with _looking():
        for choice, _ in runs(debugger.replay, tensor, choose(tensor, iteration)):
            scope = Position(debugger.replay)
            for outer in enclosing(tensor.node):
                scope = scope.enter(outer, renumber(outer, choice.get(outer, 0)))
            if tensor.node not in scope.replay.body.nodes:
                raise UsageError(f"{tensor.name} is in a loop's test. Ask about the loop's carry.")
            if excerpt := scope.excerpt(tensor):
                available(tensor.name, excerpt)
            nan = mask & np.isnan(scope.array(tensor))
            if finding := search_from(
                debugger, scope, tensor, Suspects(nan if nan.any() else mask)
            ):
                return diagnose(finding)
    return None


def passes_infinity_on(debugger: Debugger, slot: int) -> bool:
    """Whether a result's only bad elements are infinities that it takes straight from an input."""
    with _looking():
        finding = search(debugger, slice(slot, slot + 1))
    hops = list(finding.cause.hop.path()) if finding else []
    carried = (hop.tensor.node.inner or hop.tensor.node.op in _CARRYING for hop in hops[1:])
    return (
        bool(hops) and hops[0].tensor.node.op == INPUT and np.isinf(hops[-1].value) and all(carried)
    )


def _is_nan(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating) and bool(np.isnan(leaf))


def _nan_as_array(leaf: Any) -> Any:
    with replaying():
        return jax.numpy.asarray(leaf) if _is_nan(leaf) else leaf


def _why_arrays(tree: Any) -> Diagnosis | None:
    from ._debugger import Debugger

    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | np.ndarray)]
    pairs = zip(leaves, runtime.materialize(leaves))
    spoiled = (x for x, value in pairs if has_inf_or_nan(None, value))
    if (first := next(spoiled, None)) is None and leaves:
        return None  # This needs no history.
    if len(runtime.by_step(leaves)) > 1:  # Such as a list of losses: the first bad step is enough.
        bad = [first, *spoiled]
        nans = [x for x in bad if np.isnan(to_host(runtime.materialize(x))).any()]
        tree = next(iter(runtime.by_step(nans or bad)), tree)
    return why_run(Debugger(runtime.recall(tree)))


@contextlib.contextmanager
def _looking() -> Iterator[None]:
    with replaying(), np.errstate(all="ignore"):
        yield
