"""From one update to the whole run: the updates that led to it, and those that followed."""

from __future__ import annotations

import array
import collections
import itertools
from collections.abc import Sequence

import numpy as np

from ..._progress import report
from .._segment import SHIFT, SLOT
from . import _boundaries
from ._boundaries import StepLink
from ._events import Rank, positions_like, types_of
from ._flow import DataFlow, Explored
from ._loops import CodeLoop, around, outermost, turn
from ._run import InnerLink, LoggedRun

_NEARBY = 64  # Entries around a first or a last gradient that are searched for its context.
_MOST_RUNS = 16  # That are remembered, so that asking again costs only the steps that are new.


class Chains:
    def __init__(self, flow: DataFlow) -> None:
        self._flow = flow
        self.known: collections.deque[LoggedRun] = collections.deque(maxlen=_MOST_RUNS)
        self._carriers: dict[InnerLink, tuple[int, ...]] = {}

    def remember(self, run: LoggedRun) -> LoggedRun:
        for other in [other for other in self.known if other.origin == run.origin]:
            if other.is_carried == run.is_carried:
                self.known.remove(other)
        self.known.appendleft(run)
        return run

    def previous(
        self, position: int, floor: int = 0, explored: Explored | None = None
    ) -> int | None:
        """The latest update like the one at `position` that its state depends on."""
        event = self._flow.event(position)
        found = self._flow.latest_behind(position, event.state, event, floor, explored)
        if event.rank is not Rank.GRADIENT or (event.is_call and found == position - (1 << SHIFT)):
            return found
        # What was restored may be older than `floor`.
        source = found or (floor and self._flow.latest_behind(position, event.state, event))
        later = source and self._with_restored_weights(position, source)
        return later or self._with_late_gradient(position, found, floor) or found

    def _between(self, start: int, b: int) -> list[int]:
        """The updates like the one at `b`, from `start` up to it."""
        event, spans = self._flow.event(b), self._flow.spans(start, b)
        return [
            base + at
            for base, code, span in spans
            for at in positions_like(code, event)
            if at in span
        ]

    def _with_restored_weights(self, b: int, a: int) -> int | None:
        """An update that went on from `a`, whose optimizer state `b` takes with the weights of `a`.

        That is an array like the weights, which a jitted step takes as an argument. Otherwise it
        meets the gradient later in the step.
        """
        flow, event, explored = self._flow, self._flow.event(b), Explored()
        for last in reversed(self._between(a + 1, b)):
            is_later = self._state(last) != self._state(b)  # And no micro-batch of this step.
            if is_later and flow.latest_behind(last, flow.event(last).state, a, a, explored):
                break
        else:
            return None
        end = min(next(flow.events_after(b, event), flow.log.end << SHIFT), b + (_NEARBY << SHIFT))
        for base, code, span in flow.spans(b, end):
            for at in span:
                types = enumerate(code.pattern.instructions[at].op.ins)
                arrays = (i for i, aval in types if types_of([aval]) <= event.types)
                updates = {flow.latest_behind(base + at, (i,), event, last) for i in arrays}
                if last in updates and (b in updates or base + at == b):
                    return last
        return None

    def _state(self, position: int) -> object:
        """What two updates share if they begin from one state."""
        operand = self._flow.instruction(position).operands[self._flow.event(position).state[0]]
        return self._flow.entry(position).source_of(operand)

    def _is_same_step(self, a: int, b: int) -> bool:
        """Whether two gradients are micro-batches: one line takes both, of one state."""
        site = self._flow.site
        return site(a).caller is site(b).caller and self._state(a) == self._state(b)

    def _with_late_gradient(self, b: int, a: int | None, floor: int) -> int | None:
        """An update between `a` and `b` whose state `b`'s was made from, though not its gradient.

        With `w -= velocity` before `velocity += gradient`, a gradient takes two steps to arrive.
        """
        flow, state = self._flow, self._state
        between = self._between(max(a + 1 if a else b - (_NEARBY << SHIFT) & ~SLOT, floor), b)
        known = [state(b), a and state(a)] if between else []
        middle = next((at for at in reversed(between) if state(at) not in known), None)
        own, source = known[0] if known else None, middle and state(middle)
        if not (middle and source and isinstance(own, int) and flow.log.has(own)):
            return None
        for position in flow.feeding([flow.maker(own)], middle):
            operands = flow.instruction(position).operands
            if position > middle and source in map(flow.entry(position).source_of, operands):
                return middle
        return None

    def through(self, position: int) -> LoggedRun:
        """The run that the update at `position` is part of, which may have only that step."""
        run = self._up_to(position)
        if (last := self._last_after(run)) is not None:
            run = self._up_to(last, run)
        run.searched = self._flow.log.end << SHIFT
        if run.event.rank is Rank.GRADIENT:
            run = self._without_reader(self._with_last_micro_batch(run))
        return run

    def _first_update(self, run: LoggedRun, floor: int) -> int:
        """The first of the updates of a run's last step, such as its first micro-batch."""
        flow, first = self._flow, run.anchors[-1] if floor or run.forgotten else run.origin
        event = flow.event(first)
        if event.rank is not Rank.GRADIENT or not event.loops or not self._state(first):
            return first
        for position, site in flow.backwards(first):
            if position <= floor or outermost(around(site)) != outermost(event.loops):
                break
            if position & SLOT in positions_like(flow.code(position), event):
                if not self._is_same_step(position, first):
                    break
                first = position
        return first

    def _with_last_micro_batch(self, run: LoggedRun) -> LoggedRun:
        """A step's anchor is the last of its gradients. With no next step, none has read that."""
        flow, tip = self._flow, run.anchors[-1]
        later = flow.events_after(tip, run.event)
        siblings = itertools.takewhile(lambda at: self._is_same_step(at, tip), later)
        if last := max(siblings, default=None):
            run = run.first_steps(len(run.anchors))
            run.anchors[-1] = last
            run.origin = last if len(run) == 1 else run.origin
        return run

    def _without_reader(self, run: LoggedRun) -> LoggedRun:
        """A lone gradient after the loop is no step, unless an update was made of it."""
        if len(run.anchors) < 2 or not run.start_is_guess:
            return run
        flow, (a, b) = self._flow, run.anchors[-2:]
        if (
            run.event.is_call
            and flow.event(a).key == run.event.key
            and _boundaries.reads_result(flow, b, a)
        ):
            return run
        state = self._state(b)
        for base, code, span in flow.spans(b + 1, b + (_NEARBY << SHIFT)):
            entry = flow.entry(base)
            for at in (at for at in span if not code.sites[at].stack.differentiations):
                operands = code.pattern.instructions[at].operands
                if state in map(entry.source_of, operands) and flow.latest_behind(
                    base + at, tuple(range(len(operands))), b, b
                ):
                    return run
        run = run.first_steps(len(run.anchors) - 1)
        run.event = flow.event(a)
        return run

    def _up_to(self, position: int, also: LoggedRun | None = None) -> LoggedRun:
        flow, known = self._flow, [run for run in (also, *self.known) if run and run.is_carried]
        for run in known:  # It is on a run that is known, and perhaps goes further.
            if run.steps_up_to(position):
                return run
        newest = max((run.anchors[-1] for run in known), default=0)
        path, links, b = [position], list[StepLink](), position
        inner, unchecked, before = also.inner if also else None, list[int](), None
        while (a := self.previous(b)) is not None:
            if not len(path) % 4096:
                report("Finding the steps")
            links.append(link := _boundaries.link(flow, a, b))
            path.append(a)
            if a <= newest:
                before = next((r.first_steps(n) for r in known if (n := r.steps_up_to(a))), None)
                inner = inner or (before.inner if before else None)
            level = flow.event(b).loops.index(link.loop) if link.loop else -1
            if level > (inner.level if inner else -1):
                inner, unchecked = InnerLink(level, a, b), list(range(len(links) - 1))
            elif inner and level < inner.level:
                unchecked = [len(links) - 1]
            if inner and unchecked:
                broken = (i for i in unchecked if not self._goes_on(path[i], links[i], inner))
                if (i := next(broken, None)) is not None:
                    del path[i + 1 :], links[i:]
                    before = None
                    break
                unchecked = []
            if before:
                break
            # A long loop is mostly the same again. The earliest of such links is still taken.
            is_even = link.start is not None and len(path) > 2 and path[-3] - b == b - a
            if is_even and (count := flow.repeats(b, b - a, newest) - 3) > 0:
                links.append(StepLink(None, None, count))
                path.append(a := a - count * (b - a))
            b = a
        run = before or self.lone(path[-1])
        run.inner = inner
        return self.continued(run, path[-2::-1], links[::-1])

    def lone(self, position: int) -> LoggedRun:
        positions = array.array("q", [position])
        return LoggedRun(self._flow.event(position), position, positions, positions[:])

    def _goes_on(self, b: int, link: StepLink, inner: InnerLink) -> bool:
        """Whether what an inner loop carries comes from its last visit, and is not made anew.

        That tells batches from layers: the next epoch goes on with the weights, while the next pass
        through the layers begins with a new input, and has only their weights from the last.
        """
        flow, event = self._flow, self._flow.event(b)
        if link.start is None or not flow.log.has(inner.a) or flow.event(inner.b).key != event.key:
            return True
        if (carriers := self._carriers.get(inner)) is None:
            like = flow.event(inner.b)
            carriers = tuple(
                i for i in like.state if flow.latest_behind(inner.b, (i,), like, inner.a) == inner.a
            )
            self._carriers = {inner: carriers}
        return flow.latest_behind(b, carriers, event) is not None

    def continued(
        self, run: LoggedRun, path: Sequence[int], links: Sequence[StepLink]
    ) -> LoggedRun:
        """Add updates to a run that nobody else holds yet."""
        flow, loops = self._flow, frozenset({*run.loops, *(x.loop for x in links if x.loop)})
        fenced = {
            loop
            for loop in loops
            if any(_boundaries.is_barrier_of(site, loop) for site in flow.log.barriers)
        }
        starts: Sequence[int] = ()
        for b, (loop, start, repeats) in zip(path, links):
            a = run.anchors[-1]
            if repeats:
                shifts = np.arange(1, repeats + 1)[:, None] * ((b - a) // repeats)
                for positions in run.starts, run.anchors:
                    positions.frombytes((shifts + positions[-(len(starts) or 1) :]).tobytes())
                continue
            if start is None:
                run.anchors[-1] = b
                continue
            starts = ()
            if loop in fenced and loop == [x for x in flow.event(b).loops if x in loops][-1]:
                starts = _boundaries.after_barriers(flow, a, b, loop)
            elif loop and run.opening and flow.site(start).caller is not run.opening:
                start = _boundaries.past_side_work(flow, start, b, run.opening)
            if loop:
                run.opening = flow.site(start).caller
                if run.start_is_guess:
                    floor = run.anchors[-2] if len(run.anchors) > 1 else 0
                    first = self._first_update(run, floor)
                    run.starts[-1] = _boundaries.like_next_step(flow, first, floor, start, b)
            run.start_is_guess = loop is None
            run.starts.extend(starts or (start,))
            run.anchors.extend([a] * (len(starts) - 1) + [b])
        run.event, run.loops = flow.event(run.anchors[-1]), loops
        return run

    def _last_after(self, run: LoggedRun) -> int | None:
        """The end of the longest chain of updates that goes on from a run's last."""
        flow, tip, explored = self._flow, run.anchors[-1], Explored()
        later = flow.events_after(max(tip, run.searched - 1), run.event)
        for first in later:
            follows = flow.latest_behind(first, flow.event(first).state, tip, tip, explored)
            if follows or (run.event.rank is Rank.GRADIENT and self.previous(first, tip) == tip):
                break
        else:
            return None
        # With micro-batches, what `first` reads last may be another of the tip's step.
        depths, last, explored = {self.previous(first): 0}, None, Explored()
        inner, deepest, restarts = run.inner, 0, 0
        for b in itertools.chain([first], later):
            if (a := self.previous(b, tip, explored)) is None or a not in depths:
                continue
            link = _boundaries.link(flow, a, b)
            level = flow.event(b).loops.index(link.loop) if link.loop else -1
            if level > (inner.level if inner else -1):
                inner = InnerLink(level, a, b)
            elif inner and level < inner.level and not self._goes_on(b, link, inner):
                if (restarts := restarts + 1) > 1:
                    break
                continue
            depths[b] = depths[a] + 1
            if not len(depths) % 4096:
                report("Finding the steps")
            if depths[b] >= deepest:
                last, deepest = b, depths[b]
        return last

    def turns_of(self, position: int, loop: CodeLoop) -> LoggedRun:
        """The run of a loop that carries nothing, in which each turn is a step."""
        flow, loops = self._flow, around(self._flow.site(position))
        outer, turning = outermost(loops), loops[: loops.index(loop) + 1]
        low, high = flow.log.block_around(position)
        known = (r for r in self.known if not r.is_carried and r.loops == {*turning})
        earlier = next((r for r in known if low <= r.starts[0] <= position), None)
        first, run = position, None
        for before, site in flow.backwards(position):
            if before < low or outermost(around(site)) != outer:
                break
            if earlier and before <= earlier.starts[-1]:
                first, run = earlier.starts[-1], earlier.first_steps(len(earlier.starts))
                break
            first = before if loop in around(site) else first
        if run is None:
            run = self.lone(first)
            run.event, run.loops, run.is_carried = flow.event(position), frozenset(turning), False
        previous = flow.site(first)
        for base, code, span in flow.spans(first + 1, high):
            for at in span:
                inside = around(site := code.sites[at])
                if outermost(inside) != outer:
                    return run
                if loop in inside and (
                    loop not in around(previous) or turn(previous, site) in turning
                ):
                    run.starts.append(base + at)
                    run.anchors.append(base + at)
                previous = site
        return run

    def forget_before(self, position: int) -> None:
        """Keep the count of the steps whose entries are about to go, and nothing else of them."""
        for run in list(self.known):
            self.known.remove(run)
            if (count := run.step_at(position) - run.forgotten + 1) < len(run.starts):
                rest = run.first_steps(len(run.starts))
                count *= run.starts[0] < position
                del rest.starts[:count], rest.anchors[:count]
                rest.forgotten += count
                self.known.append(rest)
