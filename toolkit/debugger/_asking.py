"""`why`: from a function, lazy arrays or an error to a diagnosis."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from .. import runtime
from .._compat import patches
from .._source import is_user_file
from ..errors import UsageError
from ..replay import replaying
from ._debug import why_arrays
from ._debugger import Debugger
from ._diagnosis import Diagnosis


def why(target: Any, /, *args: Any, **kwargs: Any) -> Diagnosis | None:
    """Where the NaN or inf in a result came from, or None when the result is finite.

    `why(fn, *args, **kwargs)` calls `fn` once. `why(arrays)` looks at the history of lazy arrays,
    and goes back to the step at which they went bad. When a `checkify.check` or an
    `equinox.error_if` fails, the answer is about the values that failed it.
    """
    if isinstance(target, Debugger):
        return target.why()
    leaves = jax.tree.leaves(target)  # A model can be both a function and a tree of arrays.
    if not callable(target) or (not args and not kwargs and any(map(runtime.is_lazy, leaves))):
        if args or kwargs:
            raise UsageError(
                f"`why` takes a function and its arguments, or one tree of lazy arrays, but it was "
                f"given a {type(target).__name__} and more. For several arrays, try `why((a, b))`."
            )
        return why_arrays(target)
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        patches.backward_rule_lines.applied(is_user_file),
    ):
        if any(map(_is_nan, jax.tree.leaves((args, kwargs)))):  # A number would be a literal.
            args, kwargs = jax.tree.map(_nan_as_array, (args, kwargs))
        result, recording = runtime.record(target, *args, **kwargs)
    diagnosis = Debugger(recording).why()
    if diagnosis is None and recording.error is not None:
        raise recording.error
    if diagnosis is None and not recording.results and (opaque := jax.tree.leaves(result)):
        raise UsageError(
            f"The function returned no array, only a {type(opaque[0]).__name__}, so `why` has "
            "nothing to test. Return the arrays, in containers that JAX knows as pytrees."
        )
    return diagnosis


def _is_nan(leaf: object) -> bool:
    return isinstance(leaf, float | np.floating) and bool(np.isnan(leaf))


def _nan_as_array(leaf: object) -> object:
    with replaying():
        return jax.numpy.asarray(leaf) if _is_nan(leaf) else leaf
