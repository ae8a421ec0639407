"""The operations that have been traced, for each set of JAX's settings."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

from .._cache import Cache
from .._compat import config
from ._op import Op

MOST_OPS = 20_000  # In one context.
MOST_CONTEXTS = 32

_debug_nans, _debug_infs = config.debug_nans, config.debug_infs
_guard, _trace_context = config.transfer_guard, config.trace_context


class Context:
    """`key` has all that can change what a function traces to, and `settings` how that runs."""

    def __init__(self, key: Hashable, settings: config.Settings) -> None:
        self.key, self.settings = key, settings
        self.table = Cache[Hashable, Any](MOST_OPS)
        self.unfused = weakref.WeakValueDictionary[Hashable, Op]()


class Contexts:
    def __init__(self) -> None:
        self._all = Cache[Hashable, Context](MOST_CONTEXTS)
        self._latest = Context((), ())

    def current(self) -> Context | None:
        """The context in force, or None while JAX's debugging flags must see each operation."""
        if _debug_nans.value or _debug_infs.value or _guard.value not in (None, "allow"):
            return None
        key, latest = _trace_context(), self._latest
        if key == latest.key:
            return latest
        if config.wants_each_result():
            return None
        self._latest = latest = self.of(key)
        return latest

    def of(self, key: Hashable) -> Context:
        """The context for `key`, which is that of the settings in force."""
        if (context := self._all.get(key)) is None:
            settings = config.settings()  # Equal settings are one object, to be compared quickly.
            shared = (other.settings for other in self._all.values() if other.settings == settings)
            context = self._all.put(key, Context(key, next(shared, settings)))
        return context

    def clear(self) -> None:
        self._all.clear()
        self._latest = Context((), ())
