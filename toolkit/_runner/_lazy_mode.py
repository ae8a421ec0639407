"""Switching lazy mode on as soon as the user's code has imported JAX, and no sooner.

JAX reads its environment variables when it is imported, and scripts often set them first.
"""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..runtime import Latest

_LIBRARIES = {"jax", "equinox", "flax", "numpyro"}  # Those that lazy mode patches.


class LazyMode(contextlib.ExitStack):
    """A `with` block that is in lazy mode from the time that JAX has been imported.

    It is an import hook too. That way a library is patched before its first use.
    """

    latest: Latest  # Once it is on.

    def __init__(self, summaries: str | None = None) -> None:
        super().__init__()
        self.is_on = False
        self._summaries, self._thread = summaries, threading.get_ident()
        self._busy = False  # Whether this is at work already, further up the stack.

    def __enter__(self) -> LazyMode:
        sys.meta_path.insert(0, self)
        self.callback(self._unhook)
        self._after_import()
        return self

    def _unhook(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # A part of toolkit imports JAX too, and must be whole before lazy mode can begin.
        is_watched = name in _LIBRARIES or name.startswith("toolkit.")
        if self._busy or not is_watched or threading.get_ident() != self._thread:
            return None
        self._busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._busy = False
        if spec and spec.loader:
            spec.loader = _WatchedLoader(spec.loader, self._execute)
        return spec

    def _execute(self, execute: Callable[[], None]) -> None:
        was_busy, self._busy = self._busy, True  # What it imports in turn is not watched.
        try:
            execute()
        finally:
            self._busy = was_busy
        if not was_busy and self in sys.meta_path:
            self._after_import()

    def _after_import(self) -> None:
        if "jax" not in sys.modules:
            return
        self._busy = True
        try:
            from .. import runtime, summary
            from .._compat import patches

            if not self.is_on:
                self.latest = self.enter_context(runtime.Latest())
                self.enter_context(runtime.lazy())
                if self._summaries:
                    self.enter_context(summary.summaries(self._summaries))
                self.is_on = True
            patches.adapt_libraries()
        finally:
            self._busy = False


class _WatchedLoader(importlib.abc.Loader):
    """Stands for a module's loader until the module runs, and has `around` run it."""

    def __init__(
        self, loader: importlib.abc.Loader, around: Callable[[Callable[[], None]], None]
    ) -> None:
        self._loader, self._around = loader, around

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._around(lambda: self._loader.exec_module(module))
