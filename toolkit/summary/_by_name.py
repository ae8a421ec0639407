"""`summaries`: writing the tensors of an unmodified loop by name."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self

from .. import runtime
from .._cache import Cache
from .._compat import Value
from .._source import warn_at_caller
from ..errors import ExecutionError, StorageError, UsageError
from ..graph import Missing, Tensor, choose, named_tensors, suggestions
from ..replay import Fetcher, Timeline
from ._writer import SummaryWriter

_MOST_PLANS = 32


class _Plan(NamedTuple):
    """What to write for the steps of one structure, and the program that computes it."""

    tags: dict[str, Tensor]
    fetcher: Fetcher


class Summaries:
    """Writes tensors after each step of lazy mode, until it is closed. `summaries` makes one."""

    def __init__(
        self,
        logdir: str | os.PathLike[str] | SummaryWriter,
        tensors: str | re.Pattern[str] | None,
        every: int,
    ) -> None:
        """Check the arguments and open the directory. Nothing is logged before `start`."""
        if type(every) is not int or every < 1:
            raise UsageError(f"`every` is a number of steps, 1 or more, not {every!r:.60}.")
        try:
            self._pattern = None if tensors is None else re.compile(tensors)
        except (re.error, TypeError, OverflowError) as error:
            raise UsageError(
                f"{tensors!r:.200} is not a regular expression: {error}. Try 'loss|.*kernel'."
            ) from None
        self.writer = logdir if isinstance(logdir, SummaryWriter) else SummaryWriter(logdir)
        self._every = every
        self._plans: Cache[Hashable, _Plan] = Cache(_MOST_PLANS)
        self._told: set[str] = set()
        self._names: list[str] = []  # To suggest, as long as nothing has matched.
        self._matched = self._graphed = self._closed = False
        self._block_matched = False  # In the cell or `lazy()` block of the last step.
        self._first, self._last = 0, -1  # That block's first step here, and its own last number.
        self._exits = contextlib.ExitStack()
        self._exits.callback(self._close_writer)

    def start(self) -> Self:
        """Log each step that ends from now on."""
        self._exits.callback(runtime.on_step(self._on_step))
        return self

    def close(self) -> None:
        """Finish the step that is under way, write it, and stop."""
        if self._closed:
            return
        self._closed = True
        with self._exits:
            if runtime.is_active():
                runtime.barrier()
        if self._last < 0:
            self._warn(
                "No summaries were written, as lazy mode ran no step. Run the loop after "
                "`%lazy on`, or inside `with toolkit.summaries(...):`."
            )
        elif not self._matched:
            self._warn_unmatched()

    def _close_writer(self) -> None:
        with self._warning_of_failed_writes():
            self.writer.close()

    @contextlib.contextmanager
    def _warning_of_failed_writes(self) -> Iterator[None]:
        """The user's loop matters more than its log."""
        try:
            yield
        except (StorageError, ExecutionError) as error:
            self._warn(str(error), once=str(error))

    def __enter__(self) -> Self:
        if not runtime.is_active():
            self._exits.enter_context(runtime.lazy())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        what = repr(self._pattern.pattern) if self._pattern else "losses and named numbers"
        return f"<Summaries of {what} in {self.writer.logdir}, every {self._every}>"

    def _on_step(self, timeline: Timeline, step: int) -> None:
        if step <= self._last:  # A new cell or block carries on the same curves.
            self._first += (self._last + 1) * self._block_matched
            self._block_matched = False
        self._last, number = step, self._first + step
        if number % self._every and self._block_matched:
            return
        plan = self._plans.get(timeline.structure(step)) or self._plan(timeline, step)
        if plan.tags:
            self._matched = self._block_matched = True
            if number % self._every == 0:
                with self._warning_of_failed_writes(), self.writer._outbox.batch():
                    self._write(plan, timeline.arguments(step), number)
        elif step > 1 and not self._matched:  # Earlier ones may only be setting up.
            self._warn_unmatched()

    def _plan(self, timeline: Timeline, step: int) -> _Plan:
        graph = timeline.recording(step).graph
        tensors = named_tensors(graph)
        tags = choose(tensors, self._pattern)
        if not tags and not self._matched:
            self._names = suggestions(tensors, self._pattern)
        if tags and (not self._graphed or step == 1):  # Step 0 may hold the set-up too.
            self._graphed = True
            with self._warning_of_failed_writes():
                self.writer.add_graph(graph)
        fetcher = Fetcher(graph.body, tags.values())
        for tag, tensor in tags.items():
            if reason := fetcher.refused.get(tensor):
                self._warn(f"{tag} is not written: {reason}.", once=reason)
        return self._plans.put(timeline.structure(step), _Plan(tags, fetcher))

    def _write(self, plan: _Plan, arguments: Sequence[Value], number: int) -> None:
        needed = [arguments[i] for i in plan.fetcher.positions]
        if missing := next((x for x in needed if isinstance(x, Missing)), None):
            self._warn(f"Step {number} is not written: {missing.reason}", once=missing.reason)
            return
        try:
            values = dict(zip(plan.fetcher.tensors, plan.fetcher.program(*needed)))
        except (ValueError, RuntimeError) as error:  # The user's loop matters more than its log.
            self._warn(f"Step {number} is not written: {error}", once=type(error).__name__)
            return
        for tag, tensor in plan.tags.items():
            if (value := values.get(tensor)) is not None:
                keys = not hasattr(value.dtype, "kind")
                scalar = value.size == 1 and not keys
                (self.writer.add_scalar if scalar else self.writer.add_histogram)(
                    tag, value, number
                )

    def _warn_unmatched(self) -> None:
        what = (
            f"matches {self._pattern.pattern!r}" if self._pattern else "is a loss or a named number"
        )
        hint = f"Names in the step include {', '.join(self._names)}."
        self._warn(f"No tensor {what}, so nothing is written. {hint}", once="unmatched")

    def _warn(self, message: str, once: str = "") -> None:
        if once not in self._told:
            self._told.add(once)
            warn_at_caller(message)


def summaries(
    logdir: str | os.PathLike[str] | SummaryWriter,
    tensors: str | re.Pattern[str] | None = None,
    every: int = 1,
) -> Summaries:
    """From now on, write the tensors whose names match `tensors` at every `every`th step.

    Scalars become curves, and the rest histograms. With no pattern it writes losses, and numbers
    that have a variable's name. As a context manager it also turns lazy mode on, which it needs.
    """
    return Summaries(logdir, tensors, every).start()
