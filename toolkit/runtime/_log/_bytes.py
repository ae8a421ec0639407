"""An array as the bytes of this process's shards, and the same array again from those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._compat import Aval, Device, Value, tracing


class ArrayKind(NamedTuple):
    """All that there is to an array, apart from its elements."""

    aval: Aval
    sharding: jax.sharding.Sharding
    committed: bool
    # Each device, and which of the distinct shards it has. Empty for an array on one device.
    places: Sequence[tuple[Device, int]] = ()
    as_keys: Callable[[Value], Value] | None = None  # For PRNG keys, which are kept as their words.

    @property
    def dtype(self) -> Any:
        return self.aval.dtype


def start_reading(arrays: Sequence[Value]) -> None:
    """Wait until the arrays are computed, with their transfers to the host under way."""
    try:
        for array in arrays if jax.default_backend() != "cpu" else ():
            array.copy_to_host_async()
        for array in arrays:
            array.block_until_ready()
    except RuntimeError:
        pass  # `to_bytes` raises it for the array that it concerns.


def to_bytes(array: Value) -> tuple[ArrayKind, list[memoryview]]:
    """The memory may be the array's own, so it is good only while the array is."""
    array, as_keys = tracing.words_of(array)
    parts, places = [array], []
    if type(array.sharding) is not tracing.OneDevice:
        parts, seen = [], dict[str, int]()
        for shard in array.addressable_shards:
            if (at := seen.setdefault(str(shard.index), len(seen))) == len(parts):
                parts.append(shard.data)
            places.append((shard.device, at))
    kind = ArrayKind(array.aval, array.sharding, array.committed, places or (), as_keys)
    return kind, [tracing.peek(part).reshape(-1).view(np.uint8).data for part in parts]


def from_bytes(kind: ArrayKind, data: bytes) -> Value:
    aval, sharding, committed, places, as_keys = kind
    places = places or [(*sharding.device_set, 0)]
    count, shape = 1 + max(at for _, at in places), sharding.shard_shape(aval.shape)
    parts = np.frombuffer(data, aval.dtype).reshape(count, *shape)
    # Each gets memory of its own, as on a CPU the array may share it, and then be donated.
    arrays, devices = [np.array(parts[at]) for _, at in places], [device for device, _ in places]
    array = tracing.from_shards(aval, sharding, arrays, devices, committed=committed)
    return as_keys(array) if as_keys else array


def is_ready(array: Value) -> bool:
    return array.is_deleted() or tracing.words_of(array)[0].is_ready()


def read_numbers(arrays: Sequence[Value]) -> list[float | None]:
    """The one element of each array, or None for one that was deleted or that failed."""
    if jax.default_backend() != "cpu":
        start_reading([x for x in arrays if not x.is_deleted()])
    return list(map(_number, arrays))


def _number(array: Value) -> float | None:
    try:
        return None if array.is_deleted() else float(tracing.peek(array).item())
    except RuntimeError:
        return None
