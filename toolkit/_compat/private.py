"""Every name that toolkit reads from JAX's private modules. `patches` has those that it replaces.

A release of JAX may move any of them, and that must not break `import toolkit`. A name that is gone
becomes a placeholder, which raises `UnsupportedJaxError` when it is called. A feature that would go
wrong without one calls `require` first.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable
from typing import Any, Literal, NoReturn

import jax

from ..errors import UnsupportedJaxError

Feature = Literal["graphs", "lazy mode"]

USED: dict[str, Feature | None] = {}  # The private names that were found, and what needs each.
_MISSING: dict[str, Feature | None] = {}


class _Absent(type):
    """A name that is gone. It is a class so that, at import, other classes can inherit from it."""

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise unsupported("This feature", [cls.__name__])

    def __getattr__(cls, name: str) -> _Absent:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __bool__(cls) -> bool:
        return False


def unsupported(feature: str, missing: Iterable[str]) -> UnsupportedJaxError:
    return UnsupportedJaxError(
        f"{feature} cannot run on jax {jax.__version__}, which lacks {', '.join(missing)}. "
        "Install a release from 0.7.2 to 0.12.2, or a newer toolkit."
    )


def require(feature: Feature) -> None:
    """Raise unless this JAX has all that a feature needs. Lazy mode needs what graphs do."""
    if missing := [name for name, user in _MISSING.items() if user in (feature, "graphs")]:
        raise unsupported("Recording a graph" if feature == "graphs" else "Lazy mode", missing)


def _find(needed_by: Feature | None, *homes: str) -> Any:
    """What the first of `homes` that exists has. Each is a path below `jax`, the public first."""
    for home in homes:
        try:
            found = pkgutil.resolve_name(f"jax.{home}".replace(".:", ":"))
        except (ImportError, AttributeError):
            continue
        if home.startswith("_src"):
            USED[home] = needed_by
        return found
    _MISSING[name := f"jax.{homes[-1].replace(':', '.')}"] = needed_by
    return _Absent(name, (), {"__slots__": ()})


def _graphs(*homes: str) -> Any:
    return _find("graphs", *homes)


def _lazy(*homes: str) -> Any:
    return _find("lazy mode", *homes)


def _other(*homes: str) -> Any:
    return _find(None, *homes)


def _extend(name: str) -> tuple[str, str]:
    """The homes of a name that `jax.extend.core` has only in later releases."""
    return f"extend.core:{name}", f"_src.core:{name}"


# Reading jaxprs and their tracebacks.
Traceback = _graphs("_src.source_info_util:Traceback")
Scope = _graphs("_src.source_info_util:Scope")
NamedAxisEffect = _graphs("_src.core:NamedAxisEffect")
ShapeAssertionEffect = _graphs("_src.export.shape_poly:ShapeAssertionEffect")
name_p = _graphs("extend.core.primitives:name_p", "_src.ad_checkpoint:name_p")

# Standing in for the evaluating trace.
trace_ctx = _lazy("_src.core:trace_ctx")
eval_trace = _lazy("_src.core:eval_trace")
set_current_trace = _lazy(*_extend("set_current_trace"))
escaped_tracer_error = _lazy("_src.core:escaped_tracer_error")
check_integer_conversion = _lazy("_src.core:check_integer_conversion")
source_info_context = _lazy("_src.source_info_util:_source_info_context")
DebugInfo = _lazy(*_extend("DebugInfo"))
new_jaxpr_eqn = _lazy(*_extend("new_jaxpr_eqn"))
physical_aval = _lazy("_src.core:physical_aval")
MemorySpace = _lazy("_src.core:MemorySpace")
UnspecifiedValue = _lazy("_src.sharding_impls:UnspecifiedValue")
SingleDeviceSharding = _lazy("_src.sharding_impls:SingleDeviceSharding")
DeviceAssignmentMismatchError = _lazy("_src.stages:DeviceAssignmentMismatchError")
batched_device_put = _lazy("_src.interpreters.pxla:batched_device_put")
lowerings = _lazy("_src.interpreters.mlir:_lowerings")
platform_lowerings = _lazy("_src.interpreters.mlir:_platform_specific_lowerings")
distributed_state = _lazy("_src.distributed:global_state")

# Teaching JAX another type of array.
ArrayImpl = _lazy("_src.array:ArrayImpl")
array_operators = _lazy("_src.numpy.array_methods:_array_operators")
IndexUpdateHelper = _lazy("_src.numpy.array_methods:_IndexUpdateHelper")
IndexUpdateRef = _lazy("_src.numpy.array_methods:_IndexUpdateRef")
set_array_attributes = _lazy("_src.numpy.array_methods:_set_array_base_attributes")
pytype_aval_mappings = _lazy("_src.core:pytype_aval_mappings")
canonicalize_value = _lazy("_src.dtypes:canonicalize_value")
canonicalize_value_handlers = _lazy("_src.dtypes:canonicalize_value_handlers")
shard_args = _lazy("_src.interpreters.pxla:shard_args")
shard_arg_handlers = _lazy("_src.interpreters.pxla:shard_arg_handlers")
get_constant_handler = _lazy("_src.interpreters.mlir:get_constant_handler")
dispatch_registry = _lazy("_src.tree_util:dispatch_registry")

# Settings that have no public object.
trace_context = _lazy("_src.config:trace_context")
disable_jit = _lazy("_src.config:disable_jit")
random_seed_offset = _lazy("_src.config:random_seed_offset")
guard_to_device = _lazy("_src.config:transfer_guard_host_to_device")
guard_between_devices = _lazy("_src.config:transfer_guard_device_to_device")
mesh_setting = _lazy("_src.config:device_context", "_src.mesh:device_context")
abstract_mesh_setting = _lazy(
    "_src.config:abstract_mesh_context_manager", "_src.mesh:abstract_mesh_context_manager"
)
enable_x64 = _lazy(":enable_x64", "_src.config:enable_x64")

# The rest serve one operation each, or only make something quicker.
under_jit = _other(*(f"{m}:unsafe_am_i_under_a_jit_DO_NOT_USE" for m in ("extend.core", "core")))
debug_effect = _other("_src.debugging:debug_effect")
DynamicJaxprTrace = _other("_src.interpreters.partial_eval:DynamicJaxprTrace")
apply_primitive = _other("_src.dispatch:apply_primitive")
xla_primitive_callable = _other("_src.dispatch:xla_primitive_callable")
cpp_pjit = _other("_src.pjit:_cpp_pjit")
BatchTrace = _other("_src.interpreters.batching:BatchTrace")
BatchTracer = _other("_src.interpreters.batching:BatchTracer")
JVPTrace = _other("_src.interpreters.ad:JVPTrace")
JVPTracer = _other("_src.interpreters.ad:JVPTracer")
TraceTag = _other("_src.core:TraceTag")
infer_params_cached = _other("_src.pjit:_infer_params_cached")
