"""`Series`: the values of tensors across steps, as arrays and as a plot."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._display import Curve, Document, Mark, Plot, Row, Text, counted, picture_views, to_svg
from ..._values import as_real
from ...errors import UnknownNameError, UsageError
from ...replay import listed
from ._reductions import RANGE

MOST_LINES = 32  # Of one tensor. With more, only their lowest, mean and highest are drawn.


class Track(NamedTuple):
    """One tensor's values in the steps that have it."""

    steps: np.ndarray
    values: np.ndarray  # With a first axis for the steps, or one object a step if shapes vary.

    @classmethod
    def of(cls, by_step: Mapping[int, np.ndarray]) -> Track:
        steps = sorted(by_step)
        if len({x.shape for x in by_step.values()}) <= 1:
            return cls(np.array(steps, int), np.array([by_step[step] for step in steps]))
        values = np.empty(len(steps), object)
        for i, step in enumerate(steps):
            values[i] = by_step[step]
        return cls(np.array(steps, int), values)

    def columns(self, name: str, is_range: bool) -> Iterator[tuple[str, np.ndarray]]:
        """Each element's values, with a label."""
        for at in np.ndindex(self.values.shape[1:]):
            index, word = (at[:-1], f" {RANGE[at[-1]]}") if is_range else (at, "")
            yield name + str(list(index)) * bool(index) + word, self.values[:, *at]

    def lines(self, name: str, is_range: bool) -> Iterator[tuple[str, np.ndarray]]:
        if self.values.dtype != object and self.values[:1].size <= MOST_LINES:
            for label, values in self.columns(name, is_range):
                yield label, as_real(values) if np.iscomplexobj(values) else values
            return
        with warnings.catch_warnings(action="ignore"):
            rows = [as_real(x) if x.size else np.full(1, np.nan) for x in self.values]
            for word in RANGE:
                yield f"{name} {word}", np.array([getattr(np, word)(row) for row in rows])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Series:
    """Values across the steps of a run. `History.series` makes one. Shown, it is a plot.

    A pattern, a tree or a list of names gives one with several tensors, and `series[name]` is
    each of those.
    """

    name: str
    _tracks: Mapping[str, Track]
    _asked: np.ndarray  # The steps that were looked at.
    reduce: str = ""  # The name of the reduction.
    let_go: Sequence[range] = ()  # Steps that it lacks because history no longer has them.
    doubt: str | None = None  # How the replay behind it differed from the run, if it did.
    _is_group: bool = False
    _is_looped: bool = False  # It has one step, and its next axis is a loop's iterations.

    @property
    def names(self) -> list[str]:
        return list(self._tracks)

    @property
    def steps(self) -> np.ndarray:
        """The steps that have a value. One that lacks the tensor is left out."""
        return np.unique(np.concatenate([track.steps for track in self._tracks.values()]))

    @property
    def values(self) -> np.ndarray:
        """Its axes are the steps, the `names` if there are several, each loop, and the value's own.

        If the shape differs between steps, it is an array of arrays.
        """
        tracks = list(self._tracks.values())
        if not self._is_group:
            return tracks[0].values
        if len({(track.steps.tobytes(), track.values.shape) for track in tracks}) > 1:
            raise UsageError(
                "These tensors differ in their shapes or their steps, so they make no one array. "
                f"Take one, as in series[{self.names[0]!r}].values, or use series.to_pandas()."
            )
        return np.stack([track.values for track in tracks], axis=1)

    def __getitem__(self, name: str) -> Series:
        if not isinstance(name, str) or name not in self._tracks:
            raise UnknownNameError(
                f"This series has no tensor {name!r:.80}. `.names` lists them, such as "
                f"{self.names[0]!r}, and `.values` has the numbers."
            )
        tracks = {name: self._tracks[name]}
        return dataclasses.replace(self, name=name, _tracks=tracks, _is_group=False)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def to_pandas(self) -> Any:
        """Indexed by step: a `Series` for one number a step, else a `DataFrame` of all elements."""
        import pandas

        columns = {
            label: pandas.Series(values, pandas.Index(track.steps, name="step"), name=label)
            for name, track in self._tracks.items()
            for label, values in track.columns(name, self._is_range(track))
        }
        if self._is_group or self.values.ndim > 1:
            return pandas.DataFrame(columns)
        return columns[self.names[0]]

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draw it with matplotlib, and give the axes. `options` go to `Axes.plot`."""
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.gca()
        drawn = self.drawn()
        for label, steps, values, among in drawn.curves:
            among = steps if among is None else among
            gapped = np.full(len(among), np.nan)
            gapped[np.searchsorted(among, steps)] = values
            dots = {"marker": "."} if len(steps) < len(among) or len(steps) == 1 else {}
            ax.plot(among, gapped, **{"label": label, **dots, **options})
        for gone in self.let_go:
            ax.axvspan(gone[0], gone[-1], color="grey", alpha=0.2)
        ax.set(xlabel=drawn.axis, title=drawn.title)
        if len(drawn.curves) > 1:
            ax.legend(fontsize="small")
        return ax

    def _is_range(self, track: Track) -> bool:
        return self.reduce == "range" and track.values.dtype != object and track.values.ndim > 1

    def drawn(self, marks: Sequence[Mark] = (), **options: Any) -> Plot:
        if self._is_looped:
            tracks = {
                n: Track(np.arange(len(t.values[0])), t.values[0]) for n, t in self._tracks.items()
            }
            asked = max((track.steps for track in tracks.values()), key=len)
            turned = dataclasses.replace(self, _tracks=tracks, _asked=asked, _is_looped=False)
            return turned.drawn(marks, axis="iteration", **options)
        title = f"{self.reduce} of {self.name}" if self.reduce else self.name
        asked = self._asked
        curves = [
            Curve(label.strip(), track.steps, values, asked)
            for name, track in self._tracks.items()
            for label, values in track.lines(name * self._is_group, self._is_range(track))
        ]
        if len(curves) == 1:
            curves = [curves[0]._replace(label=self.name)]
        ends = [*asked[:1], *asked[-1:], *(x for gone in self.let_go for x in (gone[0], gone[-1]))]
        span = range(min(ends, default=0), max(ends, default=0) + 1)
        return Plot(title, curves, marks, self.let_go, **{"span": span, **options})

    def notes(self) -> list[Row]:
        rows = []
        if self.let_go:
            rows.append(Row(Text(f"Steps {listed(self.let_go)} were let go.", "dim")))
        if self.doubt:
            rows.append(Row(Text("These values are in doubt: ", "bad"), f"{self.doubt}."))
        return rows

    @property
    def document(self) -> Document:
        title = self.name + f", in {counted(len(self), 'step')}" * (not self._is_looped)
        return Document(title, [self.drawn(), *self.notes()], self)

    def __repr__(self) -> str:
        return str(self.document)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        plot = self.drawn()
        plot = dataclasses.replace(plot, title=plot.title + " (in doubt)" * bool(self.doubt))
        return {"text/plain": repr(self), **picture_views(to_svg([plot]), plot.title)}
