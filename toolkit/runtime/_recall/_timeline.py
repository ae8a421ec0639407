"""The steps of one run, as recordings."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ..._compat import Value
from ...errors import NoHistoryError, UsageError
from ...graph import Missing, Tensor
from ...replay import Recording, Timeline, Versions, listed
from .._log import LARGER_BUDGET, LET_GO, Replayer
from .._runs import LoggedRun, Place, extent
from .._segment import SHIFT, SLOT
from .._state import RUNTIME
from . import _from_log
from ._reads import mark_reads
from ._to_graph import Assembly, Replayed, resolve, with_arguments

_LOG, _FLOW = RUNTIME.log, RUNTIME.runs.flow
_NO_SUCH_RESULT = Missing("this step did not compute it.")


class Asked(NamedTuple):
    """The arrays that someone asked about. Another step gives their counterparts."""

    places: Sequence[Place] = ()
    names: Sequence[str | None] = ()
    structure: PyTreeDef | None = None


class Lineage(Timeline):
    """The timeline of a graph that is of no run. Its inputs may still come from one."""

    def __init__(self) -> None:
        self.made: dict[Tensor, int] = {}  # The address of each input that an entry made,
        self.results: dict[Tensor, int] = {}  # and of each tensor that an instruction gave.

    def note(self, assembly: Assembly, recording: Recording) -> Recording:
        """`recording`, with a copy of this timeline that knows where its tensors lie."""
        timeline, inputs = dataclasses.replace(self) if type(self) is RunSteps else Lineage(), {}
        for tensor in recording.graph.inputs:
            if tensor in assembly.sources:
                segment, operand = assembly.sources[tensor]
                if link := _LOG.entry(segment.base >> SHIFT).made_by(operand):
                    inputs[tensor] = link
        timeline.made, timeline.results = inputs, assembly.addresses()
        return dataclasses.replace(recording, timeline=timeline)

    def steps(self) -> Sequence[int]:
        return []

    def recording(self, step: int) -> Recording:
        raise NoHistoryError(
            f"There is no step {step}: no loop computed these arrays, or what they come from."
        )

    def versions(self, recording: Recording, tensor: Tensor) -> Versions | None:
        if (address := self.made.get(tensor) or self.results.get(tensor)) is None:
            return None
        with RUNTIME.lock:
            return _versions(address)


@dataclasses.dataclass(eq=False)
class RunSteps(Lineage):
    """With `whole`, a step's graph has all of its update, and not only what its results need."""

    run: LoggedRun
    asked: Asked = dataclasses.field(default_factory=Asked)
    whole: bool = False

    def __post_init__(self) -> None:
        super().__init__()

    def __len__(self) -> int:
        return len(self.run)

    def __bool__(self) -> bool:
        return True

    def ranges(self) -> list[range]:
        """The steps that can be had."""
        run, found = self.run, list[range]()
        with RUNTIME.lock:
            for is_whole, group in itertools.groupby(_LOG.stretches, lambda s: s.is_whole):
                if is_whole and (stretches := list(group)):
                    start, end = stretches[0].first << SHIFT, stretches[-1].end << SHIFT
                    first = bisect.bisect_left(run.starts, start)
                    last = bisect.bisect_left(run.anchors, end)
                    if 0 < last < len(run.starts) and run.starts[last] > end:
                        last -= not _LOG.has(end) or self._needs(last - 1 + run.forgotten, end)
                    found += [range(run.forgotten + first, run.forgotten + last)] * (first < last)
        return found

    def _needs(self, step: int, position: int) -> bool:
        return extent(_FLOW, self.run, step)[1] > position

    def steps(self) -> list[int]:
        return list(itertools.chain(*self.ranges()))

    def checkpointed(self) -> list[int]:
        """The first step after each checkpoint. It takes the least replay to reach these."""
        run, ranges = self.run, self.ranges()
        with RUNTIME.lock:
            found = {bisect.bisect_left(run.starts, s.first << SHIFT) for s in _LOG.stretches}
        steps = (run.forgotten + i for i in sorted(found))
        return [step for step in steps if any(step in span for span in ranges)]

    def varied(self) -> list[int]:
        """For each program that the run has, the last step to run it that can be had."""
        run, ranges, latest = self.run, self.ranges(), dict[object, int]()
        with RUNTIME.lock:
            for span in ranges:
                first, last = run.start(span[0]), extent(_FLOW, run, span[-1])[1] - 1
                for stretch in _LOG.stretches:
                    end = min(stretch.end, (last >> SHIFT) + 1)
                    for number in range(max(stretch.first, first >> SHIFT), end):
                        latest[stretch.wirings[number - stretch.first].code] = number << SHIFT
        steps = {run.step_at(at + offset) for at in latest.values() for offset in (0, SLOT)}
        return sorted((s for s in steps if any(s in span for span in ranges)), reverse=True)

    def has_own_segments(self, step: int) -> bool:
        """Whether a step begins and ends at a cut."""
        return not (self.run.start(step) | (self.run.end(step) or 0)) & SLOT

    @property
    def budget(self) -> int:
        """The bytes that history may take on the host."""
        return _LOG.store.budgets.host

    def number(self, step: object) -> int:
        """A step's number from 0, given one that may count from the end."""
        if isinstance(step, jax.Array | np.ndarray) and not step.shape:
            step = step.item()
        if not isinstance(step, int | np.integer) or isinstance(step, bool):
            raise UsageError(f"A step is a whole number, such as 150 or -1, and not {step!r:.60}.")
        return int(step + len(self) if -len(self) <= step < 0 else step)

    def require(self, step: int) -> None:
        ranges = self.ranges()
        if any(step in span for span in ranges):
            return
        kept = f"The steps kept are {listed(ranges)}."
        if step in range(len(self)):
            raise NoHistoryError(
                f"Step {step} was let go, to stay within budget. {kept} {LARGER_BUDGET}"
            )
        raise NoHistoryError(f"There is no step {step}: this run has {len(self):,}, from 0. {kept}")

    def recording(self, step: int, values: bool = True) -> Recording:
        """Without `values` it replays nothing, and only its graph is of use."""
        step = self.number(step)
        with RUNTIME.lock:
            self.require(step)
            roots = [place.address_in(step) for place in self.asked.places]
            found = [(at, name) for at, name in zip(roots, self.asked.names) if at]
            structure = self.asked.structure if found and len(found) == len(roots) else None
            addresses = [at for at, _ in found] or self._own_results(step)
            return self.open(step, addresses, [name for _, name in found], structure, values)

    def carried_on(self, step: int, inputs: Sequence[Tensor]) -> list[Value]:
        """What a step made of some of its recording's inputs, which the step before had made."""
        with RUNTIME.lock:
            made = (self.made.get(tensor) for tensor in inputs)
            before = range(self.run.start(step - 1), self.run.start(step))
            own = [at if at and _LOG.has(at) and _FLOW.maker(at) in before else None for at in made]
            found = [at and Place(_FLOW, self.run, step - 1, at).address_in(step) for at in own]
        return resolve(
            [Replayed(at) if at else _NO_SUCH_RESULT for at in found], RUNTIME.replayer()
        )

    def _own_results(self, step: int) -> list[int]:
        """What a step's update gave that its loop held on to."""
        anchor, spans = self.run.anchor(step), _from_log.update(_FLOW, self.run, step)
        held = [
            (number << SHIFT) + slot
            for number, span in sorted(spans.items())
            if number >= anchor >> SHIFT
            for slot in _FLOW.code(number << SHIFT).held
            if _FLOW.maker((number << SHIFT) + slot) & SLOT in span
        ]
        return held or [anchor & ~SLOT | slot for slot in _FLOW.instruction(anchor).slots]

    def open(
        self,
        step: int,
        roots: Sequence[int],
        names: Sequence[str | None] = (),
        structure: PyTreeDef | None = None,
        values: bool = True,
    ) -> Recording:
        """The graph of some results of a step, with their values and those of its inputs."""
        start, end = self.run.start(step), self.run.end(step)
        spans = _from_log.behind(_FLOW, roots, start, end)
        spans |= _from_log.update(_FLOW, self.run, step) if self.whole else {}
        held = _from_log.state_names(_FLOW, self.run, step) if self.whole else {}
        held |= {root: name for root, name in zip(roots, names) if name}
        return _recorded(self, spans, roots, held, structure, step, not self.whole, values)


def _recorded(
    timeline: Lineage,
    spans: _from_log.Spans,
    roots: Sequence[int],
    names: Mapping[int, str],
    structure: PyTreeDef | None,
    step: int | None,
    prune: bool = True,
    with_values: bool = True,
) -> Recording:
    assembly, replayer = Assembly(), RUNTIME.replayer()
    assembly.add(_from_log.segments_of(_LOG, spans))
    tensors = [tensor for root in roots if (tensor := assembly.at(root))]
    if len(tensors) < len(roots):
        raise NoHistoryError(f"Step {step} was let go, to stay within budget. {LARGER_BUDGET}")
    for address, name in names.items():
        if tensor := assembly.at(address):
            assembly.recorder.suggest(tensor, name)
    structure = structure or jax.tree.structure(0 if len(roots) == 1 else (0,) * len(roots))
    graph = assembly.history(tensors, structure, backward=True, prune=prune)
    floor = timeline.run.start(step or 0) if isinstance(timeline, RunSteps) else 0
    mark_reads(_FLOW, spans, floor, assembly, graph)
    if not with_values:
        return timeline.note(
            assembly, Recording(dataclasses.replace(graph, arguments=None), (), step)
        )
    values = resolve([*map(Replayed, roots), *(graph.arguments or ())], replayer)
    graph, results = with_arguments(graph, values[len(roots) :]), tuple(values[: len(roots)])
    return timeline.note(assembly, Recording(graph, results, step, doubt=replayer.doubt))


def _versions(address: int) -> Versions:
    """A result as each step of its run gave it, up to that one."""
    if not _LOG.has(address):
        return Versions(1, list, lambda _: LET_GO, _let_go)
    position = _FLOW.maker(address)
    located = RUNTIME.runs.locate(position)
    if located and located.is_evident:
        run, last = located.run, located.step
        if (place := Place(_FLOW, run, last, address)).address_in(last) == address:
            steps = RunSteps(run)
            return _RunVersions(steps, place, last).as_versions()
    floor = located.run.start(located.step) if located and located.is_evident else 0

    def made_by(_: int) -> Recording:
        with RUNTIME.lock:
            if not _LOG.has(address) or _FLOW.entry(address).fed is None:
                return _let_go(0)
            spans = _from_log.behind(_FLOW, [address], floor, None)
            step = located.step if located and located.is_evident else 0
            return _recorded(Lineage(), spans, [address], {}, None, step)

    return Versions(1, list, lambda _: RUNTIME.replayer().values([address])[0], made_by)


def _let_go(_: int) -> Recording:
    raise NoHistoryError(
        f"The step that made it was let go, to stay within budget. {LARGER_BUDGET}"
    )


class _RunVersions:
    def __init__(self, steps: RunSteps, place: Place, last: int) -> None:
        self._steps, self._first, self._last = steps, steps.run.forgotten, last
        self._address = functools.lru_cache(1 << 12)(lambda i: place.address_in(self._first + i))
        self._replayer: Replayer = RUNTIME.replayer()

    def as_versions(self) -> Versions:
        return Versions(
            self._last + 1 - self._first, self._stored, self._value, self._made_by, self._logged
        )

    def _stored(self) -> list[int]:
        run, found = self._steps.run, set[int]()
        with RUNTIME.lock:
            for stretch in _LOG.stretches[1:]:
                step = run.step_at(stretch.first << SHIFT) - self._first
                near = range(max(step - 1, 0), min(step + 1, self._last + 1 - self._first))
                found.update(i for i in near if self._address(i) in stretch.checkpoint)
            # What follows these was let go, so only a replay can tell what they left.
            found.update(kept[-1] - self._first for kept in self._steps.ranges())
        return sorted(i for i in found if i <= self._last - self._first)

    def _logged(self) -> tuple[np.ndarray, np.ndarray]:
        with RUNTIME.lock:
            count = self._last + 1 - self._first
            if _LOG.scalars.get(self._address(count - 1) or 0) is None:
                return np.zeros(0, int), np.zeros(0)
            found, numbers = _LOG.scalars.at([self._address(i) or 0 for i in range(count)])
        return np.flatnonzero(found), numbers

    def _value(self, i: int) -> Value:
        with RUNTIME.lock:
            address = self._address(i)
        return self._replayer.values([address], verify=False)[0] if address else _NO_SUCH_RESULT

    def _made_by(self, i: int) -> Recording:
        with RUNTIME.lock:
            step, address = self._first + i, self._address(i)
            if not address or _FLOW.entry(address).fed is None:
                self._steps.require(step)
                return _let_go(i)
            return self._steps.open(step, [address])
