"""Finding the variable and tree path that hold an array.

`named_leaves` reads given variables once. `Variables` searches the running frames, and may be asked
long afterwards, when the variables have changed and an array's address has been used again. So it
gives a name only after following its path and seeing the array there.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from .._compat import Function, Value
from ._files import is_user_file
from ._objects import KerasWeight, flatten, held_leaves
from ._paths import KeyPath, path_name

_SHELL_NAMES = {"In", "Out"}


class Variable(NamedTuple):
    """A variable that a running function or cell can see."""

    code: CodeType
    is_global: bool
    name: str


class VariableReader:
    """Reads a variable again and again, and looks for its frame first where that last was."""

    __slots__ = ("_depth", "variable")

    def __init__(self, variable: Variable) -> None:
        self.variable, self._depth = variable, 1

    def value(self) -> object:
        code, is_global, name = self.variable
        frame: FrameType | None
        try:
            frame = sys._getframe(self._depth)
        except ValueError:
            frame = None
        if frame is None or frame.f_code is not code:
            frame, self._depth = sys._getframe(1), 1
            while frame and frame.f_code is not code:
                frame, self._depth = frame.f_back, self._depth + 1
        return frame and (frame.f_globals if is_global else _locals(frame)).get(name)


Readers = dict[int, VariableReader]  # By the `id` of the variable, which the reader holds.


class Seen:
    """What has been read of the user's variables. It is good until their code runs again."""

    def __init__(self, readers: Readers | None = None) -> None:
        """`readers` are those that were used before from the same call stack."""
        self.searched = False  # Whether a new `Variables` has been made in that time.
        self._readers = {} if readers is None else readers
        self._values: dict[int, object] = {}
        # By `id`. It holds the node, so that its `id` stays its own.
        self._children: dict[int, tuple[object, dict[KeyPath, object]]] = {}

    def value(self, variable: Variable) -> object:
        if (key := id(variable)) not in self._values:
            if key not in self._readers:
                self._readers[key] = VariableReader(variable)
            self._values[key] = self._readers[key].value()
        return self._values[key]

    def child(self, node: object, key: object) -> object:
        """What is under `key` in any node of a tree, or None."""
        with contextlib.suppress(Exception):  # A key may refuse to be hashed or compared.
            if id(node) not in self._children:
                self._children[id(node)] = node, dict(flatten(node, lambda part: part is not node))
            return self._children[id(node)][1].get((key,))
        return None


class Holder(NamedTuple):
    """A variable and a path into its tree. It keeps no array alive."""

    variable: Variable
    path: KeyPath
    boxes: int = 0  # How many of the last keys only open Flax's box around a parameter.
    is_numpy: bool = False  # Whether it held NumPy's data when it was found.

    @property
    def name(self) -> str:
        return path_name(self.variable.name, self.path[: len(self.path) - self.boxes]).rstrip("/")

    def value(self, variables: Seen) -> object:
        """What is there now, or None."""
        node: Any = variables.value(self.variable)
        key: Any
        for key in self.path:
            kind = type(key)
            if kind is DictKey and type(node) is dict:
                node = node.get(key.key)
            elif kind is SequenceKey and (type(node) is list or type(node) is tuple):
                node = node[key.idx] if key.idx < len(node) else None
            elif kind is GetAttrKey and key.name in getattr(node, "__dict__", ()):
                node = node.__dict__[key.name]
            elif kind is GetAttrKey and key.name in getattr(type(node), "_fields", ()):
                node = getattr(node, key.name)
            elif kind is KerasWeight:
                node = key.value()
            else:
                node = variables.child(node, key)
        return node

    def holds(self, array: Value, variables: Seen) -> bool:
        """Whether `array` is there now or, for NumPy data, the original that JAX converted."""
        value = self.value(variables)
        return value is array or (_is_on_host(array) and is_copy_of(value, array))


class Variables:
    """Where the user's frames held their arrays at one moment."""

    def __init__(self, outermost: int = 0) -> None:
        """Frames further out than depth `outermost` are not looked at."""
        self._holders: dict[int, list[Holder]] = {}
        self._on_host: dict[tuple[int, ...], list[Holder]] = {}
        for code, is_global, space in _spaces(outermost):
            found = (
                pair
                for name, value in list(space.items())
                for pair in _leaves(Variable(code, is_global, name), value)
            )
            for holder, leaf in sorted(found, key=lambda pair: len(pair[0].path)):
                self._holders.setdefault(_address(leaf), []).append(holder)
                if isinstance(leaf, np.ndarray):
                    self._on_host.setdefault(leaf.shape, []).append(holder)

    def guesses(self, array: Value) -> list[Holder]:
        """What held this array, or one at the same address. `Holder.holds` tells which."""
        return self._holders.get(_address(array), [])

    def holders_of(self, array: Value) -> list[Holder]:
        """All that still hold `array`. The outermost frame comes first, and in it short paths.

        But a variable that a frame's running line spells comes before the others of that frame.
        """
        guesses, variables = self.guesses(array), Seen()
        found = [holder for holder in guesses if holder.holds(array, variables)]
        if found or not _is_on_host(array):
            return spelled_first(found)
        found = [h for h in self._on_host.get(np.shape(array), ()) if h.holds(array, variables)]
        # A converted copy is known by its data alone, which two arrays may have in common.
        return found if len({id(holder.value(variables)) for holder in found}) == 1 else []

    def name_of(self, array: Value) -> str | None:
        return next((holder.name for holder in self.holders_of(array)), None)


def spelled_first(holders: list[Holder]) -> list[Holder]:
    """So in `step(state)`, the initial weights are `state/params`, though `params` has them too."""
    if len({holder.variable for holder in holders}) < 2:
        return holders
    words = {frame.f_code: _words_running(frame) for frame in _user_frames(0)}
    ranked = list[Holder]()
    for code, alike in itertools.groupby(holders, lambda holder: holder.variable.code):
        spelled = words.get(code, ())
        ranked += sorted(alike, key=lambda holder: holder.variable.name not in spelled)
    return ranked


def _words_running(frame: FrameType) -> set[str]:
    """The words on the lines of the call, or other expression, that a frame is in."""
    positions = itertools.islice(frame.f_code.co_positions(), max(frame.f_lasti, 0) // 2, None)
    first, last, *_ = next(positions)
    lines = linecache.getlines(frame.f_code.co_filename)[first - 1 : last] if first else ()
    return set(re.findall(r"\w+", "".join(lines)))


def named_leaves(
    variables: Iterable[tuple[str, object]], wanted: Callable[[object], bool]
) -> Iterator[tuple[str, Value]]:
    """The `wanted` leaves of some variables, under names such as `params/dense/kernel`."""
    for variable, tree in variables:
        for path, boxes, leaf in held_leaves(tree):
            if wanted(leaf):
                yield path_name(variable, path[: len(path) - boxes]), leaf


def captured_variables(fn: Function) -> Iterable[tuple[str, object]]:
    """The globals and the closure of a function. A model, or a method's `self`, is named ""."""
    found: dict[str, object] = {"": getattr(fn, "__self__", fn)}
    if inspect.isfunction(inner := inspect.unwrap(fn)):
        code, space = inner.__code__, inner.__globals__
        found |= {name: space[name] for name in code.co_names if name in space}
        for name, cell in zip(code.co_freevars, inner.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The variable is not yet assigned.
                found[name] = cell.cell_contents
    return found.items()


def visible_variables() -> Iterator[tuple[str, object]]:
    """The variables that the user's running frames can see, the outermost first."""
    for _, _, space in _spaces(0):
        yield from (pair for pair in list(space.items()) if _is_users_name(pair[0]))


def generator_variables(generator: object) -> Iterator[tuple[str, object]]:
    """The locals of a paused generator, and then of those that it yields from."""
    while frame := getattr(generator, "gi_frame", None):
        yield from frame.f_locals.items()
        generator = getattr(generator, "gi_yieldfrom", None)


def is_copy_of(original: object, array: Value) -> bool:
    """Whether `array` holds the data of a NumPy array. JAX converts those before we see them."""
    if not isinstance(original, np.ndarray) or original.dtype.kind in "OSUMm":
        return False
    original = np.asarray(original)  # A subclass may record what is done with it.
    if original.shape != getattr(array, "shape", None) or isinstance(array, jax.Ref):
        return False
    if jax.dtypes.canonicalize_dtype(original.dtype) != array.dtype:
        return False
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return False
    if (data := np.asarray(array)).__array_interface__ == original.__array_interface__:
        return True
    with np.errstate(over="ignore"):
        parts = (original.flat[:4], data.flat[:4]), (original, data)
        return all(old.astype(new.dtype).tobytes() == new.tobytes() for old, new in parts)


def _is_on_host(array: Value) -> bool:
    return not isinstance(array, jax.Array | jax.Ref) and hasattr(array, "__array__")


def _address(array: Value) -> int:
    """What an array shares with JAX's view of it."""
    return np.asarray(array).ctypes.data if _is_on_host(array) else id(array)


def _user_frames(outermost: int) -> list[FrameType]:
    """The user's running frames, outermost first, from depth `outermost` on."""
    # This frame is left out. If it held itself, it would keep all the others alive.
    frames: list[FrameType] = [sys._getframe(1)]
    while caller := frames[-1].f_back:
        frames.append(caller)
    return [f for f in frames[::-1][outermost:] if is_user_file(f.f_code.co_filename)]


def _spaces(outermost: int) -> list[tuple[CodeType, bool, Mapping[str, object]]]:
    """The locals of each of those frames, and the globals of the last. Each says which it is."""
    users = _user_frames(outermost)
    spaces = [(frame.f_code, False, _locals(frame)) for frame in users]
    return spaces + [(f.f_code, True, f.f_globals) for f in users[-1:] if _is_function(f)]


def _is_users_name(name: object) -> bool:
    return isinstance(name, str) and name[:1].isalpha() and name not in _SHELL_NAMES


def _is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _locals(frame: FrameType) -> Any:
    space = frame.f_locals
    # Before Python 3.13 the frame keeps that snapshot, which would keep replaced arrays alive.
    if type(space) is not dict or not _is_function(frame) or sys.getrefcount(space) > 3:
        return space
    found = space.copy()
    for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
        space.pop(name, None)
    return found


def _leaves(variable: Variable, value: object) -> list[tuple[Holder, object]]:
    if not _is_users_name(variable.name):
        return []
    return [
        (Holder(variable, path, boxes, isinstance(leaf, np.ndarray)), leaf)
        for path, boxes, leaf in held_leaves(value)
        if issubclass(type(leaf), jax.Array | jax.Ref | np.ndarray)
    ]
