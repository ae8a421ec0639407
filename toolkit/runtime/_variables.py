"""Finding the variable and tree path that hold an array."""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections.abc import Iterator, MappingView
from types import FrameType
from typing import Any

import jax
import numpy as np

from ..graph import is_user_file

MOST_LEAVES = 10_000  # In one variable. The rest of a larger one goes unnamed.
_SHELL_NAMES = {"In", "Out"}


class Variables:
    """The arrays that the user's frames held at one moment."""

    def __init__(self, outermost: int = 0) -> None:
        """Frames further out than depth `outermost` are not looked at."""
        self._names: dict[int, tuple[str, weakref.ref[Any]]] = {}
        self._on_host: dict[tuple[int, ...], list[tuple[str, weakref.ref[Any]]]] = {}
        frames = list(_stack())[::-1][outermost:]
        users = [frame for frame in frames if is_user_file(frame.f_code.co_filename)]
        spaces = [*map(_locals, users), *(frame.f_globals for frame in users[-1:])]
        for space in spaces:
            named = (pair for name, value in list(space.items()) for pair in _leaves(name, value))
            for name, leaf in sorted(named, key=lambda pair: pair[0].count("/")):
                self._names.setdefault(id(leaf), (name, weakref.ref(leaf)))
                if isinstance(leaf, np.ndarray):
                    self._on_host.setdefault(leaf.shape, []).append((name, weakref.ref(leaf)))

    def name_of(self, array: Any) -> str | None:
        """The outermost frame decides, and in it the shortest path."""
        name, holder = self._names.get(id(array), (None, None))
        if holder and holder() is array:
            return name
        alike = () if hasattr(array, "_segment") else self._on_host.get(array.shape, ())
        return next((name for name, leaf in alike[:8] if is_copy_of(leaf(), array)), None)


def is_copy_of(original: Any, array: Any) -> bool:
    """Whether `array` holds the data of a NumPy array. JAX converts those before we see them."""
    if original is None or original.shape != array.shape or original.dtype.kind not in "biufc":
        return False
    if jax.dtypes.canonicalize_dtype(original.dtype) != array.dtype:
        return False
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return False
    with np.errstate(over="ignore"):
        return original.astype(array.dtype).tobytes() == np.asarray(array).tobytes()


def _stack() -> Iterator[FrameType]:
    """From the caller of `Variables`. A frame that held itself would keep the rest alive."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back


def _locals(frame: FrameType) -> dict[str, Any]:
    space = frame.f_locals
    found = dict(space)
    # Before Python 3.13 the frame keeps that snapshot, which would keep replaced arrays alive.
    if type(space) is dict and frame.f_code.co_flags & 1 and sys.getrefcount(space) <= 3:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
            space.pop(name, None)
    return found


def _leaves(name: Any, value: Any) -> list[tuple[str, Any]]:
    if not isinstance(name, str) or not name[:1].isalpha() or name in _SHELL_NAMES:
        return []
    visits = itertools.count()

    def stop(node: Any) -> bool:
        large = type(node) in (list, tuple, dict) and len(node) > MOST_LEAVES
        return large or isinstance(node, Iterator | MappingView) or next(visits) > MOST_LEAVES

    pairs: Any = ()
    with contextlib.suppress(
        Exception
    ):  # Any object can be here, such as a list that holds itself.
        pairs = jax.tree.leaves_with_path(value, is_leaf=stop)
    return [
        (f"{name}/{jax.tree_util.keystr(path, simple=True, separator='/')}".rstrip("/"), leaf)
        for path, leaf in pairs
        if issubclass(type(leaf), jax.Array | np.ndarray)
    ]
