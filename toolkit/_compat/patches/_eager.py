"""The rows that let lazy mode pass for eager execution."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

import jax

from .. import jaxprs, libraries, private, tracing
from ..aliases import Function, PyTree, Value
from ._patching import Need
from ._table import Hooks, lasting, row, view_of


def _after(original: Function, first: Function) -> Function:
    """`original`, called after `first` with the same arguments."""

    @functools.wraps(original, assigned=("__doc__",))
    def patched(*args: PyTree, **kwargs: PyTree) -> PyTree:
        first(*args, **kwargs)
        return original(*args, **kwargs)

    return patched


def _on_real_arrays(original: Function, hooks: Hooks) -> Function:
    @functools.wraps(original)
    def patched(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return original(*hooks.materialize(args), **hooks.materialize(kwargs))

    return patched


# Pending work must run before one of its inputs disappears.


@row(Need.REQUIRED, "jax._src.array:ArrayImpl.delete")
def delete(hooks: Hooks, original: Function) -> Function:
    return _after(original, lambda array: hooks.before_delete([array]))


@row(Need.REQUIRED, "jax.stages:Compiled.__call__")
def donate_ahead_of_time(hooks: Hooks, original: Function) -> Function:
    @functools.wraps(original, assigned=("__doc__",))
    def call(compiled: Any, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if not hooks.is_lazy():
            return original(compiled, *args, **kwargs)
        infos, leaves = jax.tree.leaves(compiled.args_info), jax.tree.leaves((args, kwargs))
        hooks.before_delete([x for x, info in zip(leaves, infos) if info.donated])
        result = original(compiled, *args, **kwargs)
        tracing.state.trace.session.note_unrecorded_call(leaves, jax.tree.leaves(result))
        return result

    return call


# An edit must know which values Python had. A jitted call gives arrays of JAX's own class.

_READS: tuple[str, ...] = (
    "__bool__",
    "__int__",
    "__index__",
    "__float__",
    "__array__",
    "item",
    "tolist",
)
if sys.version_info >= (3, 12):  # On a CPU, NumPy takes an array's memory and calls none of those.
    _READS += ("__buffer__",)


@row(Need.REQUIRED, *(f"jax._src.array:ArrayImpl.{name}" for name in _READS))
def reads(hooks: Hooks, *originals: Function) -> tuple[Function, ...]:
    return tuple(_after(read, lambda x, *_, **__: hooks.note_use(x)) for read in originals)


@row(Need.OPTIONAL, "jax._src.array:ArrayImpl.addressable_shards")
def shards(hooks: Hooks, original: Any) -> object:
    """Each shard is another array, which no operation made."""

    def addressable_shards(array: Value) -> list[Any]:
        found = original.__get__(array)
        if hooks.is_lazy():
            parts = [shard.data for shard in found if shard.data is not array]
            tracing.state.trace.session.note_births(parts, [array])
        return found

    return property(addressable_shards)


# Lazy mode must pass for eager execution.


@row(Need.REQUIRED, "jax._src.core:OpaqueTraceState.__init__")
def trace_state(hooks: Hooks, original: Function) -> Function:
    """Flax NNX lets a model change only under the trace that made it."""

    def init(self: object, trace_ref: Any) -> None:
        is_lazy = type(trace_ref()) is hooks.trace_type
        original(self, tracing.eval_trace._weakref if is_lazy else trace_ref)

    return init


@row(Need.OPTIONAL, "jax._src.sharding_impls:core")
def set_mesh(hooks: Hooks, core: types.ModuleType) -> types.ModuleType:
    """`jax.set_mesh` refuses to run under any trace."""
    return view_of(core, trace_state_clean=lambda: hooks.is_lazy() or core.trace_state_clean())


@row(Need.OPTIONAL, "jax._src.config:no_tracing")
def no_tracing(hooks: Hooks, flag: Any) -> object:
    """To this flag, leaving `jit`'s C++ dispatch is tracing again, but lazy mode always does.

    So in lazy mode only the check that guards tracing itself applies.
    """

    class NoTracing:
        __call__ = staticmethod(flag)

        @property
        def value(self) -> bool:
            if not flag.value:
                return False
            return not (sys._getframe(1).f_code.co_name == "cache_miss" and hooks.is_lazy())

    return NoTracing()


# These take any class but JAX's own for a tracer, or for host data.


@row(Need.REQUIRED, "jax._src.lax.lax:array", "jax.experimental.multihost_utils:array")
def array_class(hooks: Hooks, *modules: types.ModuleType) -> tuple[types.ModuleType, ...]:
    """Or else `jnp.zeros(3, device=d)` would ignore its device."""

    class Either(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, (private.ArrayImpl, hooks.array_type))

        def __call__(cls, *args: PyTree, **kwargs: PyTree) -> PyTree:
            return private.ArrayImpl(*args, **kwargs)

    def spread(*args: PyTree, **kwargs: PyTree) -> Value:
        """`lax.full` reads one shard, and copies it to each device."""
        array = jax.make_array_from_callback(*args, **kwargs)
        if hooks.is_recording():
            tracing.state.trace.session.note_upload(array)
        return array

    lax, *others = (view_of(module, ArrayImpl=Either("ArrayImpl", (), {})) for module in modules)
    return view_of(lax, make_array_from_callback=spread), *others


@row(Need.OPTIONAL, "jax._src.array:ArrayImpl.__getitem__", fixed_in=(0, 10))
def pmap_shard(hooks: Hooks, original: Function) -> Function:
    """Indexing a result of `pmap` builds an array straight from a shard."""

    def getitem(array: Value, index: object) -> Value:
        if type(array.sharding).__name__ != "PmapSharding" or not hooks.is_recording():
            return original(array, index)
        with jaxprs.eagerly():
            return original(array, index)

    return getitem


@row(Need.REQUIRED, "jax._src.api:_device_get")
def device_get(hooks: Hooks, original: Function) -> Function:
    return _on_real_arrays(original, hooks)


@row(
    Need.OPTIONAL,
    "jax:make_array_from_single_device_arrays",
    "jax._src.array:make_array_from_single_device_arrays",
)
def array_from_shards(hooks: Hooks, *originals: Function) -> tuple[Function, ...]:
    return tuple(_on_real_arrays(original, hooks) for original in originals)


@row(Need.OPTIONAL, "jax._src.array:_validate_shape_and_dtype_for_per_device_arrays")
def array_from_callback(hooks: Hooks, original: Function) -> Function:
    """`make_array_from_callback` passes it the list of shards that it goes on to use."""

    def replace_shards(shards: list[Value], *_: object, **__: object) -> None:
        if any(type(x) is hooks.array_type for x in shards):
            shards[:] = hooks.materialize(shards)

    return _after(original, replace_shards)


def _type_of_real_array(hooks: Hooks, _: object) -> type:
    class AsType(type):
        def __call__(cls, value: object) -> type:  # type: ignore[override]
            return private.ArrayImpl if type(value) is hooks.array_type else type(value)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, type)

    return AsType("type", (), {})


@row(Need.LIBRARY, "equinox._serialisation:type")
def equinox_checkpoints(hooks: Hooks, original: type) -> type:
    return _type_of_real_array(hooks, original)


@row(Need.LIBRARY, "equinox._tree:type")
def equinox_tree_equal(hooks: Hooks, original: type) -> type:
    return _type_of_real_array(hooks, original)


@row(Need.LIBRARY, "numpyro.primitives:apply_stack")
def numpyro_sites(hooks: Hooks, original: Function) -> Function:
    """A site's density is computed under the line that declared the site."""
    sites = libraries.SampleSites()
    lasting.on_undo(sites.close)

    @functools.wraps(original)
    def apply_stack(message: dict[str, Any]) -> dict[str, Any]:
        if (message := original(message))["type"] == "sample":
            sites.note(message)
        return message

    return apply_stack
