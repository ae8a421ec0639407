"""The few places where lazy mode steps into JAX. Outside lazy mode each runs JAX's own code."""

from __future__ import annotations

import functools
import importlib
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax._src import (
    api,
    array,
    config,
    core,
    custom_derivatives,
    dtypes,
    pjit,
    sharding_impls,
    stages,
    tree_util,
)
from jax._src.array import ArrayImpl
from jax._src.interpreters import mlir, pxla
from jax._src.lax import lax
from jax._src.numpy import array_constructors, array_methods

from . import jaxprs

ARRAY_OPERATORS: dict[str, Callable[..., Any]] = array_methods._array_operators
At: Any = array_methods._IndexUpdateHelper
IndexUpdate: Any = array_methods._IndexUpdateRef

_ABSENT = object()
_undo: list[tuple[Any, str, Any]] = []
_REQUIRED = (
    (core, "OpaqueTraceState"),
    (core, "pytype_aval_mappings"),
    (core, "trace_state_clean"),
    (dtypes, "canonicalize_value_handlers"),
    (pxla, "shard_arg_handlers"),
    (mlir, "register_constant_handler"),
    (array_methods, "_set_array_base_attributes"),
)


class Hooks(NamedTuple):
    """What the patches call."""

    array_type: type
    tracer_type: type  # The tape's.
    is_lazy_trace: Callable[[Any], bool]
    before_delete: Callable[[Any], Any]  # Given arrays that may be about to lose their memory.
    materialize: Callable[[Any], Any]
    # Given a function of JAX's own, its static positions and names, a way to call it, and the
    # arguments: the result, or None to leave the call to JAX.
    shortcut: Callable[..., Any]
    # Given the trace, and the arguments and parameters of a `jit` call: its results, or None.
    repeat: Callable[..., Any]
    vjp: Callable[..., Any]  # Stands in for `jax.vjp` under `jax.grad`, or returns None.


def missing() -> list[str]:
    """The hooks that lazy mode needs and this JAX lacks."""
    return [f"{owner.__name__}.{name}" for owner, name in _REQUIRED if not hasattr(owner, name)]


def register_array(cls: Any, force: Callable[[Any], Any]) -> None:
    """Teach JAX an array type, whose `_real` is a real array or None."""
    array_methods._set_array_base_attributes(cls)
    if jaxprs.VERSION >= (0, 10):  # Spares `__getattr__`. Older versions would call the None.
        cls.__jax_array__ = cls.dimension_as_value = None
    core.pytype_aval_mappings[cls] = operator.attrgetter("aval")
    dtypes.canonicalize_value_handlers[cls] = lambda x: x
    pxla.shard_arg_handlers[cls] = lambda xs, *rest: pxla.shard_args(*rest, [*map(force, xs)])

    def constant(x: Any, *args: Any, **kwargs: Any) -> Any:
        return mlir.get_constant_handler(type(force(x)))(force(x), *args, **kwargs)

    mlir.register_constant_handler(cls, constant)  # type: ignore[arg-type]
    state, eager, absent = core.trace_ctx, core.eval_trace, ((_ABSENT,), None)

    def flatten(x: Any) -> tuple[Any, None]:
        """Lets jit's C++ dispatch see through an array that has its value, or give up early."""
        return absent if x._real is None or state.trace is not eager else ((x._real,), None)

    tree_util.dispatch_registry.register_node(cls, flatten, lambda _, xs: xs[0], None)


def register_conversion(cls: type, convert: Callable[[Any], Any]) -> None:
    """Have JAX compute with `convert(x)` wherever it is given an `x` of this class."""
    dtypes.canonicalize_value_handlers[cls] = lambda x: dtypes.canonicalize_value(convert(x))


def is_probing() -> bool:
    """Whether JAX itself asked for the attribute that is being looked up two calls further out."""
    return sys._getframe(3).f_code.co_filename.startswith(jaxprs.JAX_DIR)


def patch(owner: Any, name: str, value: Any) -> None:
    """Set an attribute until `uninstall`."""
    _undo.append((owner, name, vars(owner).get(name, _ABSENT)))
    setattr(owner, name, value)


def uninstall() -> None:
    while _undo:
        owner, name, original = _undo.pop()
        delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


def install(hooks: Hooks) -> None:
    if _undo:
        return
    _stand_in_for_eager(hooks)
    _shortcut_jit(hooks)
    _shortcut_types(hooks.array_type)
    _shortcut_custom_jvp(hooks.shortcut)
    _replace_vjp(hooks.vjp, hooks.tracer_type)
    if hasattr(array_constructors, "ArrayImpl"):  # Since jax 0.12, `asarray` is quick for these.
        patch(array_constructors, "ArrayImpl", (ArrayImpl, hooks.array_type, hooks.tracer_type))


def _before(owner: Any, name: str, change: Callable[..., tuple[Any, Any]]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original, assigned=("__doc__",))
    def patched(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = change(args, kwargs)
        return original(*args, **kwargs)

    patch(owner, name, patched)


class _Either(type):
    lazy: type

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, (ArrayImpl, cls.lazy))

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return ArrayImpl(*args, **kwargs)


class _NoTracing:
    """JAX's `no_tracing` flag, for which leaving the C++ dispatch of `jit` is tracing again.

    Lazy mode always leaves it, so there only the check that guards tracing itself applies.
    """

    def __init__(self, flag: Any, is_lazy_trace: Callable[[Any], bool]) -> None:
        self._flag, self._is_lazy_trace = flag, is_lazy_trace

    def __call__(self, value: bool) -> Any:
        return self._flag(value)

    @property
    def value(self) -> bool:
        if not self._flag.value:
            return False
        dispatching = sys._getframe(1).f_code.co_name == "cache_miss"
        return not (dispatching and self._is_lazy_trace(core.trace_ctx.trace))


def _stand_in_for_eager(hooks: Hooks) -> None:
    def deleting(args: Any, kwargs: Any) -> tuple[Any, Any]:
        hooks.before_delete(args)
        return args, kwargs

    def donating(args: Any, kwargs: Any) -> tuple[Any, Any]:
        if hooks.is_lazy_trace(core.trace_ctx.trace):
            infos, leaves = jax.tree.leaves(args[0].args_info), jax.tree.leaves((args[1:], kwargs))
            hooks.before_delete([x for x, info in zip(leaves, infos) if info.donated])
        return args, kwargs

    def as_eager(args: Any, kwargs: Any) -> tuple[Any, Any]:  # Flax NNX compares trace states.
        lazy = hooks.is_lazy_trace(args[1]())
        return ((args[0], core.eval_trace._weakref) if lazy else args), kwargs

    def with_real_shards(args: Any, kwargs: Any) -> tuple[Any, Any]:
        if any(type(x) is hooks.array_type for x in args[0]):  # From `make_array_from_callback`.
            args[0][:] = hooks.materialize(args[0])
        return args, kwargs

    _before(ArrayImpl, "delete", deleting)
    _before(stages.Compiled, "__call__", donating)
    _before(core.OpaqueTraceState, "__init__", as_eager)
    for owner in jax, array:
        _before(
            owner, "make_array_from_single_device_arrays", lambda *both: hooks.materialize(both)
        )
    _before(api, "_device_get", lambda *both: hooks.materialize(both))
    _before(array, "_validate_shape_and_dtype_for_per_device_arrays", with_real_shards)
    patch(config, "no_tracing", _NoTracing(config.no_tracing, hooks.is_lazy_trace))
    # These treat any other class as a tracer: `jnp.zeros(3, device=d)` would ignore its device.
    either = _Either("ArrayImpl", (), {"lazy": hooks.array_type})
    for module in lax, importlib.import_module("jax.experimental.multihost_utils"):
        patch(module, "array", types.SimpleNamespace(**{**vars(array), "ArrayImpl": either}))
    lenient = types.SimpleNamespace(**vars(core))  # `jax.set_mesh` refuses to run under any trace.
    lenient.trace_state_clean = lambda: (
        hooks.is_lazy_trace(core.trace_ctx.trace) or core.trace_state_clean()
    )
    patch(sharding_impls, "core", lenient)


def _shortcut_jit(hooks: Hooks) -> None:
    module: Any = pjit
    shortcut = hooks.shortcut
    infer = getattr(module, "_infer_params", None)
    nothing = types.SimpleNamespace(effects=(), consts=())

    def call(fun: Any, info: Any, args: Any, kwargs: Any) -> Any:
        found, flat = infer(fun, info, args, kwargs)  # type: ignore[misc]
        return jax.tree.unflatten(found.out_tree, pjit.jit_p.bind(*flat, **found.params))

    if run := getattr(module, "_run_python_pjit", None):

        def infer_params(fun: Any, info: Any, args: Any, kwargs: Any) -> Any:
            if sys._getframe(1).f_code.co_name == "cache_miss":  # And not `lower` or `eval_shape`.
                result = shortcut(fun, info, call, args, kwargs)
                if result is not None:
                    return None, result
            return infer(fun, info, args, kwargs)  # type: ignore[misc]

        def run_pjit(found: Any, flat: Any, *rest: Any) -> Any:
            if found is None:
                return flat, (), None, (), nothing, None, None, ()
            trace = core.trace_ctx.trace
            if hooks.is_lazy_trace(trace):
                try:
                    if (results := hooks.repeat(trace, flat, found.params)) is not None:
                        return run_pjit(None, found.out_tree.unflatten(results))
                except stages.DeviceAssignmentMismatchError:
                    pass  # Nothing has run, and JAX's own path words the error.
            return run(found, flat, *rest)

        patch(module, "_infer_params", infer_params)
        patch(module, "_run_python_pjit", run_pjit)
    elif helper := getattr(module, "_python_pjit_helper", None):  # Before jax 0.10.
        fast_path = module._get_fastpath_data

        def pjit_helper(fun: Any, info: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = shortcut(fun, info, call, args, kwargs)
            if result is None:
                return helper(fun, info, *args, **kwargs)
            return result, (), None, (), nothing, None, None, ()

        patch(module, "_python_pjit_helper", pjit_helper)
        patch(
            module,
            "_get_fastpath_data",
            lambda ran, *rest: None if ran is None else fast_path(ran, *rest),
        )


def _shortcut_types(lazy: Any) -> None:
    if (original := getattr(pjit, "_infer_input_type", None)) is None:
        return
    arrays = {lazy, ArrayImpl}

    def input_types(fun: Any, debug: Any, args: Any) -> Any:
        if not arrays.issuperset(map(type, args)):
            return original(fun, debug, args)
        return tuple([x.aval if type(x) is lazy else core.typeof(x) for x in args])

    patch(pjit, "_infer_input_type", input_types)


@functools.lru_cache(maxsize=256)
def _statics(positions: tuple[int, ...]) -> Any:
    return types.SimpleNamespace(static_argnums=positions, static_argnames=())


def _shortcut_custom_jvp(shortcut: Callable[..., Any]) -> None:
    original = custom_derivatives.custom_jvp.__call__

    def call(fun: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return original(fun, *args, **kwargs)

    @functools.wraps(original)
    def patched(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        statics, result = tuple(self.nondiff_argnums), None
        if not any(callable(x) for x in args):
            result = shortcut(self, _statics(statics), call, args, kwargs)
        return original(self, *args, **kwargs) if result is None else result

    patch(custom_derivatives.custom_jvp, "__call__", patched)


def _replace_vjp(taped: Callable[..., Any], tracer: type) -> None:
    name = "_vjp" if jaxprs.VERSION < (0, 10) else "vjp"
    perturbed = getattr(custom_derivatives, "_maybe_perturbed", None)
    if (original := getattr(api, name, None)) is None or perturbed is None:
        return
    # `closure_convert` asks this which of a closure's values are being differentiated.
    patch(custom_derivatives, "_maybe_perturbed", lambda x: type(x) is tracer or perturbed(x))

    @functools.wraps(original)
    def vjp(fun: Any, *primals: Any, **options: Any) -> Any:
        caller, result = sys._getframe(1), None
        if caller.f_code.co_name == "value_and_grad_f" and not caller.f_locals.get("with_logs"):
            result = taped(getattr(fun, "call_wrapped", fun), primals, **options)
        return original(fun, *primals, **options) if result is None else result

    patch(api, name, vjp)
