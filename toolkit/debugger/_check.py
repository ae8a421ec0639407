"""`check`: from a function, lazy arrays or a debugger to a report of silent faults."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from .. import runtime
from .._compat import PyTree, patches
from .._source import is_user_file
from ..analysis import Called
from ..errors import ArgumentTypeError, UsageError
from ..graph import Graph
from ..replay import Recording
from ._debug import debug
from ._debugger import Debugger
from ._report import Ignored, Report, check_run, read_ignored


def check(target: Any, /, *args: Any, ignore: Ignored = (), **kwargs: Any) -> Report:
    """The faults that raise nothing, such as a clamped index or a key that is used twice.

    - `check(fn, *args, **kwargs)` runs `fn`, a function or a `Graph`, once, with its effects.
    - `check(lazy_arrays, step=None)` looks at the step that made them, beside its neighbour.
    - `check(debugger)` looks at the run that it is on, such as a saved one.

    `ignore` takes the names of rules, and of tensors, trees or scopes, to leave out.
    """
    words = read_ignored(ignore)
    if isinstance(target, Debugger) and not args and not kwargs:
        return target.check(words)
    is_lazy = any(map(runtime.is_lazy, jax.tree.leaves(target)))  # A model may be callable too.
    if not callable(target) or (is_lazy and not args and not set(kwargs) - {"step"}):
        if args or set(kwargs) - {"step"}:
            raise ArgumentTypeError(
                f"`check` takes a function and its arguments, or one tree of lazy arrays, but it "
                f"was given a {type(target).__name__} and more. For several, try `check((a, b))`."
            )
        return check_run(Debugger(_whole_step(target, **kwargs)), words)
    with patches.backward_rule_lines.applied(is_user_file):
        debugger = debug(target, *args, **kwargs)
    if isinstance(target, Graph):
        return check_run(debugger, words)
    if not debugger.graph.outputs:
        raise UsageError(
            "The function returned no array, so `check` cannot tell what it is for. Return its "
            "results, in containers that JAX knows as pytrees."
        )
    leaves = jax.tree.leaves((args, kwargs))
    fixed = isinstance(target, jax.stages.Wrapped) and int not in map(type, leaves)
    arrays = [x for x in leaves if isinstance(x, jax.Array | jax.Ref | np.ndarray | float)]
    return check_run(debugger, words, Called(fixed, arrays))


def _whole_step(arrays: PyTree, step: int | None = None) -> Recording:
    """The step that made some arrays, with its update too, which they may not need."""
    steps = runtime.steps_of(arrays)
    if step is None:
        own = runtime.recall(arrays, whole_if_short=False)
        if not isinstance(own.timeline, runtime.RunSteps) or own.step is None:
            return own
        step = own.step
    return steps.recording(step)
