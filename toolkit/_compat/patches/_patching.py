"""Applying and undoing the rows of the table."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import enum
import functools
import os
import pathlib
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from .. import private

_NOT_SET = object()
_PACKAGE_DIR = os.path.join(pathlib.Path(__file__).parents[2], "")

_in_use: dict[tuple[str, ...], tuple[set[object], contextlib.ExitStack]] = {}  # By the targets.
_lock = threading.RLock()


class Need(enum.Enum):
    REQUIRED = enum.auto()  # Lazy mode would go wrong without it, and so refuses to start.
    OPTIONAL = enum.auto()  # Without it lazy mode is slower, or one call raises JAX's own error.
    LIBRARY = enum.auto()  # It waits until the program imports that library.
    TEMPORARY = enum.auto()  # It is in place only for the time of one call.


@dataclasses.dataclass(frozen=True)
class Patch:
    """Attributes that are replaced together, or not at all.

    A target is `module:attribute`, or `module:table[primitive]` for a rule. `replace` is given the
    caller's argument and the originals, and returns their replacement or a tuple of those.
    """

    need: Need
    targets: tuple[str, ...]
    replace: Callable[..., Any]
    fixed_in: tuple[int, ...] | None = None  # The release of JAX that has no need of it.

    @property
    def name(self) -> str:
        return self.replace.__name__

    def missing(self) -> list[str]:
        return [target for target in self.targets if _locate(target) is None]

    def apply(self, argument: object, undo: contextlib.ExitStack) -> None:
        """Replace the targets until `undo` is closed, unless this JAX lacks one or has the fix."""
        if self.fixed_in and jax.__version_info__ >= self.fixed_in:
            return
        if len(slots := [*filter(None, map(_locate, self.targets))]) < len(self.targets):
            return
        made = self.replace(argument, *(original for *_, original in slots))
        for (owner, key, original), new in zip(slots, made if len(slots) > 1 else [made]):
            if isinstance(owner, dict):
                undo.callback(owner.__setitem__, key, original)
                owner[key] = new
            else:
                own = vars(owner).get(key, _NOT_SET)
                undo.callback(
                    *((delattr, owner, key) if own is _NOT_SET else (setattr, owner, key, own))
                )
                setattr(owner, key, new)

    @contextlib.contextmanager
    def applied(self, argument: object = None) -> Iterator[None]:
        """Blocks may overlap, on any threads. They share what the first applied, until the last."""
        block = object()
        try:
            with _lock:
                blocks, undo = _in_use.setdefault(self.targets, (set(), contextlib.ExitStack()))
                blocks.add(block)
                if len(blocks) == 1:
                    self.apply(argument, undo)
            yield
        finally:
            with _lock:
                blocks, undo = _in_use[self.targets]
                blocks.discard(block)
                if not blocks:
                    undo.close()


class Installation:
    """The lasting patches, from lazy mode's first use until the extension is unloaded."""

    def __init__(self, table: Sequence[Patch]) -> None:
        self._table, self._undo = table, contextlib.ExitStack()
        self._hooks: object = None
        self._waiting: dict[str, Patch] = {}  # By the module of a library.

    def install(self, hooks: object) -> None:
        if self._hooks is None:
            private.require("lazy mode")
            required = (row for row in self._table if row.need is Need.REQUIRED)
            if missing := [name.replace(":", ".") for row in required for name in row.missing()]:
                raise private.unsupported("Lazy mode", missing)
            self._hooks = hooks
            # Or JAX's messages would give a line of a patch as the user's.
            source_info_util.register_exclusion(_PACKAGE_DIR)
            for row in self._table:
                if row.need is Need.LIBRARY:
                    self._waiting[row.targets[0].partition(":")[0]] = row
                elif row.need is not Need.TEMPORARY:
                    row.apply(hooks, self._undo)
        self.adapt_libraries()

    def adapt_libraries(self) -> None:
        """Patch the libraries that the program has imported since the last call."""
        for module in list(self._waiting):
            if module in sys.modules and (row := self._waiting.pop(module, None)):
                row.apply(self._hooks, self._undo)

    def on_undo(self, callback: Callable[[], None]) -> None:
        """For a row that goes on to change more than its targets."""
        self._undo.callback(callback)

    def undo(self) -> None:
        self._undo.close()
        self._hooks, self._waiting = None, {}


def _locate(target: str) -> tuple[Any, Any, Any] | None:
    """The object or table that has a target, its name or key there, and its value."""
    path, _, primitive = target.removesuffix("]").partition("[")
    module, _, attributes = path.partition(":")
    *owners, name = attributes.split(".")
    try:
        owner = functools.reduce(getattr, owners, pkgutil.resolve_name(f"{module}:"))
        value = getattr(owner, name) if hasattr(owner, name) else getattr(builtins, name)
    except (ImportError, AttributeError):
        return None
    if not primitive:
        return owner, name, value
    return next(((value, key, rule) for key, rule in value.items() if key.name == primitive), None)
