"""`Across`: the series and the curves of one run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import jax
import numpy as np

from ... import runtime
from ..._cache import Cache
from ..._display import Document, Mark, counted, size_text
from ..._progress import preview
from ...analysis import counterparts
from ...errors import NoHistoryError, UsageError
from ...graph import Graph, Loop, Tensor
from ...replay import DEFAULT_BUDGET, Recording, Replay, RunSettings, listed, ranges_of
from ._curves import RunCurve, is_loss, logged_numbers, marks_of
from ._finding import Finder, Name, Sought, find_each, listed_names
from ._one_step import series_within, stacked_curves
from ._reading import Reading, Values, on_host
from ._reductions import Reduction
from ._series import Series, Track

_ALWAYS_FITS = 1 << 20  # Bytes, however small the budget of history is.
_KEPT_BYTES = 16 << 20
_STEP_BYTES = 200  # What Python needs to keep one step's value, however small.

Steps = int | slice | Iterable[int] | None


class Across:
    """It keeps the graphs of the run's steps, its curves, and the latest small series."""

    def __init__(
        self, timeline: runtime.RunSteps, reader: runtime.StepReader | None = None
    ) -> None:
        self.timeline, self.reader = timeline, reader or runtime.StepReader(timeline.run)
        self.finder = Finder(timeline, self.reader)
        self._latest = Cache[Hashable, tuple[Values, str | None]](_KEPT_BYTES)

    @functools.cached_property
    def _numbers(self) -> list[Sought]:
        return logged_numbers(self.timeline, self.reader, self.finder)

    @functools.cached_property
    def curves(self) -> dict[str, RunCurve]:
        """The numbers that the steps gave. A line that ran several times in one gives its mean.

        With only one step, they are those that a `scan` stacked, across its iterations.
        """
        if len(self.timeline) == 1:
            return dict(stacked_curves(self.timeline.recording(0)))
        curves, every = {}, self.chosen(None)
        for found in self._numbers:
            by_step = self._logged(found, Reduction())
            if self._has_turns(found):
                by_step = self._read([found], Reduction(), sorted(by_step))[0][found.name]
                by_step = {step: turns.mean() for step, turns in by_step.items()}
            if len(by_step) > 1:
                asked = np.array(sorted(by_step)) if found.part.line else every
                series = Series(found.name, {found.name: Track.of(by_step)}, asked)
                curves[found.name] = RunCurve.of(series, is_loss(found))
        return curves

    def let_go(self) -> list[range]:
        edges = [x for span in self.timeline.ranges() for x in (span.start, span.stop)]
        edges = [0, *edges, len(self.timeline)]
        return [range(a, b) for a, b in zip(edges[::2], edges[1::2]) if a < b]

    def find(
        self, names: Name | Sequence[Name], recording: Recording | None = None
    ) -> tuple[list[Sought], bool]:
        """The tensors that names or patterns mean, and whether they may mean several."""
        found, is_group = dict[str, Sought](), isinstance(names, list | tuple)
        for name in listed_names(names):
            logged = [] if recording else [x for x in self._numbers if x.name == name]
            own, is_pattern = (logged, False) if logged else self.finder.find(name, recording)
            found, is_group = found | {x.name: x for x in own}, is_group or is_pattern
        return list(found.values()), is_group

    def named(self, names: Name | Sequence[Name], reduce: Reduction, steps: Steps) -> Series:
        title = ", ".join(x if isinstance(x, str) else x.pattern for x in listed_names(names))
        if len(self.timeline) > 1:
            return self.series(title, *self.find(names), reduce, steps)
        recording = self.timeline.recording(int(self.chosen(steps)[0]))
        graph = recording.graph
        replay = Replay(graph.body, graph.arguments or ())
        series = series_within(graph, replay, title, find_each(graph, names), reduce)
        return dataclasses.replace(series, doubt=recording.doubt)

    def chosen(self, steps: Steps) -> np.ndarray:
        """The numbers of some steps, in order. A negative one counts from the end."""
        count = len(self.timeline)
        if steps is None or isinstance(steps, slice):
            try:
                found = np.sort(np.arange(count)[steps or slice(None)])
            except (TypeError, ValueError) as error:
                raise UsageError(f"{steps!r:.60} picks no steps: {error}.") from None
        else:
            found = np.array(sorted(set(self._numbers_of(steps))), int)
        if not found.size:
            raise UsageError(f"`steps` picks none of the run's {counted(count, 'step')}.")
        return found

    def _numbers_of(self, steps: object) -> Iterator[int]:
        if isinstance(steps, jax.Array | np.ndarray):
            steps = np.ravel(steps)
        for step in steps if isinstance(steps, Iterable) and type(steps) is not str else [steps]:
            if not 0 <= (number := self.timeline.number(step)) < len(self.timeline):
                self.timeline.require(number)
            yield number

    def marks(self, found: Sought, series: Series) -> list[Mark]:
        """The spikes of a series of numbers, if it has all the steps that it spans."""
        steps = series.steps
        is_curve = series.values.ndim == 1 and steps.size and steps[-1] - steps[0] < steps.size
        return marks_of(RunCurve.of(series, is_loss(found)).spikes) if is_curve else []

    def series(
        self, title: str, found: Sequence[Sought], is_group: bool, reduce: Reduction, steps: Steps
    ) -> Series:
        asked, kept = self.chosen(steps), self.timeline.steps()
        with self._settings(found):
            self._check_size(found, reduce, int(np.isin(asked, kept).sum()))
            logged = {x.name: self._logged(x, reduce) for x in found}
        wanted, needs = set(asked.tolist()), dict[str, set[int]]()
        for x in found:
            own = logged[x.name] = {s: value for s, value in logged[x.name].items() if s in wanted}
            if self._has_turns(x):  # The log says in which steps to look for them all.
                needs[x.name], logged[x.name] = set(own) or wanted, {}
            else:
                needs[x.name] = set() if x.part.line and own else wanted.difference(own)
        needed = set[int]().union(*needs.values())
        let_go = ranges_of(sorted(needed.difference(kept)))

        def assembled(values: Values, seen: np.ndarray, doubt: str | None) -> Series:
            tracks = {name: Track.of(own | values.get(name, {})) for name, own in logged.items()}
            return Series(title, tracks, seen, reduce.name, let_go, doubt, is_group)

        def coarse(reading: Reading) -> Document:
            seen = np.array(sorted(set[int]().union(*logged.values(), *reading.values.values())))
            plot = assembled(reading.values, seen, None).drawn(span=range(asked[0], asked[-1] + 1))
            return Document(
                f"So far, {len(reading.done):,} of {counted(len(needed), 'step')}", [plot]
            )

        replayed = [x for x in found if needs[x.name]]
        values, doubt = self._read(replayed, reduce, sorted(needed.intersection(kept)), coarse)
        series = assembled(values, asked, doubt)
        if not len(series) and let_go:
            raise NoHistoryError(
                f"Steps {listed(let_go)} were let go, to stay within budget. The steps kept are "
                f"{listed(self.timeline.ranges())}."
            )
        return series

    def _settings(self, found: Sequence[Sought]) -> contextlib.AbstractContextManager[object]:
        return RunSettings(found[0].graph.body, (), ()).replaying()

    def _read(
        self,
        found: Sequence[Sought],
        reduce: Reduction,
        steps: Sequence[int],
        coarse: Callable[[Reading], Document] | None = None,
    ) -> tuple[Values, str | None]:
        if not found:
            return {}, None
        key = reduce, tuple(steps), *[(x.name, x.tensor, x.is_gradient) for x in found]
        if reduce.is_pure and (kept := self._latest.use(key)):
            return kept
        reading = Reading(self.timeline, self.reader, found, reduce)

        def progressed() -> None:
            if coarse and len(reading.done) > 2:
                preview(lambda: coarse(reading))

        with self._settings(found):
            reading.run(steps, progressed)
        if reduce.is_pure:
            each = (x for by_step in reading.values.values() for x in by_step.values())
            nbytes = sum(x.nbytes + _STEP_BYTES for x in each) + _STEP_BYTES * len(steps)
            self._latest.put(key, (reading.values, reading.doubt), nbytes)
        return reading.values, reading.doubt

    def _has_turns(self, found: Sought) -> bool:
        """Whether its line runs several times in a step, as in a validation loop."""
        line = found.part.line
        return bool(line) and sum(x.line == line for x in self.reader.parts(found.part.step)) > 1

    def logged(self, part: runtime.StepPart, graph: Graph, tensor: Tensor) -> dict[int, float]:
        """A number of a part's `graph`, in each step that logged it, whatever else that gave."""
        numbers: dict[int, float] = {}
        for other in part, *(x for x in self.finder.kinds if x.line == part.line):
            if other.step not in numbers:
                for same in counterparts(graph, [tensor], self.reader.graph(other)).values():
                    steps, values = self.reader.logged_curve(other, same)
                    numbers.update(zip(steps.tolist(), values.tolist()))
        return dict(sorted(numbers.items()))

    def _logged(self, found: Sought, reduce: Reduction) -> dict[int, np.ndarray]:
        tensor = found.tensor
        if found.is_gradient or math.prod(tensor.shape) != 1:
            return {}
        numbers = self.logged(found.part, found.graph, tensor)
        if not numbers:
            return {}
        values = np.array([*numbers.values()]).reshape(-1, *tensor.shape).astype(tensor.dtype)
        if reduce.fn:
            values = jax.vmap(functools.partial(reduce, tensor))(values)
        return dict(zip(numbers, on_host(values)))

    def _check_size(self, found: Sequence[Sought], reduce: Reduction, steps: int) -> None:
        """It also finds out, before any work, whether `reduce` can be traced."""
        nbytes = 0
        for tensor in (x.tensor for x in found):
            value = jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
            one = jax.eval_shape(functools.partial(reduce, tensor), value)
            loops = [node.inner for node in tensor.node.enclosing() if isinstance(node.inner, Loop)]
            nbytes += one.size * one.dtype.itemsize * math.prod(loop.length or 1 for loop in loops)
        budget = min(DEFAULT_BUDGET, max(self.timeline.budget, _ALWAYS_FITS))
        if nbytes * steps > budget:
            stride = -(-nbytes * steps // budget)
            raise UsageError(
                f"This series would take {size_text(nbytes * steps)}, which is {size_text(nbytes)} "
                f"in each of {counted(steps, 'step')}, and the budget is {size_text(budget)}. "
                "Give a `reduce`, such as jnp.max, or fewer `steps`, such as "
                f"slice(None, None, {stride})."
            )
