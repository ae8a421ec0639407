"""All that lazy mode keeps for the whole process."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import jax

from .._compat import Value
from ._advice import RecompileLog
from ._call_sites import CallSite, CallSites
from ._compile import Compiler, warn_of_recompiles
from ._contexts import Contexts
from ._log import Budgets, Log, Replayer, trim
from ._metrics import Totals
from ._runs import Runs
from ._segment import Segment
from ._tags import Untagged


class OpenSession(Protocol):
    """What any thread may ask of a session that is recording."""

    budgets: Budgets
    private: bool
    differentiating: int

    @property
    def pending_segment(self) -> Segment | None: ...
    @property
    def pending_size(self) -> int: ...
    def cut(self, reason: str, site: CallSite | None = None) -> None: ...
    def barrier(self, site: CallSite) -> None: ...
    def launch_readers_of(self, arrays: Sequence[Value]) -> None: ...
    def keep_copies(self, arrays: Sequence[Value], copies: Mapping[int, Value]) -> None: ...


class Block(contextlib.ExitStack):
    """What one `with` block changed on its thread, such as JAX's trace and default device."""

    is_left = False


class ThreadState(threading.local):
    session: OpenSession | None = None  # The innermost one.

    def __init__(self) -> None:
        self._blocks: list[Block] = []  # Outermost first.

    @contextlib.contextmanager
    def block(self) -> Iterator[Block]:
        """Generators and coroutines leave blocks in any order, but changes only undo in reverse.

        So a block that is left too early stays in force until the later ones have been left too.
        """
        self._blocks.append(block := Block())
        try:
            yield block
        finally:
            block.is_left = True
            while self._blocks and self._blocks[-1].is_left:
                self._blocks.pop().close()


class Runtime:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # Any thread may read, and so launch, another's pending work.
        self.totals = Totals()
        self.sites = CallSites()
        self.contexts = Contexts()
        self.compiler = Compiler(self.totals)
        self.recompiles = RecompileLog(self.sites, warn_of_recompiles)
        self.log = Log(trim)
        self.runs = Runs(self.log)
        self.log.before_forgetting = self.runs.before_forgetting
        self.untagged = Untagged()
        self.thread = ThreadState()
        self.sessions: set[OpenSession] = set()  # Those that are recording, on any thread.
        # The arrays that a barrier has yet to wait for.
        self.launched: collections.deque[weakref.ref[Value]] = collections.deque(maxlen=1 << 14)
        # The first address and the results of the last entry that gave floats, if someone asks.
        self.latest: collections.deque[tuple[int, Value]] = collections.deque(maxlen=0)
        # They are called as the step log grows, and told whether a block has just ended.
        self.observers: list[Callable[[bool], None]] = []
        self.on_read: list[Callable[[jax.Array], None]] = []  # When Python takes its numbers.
        self.on_use: list[Callable[[jax.Array], None]] = []  # When it may act on its value.

    def replayer(self) -> Replayer:
        return Replayer(self.log, self.lock, self.totals)

    def cut_all(self, reason: str) -> None:
        for session in list(self.sessions):
            session.cut(reason)

    def reset(self) -> None:
        """Launch what is pending, and let go of history and of all that was traced or compiled."""
        with self.lock:
            self.cut_all("toolkit was unloaded")
            for part in self.log, self.runs.chains.known, self.compiler, self.contexts, self.sites:
                part.clear()
            self.recompiles.clear()


RUNTIME = Runtime()
