"""Finding the spikes of a scalar curve, and the step from which it diverges.

A step is compared with the median of the steps just before it, in units of how far those strayed
from their own medians. So the noise of small batches, a warm-up and the sawtooth of epochs set the
scale, and are not spikes. A curve that is never negative is read on a logarithmic scale.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

FEWEST_STEPS = 8  # With a shorter past, nothing is known of the noise.
_LEVEL_WINDOW, _NOISE_WINDOW = 24, 128
_FAR = 3.5  # Times the noise, which is a 95th percentile. For normal noise it is 5.8 deviations.
# Noise has heavy tails, so the nearer a rise is, the more of the run's progress it must undo.
_SHARE_NEEDED = (1.5 * _FAR, 0.04), (_FAR, 0.25), (2.0, 0.5)
_SLOW_SHARE = 0.25
_FOLD = 1000.0  # To be multiplied by this matters, however low the loss was.
_FLOOR = 1e-9  # Of the curve's first values. Whatever happens below that is rounding.

SpikeKind = Literal["spike", "dip", "growth"]  # A sudden rise, a brief fall, or a slow rise.


@dataclasses.dataclass(frozen=True)
class Spike:
    """A stretch of steps in which a curve is far from its own past."""

    kind: SpikeKind
    step: int  # The first of the stretch.
    peak: int  # The step that is furthest out.
    last: int
    value: float  # At the peak.
    usual: float  # The curve's level before the stretch.
    limit: float  # How far from that it may stray by noise.
    floor: float | None = None  # Where its scale begins, if that is logarithmic.

    def share(self, value: float, whole: float) -> float:
        """How much of the way from `usual` to `whole` a value lies, on the curve's scale."""
        points = np.array([value, whole, self.usual])
        if self.floor and self.kind != "dip":
            points = np.log(np.maximum(points, self.floor))
        share = float((points[0] - points[2]) / (points[1] - points[2]))
        return abs(share) if self.kind == "dip" else share


def is_loss_name(name: str) -> bool:
    """Whether a number goes by a name such as `loss` or `val_losses`, unlike `loss_scale`."""
    return bool(re.search(r"(^|[/_])loss(es|_val|_value)?(_[0-9]+)?(:[0-9]+)?$", name))


def find_spikes(
    values: ArrayLike, steps: ArrayLike | None = None, *, is_loss: bool = True
) -> list[Spike]:
    """The spikes of a curve, in order. A healthy one has none. NaN and inf are passed over.

    `steps` numbers the values, from 0 by default. Only a loss can diverge: an accuracy or a norm
    may rise for good, so for those give `is_loss=False`.
    """
    values = np.asarray(values, np.float64)
    steps = np.arange(values.size) if steps is None else np.asarray(steps)
    if values.ndim != 1 or steps.shape != values.shape:
        raise ValueError(f"A curve has one value a step, not {values.shape} for {steps.shape}.")
    finite = np.isfinite(values)
    if finite.sum() <= FEWEST_STEPS:
        return []
    with np.errstate(all="ignore"):
        curve = _Baseline(values[finite], steps[finite])
        rises = curve.rises(is_loss)
        found = [*rises, *curve.dips(), *(curve.slow_rises(rises) if is_loss else ())]
    return sorted(found, key=lambda spike: spike.step)


def spike_at(values: np.ndarray, steps: np.ndarray, step: int) -> Spike | None:
    """One step as if it were a spike, however near its past it is. None if it has too little."""
    past = np.flatnonzero(np.isfinite(values) & (steps <= step))
    if len(past) <= FEWEST_STEPS or steps[past[-1]] != step:
        return None
    with np.errstate(all="ignore"):
        return _Baseline(values[past], steps[past]).stretch(
            "spike", range(len(past) - 1, len(past))
        )


class _Baseline:
    def __init__(self, values: np.ndarray, steps: np.ndarray) -> None:
        self.values, self.steps = values, steps
        self.start = float(np.median(values[:3]))
        self.floor = _FLOOR * self.start if values.min() >= 0 and self.start > 0 else None
        self.y = np.log(np.maximum(values, self.floor)) if self.floor else values
        self.level = _trailing_median(self.y)
        # Strays from the steps on both sides show the noise of a falling curve too.
        self.around = self.y - _centred_median(self.y, FEWEST_STEPS // 2)
        self.noise = _noise(self.y, np.maximum(self.y - self.level, self.around))

    def _value(self, y: float) -> float:
        return float(np.exp(y) if self.floor else y)

    def stretch(self, kind: SpikeKind, span: range, level: float | None = None) -> Spike:
        part = self.values[span.start : span.stop]
        peak = span.start + int(part.argmin() if kind == "dip" else part.argmax())
        first, top, last = (int(self.steps[i]) for i in (span.start, peak, span[-1]))
        level = self.level[span.start] if level is None else level
        value, usual = float(self.values[peak]), self._value(level)
        limit = self._value(level + _FAR * self.noise[max(span.start, FEWEST_STEPS)])
        if self.floor and usual < 2 * self.floor:
            limit = max(limit, 10 * self.floor)
            usual = float(
                np.median(self.values[max(span.start - _LEVEL_WINDOW, 0) : span.start + 1])
            )
        limit = (usual + value) / 2 if kind == "dip" else limit
        return Spike(kind, first, top, last, value, usual, limit, self.floor)

    def _matters(self, value: float, usual: float, share: float) -> bool:
        if self.floor and value > _FOLD * max(usual, self.floor):
            return True
        return value - usual > share * max(abs(self.start - usual), usual if self.floor else 0)

    def rises(self, is_loss: bool) -> list[Spike]:
        found, scores = [], (self.y - self.level) / self.noise
        # Three steps in a row that are each half as far out count as one that is far out.
        lasting = np.append(sliding_window_view(scores, 3).min(axis=1), [0, 0]) > _FAR / 2
        scores = np.where(lasting, np.maximum(scores, 1.01 * _FAR), scores)
        for span in _stretches(scores, _SHARE_NEEDED[-1][0]):
            climb = self.y[span[-1] : span[-1] + _NOISE_WINDOW]  # It may go on, as noise grows.
            tops = np.flatnonzero(climb[1:] <= climb[:-1])
            span = range(span.start, span.stop + int(tops[0] if tops.size else len(climb) - 1))
            spike, score = self.stretch("spike", span), scores[span.start : span.stop].max()
            if score < _FAR:  # It counts only if it also dwarfs every bump for a long time before.
                past = slice(max(span.start - 8 * _NOISE_WINDOW, 0), span.start)
                levels = np.exp(self.level[past]) if self.floor else self.level[past]
                bump = float((self.values[past] - levels).max())
                spike = dataclasses.replace(spike, limit=spike.usual + 3 * bump)
                if bump <= 0 or spike.value < spike.limit:
                    continue
            share = next(share for least, share in _SHARE_NEEDED if score > least)
            stands_out = (
                is_loss or self._comes_back(span, spike) or spike.value > 2 * spike.usual > 0
            )
            if stands_out and self._matters(spike.value, spike.usual, share):
                found.append(spike)
        return found

    def _comes_back(self, span: range, spike: Spike) -> bool:
        after = self.values[span.stop : span.stop + FEWEST_STEPS]
        gap = abs(spike.value - spike.usual)
        return after.size > 0 and abs(np.median(after) - spike.usual) < gap / 2

    def dips(self) -> list[Spike]:
        below, found = self.level - self.y, []
        for span in _stretches(below / _noise(self.y, below), _FAR):
            dip = self.stretch("dip", span)
            before = self.values[max(span.start - _LEVEL_WINDOW, 0) : span.start]
            # One easy example can have any loss, however small, so the logarithm is not enough.
            fall = dip.usual - dip.value
            is_far = fall > max(_FAR * (dip.usual - np.quantile(before, 0.1)), abs(dip.usual) / 2)
            is_brief = len(span) < FEWEST_STEPS and self._comes_back(span, dip)
            if (is_far or dip.value == 0) and is_brief and fall > abs(self.start) / _FOLD:
                found.append(dip)
        gaps = np.diff([dip.step for dip in found])
        is_each_epoch = gaps.size > 1 and not (gaps % gaps.min()).any()
        return [] if is_each_epoch else found

    def slow_rises(self, sudden: list[Spike]) -> Iterator[Spike]:
        """Where the level climbs far above the best so far, though no one step stands out."""
        half = min(_LEVEL_WINDOW, len(self.y) // 4) // 2
        smooth = _centred_median(self.y, half)
        smooth[:half], smooth[len(smooth) - half :] = smooth[half], smooth[-half - 1]
        best = np.minimum.accumulate(smooth)
        lows = np.flatnonzero(smooth == best)
        for low, stop in itertools.pairwise([*lows.tolist(), len(smooth)]):
            if stop - low < 2:
                continue
            height, noise = smooth[low:stop] - smooth[low], self.noise[max(low, FEWEST_STEPS)]
            is_far = height > 2 * noise
            tops = (low + i for i in np.flatnonzero(is_far).tolist())
            usual = self._value(smooth[low])
            far = next(
                (i for i in tops if self._matters(self._value(smooth[i]), usual, _SLOW_SHARE)), None
            )
            if far is None:
                continue
            first = low + int(np.flatnonzero(height[: far - low] <= noise)[-1]) + 1
            ends = np.flatnonzero(height[far - low :] <= noise)
            span = range(first, far + int(ends[0]) if ends.size else stop)
            if any(
                x.step <= self.steps[far] + half and x.last + _LEVEL_WINDOW >= self.steps[first]
                for x in sudden
            ):
                continue
            climb = height[first - low : span.stop - low]
            if np.argmax(climb > 0.75 * climb.max()) > _LEVEL_WINDOW // 2:
                yield self.stretch("growth", span, smooth[low])
            else:  # It is sudden, but the curve is too noisy for its first step to show that.
                first += int(
                    np.argmax(
                        self.y[first : span.stop] - smooth[low] > min(2 * noise, climb.max() / 2)
                    )
                )
                yield self.stretch(
                    "spike", range(first, min(span.stop, first + _LEVEL_WINDOW)), smooth[low]
                )


def _centred_median(y: np.ndarray, half: int) -> np.ndarray:
    windows = sliding_window_view(np.pad(y, half, "edge"), 2 * half + 1)
    chunks = (windows[start : start + (1 << 16)] for start in range(0, len(y), 1 << 16))
    return np.concatenate([np.median(chunk, axis=1) for chunk in chunks])


def _trailing_median(y: np.ndarray) -> np.ndarray:
    """For each step, the median of those just before it. Early on, it is of the later half."""
    level = np.empty_like(y)
    for i in range(min(2 * _LEVEL_WINDOW, len(y))):
        level[i] = np.median(y[i // 2 : max(i, 1)])
    later = _centred_median(y, _LEVEL_WINDOW // 2)[: -_LEVEL_WINDOW // 2 - 1]
    level[2 * _LEVEL_WINDOW :] = later[3 * _LEVEL_WINDOW // 2 - 1 :]
    return level


def _noise(y: np.ndarray, strays: np.ndarray) -> np.ndarray:
    """For each step, how far the steps before it strayed, at their 95th percentile."""
    noise, moves = np.full(len(y), np.inf), np.abs(np.diff(y, prepend=y[0]))
    start = FEWEST_STEPS
    while start < len(y):
        past = slice(max(start - _NOISE_WINDOW, 1), start)
        count = past.stop - past.start
        # A falling curve never strays upward, but its moves from step to step still show its noise.
        spread = max(np.sort(strays[past])[count * 19 // 20], 1.7 * np.median(moves[past]))
        stop = start + min(max(start // 8, 1), _LEVEL_WINDOW)
        noise[start:stop] = max(spread, 1e-12) * (1 + FEWEST_STEPS / count)  # Few steps say little.
        start = stop
    return noise


def _stretches(scores: np.ndarray, least: float) -> list[range]:
    """Each begins at a score that is far out, and ends when a few in a row are usual again."""
    found: list[range] = []
    high = np.flatnonzero(scores > 1)
    for part in np.split(high, np.flatnonzero(np.diff(high) > 3) + 1):
        if (far := part[scores[part] > least]).size:
            plain = far[scores[far] > _FAR]  # A bump of noise may come just before the spike.
            found.append(range(int([*plain, *far][0]), int(far[-1]) + 1))
    return found
