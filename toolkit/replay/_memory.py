"""The recomputed values that are kept, within a budget."""

from __future__ import annotations

import collections
import threading
from collections.abc import Hashable
from typing import Any

DEFAULT_BUDGET = 1 << 30

_ENTRY_BYTES = 1024  # What even the smallest array costs.


class Memory:
    """One budget in bytes, shared by a replay and all those inside it.

    Half of it keeps the values used most recently. The other half is `room` for a computation's
    own values. The newest value is kept whatever its size, so that a second look is free.
    """

    def __init__(self, budget: int = DEFAULT_BUDGET) -> None:
        self.budget = budget
        self.used = 0
        self.computed = 0  # Operations and programs that were run.
        self._entries = collections.OrderedDict[Hashable, tuple[Any, int]]()
        self._lock = threading.Lock()  # A widget works in a thread of its own.

    @property
    def room(self) -> int:
        return self.budget // 2

    def get(self, key: Hashable) -> Any:
        """The value, or None if it is not kept."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: Any, nbytes: int = 0) -> None:
        size = nbytes + _ENTRY_BYTES
        with self._lock:
            self.used += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size
            while self.used > self.room and len(self._entries) > 1:
                self.used -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.used = 0
