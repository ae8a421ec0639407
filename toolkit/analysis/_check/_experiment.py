"""Changing one example or one position of an input, to see which results move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from ..._values import to_numpy
from ...graph import Node, Shards, Tensor
from ...replay import Memory, Replay, available
from ._flow import Flow, is_integer, is_real, scope
from ._probes import Sighting, stream


class Experiment:
    """Two runs of a body. In one, `data` is changed from index `size - 1` of an axis on.

    Along any axis but the first, only one `example` is changed.
    """

    def __init__(self, at: Sighting, data: Tensor, axis: int, size: int, example: int = 0) -> None:
        parameters = list(at.run.pure.parameters)
        arguments, position = at.run.fetch(parameters), parameters.index(data)
        old = to_numpy(available(data.name, arguments[position]))
        part = (example,) * (axis > 0) + (slice(None),) * (axis - 1) + (slice(size - 1, None),)
        # Values from elsewhere in the array are valid ones, even as indices.
        others = (np.roll(old, shift, axis)[part] for shift in range(1, size))
        new = old.copy()
        new[part] = next((x for x in others if (x != old[part]).any()), old[part] + is_real(data))
        changed = [*arguments[:position], jnp.asarray(new), *arguments[position + 1 :]]
        budget = at.run.memory.room // 2
        self._runs = [Replay(at.run.body, given, Memory(budget)) for given in (arguments, changed)]
        self._size = size

    def moved(self, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Each tensor, with the elements that differ by more than rounding."""
        for (tensor, a), (_, b) in zip(*(stream(run, tensors) for run in self._runs)):
            a, b = (to_numpy(available(tensor.name, x)).astype(np.float32) for x in (a, b))
            eps = float(jnp.finfo(tensor.dtype).eps) if is_real(tensor) else 0
            sizes = np.abs(a[np.isfinite(a)])
            typical = np.median(sizes[:: 1 + sizes.size // 4096]) if sizes.size else 0
            yield tensor, np.abs(a - b) > max(1e-4, 4 * eps) * (np.abs(a) + typical)

    def strays(self, moved: np.ndarray, axes: int | None = None) -> np.ndarray:
        """Those that are at the changed index of none of the first `axes`, even a merged one."""
        moved, size = moved.copy(), self._size
        for axis, length in enumerate(moved.shape[:axes]):
            if length % size == 0:
                index = np.arange(length)
                last = (index % size == size - 1) | (index >= length - length // size)
                np.moveaxis(moved, axis, 0)[last] = False
        return moved


def data_behind(flow: Flow, at: Sighting, tensor: Tensor) -> list[Tensor]:
    """The inputs of a body that a tensor depends on, apart from those known to be trained."""
    behind = flow.upstream([tensor])
    found = (t for t in at.run.pure.parameters if t in behind and not (t.is_ref or t.cotangent))
    return [t for t in found if is_real(t) or is_integer(t)]


def later(flow: Flow, tensor: Tensor, around: Node | None) -> list[Tensor]:
    """What forward code in one scope makes of a tensor, up to any gradient, in order."""
    found = (t for t in flow.downstream([tensor]) if t in flow.live and scope(t.node) is around)
    return sorted(found, key=lambda t: flow.position[t.node])


def is_sharded(node: Node) -> bool:
    return any(isinstance(outer.inner, Shards) for outer in node.enclosing())
