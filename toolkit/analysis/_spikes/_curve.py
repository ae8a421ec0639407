"""Finding the spikes of a scalar curve, and the step from which it diverges.

A step is compared with the median of the steps just before it, in units of how far those strayed
from their own medians. So the noise of small batches, a warm-up and the sawtooth of epochs set the
scale, and are not spikes. A curve that is never negative is read on a logarithmic scale.
"""

from __future__ import annotations

import dataclasses
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

FEWEST_STEPS = 8  # With a shorter past, nothing is known of the noise.
_LEVEL_WINDOW, _NOISE_WINDOW = 24, 128
_FAR = 3.5  # Times the noise, which is a 95th percentile. For normal noise it is 5.8 deviations.
# A rise matters if it undoes this share of the run's progress, or multiplies the loss by `_FOLD`.
_SPIKE_SHARE, _GROWTH_SHARE, _FOLD = 0.04, 0.25, 1000.0
_ROUNDING = 1e-6  # Of the curve's first values. Anything smaller is lost in float32.


@dataclasses.dataclass(frozen=True)
class Spike:
    """A stretch of steps in which a curve is far from its own past."""

    # A "spike" is a sudden rise, a "dip" a brief fall, and "growth" a slow rise.
    kind: Literal["spike", "dip", "growth"]
    step: int  # The first of the stretch.
    peak: int  # The step that is furthest out.
    last: int
    value: float  # At the peak.
    usual: float  # The curve's level before the stretch.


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
        found = curve.rises(is_loss) + curve.dips()
        growth = curve.growth() if is_loss else None
    if growth:
        sudden = [x for x in found if x.kind == "spike" and growth.step <= x.last]
        if not sudden or curve.has_grown_by(sudden[0].step, growth):
            found.append(growth)
    return sorted(found, key=lambda spike: spike.step)


class _Baseline:
    def __init__(self, values: np.ndarray, steps: np.ndarray) -> None:
        self.values, self.steps = values, steps
        self.start = float(np.median(values[:3]))
        self.is_log = bool(values.min() >= 0 and np.median(values[:FEWEST_STEPS]) > 0)
        self.y = np.log(np.maximum(values, 1e-38)) if self.is_log else values
        self.level = _trailing_median(self.y)
        self.usual = np.exp(self.level) if self.is_log else self.level
        self.noise = _noise(self.y, self.y - self.level)

    def _spike(self, kind: Literal["spike", "dip", "growth"], span: range, usual: float) -> Spike:
        part = self.values[span.start : span.stop]
        peak = span.start + int(part.argmin() if kind == "dip" else part.argmax())
        first, top, last = (int(self.steps[i]) for i in (span.start, peak, span[-1]))
        return Spike(kind, first, top, last, float(self.values[peak]), float(usual))

    def _matters(self, value: float, usual: float, share: float) -> bool:
        rise = value - usual
        if self.is_log and value > _FOLD * usual:
            return rise > _ROUNDING * self.start
        return rise > share * max(abs(self.start - usual), abs(usual) * self.is_log, 1e-30)

    def rises(self, is_loss: bool) -> list[Spike]:
        found = []
        for span in _stretches((self.y - self.level) / self.noise):
            spike = self._spike("spike", span, self.usual[span.start])
            if self._matters(spike.value, spike.usual, _SPIKE_SHARE) and (
                is_loss or self._comes_back(span, spike) or spike.value > 2 * abs(spike.usual)
            ):
                found.append(spike)
        return found

    def _comes_back(self, span: range, spike: Spike) -> bool:
        after = self.values[span.stop : span.stop + FEWEST_STEPS]
        gap = abs(spike.value - spike.usual)
        return after.size > 0 and abs(np.median(after) - spike.usual) < gap / 2

    def dips(self) -> list[Spike]:
        below = self.level - self.y
        found = []
        for span in _stretches(below / _noise(self.y, below)):
            dip = self._spike("dip", span, self.usual[span.start])
            before = self.values[max(span.start - _LEVEL_WINDOW, 0) : span.start]
            # One easy example can have any loss, however small, so the logarithm is not enough.
            is_far = dip.usual - dip.value > _FAR * (dip.usual - np.quantile(before, 0.1))
            is_clear = (is_far and dip.value < dip.usual - abs(dip.usual) / 2) or dip.value == 0
            is_sudden = len(span) < FEWEST_STEPS and self._comes_back(span, dip)
            if is_clear and is_sudden and self._matters(dip.usual, dip.value, _ROUNDING):
                found += [dip] * bool(dip.usual - dip.value > _ROUNDING**0.5 * abs(self.start))
        gaps = np.diff([dip.step for dip in found])
        is_each_epoch = gaps.size > 1 and not (gaps % gaps.min()).any()
        return [] if is_each_epoch else found

    def growth(self) -> Spike | None:
        """The rise from the curve's best level to where it ends, if that is far above it."""
        # Each is the level of the steps around one step, where `self.level` is of those before it.
        half = min(_LEVEL_WINDOW, len(self.y) // 4) // 2
        smooth = np.median(sliding_window_view(self.y, 2 * half + 1), axis=1)
        best = int(smooth.argmin())
        noise = self.noise[min(max(best + half, FEWEST_STEPS), len(self.y) - 1)]
        low, high = (np.exp(x) if self.is_log else x for x in (smooth[best], smooth[-1]))
        if smooth[-1] - smooth[best] <= 2 * noise or not self._matters(high, low, _GROWTH_SHARE):
            return None
        first = half + int(np.flatnonzero(smooth <= smooth[best] + noise)[-1]) + 1
        return self._spike("growth", range(first, len(self.y)), low)

    def has_grown_by(self, step: int, growth: Spike) -> bool:
        """Whether the slow rise was plain before a sudden one at `step`."""
        before = self.usual[np.searchsorted(self.steps, step)]
        is_earlier = growth.step < step - FEWEST_STEPS
        return is_earlier and self._matters(before, growth.usual, _GROWTH_SHARE)


def _trailing_median(y: np.ndarray) -> np.ndarray:
    """For each step, the median of those just before it. Early on, it is of the later half."""
    level = np.empty_like(y)
    for i in range(min(2 * _LEVEL_WINDOW, len(y))):
        level[i] = np.median(y[i // 2 : max(i, 1)])
    for start in range(2 * _LEVEL_WINDOW, len(y), 1 << 16):
        part = y[start - _LEVEL_WINDOW : min(start + (1 << 16), len(y)) - 1]
        medians = np.median(sliding_window_view(part, _LEVEL_WINDOW), axis=1)
        level[start : start + len(medians)] = medians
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


def _stretches(scores: np.ndarray) -> list[range]:
    """Each begins at a score that is far out, and ends when a few in a row are usual again."""
    found: list[range] = []
    high = np.flatnonzero(scores > 1)
    for part in np.split(high, np.flatnonzero(np.diff(high) > 3) + 1):
        if (far := part[scores[part] > _FAR]).size:
            found.append(range(int(far[0]), int(far[-1]) + 1))
    return found
