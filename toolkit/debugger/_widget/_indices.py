"""Between the indices of a tensor and the positions in a slice of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._commands import Index


class Axis(NamedTuple):
    """Where one part of an index lies in the whole tensor, so that labels give its own indices.

    For `x[0, 5::2]`, the second is axis 1, from 5 in steps of 2. The first has a step of 0, since
    the slice lacks it. An axis that `x` lacks, such as that of a key's words, has no number.
    """

    axis: int | None
    start: int
    step: int
    size: int


def _parts(shape: Sequence[int], index: Index) -> Iterator[tuple[Axis, range]]:
    """Each part of an index, with the indices that it picks."""
    parts = list(index if ... in index else [*index, ...])
    at, free = parts.index(...), len(shape) - sum(part not in (None, ...) for part in parts)
    parts[at : at + 1] = [slice(None)] * free
    sizes = enumerate(shape)
    for part in parts:
        axis, size = (None, 1) if part is None else next(sizes)
        if isinstance(part, int):
            yield Axis(axis, part % size, 0, size), range(part % size, part % size + 1)
        else:
            picked = range(size)[part if isinstance(part, slice) else slice(None)]
            yield Axis(axis, picked.start, picked.step, size), picked


def axes_of(shape: Sequence[int], index: Index, sliced: Sequence[int]) -> list[Axis]:
    found = [axis for axis, _ in _parts(shape, index)]
    return found + [Axis(None, 0, 1, n) for n in sliced[sum(bool(x.step) for x in found) :]]


def position_in(element: Sequence[int], shape: Sequence[int], index: Index) -> list[int] | None:
    """Where an element of `x` lies in `x[index]`, if it does."""
    if len(element) != len(shape):
        return None
    position = []
    for axis, picked in _parts(shape, index):
        if (at := 0 if axis.axis is None else element[axis.axis]) not in picked:
            return None
        position += [picked.index(at)] * bool(axis.step)
    return position
