"""Reading `shard_map`'s parameters, and running functions under the same mesh."""

from __future__ import annotations

import functools
import math
import time
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir

from . import private
from .aliases import Function, Params, Value
from .pretend_mesh import PretendMesh

enable_x64 = private.enable_x64


@functools.lru_cache(maxsize=256)
def mesh_in_force(context: Any) -> Any:
    """The abstract mesh under which an equation was traced, or None."""
    with context.manager:
        mesh = jax.sharding.get_abstract_mesh()
    return None if mesh.empty else mesh


class Manual(NamedTuple):
    """The axes of a mesh that one `shard_map` splits by hand, in the mesh's order."""

    mesh: Any
    axes: tuple[Any, ...]

    @classmethod
    def of(cls, params: Params) -> Manual:
        names = params.get("newly_manual_axes", params.get("manual_axes", ()))  # Renamed in 0.10.
        return cls(params["mesh"], tuple(a for a in params["mesh"].axis_names if a in names))

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def map(self, fn: Function, in_specs: Any, out_specs: Any, check_vma: bool = False) -> Function:
        """`shard_map` of `fn`. Only with `check_vma` do types say what varies between shards."""
        if isinstance(self.mesh, PretendMesh):
            return self.mesh.map(fn, self.axes, in_specs, out_specs)
        return jax.shard_map(
            fn,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(self.axes),
            check_vma=check_vma,
        )


def forward_only(x: Value) -> Any:
    """`x` inside a jitted function, where its readers have no say in how it is sharded."""
    return _forward_only.bind(x) if jax.config.jax_use_shardy_partitioner else x


def _lower_forward_only(_: Any, x: Value) -> Any:
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import sdy

    forward = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)
    return sdy.PropagationBarrierOp(x, forward).results


_forward_only = core.Primitive("forward_only")
_forward_only.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_forward_only, _lower_forward_only)


def device_order(sharding: Any) -> tuple[jax.Device, ...]:
    """A sharding's devices, in order. Arrays can meet in one program only if theirs are equal."""
    return sharding._device_assignment


def exchange(key: str, text: str, seconds: float) -> list[str] | None:
    """What each process of `jax.distributed` gives for a key, or None if one does not in time.

    It goes through the coordinator, so unlike a collective it can time out.
    """
    state, end = private.distributed_state, time.monotonic() + seconds

    def read(process: int) -> str:
        milliseconds = max(int(1000 * (end - time.monotonic())), 1)
        return state.client.blocking_key_value_get(f"{key}/{process}", milliseconds)

    if state.client is None:
        return None
    try:
        state.client.key_value_set(f"{key}/{state.process_id}", text)
        return list(map(read, range(state.num_processes)))
    except RuntimeError:
        return None
