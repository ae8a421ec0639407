"""Finding the batch among the tensors of a step, and the same arrays in earlier steps."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from ...graph import Tensor, Trait, is_float, traits, upstream
from ._code import StepCode, Values, is_number
from ._inquiry import Inquiry
from ._steps import OpenStep

Arrays = dict[Tensor, np.ndarray]  # The parts of a batch, each with its rows first.

_REFERENCES = 8  # Earlier batches that say what is usual.
_LOOKUPS = "gather", "take", "_take", "dynamic_slice"


class Batch:
    """The arrays of one step that have a row for each example, beside those of usual steps."""

    def __init__(self, step: OpenStep, axes: dict[Tensor, int], usual: Sequence[OpenStep]) -> None:
        self.step, self.axes = step, axes
        own, others = self.of(step), [(other, self.of(other)) for other in usual]
        self.others = {other.number: x for other, x in others if x.keys() == own.keys()}
        self.own = {
            tensor: x
            for tensor, x in own.items()
            if not all(np.array_equal(x, other[tensor]) for other in self.others.values())
        }
        self.size = len(next(iter(self.own.values()), ()))

    def of(self, step: OpenStep) -> Arrays:
        """The same arrays in another step, if they differ at most in the number of rows."""
        found = {}
        for tensor, axis in self.axes.items():
            x = step.value_like(tensor, self.step.code)
            if x is None or x.ndim != len(tensor.shape):
                continue
            if np.array_equal(np.delete(x.shape, axis), np.delete(tensor.shape, axis)):
                found[tensor] = np.moveaxis(x, axis, 0)
        return found

    def usual(self, number: int) -> Arrays:
        """An earlier batch, cut or repeated to this one's size."""
        other = self.others[number]
        return {t: np.resize(other[t], x.shape) for t, x in self.own.items()}

    def past(self, tensor: Tensor) -> np.ndarray:
        """The rows of all the earlier batches."""
        return np.concatenate([other[tensor] for other in self.others.values()]).astype(np.float64)

    def given(self, arrays: Arrays) -> Values:
        """What the step would be given, with these arrays in place of its own."""
        changes = {t: np.moveaxis(x, 0, self.axes[t]).astype(t.dtype) for t, x in arrays.items()}
        return self.step.given(changes)

    def equals(self, a: Arrays, b: Arrays) -> bool:
        """Whether two batches hold the same data. Noise, such as a dropout mask, may differ."""
        return np.array_equal(a.get(self.data, 0), b.get(self.data, 1))

    @functools.cached_property
    def _by_reading(self) -> list[Tensor]:
        """The arrays that the loss needs and that are no masks, in the order of their first use."""
        code = self.step.code
        behind = (code.behind([tensor]) for tensor in code.given)
        order = dict.fromkeys(t for found in behind for t in self.own if t in found)
        order = {tensor: None for tensor in order if tensor in code.forward}
        return [tensor for tensor in order if tensor.dtype != np.bool_] or list(self.own)

    @property
    def data(self) -> Tensor:
        """The model's input."""
        return self._by_reading[0]

    @functools.cached_property
    def targets(self) -> list[Tensor]:
        """What the model's output may be compared with, the last to be read first."""

        def is_mask(tensor: Tensor) -> bool:  # Such as `attention_mask`, beside the tokens.
            is_alike = tensor.shape == self.data.shape and not is_float(self.data)
            return is_alike and len(np.unique(self.past(tensor))) <= 2

        return [tensor for tensor in self._by_reading[:0:-1] if not is_mask(tensor)]


def batches(inquiry: Inquiry, step: OpenStep) -> Iterator[Batch]:
    """A step's batch as it came in, and then as the model got it, which may be another."""
    numbers = inquiry.usual_steps(min(step.number, inquiry.spike.step), _REFERENCES)
    usual = list(map(inquiry.without_state, numbers))
    seen = []
    for axes in _cuts(step, usual):
        if axes not in seen and (batch := Batch(step, axes, usual)).own:
            yield batch
        seen.append(axes)


def _cuts(step: OpenStep, usual: Sequence[OpenStep]) -> list[dict[Tensor, int]]:
    """Two sets of tensors, each of which makes up the batch, with the axis of their rows."""
    code = step.code

    def varies(tensor: Tensor) -> bool:
        own, *others = (other.value_like(tensor, code) for other in (step, *usual[-3:]))
        return own is not None and any(x is not None and not np.array_equal(own, x) for x in others)

    sums = (t for t in code.behind(code.given) if Trait.REDUCES in traits(t.node))
    ends = [*code.given, *(t for total in sums for t in code.operands(total) if t in code.fed)]
    ends = [t for t in dict.fromkeys(map(code.origin, ends)) if t.shape and is_number(t)]
    if not (ends := list(filter(varies, ends))):
        return []
    # The batch's size is the one that most arrays have, as their first axis or as their second.
    votes = collections.Counter[int]()
    for tensor in ends:
        votes.update({size: 3 - tensor.shape.index(size) for size in tensor.shape[:2] if size > 1})
    size = max(votes, key=votes.__getitem__, default=1)
    ends = [tensor for tensor in ends if size in tensor.shape[:2]]
    sources = dict.fromkeys(source for t in ends for source in _sources(code, t, size))
    return [{tensor: tensor.shape.index(size) for tensor in cut} for cut in (sources, ends)]


def _sources(code: StepCode, tensor: Tensor, size: int) -> list[Tensor]:
    """The first tensors with a row for each example, from which this one is computed."""

    def earlier(tensor: Tensor) -> list[Tensor]:
        operands = code.operands(tensor)
        if tensor.node.op in _LOOKUPS and operands[0].shape[:1] != (size,):
            return []
        rows = (t for t in operands if t in code.fed and is_number(t) and size in t.shape[:2])
        return [t for t in rows if t.shape[0] == size or len(t.shape) <= len(tensor.shape)]

    return [t for t in upstream([tensor], earlier) if not earlier(t)]


def columns_differ(x: np.ndarray, past: np.ndarray) -> np.ndarray:
    """For each column, whether most of its numbers have another size or place than they had."""
    (low, centre, high), usual = (np.quantile(a, [0.2, 0.5, 0.8], axis=0) for a in (x, past))
    spread, usual_spread = high - low, usual[2] - usual[0]
    is_shifted = np.abs(centre - usual[1]) > 1.5 * usual_spread
    is_scaled = (spread > 2.5 * usual_spread) | (spread < usual_spread / 5)
    return (is_shifted | is_scaled) & (usual_spread > 0)


def range_text(x: np.ndarray) -> str:
    return f"{x.min():.3g} to {x.max():.3g}"
