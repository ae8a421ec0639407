"""The rows that spare JAX the work that it did when it last saw a call."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax

from ..._cache import Cache
from .. import config, jaxprs, statics, tracing
from ..aliases import Function, PyTree, Value
from ._patching import Need
from ._table import Hooks, row, view_of

_MOST_INITIALIZERS = 4096


@row(Need.OPTIONAL, "jax:custom_jvp.__call__")
def custom_jvp(hooks: Hooks, original: Function) -> Function:
    @functools.lru_cache(maxsize=256)
    def options(static: tuple[int, ...]) -> object:
        return types.SimpleNamespace(static_argnums=static, static_argnames=())

    def call(fun: Function, _: object, args: PyTree, kwargs: PyTree) -> PyTree:
        return original(fun, *args, **kwargs)

    @functools.wraps(original)
    def patched(self: Any, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        result = hooks.shortcut(self, options(tuple(self.nondiff_argnums)), call, args, kwargs)
        return original(self, *args, **kwargs) if result is None else result

    return patched


@row(Need.OPTIONAL, "jax._src.numpy.array_constructors:array")
def asarray(hooks: Hooks, original: Function) -> Function:
    """`jnp.asarray` calls this, and libraries call that on each operand of each layer."""

    @functools.wraps(original)
    def array(x: Value, /, *args: PyTree, **options: Any) -> Value:
        is_ours = type(x) in hooks.operand_types and hooks.is_recording()
        if is_ours and options.get("copy") is False and not args:
            given = [name for name, value in options.items() if value is not None]
            if given == ["copy"]:
                return x
            if given == ["dtype", "copy"] and getattr(x.dtype, "kind", "c") != "c":
                return x.astype(options["dtype"])
        return original(x, *args, **options)

    return array


@row(Need.OPTIONAL, "jax._src.array:ArrayImpl.__getitem__")
def getitem(hooks: Hooks, original: Function) -> Function:
    """A data set, or the result of a jitted call, is an array of JAX's own class."""

    @functools.wraps(original)
    def patched(x: Value, index: object) -> Value:
        is_ours = hooks.is_lazy() and type(x.sharding) is tracing.OneDevice
        result = hooks.index("get", index, x) if is_ours else None
        return original(x, index) if result is None else result

    return patched


@row(Need.OPTIONAL, "jax._src.numpy.einsum:api")
def einsum(hooks: Hooks, api: types.ModuleType) -> types.ModuleType:
    """It calls `jit` anew each time, so that no call would be like an earlier one."""
    jit_once = functools.cache(api.jit)

    def jit(*args: PyTree, **options: PyTree) -> Function:
        return (jit_once if hooks.is_recording() else api.jit)(*args, **options)

    return view_of(api, jit=jit)


@row(Need.LIBRARY, "flax.core.scope:jax")
def flax_shape_check(hooks: Hooks, module: types.ModuleType) -> types.ModuleType:
    """On every call of a model, Flax traces each parameter's initializer to check its shape."""
    known = Cache[Hashable, PyTree](_MOST_INITIALIZERS)

    def shapes_of(fn: Function) -> PyTree:
        if (initializer := statics.key_of(fn)) is None:
            return tracing.shapes_of(fn)
        key = initializer, config.trace_context()
        return known[key] if key in known else known.put(key, tracing.shapes_of(fn))

    def eval_shape(fn: Function, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if not (args or kwargs) and hooks.is_recording():
            with contextlib.suppress(Exception):  # JAX's own path raises the error that users know.
                return shapes_of(fn)
        return jax.eval_shape(fn, *args, **kwargs)

    return view_of(module, eval_shape=eval_shape)


@row(
    Need.OPTIONAL,
    "jax._src.api:_vjp" if jaxprs.VERSION < (0, 10) else "jax._src.api:vjp",
    "jax._src.custom_derivatives:_maybe_perturbed",
)
def tape(hooks: Hooks, original: Function, perturbed: Function) -> tuple[Function, Function]:
    """`grad` and `jacrev` run on the tape, whose values `closure_convert` must know."""

    @functools.wraps(original)
    def vjp(fun: Function, *primals: PyTree, **options: object) -> PyTree:
        caller, result = sys._getframe(1), None
        is_grad = caller.f_code.co_name == "value_and_grad_f"
        if caller.f_code.co_name == "jacfun" or (is_grad and not caller.f_locals.get("with_logs")):
            result = hooks.vjp(getattr(fun, "call_wrapped", fun), primals, is_grad, **options)
        return original(fun, *primals, **options) if result is None else result

    return vjp, lambda x: type(x) is hooks.tracer_type or perturbed(x)


def _extending(hooks: Hooks, original: Function) -> Function:
    def init(trace: object, /, *args: PyTree, **kwargs: PyTree) -> None:
        original(trace, *args, **kwargs)
        hooks.extend(trace)

    return init


@row(Need.OPTIONAL, "jax._src.interpreters.batching:BatchTrace.__init__")
def vmap(hooks: Hooks, original: Function) -> Function:
    return _extending(hooks, original)


@row(Need.OPTIONAL, "jax._src.interpreters.ad:JVPTrace.__init__")
def jvp(hooks: Hooks, original: Function) -> Function:
    return _extending(hooks, original)
