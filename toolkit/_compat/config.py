"""JAX's settings, which lazy mode reads as it records and restores when it runs."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from . import private
from .aliases import Aval, Device
from .jaxprs import ShapedArray

Settings = tuple[Any, ...]  # Those that still matter once an operation has been traced.

debug_nans: Any = jax.debug_nans
debug_infs: Any = jax.debug_infs
transfer_guard: Any = private.guard_to_device

_no_tracing: Any = jax.no_tracing
_AS_IT_IS = contextlib.nullcontext()
_AT_COMPILE_TIME: tuple[Any, ...] = (
    jax.default_device,
    private.mesh_setting,
    private.abstract_mesh_setting,
    private.enable_x64,
    jax.threefry_partitionable,
    jax.default_matmul_precision,
    private.random_seed_offset,
)
_CHECKS: tuple[Any, ...] = private.disable_jit, jax.debug_key_reuse, debug_nans, debug_infs
_GUARDS: tuple[Any, ...] = transfer_guard, private.guard_between_devices


def _context_reader() -> Callable[[], tuple[Any, ...]]:
    """A function that gives everything that can change what a function traces to."""
    if not isinstance(private.trace_context, types.FunctionType):
        return private.trace_context
    # Before jax 0.8 that is slow Python, so leave out what only compiling and nested traces read.
    names = """mesh_context_manager xla_metadata_context_manager abstract_mesh_context_manager
        compute_on_context_manager enable_x64 numpy_rank_promotion default_matmul_precision
        numpy_dtype_promotion default_device random_seed_offset threefry_partitionable
        softmax_custom_jvp disable_jit debug_key_reuse use_high_dynamic_range_gumbel
        error_checking_behavior_nan error_checking_behavior_divide error_checking_behavior_oob"""
    config = sys.modules[private.trace_context.__module__]
    return functools.partial(operator.attrgetter(*(f"{n}.value" for n in names.split())), config)


trace_context = _context_reader()


def settings() -> Settings:
    return tuple(map(operator.attrgetter("value"), _AT_COMPILE_TIME))


def default_device(settings: Settings) -> Device:
    """Where uncommitted results go under `settings`."""
    chosen = settings[0]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def current_device() -> Device:
    """Where uncommitted results go now."""
    return default_device((jax.config.jax_default_device,))


def on_mesh(aval: Aval, inputs: Sequence[Aval], settings: Settings) -> Aval:
    """The type of an eager result, which names the mesh that it was computed on."""
    if type(aval) is not ShapedArray or not aval.sharding.mesh.empty:
        return aval
    meshes = [x.sharding.mesh for x in inputs if type(x) is ShapedArray]
    chosen = [settings[1].abstract_mesh] if mesh_devices(settings) else []
    used = next((mesh for mesh in (*chosen, *meshes) if not mesh.empty), None)
    return aval.update(sharding=aval.sharding.update(mesh=used)) if used else aval


def mesh_devices(settings: Settings) -> tuple[Device, ...] | None:
    """The devices of the mesh that `jax.set_mesh` chose."""
    chosen = settings[1]
    return None if chosen is None or chosen.empty else tuple(chosen.devices.flat)


def tracing_allowed() -> contextlib.AbstractContextManager[None]:
    """`jax.no_tracing` guards the user's functions, and not the programs that lazy mode builds."""
    return _no_tracing(False) if _no_tracing.value else _AS_IT_IS


def wants_each_result() -> bool:
    """Whether one of JAX's debugging modes must see each operation as it happens."""
    return any(option.value for option in _CHECKS)


@contextlib.contextmanager
def configured(settings: Settings) -> Iterator[None]:
    """Run eagerly under `settings`, and under none of JAX's debugging modes."""
    wanted = [*zip(_AT_COMPILE_TIME, settings), *((option, False) for option in _CHECKS)]
    wanted += [(guard, "allow") for guard in _GUARDS if guard.value]
    with contextlib.ExitStack() as stack:
        for option, value in wanted:
            if option.value == value:
                continue
            if callable(option):
                stack.enter_context(option(value))
            else:
                stack.callback(option.set_local, option.swap_local(value))
        with private.set_current_trace(private.eval_trace):
            yield
