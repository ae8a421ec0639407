"""The recomputed values that are kept, within a budget."""

from __future__ import annotations

import threading
from collections.abc import Hashable

from .._cache import Cache
from .._compat import PyTree

DEFAULT_BUDGET = 1 << 30

_ENTRY_BYTES = 1024  # What even the smallest array costs.


class Memory:
    """One budget in bytes, shared by a replay and all those inside it.

    Half of it keeps the values used most recently. The other half is `room` for a computation's
    own values. The newest value is kept whatever its size, so that a second look is free.
    """

    def __init__(self, budget: int = DEFAULT_BUDGET) -> None:
        self.budget = budget
        self.computed = 0  # Operations and programs that were run.
        self._entries = Cache[Hashable, PyTree](self.room)
        self._lock = threading.Lock()  # A widget works in a thread of its own.

    @property
    def room(self) -> int:
        return self.budget // 2

    @property
    def used(self) -> int:
        return self._entries.weight

    def get(self, key: Hashable) -> PyTree:
        """The value, or None if it is not kept."""
        with self._lock:
            return self._entries.use(key)

    def put(self, key: Hashable, value: PyTree, nbytes: int = 0) -> None:
        size = nbytes + _ENTRY_BYTES
        with self._lock:
            self._entries.limit = max(self.room, size)
            self._entries.put(key, value, size)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
