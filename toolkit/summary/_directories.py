"""Which directory a run's summaries go to, so that none hides or splices another's."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Collection

from ._storage import Folder, has_values
from ._writer import SummaryWriter


@dataclasses.dataclass
class Written:
    """How far one run has got in one directory."""

    logdir: str
    next_step: int = 0
    tags: set[str] = dataclasses.field(default_factory=set)


# By the directory that was asked for, and then by the origin of a run. It lasts for the process, so
# training on after another `%summaries` continues its curves.
_WRITTEN: dict[str, dict[int, Written]] = {}


class Directories:
    """The writers of one log directory and of the runs beside it."""

    def __init__(self, logdir: str | os.PathLike[str] | SummaryWriter) -> None:
        self.writer = logdir if isinstance(logdir, SummaryWriter) else SummaryWriter(logdir)
        self._folder = self.writer._outbox.folder
        self._writers = {self.writer.logdir: self.writer}
        # What a writer that the user gave has logged by hand is part of the same run.
        self._is_used = not isinstance(logdir, SummaryWriter) and _holds_a_run(self._folder, "")
        key = self.writer.logdir if self._folder.bucket else os.path.realpath(self._folder.root)
        if not (self._is_used or isinstance(logdir, SummaryWriter)):
            _WRITTEN.pop(key, None)  # The directory has been emptied since.
        self._runs = _WRITTEN.setdefault(key, {})

    def known(self, origin: int) -> Written | None:
        return self._runs.get(origin)

    def add(self, origin: int, tags: Collection[str]) -> Written:
        """Choose for a run that has written nothing yet. It shares only with one that differs."""
        home = self.writer.logdir
        others = [run for run in self._runs.values() if run.logdir == home]
        is_foreign = self._is_used and not others
        if is_foreign or any(not run.tags.isdisjoint(tags) for run in others):
            taken = {run.logdir for run in self._runs.values()}
            names = (f"run_{n}" for n in itertools.count(2))
            paths = ((name, f"{home.rstrip('/')}/{name}") for name in names)
            home = next(
                p for name, p in paths if p not in taken and not _holds_a_run(self._folder, name)
            )
        written = self._runs[origin] = Written(home)
        return written

    def writer_for(self, run: Written) -> SummaryWriter:
        if run.logdir not in self._writers:
            for logdir in list(self._writers)[1:]:  # Each has a thread.
                self._writers.pop(logdir).close()
            self._writers[run.logdir] = SummaryWriter(
                run.logdir, storage_options=self._folder.options
            )
        return self._writers[run.logdir]

    @property
    def writers(self) -> list[SummaryWriter]:
        return list(self._writers.values())


def _holds_a_run(folder: Folder, name: str) -> bool:
    with folder.explaining():
        return has_values(folder.event_files(name))
