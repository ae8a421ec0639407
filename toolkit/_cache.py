"""The one mapping that keeps to a size."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(collections.OrderedDict[K, V]):
    """A dict from which `put` drops the oldest entries, once together they weigh over `limit`.

    `get` is a dict's own, which recording relies on: a library's cache runs Python for each
    lookup. `use` also counts the entry as new, so that the least recently used go first.
    """

    def __init__(self, limit: float, dropped: Callable[[V], object] = lambda value: None) -> None:
        super().__init__()
        self.limit, self.weight, self._dropped = limit, 0, dropped
        self._weights: dict[K, int] = {}

    def use(self, key: K) -> V | None:
        if (value := self.get(key)) is not None:
            self.move_to_end(key)
        return value

    def put(self, key: K, value: V, weight: int = 1) -> V:
        self.discard(key)
        self[key], self._weights[key] = value, weight
        self.weight += weight
        while self.weight > self.limit:
            oldest = next(iter(self.items()))
            self.discard(oldest[0])
            self._dropped(oldest[1])
        return value

    def discard(self, key: K) -> None:
        self.pop(key, None)
        self.weight -= self._weights.pop(key, 0)

    def clear(self) -> None:
        super().clear()
        self._weights.clear()
        self.weight = 0
