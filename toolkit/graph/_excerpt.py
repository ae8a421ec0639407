"""What a saved file keeps of an array that the run only indexed into, as in `data[i]`."""

from __future__ import annotations

import dataclasses
import math

import jax
import numpy as np

from .._compat import primitives
from ..errors import UnavailableError
from ._ir import Missing, Node


@dataclasses.dataclass(frozen=True, eq=False)
class Excerpt(Missing):
    """Some elements of an array. The array itself is unavailable, but its indexing can be rerun."""

    shape: tuple[int, ...]
    spans: np.ndarray  # A row for each stretch of the flattened array that is kept: start and end.
    values: np.ndarray  # Those stretches, joined.
    constant_indices: bool  # Whatever its arguments are, the graph reads no other element.

    @classmethod
    def of(
        cls, shape: tuple[int, ...], spans: np.ndarray, values: np.ndarray, constant_indices: bool
    ) -> Excerpt:
        reason = (
            f"the run read {values.size:,} of its {math.prod(shape):,} elements, and the file "
            "holds no others. Ask for a tensor that was taken from it."
        )
        if not values.size:
            reason = "no operation of the run read it, so it was not saved."
        return cls(reason, shape, spans, values, constant_indices)

    def padded(self) -> np.ndarray:
        """The array, with zeros for the other elements. Only its recorded readers may have it."""
        starts, ends = self.spans.astype(np.int64).T
        lengths = ends - starts
        gaps = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        array = np.zeros(self.shape, self.values.dtype)
        array.reshape(-1)[gaps + np.arange(self.values.size)] = self.values
        return array

    def on_device(self) -> jax.Array:
        """`padded` in its own dtype, even in a process that has 64 bits switched off."""
        with primitives.settings(True, True):
            return jax.device_put(self.padded())


def excerpt_in(node: Node) -> Excerpt | None:
    """The value of a constant, if a file kept only a part of it."""
    return node.stored[0] if node.stored and isinstance(node.stored[0], Excerpt) else None


def refuse_other_indices(node: Node) -> UnavailableError:
    return UnavailableError(
        f"The file holds only the elements of {node.name} that the saved run read, and this could "
        "read others. For a graph that takes any arguments, save `toolkit.trace(fn, *args)`."
    )
