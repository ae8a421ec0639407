"""`check`: from a function, lazy arrays or a debugger to a report of silent faults."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from .. import runtime
from .._compat import PyTree
from .._progress import shown
from ..analysis import Called
from ..errors import ArgumentTypeError, UsageError
from ..graph import Graph
from ..replay import Recording
from . import _post_mortem
from ._debug import debug, holds_lazy_arrays
from ._debugger import Debugger
from ._report import Ignored, Report, check_run, read_ignored
from ._runs import History


def check(target: Any, /, *args: Any, ignore: Ignored = (), **kwargs: Any) -> Report:
    """The faults that raise nothing, such as a clamped index or a key that is used twice.

    - `check(fn, *args, **kwargs)` runs `fn`, a function or a `Graph`, once, with its effects.
    - `check(lazy_arrays, step=None)` looks at the step that made them, beside its neighbour.
      It takes a `History` too.
    - `check(debugger)` looks at the run that it is on, such as a saved one.

    `ignore` takes the names of rules, and of tensors, trees or scopes, to leave out.
    """
    words = read_ignored(ignore)
    if isinstance(target, Debugger) and not args and not kwargs:
        return target.check(words)
    if not args and not set(kwargs) - {"step"}:
        if isinstance(target, History):
            return check_run(debug(target, **kwargs), words)
        tree = _post_mortem.unwrapped(target)  # A model is both a function and a tree of arrays.
        if not callable(target) or holds_lazy_arrays(tree):
            with shown():
                return check_run(Debugger(_whole_step(tree, **kwargs)), words)
    if not callable(target):
        raise ArgumentTypeError(
            f"`check` takes a function and its arguments, or one tree of lazy arrays, but it "
            f"was given a {type(target).__name__} and more. For several, try `check((a, b))`."
        )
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
