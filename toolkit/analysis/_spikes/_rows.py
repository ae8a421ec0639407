"""Which rows of a batch are at fault, and what is wrong with them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._display import Curve, listing, plural
from ..._progress import report
from ...graph import Tensor, is_float
from ._batch import Arrays, Batch, columns_differ, range_text
from ._cause import SpikeCause, names, times
from ._code import Values
from ._inquiry import Inquiry

_MOST_GROUPS = 64  # A larger batch is tried in groups of rows first.


class Cure(NamedTuple):
    words: str  # What became of the loss.
    curve: Curve | None = None


def search_batch(
    inquiry: Inquiry,
    batch: Batch,
    test: Callable[[Values], Cure | None],
    harm: Callable[[Values], float],
) -> Iterator[SpikeCause]:
    """What is wrong with a batch, if an earlier one in its place cures the spike.

    Both functions take what the step is given after an edit. `test` says if that is a cure, and
    `harm` is a cheaper measure by which to compare edits.
    """
    search = _BatchSearch(
        inquiry, batch, lambda x: test(batch.given(x)), lambda x: harm(batch.given(x))
    )
    return search.causes()


class _BatchSearch:
    def __init__(
        self,
        inquiry: Inquiry,
        batch: Batch,
        test: Callable[[Arrays], Cure | None],
        harm: Callable[[Arrays], float],
    ) -> None:
        self.batch, self.test, self.harm = batch, test, harm
        # Rows are taken from a typical one of the latest batches.
        by_harm = sorted(list(batch.others)[-3:], key=lambda n: harm(batch.usual(n)))
        number = by_harm[len(by_harm) // 2]
        self._usual = batch.usual(number)
        self._when, self._other = inquiry.when(batch.step.number), inquiry.when(number)

    def causes(self) -> Iterator[SpikeCause]:
        """Those that an edit confirms, the most specific first."""
        if not (cure := self.test(self._usual)):
            return
        for search in self._odd_rows, self._scale, self._outliers, self._shifted, self._worst_rows:
            yield from search()
        reason = f"The batch of {self._when} is at fault. No few rows were found to account for it."
        test = f"With the batch of {self._other} in its place"
        yield self._found(self.batch.data, np.arange(self.batch.size), reason, test, cure, "")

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

    def _without(
        self, tensor: Tensor, rows: np.ndarray, fault: str, repair: str, at: Sequence[int] = ()
    ) -> Iterator[SpikeCause]:
        """The explanation by some rows, if it holds. `fault` follows their numbers."""
        if cure := self.test(_mixed(self.batch.own, self._usual, rows)):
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
            odd = np.flatnonzero(columns_differ(x, past)) if len(x) > 3 else np.zeros(0, int)
            if 0 < len(odd) <= width / 2:
                yield from self._rescaled(tensor, x, past, [[int(j)] for j in odd])
            if len(odd) > width / 2 or columns_differ(x.reshape(-1, 1), past.reshape(-1, 1))[0]:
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
            has_ratio = not shifts and max(ratios) < 1.5 * min(ratios)
            how = f"about {times(ratios[0])} the usual size" if has_ratio else "out of range"
            reason = (
                f"{what} {'is' if len(groups) == 1 else 'are'} {how} in the batch of {self._when}: "
                f"from {range_text(now)}, where the batches before went from {range_text(was)}."
            )
            test = f"With that {'shifted and ' * shifts}scaled back"
            repair = "Look for data in other units, or for a normalisation that was skipped."
            worst = np.zeros(x.shape)
            worst[:, features] = np.abs(now)
            at = tuple(map(int, np.unravel_index(worst.argmax(), self.batch.own[tensor].shape)))
            found = self._found(tensor, np.arange(self.batch.size), reason, test, cure, repair, at)
            yield dataclasses.replace(found, kind="scale")

    def _excess(self, tensor: Tensor) -> np.ndarray:
        """How far each element lies from its feature's usual values, or 0 if that is not far."""
        x, past = self.batch.own[tensor].astype(np.float64), self.batch.past(tensor)
        axes = tuple(range(max(x.ndim - 1, 1)))
        centre = np.median(past, axes)
        reach = np.abs(past - centre).max(axes)
        reach = np.where(reach > 0, reach, np.abs(past - centre).max())
        return np.where(np.abs(x - centre) > 3 * reach, np.abs(x - centre), 0)

    def _outliers(self) -> Iterator[SpikeCause]:
        """Rows that hold numbers far outside the range of the batches before."""
        for tensor, x in self.batch.own.items():
            far, past = self._excess(tensor), self.batch.past(tensor)
            if not (rows := np.flatnonzero(far.reshape(len(x), -1).any(axis=1))).size:
                continue
            what, verb = names([tensor]), "reaches"
            features = np.flatnonzero(far.reshape(-1, x.shape[-1]).any(axis=0))
            if x.ndim > 1 and len(features) <= x.shape[-1] / 2:
                what = f"{plural(len(features), 'feature')} {listing(features, 8)} of {what}"
                past, verb = past[..., features], "reach" if len(features) > 1 else verb
            at = tuple(map(int, np.unravel_index(far.argmax(), x.shape)))
            fault = (
                f"{_are(rows)} far out of range: {what} {verb} {float(x[at]):.4g} there, where "
                f"the batches before went from {range_text(past)}."
            )
            repair = "Look for other units, or for a number that stands for a missing value."
            yield from self._without(tensor, rows, fault, repair, at)

    def _shifted(self) -> Iterator[SpikeCause]:
        """Targets that belong to the row before or after."""
        batch = self.batch
        for target, shift in itertools.product(batch.targets if batch.size > 3 else (), (1, -1)):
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
        for share in 0.3, 0.1, 0.02:
            if not (worst := np.sort(rows[_largest(harms, share)])).size:
                return
            is_one, tensor = len(worst) == 1, self._target(worst)
            fault = f"{'accounts' if is_one else 'account'} for it."
            if odd := [t for t in batch.own if self._excess(t)[worst].any()]:
                fault += f" Some values of {names(odd)} are far out of range there."
            else:
                fault += f" Nothing in {'it' if is_one else 'them'} is out of range"
                pair = f"{names([tensor])} does not go with {names([batch.data])}"
                fault += "." if tensor is batch.data else f", but {pair} as it usually does."
            repair = f"Look at {'that example' if is_one else 'those examples'}"
            repair += ". A label may be wrong, or the data may be of a kind not seen before."
            yield from self._without(tensor, worst, fault, repair)

    def _target(self, rows: np.ndarray) -> Tensor:
        """The array that does most harm if these rows keep it. So labels come before weights."""
        batch, mended = self.batch, _mixed(self.batch.own, self._usual, rows)
        if len(batch.targets) < 2:
            return [*batch.targets, batch.data][0]
        return max(batch.targets, key=lambda t: self.harm(mended | {t: batch.own[t]}))

    def _harms(self, groups: Sequence[np.ndarray]) -> np.ndarray:
        base, harms = self.harm(self._usual), []
        for done, rows in enumerate(groups):
            report("Trying rows of the batch", done, len(groups))
            harms.append(self.harm(_mixed(self._usual, self.batch.own, rows)) - base)
        return np.nan_to_num(np.array(harms), posinf=1e300)


def _mixed(base: Arrays, other: Arrays, rows: np.ndarray) -> Arrays:
    """`base`, with some rows taken from `other`."""
    mixed = {tensor: x.copy() for tensor, x in base.items()}
    for tensor, x in mixed.items():
        x[rows] = other[tensor][rows]
    return mixed


def _largest(harms: np.ndarray, share: float) -> np.ndarray:
    """The positions of those that come near the few that make up most of the sum."""
    ordered = np.sort(harms.clip(0))[::-1]
    most = ordered[: np.searchsorted(ordered.cumsum(), 0.8 * ordered.sum()) + 1]
    return np.flatnonzero(harms > share * np.median(most))


def _copies(rows: np.ndarray) -> np.ndarray:
    """The rows that equal the most common one."""
    _, which, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    return np.flatnonzero(which.ravel() == counts.argmax())


def _are(rows: np.ndarray) -> str:
    return "is" if len(rows) == 1 else "are"
