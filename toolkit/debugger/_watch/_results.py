"""Finding the NaN and inf in a call's results, on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import runtime
from ..._values import has_inf_or_nan, is_inexact
from ...replay import replaying

_ON_HOST = np.ndarray, np.generic, float


def totals_of(arrays: Sequence[Any]) -> Any:
    """A number for each array, which is finite unless an element is bad or their sum overflows."""
    # The barrier keeps the sums from changing how XLA fuses what made the arrays.
    arrays = [
        jax.lax.optimization_barrier(jnp.asarray(x))
        if is_inexact(jax.typeof(x).dtype)
        else np.float32(0)
        for x in arrays
    ]
    wide = [x.astype(jnp.float32) if x.dtype.itemsize < 4 else x for x in arrays]
    return jnp.array([jnp.abs(x.sum()).astype(jnp.float32) for x in wide])


_totals = jax.jit(totals_of)


@jax.jit
def _counts(arrays: list[Any]) -> Any:
    return jnp.array([[jnp.isnan(x).sum(), jnp.isinf(x).sum()] for x in arrays])


def bad_counts(results: Callable[[], list[Any]], totals: Any) -> dict[int, tuple[int, int]]:
    """For each result that has any, how many of its elements are NaN, and how many infinite."""
    with jax.transfer_guard_device_to_host("allow"):
        if totals is not None and np.isfinite(totals := np.asarray(totals)).all():
            return {}
    leaves = results()
    slots = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array) and is_inexact(x.dtype)]

    def measured(program: Callable[[list[Any]], Any], slots: list[int]) -> list[Any]:
        return runtime.by_devices(lambda xs: np.asarray(program(xs)), [leaves[i] for i in slots])

    with replaying():
        totals = measured(_totals, slots) if totals is None else totals[slots]
        suspects = [slots[i] for i in np.flatnonzero(~np.isfinite(totals))]
        counts = measured(_counts, suspects)
    found = {slot: (int(nans), int(infs)) for slot, (nans, infs) in zip(suspects, counts)}
    for slot, leaf in enumerate(leaves):
        if isinstance(leaf, _ON_HOST) and has_inf_or_nan(None, array := np.asarray(leaf)):
            found[slot] = int(np.isnan(array).sum()), int(np.isinf(array).sum())
    return {slot: pair for slot, pair in found.items() if any(pair)}
