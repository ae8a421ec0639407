"""Handing an observer, such as `summaries`, the steps of each run as they are finished."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._runs import Located, LoggedRun, Rank, extent
from .._segment import SHIFT
from .._state import RUNTIME
from ._from_log import Spans, whole_step

_LOG, _RUNS = RUNTIME.log, RUNTIME.runs
_SHORTEST_PAUSE, _SHARE = 0.1, 0.02  # Seconds between two looks, and the time that they may take.
_PROMPT_LOOKS = 16  # The first have no pause, so that a curve appears at once.
# A run inside another loop may be short-lived, as one over micro-batches is. Until its block ends,
# it is trusted only after so many seconds and steps.
_TRUSTED_AFTER, _TRUSTED_STEPS = 5.0, 32


class Finished(NamedTuple):
    """Some steps of a run or, with `spans`, later work that read the result of one."""

    run: LoggedRun
    steps: range
    spans: Spans | None = None
    is_loop: bool = True  # If not, it is a call or two that only might have been a step.


class _LogRange(NamedTuple):
    """A range of positions in the step log, and the run that it belongs to."""

    low: int
    high: int
    located: Located
    is_own: bool  # It holds that run's steps, and not later work that read the result of one.


def _spans(low: int, high: int) -> Spans:
    return {base >> SHIFT: span for base, _, span in _RUNS.flow.spans(low, high)}


class StepFollower:
    def __init__(self, callback: Callable[[Finished], None], every: int) -> None:
        """`every` says which steps the callback will replay, so that those get checkpoints."""
        self._callback, self._every = callback, every
        self._busy = threading.Lock()
        self.replays = False  # Whether it does replay them.
        self._cursor = _LOG.end << SHIFT  # All before this position has been handed on.
        self._next_look, self._next_checkpoint, self._period = 0.0, 0, 0
        self._looks = itertools.count()
        self._first_seen: tuple[int, float] = 0, 0.0  # The origin of the latest run, and when.

    def start(self) -> None:
        RUNTIME.cut_all("logging began")
        self._cursor = _LOG.end << SHIFT
        RUNTIME.observers.append(self._on_entry)

    def stop(self) -> None:
        """Hand on what is left."""
        if self._on_entry in RUNTIME.observers:
            RUNTIME.observers.remove(self._on_entry)
            self._on_entry(True)

    def _on_entry(self, ended: bool) -> None:
        if self.replays and self._period and _LOG.end >= self._next_checkpoint:
            _LOG.wants_checkpoint, _LOG.due = True, 0.0
            self._next_checkpoint = (
                _LOG.end + self._period - (_LOG.end - self._next_checkpoint) % self._period
            )
        if (ended or time.perf_counter() > self._next_look) and self._busy.acquire(blocking=ended):
            try:
                with RUNTIME.lock:
                    start = time.perf_counter()
                    found = list(self._finished(ended))
                pause = max(_SHORTEST_PAUSE, (time.perf_counter() - start) / _SHARE)
                self._next_look = start + pause * (next(self._looks) >= _PROMPT_LOOKS)
                for finished in found:
                    self._callback(finished)
            finally:
                self._busy.release()

    def _finished(self, ended: bool) -> Iterator[Finished]:
        """It moves the cursor past what it gives."""
        start, end = max(self._cursor, _LOG.first << SHIFT), _LOG.end << SHIFT
        regions = sorted(self._regions(start, end), key=lambda region: region.low)
        # A lone gradient before a loop, as in a library's `init` or a warm-up, is no run.
        last = max((x.low for x in regions if x.is_own and len(x.located.run) > 1), default=0)
        regions = [x for x in regions if x.low >= last or not x.is_own or len(x.located.run) > 1]
        loops = [i for i, region in enumerate(regions) if region.is_own]
        if not ended and not (loops and self._is_trusted(regions[loops[-1]].located.run)):
            return
        for i, (low, high, located, is_own) in enumerate(regions):
            run = located.run
            if not is_own:
                steps, is_loop = range(located.step, located.step + 1), located.is_evident
                yield Finished(run, steps, _spans(low, high) if is_loop else None, is_loop)
            else:
                first = run.step_at(low)
                first += run.start(first) < low and run.anchor(first) < low
                goes_on = i == loops[-1] and not ended
                yield Finished(run, range(first, len(run) - goes_on))
                if goes_on:
                    self._cursor = max(run.starts[-1], low)
                    return self._plan_checkpoints(run)
            self._cursor = high
        self._cursor = end if ended else self._cursor

    def later_work(self, run: LoggedRun, step: int) -> list[Finished]:
        """What read a step's result after its loop had ended, such as a final evaluation."""
        with RUNTIME.lock:
            end = run.end(step) or _LOG.end << SHIFT
            if end - run.anchor(step) <= 1 << SHIFT:
                return []
            number, span = max(whole_step(_RUNS.flow, run, step).items(), key=lambda x: x[0])
            regions = sorted(self._regions((number << SHIFT) + span.stop, end), key=lambda x: x.low)
            return [
                Finished(run, range(step, step + 1), _spans(low, high))
                for low, high, located, is_own in regions
                if not is_own and (located.run.origin, located.step) == (run.origin, step)
            ]

    def _regions(self, start: int, end: int) -> Iterator[_LogRange]:
        todo = [(start, end)]
        while todo:
            low, high = todo.pop()
            if low >= high or not (located := _RUNS.locate_latest(low, high)):
                continue
            if located.run.event.rank is not Rank.GRADIENT:  # Such as a loop that evaluates.
                trained = _RUNS.training_behind(located.run.anchors[-1])
                located = trained if trained and trained.run.anchors[-1] < low else located
            run = located.run
            is_run = located.is_evident or run.event.rank is Rank.GRADIENT
            if run.anchors[-1] >= high:  # It is the turns of a loop around a weightier run.
                continue
            if is_run and run.anchors[-1] >= low:
                first = max(run.starts[0], low)
                last = min(extent(_RUNS.flow, run, len(run) - 1)[1], high)
                todo += [(low, first), (last, high)] * (first < last)
                yield _LogRange(first, last, located, True)
            else:
                yield _LogRange(low, high, located, False)

    def _is_trusted(self, run: LoggedRun) -> bool:
        if self._first_seen[0] != run.origin:
            self._first_seen = run.origin, time.perf_counter()
        if len(run) > 1 and run.is_carried and run.event.rank is Rank.GRADIENT and not run.restarts:
            return True
        is_old = time.perf_counter() - self._first_seen[1] > _TRUSTED_AFTER
        return len(run) >= _TRUSTED_STEPS and is_old

    def _plan_checkpoints(self, run: LoggedRun) -> None:
        """Guess the entry that the next wanted step begins with. A miss only costs a replay."""
        if len(run.starts) > 1:
            last = run.starts[-1] >> SHIFT
            entries = last - (run.starts[-2] >> SHIFT)
            self._period = entries * self._every
            self._next_checkpoint = last + entries * (self._every - (len(run) - 1) % self._every)
