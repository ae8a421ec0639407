"""The rows on `jit`'s Python path, where lazy mode gets in front of a call."""

from __future__ import annotations

import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from .. import jit_calls, private, tracing
from ..aliases import Function, PyTree, Value
from ._patching import Need
from ._table import Hooks, row


@row(Need.OPTIONAL, "jax._src.pjit:_infer_params")
def latest_jit_calls(hooks: Hooks, infer: Function) -> Function:
    """`check` traces a jitted function afresh, and for that needs its arguments' structure."""
    return jit_calls.noting(infer)


@row(Need.OPTIONAL, "jax._src.pjit:_infer_params", "jax._src.dispatch:record_event_duration_secs")
def jit_compiles(hooks: Hooks, infer: Function, record: Function) -> tuple[Function, Function]:
    """`metrics` lists the recompiles of the program's own jitted functions."""
    return jit_calls.timing_traces(infer, hooks.jit_log), jit_calls.timing_compiles(
        record, hooks.jit_log
    )


# These spare a call that was seen before the checks that JAX made then.

_NO_JAXPR = types.SimpleNamespace(effects=(), consts=())


def _finished(result: object) -> tuple[object, ...]:
    """What `jit`'s Python path returns when there is no executable for its C++ path to keep."""
    return result, (), None, (), _NO_JAXPR, None, None, ()


class TracedCall(NamedTuple):
    """A call of a jitted function, with what JAX has traced for it and its flat arguments."""

    fun: Function
    info: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    found: Any  # It has the `params` of the `jit` primitive, the `out_tree` and `consts`.
    flat: list[Value]


class _Traced:
    """A function for `jax.jit` that stands for a jaxpr which JAX has already traced."""

    def __init__(self, call: TracedCall, prepare: Function) -> None:
        results = [0] * call.found.out_tree.num_leaves
        self.found, self.prepare = (
            call.found._replace(out_tree=jax.tree.structure(results)),
            prepare,
        )
        self.__name__ = self.__qualname__ = call.found.params["name"]

    def __call__(self, *flat: Value) -> list[Value]:
        return tracing.jit_primitive.bind(*self.prepare(flat), **self.found.params)


def flat_jit(call: TracedCall, prepare: Function) -> Function:
    """A function of flat arguments that runs the call's own executable, by JAX's C++ dispatch.

    Its arguments must have the call's types. Where Python handles them, they go through `prepare`.
    """
    return jax.jit(_Traced(call, prepare))


def same_jit(call: TracedCall) -> Function:
    """The jitted function that was called, or one that shares its caches."""
    return private.cpp_pjit(call.fun, call.info)


def until_caches_are_cleared(call: TracedCall) -> Callable[[], object]:
    """A function that gives None once JAX may have to trace the call's function again."""
    entry = private.infer_params_cached(call.fun, None, None, (), None)
    entry.pjit_params = entry.pjit_params or _Token()
    return weakref.ref(entry.pjit_params)


class _Token:
    pass


def _call(fun: Function, info: object, args: PyTree, kwargs: PyTree) -> PyTree:
    return private.cpp_pjit(fun, info)(*args, **kwargs)


def _known_calls(hooks: Hooks) -> Function:
    """A function that makes a call which is like an earlier one, and gives None for any other."""
    repeat, shortcut, state, lazy = hooks.repeat, hooks.shortcut, tracing.state, hooks.trace_type

    def call(fun: Function, info: object, args: PyTree, kwargs: PyTree) -> PyTree:
        trace = state.trace
        result = repeat(trace, fun, info, args, kwargs) if type(trace) is lazy else None
        return shortcut(fun, info, _call, args, kwargs) if result is None else result

    return call


@row(Need.TEMPORARY, "jaxlib._jax:PjitFunction.__call__")
def jit_entrance(hooks: Hooks, original: Function) -> Function:
    """It spares a known call the C++ dispatch, which looks at every argument and then gives up.

    Any other jitted call is a little slower for it, so it is in place only while a block is open.
    """
    known, state, recording = _known_calls(hooks), tracing.state, hooks.recording_types

    def call(self: Any, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if type(state.trace) in recording and (info := getattr(self, "_jit_info", None)):
            result = known(self._fun, info, args, kwargs)
            if result is not None:
                return result
        return original(self, *args, **kwargs)

    return call if _has_entrance() else original


def _has_entrance() -> bool:
    """Python 3.11 ignores a new `__call__` on a class that has a C function for its calls."""
    return sys.version_info >= (3, 12) and not jit_entrance.missing()


def _interceptor(hooks: Hooks, infer: Function) -> Function:
    """A function that gives what `infer` does, or else None and the result of lazy mode's call."""
    known = None if _has_entrance() else _known_calls(hooks)

    def intercept(fun: Any, info: object, args: PyTree, kwargs: PyTree) -> tuple[Any, Any]:
        if type(fun) is _Traced:
            return fun.found, fun.prepare(args)
        if known and (result := known(fun, info, args, kwargs)) is not None:
            return None, result
        found, flat = infer(fun, info, args, kwargs)
        if type(trace := tracing.state.trace) is hooks.trace_type:
            try:
                results = hooks.dispatch(trace, TracedCall(fun, info, args, kwargs, found, flat))
            except private.DeviceAssignmentMismatchError:
                results = None  # Nothing has run, and JAX's own path words the error.
            if results is not None:
                return None, found.out_tree.unflatten(results)
        return found, flat

    return intercept


@row(Need.OPTIONAL, "jax._src.pjit:_infer_params", "jax._src.pjit:_run_python_pjit")
def jit(hooks: Hooks, infer: Function, run: Function) -> tuple[Function, Function]:
    intercept = _interceptor(hooks, infer)

    def infer_params(fun: Any, info: object, args: PyTree, kwargs: PyTree) -> PyTree:
        is_call = sys._getframe(1).f_code.co_name == "cache_miss"  # Not `lower` or `eval_shape`.
        return (intercept if is_call else infer)(fun, info, args, kwargs)

    def run_pjit(found: Any, flat: Any, *rest: object) -> PyTree:
        return _finished(flat) if found is None else run(found, flat, *rest)

    return infer_params, run_pjit


@row(
    Need.OPTIONAL,
    "jax._src.pjit:_python_pjit_helper",
    "jax._src.pjit:_get_fastpath_data",
    "jax._src.pjit:_infer_params",
    fixed_in=(0, 10),
)
def older_jit(
    hooks: Hooks, helper: Function, fast_path: Function, infer: Function
) -> tuple[Function, Function, Function]:
    intercept = _interceptor(hooks, infer)
    inferred = threading.local()  # What `helper` is about to ask for.

    def pjit_helper(fun: Any, info: object, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        found, flat = intercept(fun, info, args, kwargs)
        if found is None:
            return _finished(flat)
        inferred.pair = found, flat
        return helper(fun, info, *args, **kwargs)

    def infer_params(*given: Any) -> PyTree:
        pair = vars(inferred).pop("pair", None)
        return pair if pair and sys._getframe(1).f_code is helper.__code__ else infer(*given)

    return (
        pjit_helper,
        lambda ran, *rest: None if ran is None else fast_path(ran, *rest),
        infer_params,
    )


@row(Need.OPTIONAL, "jax._src.pjit:_infer_input_type")
def jit_input_types(hooks: Hooks, original: Function) -> Function:
    lazy: Any = hooks.array_type
    typeof = jax.typeof
    arrays = {lazy, private.ArrayImpl}

    def input_types(fun: Function, debug: object, args: Sequence[Value]) -> PyTree:
        if not arrays.issuperset(map(type, args)):
            return original(fun, debug, args)
        return tuple([x.aval if type(x) is lazy else typeof(x) for x in args])

    return input_types
