"""`summaries`: writing the tensors of an unmodified loop by name."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Self

from .. import runtime
from .._compat import jaxprs
from .._progress import report
from .._source import warn_at_caller
from ..errors import ExecutionError, StorageError, UsageError
from ..replay import listed
from . import _step_logger
from ._chooser import Chooser
from ._directories import Directories
from ._step_logger import StepLogger
from ._writer import SummaryWriter


class Summaries:
    """Writes tensors of each step of lazy mode, until it is closed. `summaries` makes one."""

    def __init__(
        self,
        logdir: str | os.PathLike[str] | SummaryWriter,
        tensors: str | re.Pattern[str] | None,
        every: int,
    ) -> None:
        """Check the arguments and open the directory. Nothing is logged before `start`."""
        if type(every) is not int or every < 1:
            raise UsageError(f"`every` is a number of steps, 1 or more, not {every!r:.60}.")
        self._chooser, self._every = Chooser(tensors), every
        self._directories = Directories(logdir)
        self.writer = self._directories.writer
        self._follower = runtime.StepFollower(self._on_steps, every)
        self._logger: StepLogger | None = None  # Of the latest run.
        self._lone: list[runtime.Finished] = []  # They are written only if no loop comes.
        self._told: set[str] = set()
        self._has_steps = self._has_written = self._closed = False
        self._exits = contextlib.ExitStack()
        self._exits.callback(self._close_writers)

    def start(self) -> Self:
        """Log each step that ends from now on."""
        self._follower.start()
        return self

    def write_run(self, steps: runtime.RunSteps) -> None:
        """Log the steps of a run that has been, and stop."""
        with contextlib.closing(self):
            if len(kept := steps.steps()) < len(steps):
                message = f"Only steps {listed(steps.ranges())} are written. The rest were let go."
                self._warn(message, once="let go")
            self._write(runtime.Finished(steps.run, range(0)), kept, again=True)
            for later in (x for step in kept for x in self._follower.later_work(steps.run, step)):
                self._write(later, later.steps)

    def close(self) -> None:
        """Finish the step that is under way, write it, and stop."""
        if self._closed:
            return
        self._closed = True
        with self._exits:
            runtime.cut("logging ended")
            with jaxprs.eagerly():
                self._follower.stop()
                for finished in self._lone if not self._has_written else ():
                    self._write(finished, finished.steps)
        if not self._has_steps:
            self._warn(
                "No summaries were written, as lazy mode ran no step. Run the loop after "
                "`%lazy on`, or inside `with toolkit.summaries(...):`."
            )
        else:
            self._warn_unmatched()

    def _close_writers(self) -> None:
        for writer in self._directories.writers:
            with self._warning_of_failed_writes():
                writer.close()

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
        return f"<Summaries of {self._chooser} in {self.writer.logdir}, every {self._every}>"

    def _on_steps(self, finished: runtime.Finished) -> None:
        if not finished.is_loop:
            self._lone[:] = [finished]
            return
        self._write(finished, finished.steps)
        is_over = finished.steps.stop == len(finished.run) or not self._chooser.has_matched
        if is_over and finished.spans is None and len(finished.run) > 1:
            self._warn_unmatched()

    def _write(self, finished: runtime.Finished, steps: Iterable[int], again: bool = False) -> None:
        run, self._has_steps = finished.run, True
        written = None if again else self._directories.known(run.origin)
        if finished.spans and not written:
            return
        if self._logger is None or self._logger.reader.run.origin != run.origin:
            self._logger = StepLogger(runtime.StepReader(run), self._chooser, self._warn)
        logger, first = self._logger, written.next_step if written and not finished.spans else 0
        logger.reader.run = run
        wanted = [step for step in steps if step >= first and step % self._every == 0]
        wanted = list(steps) if finished.spans else wanted
        for done, step in enumerate(wanted):
            report("Writing summaries", done, len(wanted))
            if not (values := logger.values(logger.reader.parts(step, finished.spans))):
                continue
            with self._warning_of_failed_writes():
                if is_new := written is None:
                    written = self._directories.add(run.origin, values)
                writer = self._directories.writer_for(written)
                if is_new and writer is not self.writer:
                    print(
                        f"{self.writer.logdir} holds a run, so this one goes to {writer.logdir}.",
                        file=sys.stderr,
                    )
                if is_new and logger.graph:
                    with self._warning_of_failed_writes():
                        writer.add_graph(logger.graph)
                written.tags.update(values)
                written.next_step = max(written.next_step, step + 1)
                _step_logger.write(writer, values, step)
            self._has_written = True
        self._follower.replays = logger.replays

    def _warn_unmatched(self) -> None:
        if notice := self._chooser.notice():
            self._warn(notice, once="unmatched")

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
