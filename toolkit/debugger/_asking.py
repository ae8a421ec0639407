"""`why`: from a function, lazy arrays or an error to a diagnosis."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from .. import runtime
from .._compat import Function, PyTree, libraries, patches
from .._progress import shown
from .._source import is_user_file
from .._values import count_bad_of_each, is_inexact
from ..errors import ExecutionError, NoHistoryError, UsageError
from ..replay import replaying
from . import _post_mortem
from ._debug import holds_lazy_arrays, raise_with_debugger
from ._debugger import Debugger
from ._diagnosis import Diagnosis
from ._runs import History, why_arrays
from ._why import why_flag, why_run

_JITTED = type(jax.jit(lambda: None))
_MOST_TRIES = 8  # Of the bad arrays in some variables. Most have one cause, or are masks.


def why(target: Any, /, *args: Any, **kwargs: Any) -> Diagnosis | None:
    """Where the NaN or inf in a result came from, or None when the result is finite.

    - `why(fn, *args, **kwargs)` calls `fn` once. What it writes into its arguments is a result too.
    - `why(arrays)` looks at the history of lazy arrays, back to the step at which they went bad.
    - `why(error)` looks at the lazy arrays of the frames that an exception passed through.

    When a check on values fails, in JAX or in Python, the answer is about the values that failed
    it.
    """
    if isinstance(target, Debugger | History) and not args and not kwargs:
        return target.why()
    if isinstance(target, BaseException) and not args and not kwargs:
        return _why_error(target)
    if not args and not kwargs:  # A model can be both a function and a tree of arrays.
        tree = _post_mortem.unwrapped(target)
        if not callable(target) or tree is not target or holds_lazy_arrays(tree):
            return why_arrays(tree)
    if not callable(target):
        raise UsageError(
            f"`why` takes a function and its arguments, or one tree of lazy arrays, but it was "
            f"given a {type(target).__name__} and more. For several arrays, try `why((a, b))`."
        )
    return _why_call(target, args, kwargs)


def _why_call(fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Diagnosis | None:
    call = _Probed(fn)
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        patches.backward_rule_lines.applied(is_user_file),
    ):
        if any(map(_is_nan, jax.tree.leaves((args, kwargs)))):  # A number would be a literal.
            args, kwargs = jax.tree.map(_nan_as_array, (args, kwargs))
        is_pure = isinstance(fn, _JITTED)
        result, recording = runtime.record(fn if is_pure else call, *args, **kwargs)
    debugger = Debugger(recording)
    if call.error is not None:
        with shown():
            if diagnosis := call.diagnose(debugger):
                return diagnosis
        raise_with_debugger(call.error, debugger)
    diagnosis = debugger.why()
    if diagnosis is None and recording.error is not None:
        raise_with_debugger(recording.error, debugger)
    if diagnosis is None and not recording.results and (opaque := jax.tree.leaves(result)):
        raise UsageError(
            f"The function returned no array, only a {type(opaque[0]).__name__}, so `why` has "
            "nothing to test. Return the arrays, in containers that JAX knows as pytrees."
        )
    return diagnosis


class _Probed:
    """A function that also returns what it wrote into its arguments, or into its `self`.

    If it raises an error that may be about values, it returns the arrays of the failed frames.
    """

    def __init__(self, fn: Function) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self.error: Exception | None = None
        self._guard: _post_mortem.Guard | None = None
        self._masks: list[np.ndarray] = []  # Of the guard's flags, which are the first results.

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        def held() -> Iterable[jax.Array]:
            holders = self._fn, *args, *kwargs.values()
            return (x for holder in holders for _, x in _post_mortem.held_arrays("", holder))

        before = {id(x): x for x in held()}
        try:
            result = _post_mortem.unwrapped(self._fn(*args, **kwargs))
        except Exception as error:
            self._guard = _post_mortem.guard_of(error)
            about_values = self._guard or _post_mortem.mentions_bad_values(error)
            if libraries.check_message(error) or not about_values:
                raise
            flags = list(self._guard.flags()) if self._guard else []
            self.error, self._masks = error, [mask for _, mask in flags]
            return [flag for flag, _ in flags], computed(
                filter(runtime.is_lazy, _post_mortem.arrays_of(error).values())
            )
        written = [x for x in held() if id(x) not in before and is_inexact(x.dtype)]
        return (result, written) if written else result

    def diagnose(self, debugger: Debugger) -> Diagnosis | None:
        """Why the error was raised, if that was for some values."""
        assert self.error is not None
        graph, message = debugger.graph, _post_mortem.message_of(self.error)
        if self._guard and (flag := self._guard.computed_flag(graph)):
            return why_flag(debugger, flag, np.ones(flag.shape, bool), message)
        if self._masks:
            return why_flag(debugger, graph.outputs[0], self._masks[0], message)
        return why_run(debugger, message) if _post_mortem.mentions_bad_values(self.error) else None


@shown()
def _why_error(error: BaseException) -> Diagnosis | None:
    if isinstance(debugger := getattr(error, "debugger", None), Debugger):
        return debugger.why()  # It is from `watch`, or from `debug`.
    if (call := _post_mortem.failed_call(error)) and (found := Debugger(call.recording).why()):
        inputs = [tensor.name for tensor in call.recording.graph.inputs]
        given = dict(zip(inputs, call.given)).get(found.tensor)
        with contextlib.suppress(NoHistoryError):  # What made that input may be known.
            if isinstance(given, jax.Array) and given.dtype == np.bool_:
                flags = np.asarray(given)
                return _why_lazy_flag(given, flags == flags[found.index], found.message or "")
            if isinstance(given, jax.Array):
                return why_among([given], message=found.message) or found
        return found
    guard, message = _post_mortem.guard_of(error), _post_mortem.message_of(error)
    for flag, mask in guard.flags() if guard else ():
        with contextlib.suppress(NoHistoryError):
            return _why_lazy_flag(flag, mask, message)
    arrays = list(_post_mortem.arrays_of(error).values())
    return why_among(arrays, any_infinity=_post_mortem.mentions_bad_values(error))


def _why_lazy_flag(flag: jax.Array, mask: np.ndarray, message: str) -> Diagnosis:
    debugger = Debugger(runtime.recall(flag, whole_if_short=False))
    return why_flag(debugger, debugger.graph.outputs[0], np.asarray(mask), message)


def why_among(
    arrays: Iterable[jax.Array],
    *,
    infinities: bool = True,
    any_infinity: bool = False,
    message: str | None = None,
) -> Diagnosis | None:
    """The diagnosis of the first of some variables' arrays whose NaN or inf is not meant.

    An infinity counts if arithmetic made it or, with `any_infinity`, however it came to be.
    """
    known = computed({id(x): x for x in arrays if is_inexact(x.dtype)}.values())
    counts = count_bad_of_each(runtime.materialize(known))
    bad = [(x, bool(n.nan)) for x, n in zip(known, counts) if n.nan or (infinities and n.bad)]
    bad.sort(key=lambda pair: (not runtime.has_history(pair[0]), not pair[1], pair[0].size > 1))
    lost: NoHistoryError | None = None
    explained = False
    for array, has_nan in bad[:_MOST_TRIES]:
        try:
            found, explained = why_arrays(array, message), True
        except NoHistoryError as error:
            lost = lost or (error if has_nan else None)
            continue
        if found and (any_infinity or found.is_fault or has_nan) and not found.is_placeholder:
            return found
    if lost and not explained:
        raise lost
    return None


def computed(arrays: Iterable[jax.Array]) -> list[jax.Array]:
    """Those that have a value, which one does not if an operation behind it has failed."""
    found = []
    for array in arrays:
        with contextlib.suppress(ExecutionError):
            if not runtime.materialize(array).is_deleted():
                found.append(array)
    return found


def _is_nan(leaf: object) -> bool:
    return isinstance(leaf, float | np.floating) and bool(np.isnan(leaf))


def _nan_as_array(leaf: object) -> object:
    with replaying():
        return jax.numpy.asarray(leaf) if _is_nan(leaf) else leaf
