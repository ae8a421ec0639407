"""Reading arrays wherever they lie: their shards, a part of one, or a copy that cannot change."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from .._compat import Device, Value, jaxprs, meshes, tracing
from ..errors import UnavailableError

T = TypeVar("T")
IndexPart = int | slice | EllipsisType | None


class Piece(NamedTuple):
    """One distinct shard: which elements it holds, its array, and the devices that have it."""

    spans: tuple[range, ...]
    data: Value
    devices: list[Device]

    @property
    def where(self) -> str:
        """Such as `[0:4, 0:16]`."""
        return f"[{', '.join(f'{span.start}:{span.stop}' for span in self.spans)}]"


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Look into arrays at once. A transfer guard is meant for the user's code, and not for this."""
    with jaxprs.eagerly(), jax.transfer_guard("allow"):
        yield


def is_key(value: Value) -> bool:
    return jax.dtypes.issubdtype(getattr(value, "dtype", np.bool_), jax.dtypes.prng_key)


def is_spread(value: Value) -> bool:
    """Whether an array lies on more than one device."""
    return isinstance(value, jax.Array) and len(value.sharding.device_set) > 1


def on_accelerator(value: Value) -> bool:
    return isinstance(value, jax.Array) and next(iter(value.devices())).platform != "cpu"


def pieces(value: Value) -> list[Piece]:
    """The distinct shards of an array that this process holds, in order."""
    if not is_spread(value):
        return [Piece(tuple(map(range, np.shape(value))), value, [])]
    found: dict[tuple[range, ...], Piece] = {}
    for shard in value.addressable_shards:
        spans = tuple(range(size)[part] for size, part in zip(value.shape, shard.index))
        found.setdefault(spans, Piece(spans, shard.data, [])).devices.append(shard.device)
    return sorted(found.values(), key=lambda piece: [span.start for span in piece.spans])


def by_devices(
    program: Callable[[list[jax.Array]], Iterable[T]], arrays: Sequence[jax.Array]
) -> list[T]:
    """A map over arrays by a `program` that is launched once for each set of devices."""
    groups: dict[object, list[int]] = {}
    for i, x in enumerate(arrays):
        groups.setdefault(x.committed and meshes.device_order(x.sharding), []).append(i)
    results: dict[int, T] = {}
    for indices in groups.values():
        results.update(zip(indices, program([arrays[i] for i in indices])))
    return [results[i] for i in range(len(arrays))]


def is_deleted(value: object) -> bool:
    """Whether it is an array that was donated or deleted."""
    return isinstance(value, jax.Array) and value.is_deleted()


def snapshot(value: Value, canonical: bool = False) -> Value:
    """A copy of a ref or of NumPy data, safe from later writes. Anything else is immutable.

    With `canonical`, NumPy data also gets the dtype that JAX would give it.
    """
    if isinstance(value, jax.Ref):
        with jaxprs.eagerly():
            return jax.new_ref(value[...])
    if canonical and not isinstance(value, jax.Array | int | float | complex):
        aval = jaxprs.typeof(value)
        return np.array(value, aval.dtype) if tracing.is_array_type(aval) else value
    return tracing.host_copy(value)


def to_numpy(value: Value) -> np.ndarray:
    """A value on the host. PRNG keys become their words, along one more axis."""
    return take(value)


def take(value: Value, index: Sequence[IndexPart] = ()) -> np.ndarray:
    """`value[index]` on the host, for a basic index. Only those elements leave their devices.

    PRNG keys become their words, along one more axis.
    """
    free = np.ndim(value) - sum(part is not None and part is not ... for part in index)
    parts: list[IndexPart] = list(index) if any(part is ... for part in index) else [*index, ...]
    at = next(i for i, part in enumerate(parts) if part is ...)
    parts[at : at + 1] = [slice(None)] * free
    with reading():
        if is_key(value):
            value = jax.random.key_data(value)
            parts += [slice(None)] * (value.ndim - sum(part is not None for part in parts))
        if not is_spread(value):
            return _fetch(value, tuple(parts))
        per_axis = (part for part in parts if part is not None and part is not ...)
        picks = [range(size)[part] for size, part in zip(value.shape, per_axis)]
        wanted = [range(pick, pick + 1) if isinstance(pick, int) else pick for pick in picks]
        return _gather(value, wanted)[(*map(_afterwards, parts), ...)]


def _afterwards(part: IndexPart) -> IndexPart:
    return None if part is None else slice(None) if isinstance(part, slice) else 0


def _fetch(array: Value, index: tuple[IndexPart, ...]) -> np.ndarray:
    if on_accelerator(array):
        return np.asarray(array[index])
    return np.asarray(array)[(*index, ...)]  # The host reads a CPU's array in place.


def _gather(value: Value, wanted: Sequence[range]) -> np.ndarray:
    result, covered = np.empty(tuple(map(len, wanted)), value.dtype), 0
    for piece in pieces(value):
        places = [_overlap(picks, span) for picks, span in zip(wanted, piece.spans)]
        local = [picks[place] for picks, place in zip(wanted, places)]
        if all(local):
            index = tuple(_shifted(picks, span.start) for picks, span in zip(local, piece.spans))
            result[tuple(places)] = part = _fetch(piece.data, index)
            covered += part.size
    if covered < result.size:
        held = ", ".join(piece.where for piece in pieces(value))
        raise UnavailableError(f"Other processes hold some of it. Ask for a slice within {held}.")
    return result


def _overlap(picks: range, span: range) -> slice:
    """Which of `picks` lie in `span`."""
    edges = (span.start, span.stop) if picks.step > 0 else (span.stop - 1, span.start - 1)
    return slice(*(len(range(picks.start, edge, picks.step)) for edge in edges))


def _shifted(picks: range, origin: int) -> slice:
    stop = picks.stop - origin
    return slice(picks.start - origin, stop if stop >= 0 else None, picks.step)
