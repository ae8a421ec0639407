"""Curves over the steps of a run, as a small SVG or as a line of text.

A drawing holds only the points that can be seen: the lowest and the highest in each column of
pixels. So its size does not grow with the run, and no spike is lost.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from ._words import digits_to_tell_apart, distinct, printable

WIDTH = 640
_LEFT, _RIGHT, _LINE, _LETTER = 56, 14, 16, 6.4  # Pixels.
_LOG_RATIO = 100  # Positive values that span more than this get a logarithmic axis.
_BARS = "▁▂▃▄▅▆▇█"
_TEXT_COLUMNS = 60
# All of them can be read on white and on black, since a saved picture knows no theme.
_GREY, _RED, _AMBER = "#858585", "#f0304a", "#d98a00"
_COLORS = "#2b7de9", "#19a58b", "#b060d8", "#c98a1b", "#e0609a", "#7a9a1f"


class Curve(NamedTuple):
    """One line. Its `steps` rise, and a value may be NaN or infinite."""

    label: str
    steps: np.ndarray
    values: np.ndarray
    # The steps that were looked at, if it lacks some of them. It is not drawn across those.
    among: np.ndarray | None = None


class Mark(NamedTuple):
    """A step that is pointed out, such as that of a spike."""

    step: int
    label: str


@dataclasses.dataclass(frozen=True, eq=False)
class Plot:
    """Curves on one pair of axes. It can be a block of a `Document`. NaN and inf show in red."""

    title: str
    curves: Sequence[Curve]
    marks: Sequence[Mark] = ()
    let_go: Sequence[range] = ()  # Steps that can no longer be opened.
    span: range | None = None  # The steps in view. By default, all that the curves have.
    axis: str = "step"
    height: int = 120  # Of the area inside the axes.

    @property
    def shown(self) -> range:
        if self.span:
            return self.span
        ends = [int(step) for c in self.curves for step in (*c.steps[:1], *c.steps[-1:])]
        return range(min(ends, default=0), max(ends, default=0) + 1)

    def in_view(self) -> list[Curve]:
        curves = []
        for curve in self.curves:
            steps, values = np.asarray(curve.steps), np.asarray(curve.values, np.float64)
            part = slice(*np.searchsorted(steps, (self.shown.start, self.shown.stop)))
            curves.append(curve._replace(steps=steps[part], values=values[part]))
        return curves

    def lines(self) -> list[str]:
        """As text: for each curve a row of bars, in which `!` stands for NaN or inf."""
        span, curves = self.shown, self.in_view()
        scale, count = _Scale.of(curves), min(len(span), _TEXT_COLUMNS)
        rows = [f"{self.title}, {self.axis}s {span[0]:,} to {span[-1]:,}"]
        pad = max((len(curve.label) for curve in curves), default=0) * (len(curves) > 1)
        for label, steps, values, _ in curves:
            columns, finite = (steps - span.start) * count // len(span), np.isfinite(values)
            levels = np.zeros(count, int)
            heights = 1 + np.rint(scale.share(values[finite]) * (len(_BARS) - 1)).astype(int)
            np.maximum.at(levels, columns[finite], heights)
            levels[columns[~finite]] = -1
            bars = "".join(f" {_BARS}!"[level] for level in levels)
            words = f"last {values[-1]:.4g}" if values.size else "no values"
            if finite.any():
                ends = [values[finite].min(), values[finite].max()]
                last = f"{values[-1]:.{digits_to_tell_apart(ends, 4)}g}"
                words = "last {}, from {} to {}".format(last, *distinct(ends, 4))
            rows.append(f"  {(label + '  ').ljust(pad + 2) * bool(pad)}{bars}  {words}")
        rows += [f"  {self.axis} {mark.step:,}: {mark.label}" for mark in self.marks]
        return list(map(printable, rows))


class _Scale(NamedTuple):
    low: float
    high: float
    is_log: bool

    @classmethod
    def of(cls, curves: Sequence[Curve]) -> _Scale:
        values = np.concatenate([np.zeros(0), *(c.values[np.isfinite(c.values)] for c in curves)])
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        return cls(low, high, 0 < low < high / _LOG_RATIO)

    def share(self, values: np.ndarray) -> np.ndarray:
        """How far up each value lies, from 0 to 1."""
        warp = np.log if self.is_log else lambda x: np.divide(x, 2)  # Halves cannot overflow.
        low, high = warp(self.low), warp(self.high)
        return (warp(values) - low) / (high - low) if high > low else np.full(len(values), 0.5)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        if self.is_log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            found = [10.0**power for power in powers[:: -(-len(powers) // most)]]
        else:
            found = _round_numbers(self.low, self.high, most)
        found = found if len(found) > 1 else sorted({self.low, self.high})
        return list(zip(found, distinct(found, 3)))


def _round_numbers(low: float, high: float, most: int, least_gap: float = 0.0) -> list[float]:
    if not (rough := max(high / most - low / most, least_gap)) > max(1e-300, abs(high) * 1e-15):
        return []
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [i * gap for i in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def visible_points(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The positions of the two ends, and of the lowest and the highest value in each column."""
    order = np.lexsort((values, columns))
    edges = np.flatnonzero(np.diff(columns)) + 1
    picked = order[np.concatenate([[0, -1], edges, edges - 1])]
    return np.unique(np.concatenate([[0, len(values) - 1], picked]))


def to_svg(plots: Sequence[Plot], width: int = WIDTH) -> str:
    """One picture, with each plot below the one before."""
    parts, top = [], 0
    for plot in plots:
        panel = _Panel(plot, width)
        parts.append(f'<g transform="translate(0 {top})">{panel.markup()}</g>')
        top += panel.height
    label = _safe("; ".join(plot.title for plot in plots))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="tk-curves" role="img" aria-label="{label}"'
        f' width="{width}" height="{top}" viewBox="0 0 {width} {top}" fill="{_GREY}"'
        f' font-family="sans-serif" font-size="11">{"".join(parts)}</svg>'
    )


def _safe(text: str) -> str:
    return escape(printable(text))


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{_safe(words)}</text>'


class _Panel:
    """One plot's markup. The page finds the step under the pointer by `data-steps`."""

    def __init__(self, plot: Plot, width: int) -> None:
        self.plot, self.span, self.curves = plot, plot.shown, plot.in_view()
        self.scale, self.right = _Scale.of(self.curves), width - _RIGHT
        self.top = _LINE + 6
        self.bottom = self.top + plot.height
        self.legend = list(self._legend()) if len(self.curves) > 1 else []
        self.height = (self.legend[-1][1] if self.legend else self.bottom + _LINE) + 6

    def x(self, steps: np.ndarray | float) -> np.ndarray:
        count = len(self.span) - 1
        offsets = np.asarray(steps) - self.span.start
        return _LEFT + (offsets / count if count else offsets + 0.5) * (self.right - _LEFT)

    def y(self, values: np.ndarray) -> np.ndarray:
        return self.bottom - 3 - self.scale.share(values) * (self.plot.height - 6)

    def markup(self) -> str:
        title = self.plot.title + " (log scale)" * self.scale.is_log
        area = (
            f'<rect class="tk-area" data-axis="{_safe(self.plot.axis)}" '
            f'data-steps="{self.span[0]} {self.span[-1]}" x="{_LEFT}" y="{self.top}" '
            f'width="{self.right - _LEFT}" height="{self.plot.height}" fill="{_GREY}" '
            'fill-opacity=".06"/>'
        )
        parts = [_text(_LEFT, _LINE - 2, title, 'font-weight="600" font-size="12"'), area]
        parts += [*self._axes(), *self._let_go()]
        for i, curve in enumerate(self.curves):
            parts += self._curve(curve, self._color(i))
        for (x, y), (i, curve) in zip(self.legend, enumerate(self.curves)):
            parts.append(_text(x, y, f"● {curve.label}", f'fill="{self._color(i)}"'))
        return "".join([*parts, *self._marks()])

    def _color(self, i: int) -> str:
        """Many curves are usually layers, so theirs run in order from blue to orange."""
        if len(self.curves) <= len(_COLORS):
            return _COLORS[i]
        return f"hsl({260 - 235 * i / (len(self.curves) - 1):.0f},65%,48%)"

    def _legend(self) -> Iterator[tuple[int, int]]:
        x, y = _LEFT, self.bottom + 2 * _LINE
        for curve in self.curves:
            size = int(_LETTER * (len(curve.label) + 3))
            if x > _LEFT and x + size > self.right:
                x, y = _LEFT, y + _LINE
            yield x, y
            x += size

    def _axes(self) -> Iterator[str]:
        has_values = any(np.isfinite(curve.values).any() for curve in self.curves)
        for value, words in self.scale.ticks(max(self.plot.height // 25, 2)) * has_values:
            y = self.y(np.array([value]))[0]
            yield f'<path d="M{_LEFT} {y:.1f}H{self.right}" stroke="{_GREY}" opacity=".2"/>'
            yield _text(_LEFT - 5, y + 4, words, 'text-anchor="end"')
        y, most = self.bottom + _LINE - 3, max((self.right - _LEFT) // 70, 1)
        yield _text(_LEFT - 12, y, self.plot.axis[:4], 'text-anchor="end"')
        for step in _round_numbers(self.span[0], self.span[-1], most, 1):
            x = float(self.x(step))
            side = "end" if x > self.right - _RIGHT else "middle"
            yield _text(x, y, f"{step:,.0f}", f'text-anchor="{side}"')

    def _band(self, first: float, last: float, color: str, attributes: str, words: str) -> str:
        left, right = np.clip(self.x(np.array([first - 0.5, last + 0.5])), _LEFT, self.right)
        return (
            f'<rect {attributes} x="{left:.1f}" y="{self.top}" width="{max(right - left, 2):.1f}" '
            f'height="{self.plot.height}" fill="{color}" fill-opacity=".25">'
            f"<title>{_safe(words)}</title></rect>"
        )

    def _let_go(self) -> Iterator[str]:
        for gone in self.plot.let_go:
            first, last = max(gone[0], self.span[0]), min(gone[-1], self.span[-1])
            if first <= last:
                words = f"Steps {gone[0]:,} to {gone[-1]:,} were let go"
                yield self._band(first, last, _GREY, 'class="tk-let-go"', words)
                if self.x(last) - self.x(first) > 40:
                    yield _text(float(self.x(first)) + 4, self.bottom - 4, "let go")

    def _curve(self, curve: Curve, color: str) -> Iterator[str]:
        if not (kept := np.flatnonzero(np.isfinite(curve.values))).size:
            return
        x, y = self.x(curve.steps[kept]), self.y(curve.values[kept])
        order = kept if curve.among is None else np.searchsorted(curve.among, curve.steps[kept])
        pieces = np.cumsum(np.append(0, (np.diff(order) > 1) & (np.diff(x) > 2)))
        picked = visible_points(x.astype(int) + pieces, -y)
        lines, dots = list[str](), list[str]()
        for _, group in itertools.groupby(picked, pieces.__getitem__):
            points = [f"{x[i]:.1f} {y[i]:.1f}" for i in group]
            (lines if len(points) > 1 else dots).append(f"M{' '.join(points)}")
        for path, width in ("".join(lines), 1.3), ("".join(f"{dot}h0" for dot in dots), 5):
            if path:
                yield (
                    f'<path class="tk-curve" d="{path}" fill="none" stroke="{color}" '
                    f'stroke-width="{width}" stroke-linecap="round" stroke-linejoin="round">'
                    f"<title>{_safe(curve.label)}</title></path>"
                )

    def _marks(self) -> Iterator[str]:
        bad = [curve.steps[~np.isfinite(curve.values)] for curve in self.curves]
        steps = np.unique(np.concatenate([np.zeros(0, int), *bad]))
        marks = [(mark, _AMBER) for mark in self.plot.marks if mark.step in self.span]
        if steps.size:
            apart = (np.diff(steps) > 1) & (np.diff(self.x(steps)) > 2)
            for group in np.split(steps, np.flatnonzero(apart) + 1):
                attributes = f'class="tk-not-finite" data-first="{group[0]}"'
                words = f"NaN or inf from {self.plot.axis} {group[0]:,}"
                yield self._band(group[0], group[-1], _RED, attributes, words)
            marks.append((Mark(int(steps[0]), "NaN or inf"), _RED))
        for mark, color in marks:
            x, words = float(self.x(mark.step)), f"{self.plot.axis} {mark.step:,}: {mark.label}"
            yield (
                f'<g class="tk-flag" data-step="{mark.step}"><title>{_safe(words)}</title>'
                f'<path d="M{x:.1f} {self.top}V{self.bottom}" stroke="{color}" opacity=".45" '
                f'stroke-dasharray="2 3"/><path d="M{x:.1f} {self.top + 1}l-5-8h10z" '
                f'fill="{color}"/></g>'
            )
