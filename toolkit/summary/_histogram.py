"""Histograms of the finite values, with a count of the rest. Large ones are made on the device."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np

from .._values import health
from ..errors import UsageError
from ._held_values import Array

if TYPE_CHECKING:
    from tensorboardX.proto.summary_pb2 import HistogramProto

_ON_HOST = 1 << 16  # Elements. A smaller tensor is not worth compiling a reduction for.
_LARGEST = float(np.finfo(np.float32).max)  # TensorBoard holds limits as float32.
_POSITIVE = 1e-12 * 1.1 ** np.arange(774)
_TENSORFLOW = (-np.inf, *-_POSITIVE[::-1], 0.0, *_POSITIVE, np.inf)

Bins = int | str | tuple[float, ...]


class Counts(NamedTuple):
    """All that a histogram needs. The sums are of the values divided by `scale`."""

    counts: Array
    bad: Array  # How many are NaN, -inf and +inf.
    low: SupportsFloat
    high: SupportsFloat
    scale: SupportsFloat
    total: SupportsFloat
    squares: SupportsFloat


def parse_bins(bins: Any) -> Bins:
    """`bins` as a count, one of NumPy's rules, "tensorflow" or a tuple of edges."""
    if isinstance(bins, str) and bins == "tensorflow":
        return bins
    try:
        edges = np.histogram_bin_edges([0.0, 1.0], bins)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"Give `bins` as a count, a rule such as 'auto', or edges: {error}"
        ) from None
    if isinstance(bins, str):
        return bins
    return int(bins) if np.ndim(bins) == 0 else tuple(edges.astype(float).tolist())


def reduce(array: jax.Array, bins: Bins) -> Counts | None:
    """The counts of a large array, computed where it is. None leaves the work to the host."""
    if array.size <= _ON_HOST or (isinstance(bins, str) and bins != "tensorflow"):
        return None
    return _count_on_device(array, bins)


@functools.cache
def _fixed_edges(bins: Bins) -> np.ndarray:
    return np.array(_TENSORFLOW if bins == "tensorflow" else bins)


@functools.partial(jax.jit, static_argnums=1)
def _count_on_device(array: jax.Array, bins: Bins) -> Counts:
    if (mesh := jax.typeof(array).sharding.mesh).explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                lambda x: _count(x, bins), out_sharding=jax.sharding.PartitionSpec()
            )(array)
    return _count(array, bins)


def _count(array: jax.Array, bins: Bins) -> Counts:
    x = jax.lax.stop_gradient(array).astype(np.float64 if array.dtype.itemsize > 4 else np.float32)
    finite = jnp.isfinite(x)
    low, high = x.min(initial=np.inf, where=finite), x.max(initial=-np.inf, where=finite)
    if isinstance(bins, int):
        size, span = bins, jnp.where(high > low, high / 2 - low / 2, 1)
        index = jnp.clip((x / 2 - low / 2) / span * bins, 0, bins - 1).astype(np.int32)
    else:
        exact = _fixed_edges(bins)
        edges = exact.astype(x.dtype)  # Rounded up, they part the same numbers as exact ones do.
        edges = np.where(edges < exact, np.nextafter(edges, np.inf), edges)
        size = len(edges) - 1
        index = jnp.searchsorted(edges[1:-1], x, side="right", method="scan_unrolled")
        below_top = x <= edges[-1] if edges[-1] == exact[-1] else x < edges[-1]
        index = jnp.where((x >= edges[0]) & below_top, index, size + 3)
    # Four more buckets take NaN, -inf, +inf and what is outside the edges, so one pass counts all.
    index = jnp.where(finite, index, size + (x < 0) + 2 * (x > 0))
    counts = jnp.zeros(size + 4, np.int32).at[index].add(1)
    scale = jnp.clip(jnp.maximum(-low, high), 1e-30, 1e30)  # Squares must not overflow.
    scaled = jnp.where(finite, x, 0) / scale
    return Counts(
        counts[:size], counts[size:-1], low, high, scale, scaled.sum(), (scaled * scaled).sum()
    )


def _count_on_host(array: np.ndarray, bins: Bins) -> Counts:
    x = array.astype(np.float64).ravel()
    finite, bad = x[np.isfinite(x)], np.zeros(3, int)
    if finite.size < x.size and (found := health(x)):
        bad[:] = found.nan, found.neg_inf, found.pos_inf
    x = finite.clip(-_LARGEST, _LARGEST)
    low, high = x.min(initial=np.inf), x.max(initial=-np.inf)
    if isinstance(bins, tuple) or bins == "tensorflow":
        counts = np.histogram(x, _fixed_edges(bins))[0]
    else:
        counts = np.histogram(x, bins)[0] if high > low else np.array([x.size])
    return Counts(counts, bad, low, high, 1.0, x.sum(), x @ x)


def encode(
    value: np.ndarray | Counts, bins: Bins, max_bins: int | None
) -> tuple[HistogramProto, list[int]]:
    """TensorBoard's proto for an array or its `Counts`, and how many are NaN, -inf and +inf."""
    from tensorboardX.proto.summary_pb2 import HistogramProto

    found = value if isinstance(value, Counts) else _count_on_host(value, bins)
    counts, bad = np.asarray(found.counts), [int(n) for n in found.bad]
    if not (used := np.flatnonzero(counts)).size:
        return HistogramProto(bucket_limit=[0.0], bucket=[0]), bad
    low, high = (min(max(float(x), -_LARGEST), _LARGEST) for x in (found.low, found.high))
    if isinstance(bins, tuple) or bins == "tensorflow":
        edges = _fixed_edges(bins).clip(-_LARGEST, _LARGEST)
    else:
        edges = np.linspace(low, high, len(counts) + 1)
    starts = np.arange(used[0], used[-1] + 1)
    starts = starts[:: -(-len(starts) // (max_bins or len(starts)))]
    scale = float(found.scale)
    proto = HistogramProto(
        min=low,
        max=high,
        num=int(counts.sum()),
        sum=float(found.total) * scale,
        sum_squares=float(found.squares) * scale * scale,
        # Only right-hand limits are stored, so an empty bucket gives the first left-hand one.
        bucket_limit=edges[[*starts, used[-1] + 1]].tolist(),
        bucket=[0, *np.add.reduceat(counts, starts).tolist()],
    )
    return proto, bad
