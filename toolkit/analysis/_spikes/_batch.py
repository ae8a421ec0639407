"""Is it the batch? Which rows of it, and what is wrong with them?"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._display import Curve, plural
from ..._progress import report
from ...graph import Tensor, Trait, is_float, traits, upstream
from ._code import StepCode, Values, is_number
from ._inquiry import Inquiry, SpikeCause, listing, names, times
from ._steps import OpenStep

Arrays = dict[Tensor, np.ndarray]  # The parts of a batch, each with its rows first.

_REFERENCES = 8  # Earlier batches that say what is usual.
_MOST_GROUPS = 64  # A larger batch is tried in groups of rows first.
_LOOKUPS = "gather", "take", "_take", "dynamic_slice"


class Cure(NamedTuple):
    words: str  # What became of the loss.
    curve: Curve | None = None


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
            x = step.like(tensor, self.step.code)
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
        return np.concatenate([other[tensor] for other in self.others.values()]).astype(np.float64)

    def changes(self, arrays: Arrays) -> Arrays:
        return {t: np.moveaxis(x, 0, self.axes[t]).astype(t.dtype) for t, x in arrays.items()}

    def equals(self, a: Arrays, b: Arrays) -> bool:
        """Whether two batches hold the same data. Noise, such as a dropout mask, may differ."""
        return np.array_equal(a.get(self.data, 0), b.get(self.data, 1))

    @functools.cached_property
    def _by_reading(self) -> list[Tensor]:
        """The arrays that are no masks, in the order in which the model comes to them."""
        code = self.step.code
        behind = (code.behind([tensor]) for tensor in code.given)
        order = dict.fromkeys(t for found in behind for t in self.own if t in found)
        return [tensor for tensor in order if tensor.dtype != np.bool_] or list(self.own)

    @property
    def data(self) -> Tensor:
        return self._by_reading[0]

    @property
    def target(self) -> Tensor:
        """What the model's output is compared with. Weights of 0 and 1 come later still."""
        rest = self._by_reading[1:]
        varied = [t for t in rest if not is_float(t) or len(np.unique(self.past(t))) > 2]
        return (varied or rest or [self.data])[-1]


def batches(inquiry: Inquiry, step: OpenStep) -> Iterator[Batch]:
    """A step's batch as it came in, and then as the model got it, which may be another."""
    numbers = inquiry.usual_steps(min(step.number, inquiry.spike.step), _REFERENCES)
    usual = list(map(inquiry.fed, numbers))
    seen = []
    for axes in cuts(step, usual):
        if axes not in seen and (batch := Batch(step, axes, usual)).own:
            yield batch
        seen.append(axes)


def cuts(step: OpenStep, usual: Sequence[OpenStep]) -> list[dict[Tensor, int]]:
    """Two sets of tensors, each of which makes up the batch, with the axis of their rows."""
    code = step.code

    def varies(tensor: Tensor) -> bool:
        own, others = step.like(tensor, code), (other.like(tensor, code) for other in usual[-3:])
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


@dataclasses.dataclass(eq=False)
class BatchSearch:
    """Edits to one batch. `test` says if one cures the spike, and `harm` is a cheaper measure."""

    inquiry: Inquiry
    batch: Batch
    test: Callable[[Arrays], Cure | None]
    harm: Callable[[Arrays], float]

    def explanation(self) -> SpikeCause | None:
        batch = self.batch
        by_harm = sorted(list(batch.others)[-3:], key=lambda n: self.harm(batch.usual(n)))
        self._number = by_harm[len(by_harm) // 2]
        self._usual, self._other = batch.usual(self._number), self.inquiry.when(self._number)
        if not (cure := self.test(self._usual)):
            return None
        for search in self._odd_rows, self._scale, self._outliers, self._shifted, self._worst_rows:
            if found := next(search(), None):
                return found
        reason = f"The whole batch of {self._when} is at fault, and no few rows of it."
        test = f"With the batch of {self._other} in its place"
        return self._found(batch.data, np.arange(batch.size), reason, test, cure, "")

    @property
    def _when(self) -> str:
        return self.inquiry.when(self.batch.step.number)

    def _found(
        self,
        tensor: Tensor,
        rows: np.ndarray,
        reason: str,
        test: str,
        cure: Cure,
        repair: str,
        element: Sequence[int] = (),
    ) -> SpikeCause:
        step = self.batch.step
        index = list(element) or [int(rows[0]), *[0] * (len(tensor.shape) - 1)]
        index.insert(self.batch.axes[tensor], index.pop(0))
        test, examples = f"{test}, {cure.words}.", tuple(rows.tolist())
        return SpikeCause(
            "rows",
            step.number,
            step.code,
            tensor,
            reason,
            test,
            repair,
            examples,
            tuple(map(int, index)),
            self.batch.axes[tensor],
            edited=cure.curve,
        )

    def _mixed(self, base: Arrays, other: Arrays, rows: np.ndarray) -> Arrays:
        mixed = {tensor: x.copy() for tensor, x in base.items()}
        for tensor, x in mixed.items():
            x[rows] = other[tensor][rows]
        return mixed

    def _without(
        self, tensor: Tensor, rows: np.ndarray, fault: str, repair: str, at: Sequence[int] = ()
    ) -> Iterator[SpikeCause]:
        """The explanation by some rows, if it holds. `fault` follows their numbers."""
        if cure := self.test(self._mixed(self.batch.own, self._usual, rows)):
            which = f"{plural(len(rows), 'Row')} {listing(rows.tolist(), 12)} of {self.batch.size}"
            which = f"All {len(rows):,} rows" if len(rows) == self.batch.size > 1 else which
            reason = f"{which} in the batch of {self._when} {fault}"
            those = "that row" if len(rows) == 1 else "those rows"
            test = f"With {those} taken from the batch of {self._other}"
            yield self._found(tensor, rows, reason, test, cure, repair, at)

    def _odd_rows(self) -> Iterator[SpikeCause]:
        """Rows that are empty, or copies of one another, as earlier rows were not."""
        batch = self.batch
        for tensor, x in sorted(batch.own.items(), key=lambda item: item[0] is not batch.data):
            flat, past = (a.reshape(len(a), -1) for a in (x, batch.past(tensor)))
            empty = np.flatnonzero(~flat.any(axis=1))
            is_whole = len(empty) == batch.size > 7 and np.mean(past.any(axis=1)) > 0.7
            if is_whole or (empty.size and past.any(axis=1).all() and flat.shape[1] > 1):
                fault = f"{_are(empty)} empty: {names([tensor])} is all zeros there."
                repair = "Skip batches with no data, and mask padding out of the loss."
                yield from self._without(tensor, empty, fault, repair)
        flat, past = (
            a.reshape(len(a), -1) for a in (batch.own[batch.data], batch.past(batch.data))
        )
        copies = _copies(flat.astype(np.float64))
        if len(copies) > max(3, 2 * len(_copies(past))):
            fault = f"are copies of one example: {names([batch.data])} is the same in each."
            yield from self._without(batch.data, copies, fault, "Look at how batches are drawn.")

    def _scale(self) -> Iterator[SpikeCause]:
        """An array, or some features of it, in other units in most rows."""
        for tensor, raw in self.batch.own.items():
            if not is_float(tensor) or raw.size < 4:
                continue
            width = raw.shape[-1] if raw.ndim > 1 else 1
            x, past = (a.reshape(-1, width) for a in (raw.astype(float), self.batch.past(tensor)))
            odd = np.flatnonzero(_differ(x, past)) if len(x) > 3 else np.zeros(0, int)
            if 0 < len(odd) <= width / 2:
                yield from self._rescaled(tensor, x, past, [[int(j)] for j in odd])
            if len(odd) > width / 2 or _differ(x.reshape(-1, 1), past.reshape(-1, 1))[0]:
                yield from self._rescaled(tensor, x, past, [list(range(width))])

    def _rescaled(
        self, tensor: Tensor, x: np.ndarray, past: np.ndarray, groups: list[list[int]]
    ) -> Iterator[SpikeCause]:
        features = [j for group in groups for j in group]
        what = names([tensor])
        if len(features) < x.shape[1]:
            what = f"{plural(len(features), 'Feature')} {listing(features, 8)} of {what}"
        for shifts in False, True:
            fixed, ratios = x.copy(), []
            for group in groups:
                now, was = x[:, group], past[:, group]
                centre, usual = (now.mean(), was.mean()) if shifts else (0.0, 0.0)
                ratios.append(np.sqrt(np.mean((now - centre) ** 2) / np.mean((was - usual) ** 2)))
                fixed[:, group] = np.nan_to_num((now - centre) / ratios[-1]) + usual
            if not (cure := self.test({tensor: fixed.reshape(self.batch.own[tensor].shape)})):
                continue
            now, was = x[:, features], past[:, features]
            how = "out of range" if shifts else f"about {times(ratios[0])} the usual size"
            reason = (
                f"{what} {'is' if len(groups) == 1 else 'are'} {how} in the batch of {self._when}: "
                f"from {_range(now)}, where the batches before went from {_range(was)}."
            )
            test = f"With that {'shifted and ' * shifts}scaled back"
            repair = "Look for data in other units, or for a normalisation that was skipped."
            worst = np.zeros(x.shape)
            worst[:, features] = np.abs(now)
            at = tuple(map(int, np.unravel_index(worst.argmax(), self.batch.own[tensor].shape)))
            found = self._found(tensor, np.arange(self.batch.size), reason, test, cure, repair, at)
            yield dataclasses.replace(found, kind="scale")

    def _outliers(self) -> Iterator[SpikeCause]:
        """Rows that hold numbers far outside the range of the batches before."""
        for tensor, raw in self.batch.own.items():
            x, past = raw.astype(np.float64), self.batch.past(tensor)
            axes = tuple(range(max(x.ndim - 1, 1)))
            centre = np.median(past, axes)
            reach = np.abs(past - centre).max(axes)
            reach = np.where(reach > 0, reach, np.abs(past - centre).max())
            far = np.abs(x - centre) > 3 * reach
            if not (rows := np.flatnonzero(far.reshape(len(x), -1).any(axis=1))).size:
                continue
            what, features = names([tensor]), np.flatnonzero(far.any(axes))
            verb = "reaches"
            if x.ndim > 1 and len(features) <= x.shape[-1] / 2:
                verb = "reach" if len(features) > 1 else verb
                what = f"{plural(len(features), 'feature')} {listing([*features], 8)} of {what}"
                past = past[..., features]
            at = np.unravel_index(np.where(far, np.abs(x - centre), 0).argmax(), x.shape)
            fault = (
                f"{_are(rows)} far out of range: {what} {verb} {x[at]:.4g} there, where the "
                f"batches before went from {_range(past)}."
            )
            repair = "Look for other units, or for a number that stands for a missing value."
            yield from self._without(tensor, rows, fault, repair, at)

    def _shifted(self) -> Iterator[SpikeCause]:
        batch, target = self.batch, self.batch.target
        for shift in (1, -1) if target is not batch.data and batch.size > 3 else ():
            if cure := self.test({target: np.roll(batch.own[target], shift, axis=0)}):
                reason = (
                    f"In the batch of {self._when}, {names([target])} is out of step with "
                    f"{names([batch.data])}: each row has that of the row "
                    f"{'after' if shift > 0 else 'before'} it."
                )
                test, repair = "With it moved by one row", "Slice and shuffle both in the same way."
                yield self._found(target, np.arange(batch.size), reason, test, cure, repair)

    def _worst_rows(self) -> Iterator[SpikeCause]:
        """The rows that do harm when they are put into a usual batch."""
        batch, rows = self.batch, np.arange(self.batch.size)
        groups = np.array_split(rows, min(batch.size, _MOST_GROUPS))
        harms = self._harms(groups)
        if len(groups) < batch.size:
            rows = np.concatenate([groups[i] for i in _largest(harms / [*map(len, groups)], 0.05)])
            harms = self._harms(np.split(rows, len(rows)))
        pair = f"{names([batch.target])} does not go with {names([batch.data])} as it usually does"
        for share in 0.3, 0.1, 0.02:
            if not (worst := np.sort(rows[_largest(harms, share)])).size:
                return
            fault = (
                f"{'accounts' if len(worst) == 1 else 'account'} for it. Nothing in "
                f"{'it' if len(worst) == 1 else 'them'} is out of range"
                + ("." if batch.target is batch.data else f", but {pair}.")
            )
            repair = f"Look at {'those examples' if len(worst) > 1 else 'that example'}"
            repair += ". A label may be wrong, or the data may be of a kind not seen before."
            yield from self._without(batch.target, worst, fault, repair)

    def _harms(self, groups: Sequence[np.ndarray]) -> np.ndarray:
        base, harms = self.harm(self._usual), []
        for done, rows in enumerate(groups):
            report("Trying rows of the batch", done, len(groups))
            harms.append(self.harm(self._mixed(self._usual, self.batch.own, rows)) - base)
        return np.nan_to_num(np.array(harms), posinf=1e300)


def drifting_data(inquiry: Inquiry) -> Iterator[SpikeCause]:
    """The batches change little by little, so that the weights from before fail on them too."""
    step, onset, when = inquiry.step, inquiry.spike.step, inquiry.when
    earlier = inquiry.usual_steps(onset, _REFERENCES * 2)
    for batch in batches(inquiry, step):
        loss = step.loss(inquiry.state_at(earlier[-1]))
        if inquiry.spike.share(loss, inquiry.worst) < 0.75:
            return

        def as_before(step: OpenStep, _: Values, batch: Batch = batch) -> Values:
            other = inquiry.fed(earlier[step.number % len(earlier)])
            twins = filter(None, (inquiry.code.twin(tensor, step.code) for tensor in batch.own))
            pairs = ((twin, other.like(twin, step.code)) for twin in twins)
            return step.given({t: x for t, x in pairs if x is not None and x.shape == t.shape})

        if rerun := inquiry.cures(onset, as_before):
            columns = {
                t: (x.reshape(-1, 1), batch.past(t).reshape(-1, 1)) for t, x in batch.own.items()
            }
            odd = [t for t, (x, past) in columns.items() if _differ(x.astype(float), past)[0]]
            reason = (
                f"The data changes. The weights of {when(earlier[-1])} do badly on the batch of "
                f"{when(step.number)} too, with {loss:.3g}."
            )
            for tensor in odd[:1]:
                now, was = map(_range, columns[tensor])
                reason += f" There {names([tensor])} goes from {now}, where it went from {was}."
            test = f"With the batches from just before {when(onset)} fed over and over"
            test += f", {inquiry.outcome(rerun)}."
            tensor, repair = (odd or [batch.target])[0], "Shuffle the data, or normalise it."
            yield SpikeCause(
                "drift", onset, step.code, tensor, reason, test, repair, edited=rerun.curve
            )


def _largest(harms: np.ndarray, share: float) -> np.ndarray:
    """The positions of those that come near the few that make up most of the sum."""
    ordered = np.sort(harms.clip(0))[::-1]
    most = ordered[: np.searchsorted(ordered.cumsum(), 0.8 * ordered.sum()) + 1]
    return np.flatnonzero(harms > share * np.median(most))


def _copies(rows: np.ndarray) -> np.ndarray:
    """The rows that equal the most common one."""
    _, which, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    return np.flatnonzero(which.ravel() == counts.argmax())


def _differ(x: np.ndarray, past: np.ndarray) -> np.ndarray:
    """For each column, whether most of its numbers have another size or place than they had."""
    (low, centre, high), usual = (np.quantile(a, [0.2, 0.5, 0.8], axis=0) for a in (x, past))
    spread, usual_spread = high - low, usual[2] - usual[0]
    is_shifted = np.abs(centre - usual[1]) > 1.5 * usual_spread
    is_scaled = (spread > 2.5 * usual_spread) | (spread < usual_spread / 5)
    return (is_shifted | is_scaled) & (usual_spread > 0)


def _range(x: np.ndarray) -> str:
    return f"{x.min():.3g} to {x.max():.3g}"


def _are(rows: np.ndarray) -> str:
    return "is" if len(rows) == 1 else "are"
