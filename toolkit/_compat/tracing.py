"""What lazy mode needs from JAX's tracing machinery: its state, small jaxprs and arrays."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import jax
import numpy as np
from jax.extend import backend, core, linear_util
from jax.extend.core import primitives
from jax.interpreters import ad

from . import config, jaxprs, private
from .aliases import Aval, Device, Eqn, Function, Jaxpr, Params, Primitive, Value
from .jaxprs import ShapedArray

Devices: TypeAlias = Any  # One device for an array that is simply on it, and otherwise a tuple.

Trace: Any = jax.core.Trace
Tracer: Any = jax.core.Tracer
Var: Any = core.Var
RealArray: Any = private.ArrayImpl
OneDevice: Any = private.SingleDeviceSharding
state: Any = private.trace_ctx  # Its `.trace` is this thread's current trace.
eval_trace: Any = private.eval_trace
using_trace = private.set_current_trace
escaped_tracer_error = private.escaped_tracer_error
check_integer_conversion = private.check_integer_conversion
from_shards = private.batched_device_put
canonical = private.canonicalize_value
jit_primitive: Any = primitives.jit_p
add_cotangents: Any = primitives.add_jaxvals_p
traceback_here = private.Traceback.get_traceback
source: Any = private.source_info_context  # Its `.context` has the name stack.
_JITTED: Any = type(jax.jit(lambda: None))

_debug_info = functools.cache(lambda: private.DebugInfo("lazy", "operation", None, None))


def belongs_to(value: Value, trace: object) -> bool:
    """Whether `value` is a tracer of this very trace."""
    return isinstance(value, Tracer) and value._trace is trace


def is_static_roll(fun: Function) -> bool:
    """Whether this is the jitted function behind `jnp.roll`, of an array, its shifts and axes."""
    return getattr(fun, "__name__", "") == "_roll_static"


def concrete_value(value: Value) -> Value:
    """The array behind a tracer, or None if it has none. Anything else is returned as it is."""
    return value.to_concrete_value() if isinstance(value, Tracer) else value


@functools.cache
def _representative(cls: Any) -> Any:
    return object.__new__(cls)


def share_cache_key(trace: Any) -> None:
    """Give all traces of a class one entry in `jit`'s cache, which each would otherwise fill."""
    trace._weakref = weakref.ref(_representative(trace.__class__))


def is_ref(value: Value) -> bool:
    return isinstance(value, jax.Ref)


def is_array_type(aval: Aval) -> bool:
    """Whether values of this type are ordinary arrays in a device's own memory."""
    return (
        type(aval) is ShapedArray
        and aval.dtype != jax.dtypes.float0
        and aval.memory_space == private.MemorySpace.Device
    )


def is_high(primitive: Primitive, args: Sequence[Value], params: Params) -> bool:
    """Whether JAX must turn this call into ordinary primitives before it can run."""
    return primitive.is_high(*map(jax.typeof, args), **params)


def can_lower(primitive: Primitive) -> bool:
    tables = private.lowerings, *private.platform_lowerings.values()
    return any(primitive in table for table in tables)


def one_equation(
    primitive: Primitive,
    params: Params,
    ins: Sequence[Aval],
    outs: Sequence[Aval],
    effects: Any = frozenset(),
) -> Jaxpr:
    """A jaxpr that applies one primitive."""
    invars, outvars = list(map(core.Var, ins)), list(map(core.Var, outs))
    eqn = private.new_jaxpr_eqn(invars, outvars, primitive, dict(params), effects)
    return closed((), invars, outvars, [eqn], ())


def closed(constvars: Any, invars: Any, outvars: Any, eqns: Sequence[Eqn], consts: Any) -> Jaxpr:
    """A jaxpr with its constants. Since jax 0.12 one class serves with them and without."""
    jaxpr = core.Jaxpr(constvars, invars, outvars, eqns, debug_info=_debug_info())
    return getattr(core, "ClosedJaxpr", core.Jaxpr)(jaxpr, list(consts))


def to_jaxpr(fn: Function, avals: Sequence[Aval]) -> Jaxpr:
    with using_trace(eval_trace), config.tracing_allowed():
        return jax.make_jaxpr(fn)(*avals)


def shapes_of(fn: Callable[[], Any]) -> Any:
    """The shapes and dtypes that `fn` returns. Unlike `jax.eval_shape`, it builds no `jit`."""
    trace = private.DynamicJaxprTrace(_debug_info(), parent_trace=state.trace)
    try:
        with using_trace(trace):
            types = jax.tree.map(jax.typeof, fn())
    finally:
        trace.invalidate()
    return jax.tree.map(lambda aval: jax.ShapeDtypeStruct(aval.shape, aval.dtype), types)


def evaluate(
    closed: Jaxpr, args: Sequence[Value], apply: Callable[[Any, list[Any]], Any]
) -> list[Value]:
    """The results of a jaxpr, where `apply(equation, operands)` gives those of each equation."""
    jaxpr, consts = jaxprs.open_jaxpr(closed)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args)))

    def read(atoms: Sequence[Any]) -> list[Value]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager:
            values.update(zip(eqn.outvars, apply(eqn, read(eqn.invars))))
    return read(jaxpr.outvars)


def bind_equation(eqn: Eqn, operands: list[Value]) -> list[Value]:
    return jaxprs.bind(eqn.primitive, operands, eqn.params)


def run_now(
    primitive: Primitive, args: list[Value], params: Params, checked: bool = False
) -> list[Value]:
    """Evaluate a primitive, whatever the trace. `checked` says that no value is a tracer."""
    with using_trace(eval_trace), config.tracing_allowed():
        if primitive.name in ("custom_jvp_call", "custom_vjp_call", "shard_map"):
            return jaxprs.bind(primitive, args, params)
        if checked:
            results = primitive.impl(*args, **params)
        else:
            results = eval_trace.process_primitive(primitive, args, params)
    return list(results) if primitive.multiple_results else [results]


def with_primal(rule_owner: Any, primal: Function) -> Any:
    """`primal`, wrapped as JAX wraps the function of a custom derivative."""
    return linear_util.wrap_init(primal, debug_info=rule_owner.debug_info)


def call_custom(
    trace: Any, primitive: Primitive, functions: Sequence[Any], args: Sequence[Value], **params: Any
) -> list[Value]:
    """Hand a function and its custom derivative rules to `trace`."""
    forward = len(functions) == 2
    process = trace.process_custom_jvp_call if forward else trace.process_custom_vjp_call
    with using_trace(eval_trace):
        return list(process(primitive, *functions, list(args), **params))


def zero_cotangent(value: Value) -> Value:
    return ad.zeros_like_aval(jax.typeof(value).to_tangent_aval())


def devices_of(sharding: Any) -> Devices:
    devices = tuple(sharding._device_assignment)
    return devices[0] if type(sharding) is OneDevice else devices


def uncommitted(replicated: Value, aval: Aval, device: Device) -> Value:
    """The copy that `device` holds of a replicated array, as an uncommitted array."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        data = uncommitted(replicated._base_array, private.physical_aval(aval), device)
        return type(replicated)(replicated._impl, data)
    shard = next(shard.data for shard in replicated.addressable_shards if shard.device == device)
    sharding = OneDevice(device)
    return private.batched_device_put(aval, sharding, [shard], [device], committed=False)


def words_of(array: Value) -> tuple[Value, Callable[[Value], Value] | None]:
    """The plain array behind PRNG keys and a way back, or else the array itself and None."""
    if type(array) is RealArray:
        return array, None
    words, as_keys = array._base_array, functools.partial(cast(Any, type(array)), array._impl)
    return words if type(words) is RealArray else to_device(words), as_keys


_buffer = getattr(RealArray, "__buffer__", None)  # Before lazy mode wraps it. Not in Python 3.11.
_ANY_LAYOUT = 0x11C  # `inspect.BufferFlags.FULL_RO`.


def peek(array: Value) -> np.ndarray:
    """`np.asarray`, without the time that lazy mode takes to note a read."""
    try:
        return np.asarray(_buffer(array, _ANY_LAYOUT) if _buffer else array)
    except (BufferError, TypeError):  # It is not on one CPU, or Python has no such dtype.
        return np.asarray(array)


def host_copy(value: Value) -> Value:
    """A NumPy array's data, safe from later writes. Anything else is returned as it is."""
    if isinstance(value, np.ndarray):
        return value.copy()
    held = getattr(value, "val", None)  # jax 0.7 wraps the array.
    return type(value)(held.copy(), value.weak_type) if isinstance(held, np.ndarray) else value


def to_device(value: Value, aval: Aval = None) -> Value:
    """NumPy data as an uncommitted array. Where it can, it launches no program for that."""
    now, aval = config.settings(), aval or jax.typeof(value)
    if config.mesh_devices(now) or not is_array_type(
        aval
    ):  # Traces have had the method since jax 0.10.
        return getattr(eval_trace, "stage_value", jax.device_put)(value)
    device, data = config.default_device(now), np.asarray(value, aval.dtype)
    return private.batched_device_put(aval, OneDevice(device), [data], [device], committed=False)


def repacked(packed: Any, results: list[Value]) -> Any:
    """`results` in the container that `shard_map` returned: a list before jax 0.10, then a tree."""
    return packed.update(results) if hasattr(packed, "update") else results


def only_computes(info: Any) -> bool:
    """Whether a call with these options, a `jit`'s or none, neither places nor donates arrays."""
    return not hasattr(info, "donate_argnums") or not (
        info.donate_argnums or info.donate_argnames or _places(info)
    )


def jit_options(fn: Any) -> dict[str, Any] | None:
    """The static and donated arguments of a `jax.jit`, or None for any other function."""
    if type(fn) is not _JITTED:
        return None
    names = "static_argnums", "static_argnames", "donate_argnums", "donate_argnames"
    options = {name: getattr(fn._jit_info, name) for name in names}
    probe: Any = jax.jit(lambda *_: None, static_argnums=0, donate_argnums=1)
    if probe._jit_info.donate_argnums == (0,):  # jax 0.7 leaves static arguments out of the count.
        for static in sorted(set(options["static_argnums"])):
            options["donate_argnums"] = [i + (i >= static) for i in options["donate_argnums"]]
    return options


def can_nest(jitted: Any) -> bool:
    """Whether a `jax.jit` does the same inside another, which only its `jit_options` are given."""
    return not _places(jitted._jit_info)


def _places(info: Any) -> bool:
    """Whether a `jit` has options for the devices, the layouts or the compiler."""
    shardings = *info.in_shardings_leaves, *info.out_shardings_leaves
    options = info.device, info.backend, info.compiler_options_kvs, info.use_resource_env
    if any((*options, *info.in_layouts_leaves, *info.out_layouts_leaves)):
        return True
    return not all(isinstance(x, private.UnspecifiedValue) for x in shardings)


def backends() -> list[str]:
    return list(backend.backends())


def is_distributed() -> bool:
    return private.distributed_state.num_processes > 1
