"""The Python state that a function reaches without being given it, which tracing could spoil."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ..._compat import jaxprs
from ...graph import is_user_file

_MOST_OBJECTS = 100_000
_DRAWN_FROM = Iterator, np.random.Generator, np.random.RandomState
_NOT_STATE = type, types.ModuleType, jax.Array, np.ndarray, str


class Captured:
    """What a function's closure, its `self` and the globals that it names hold now."""

    def __init__(self, fn: Any) -> None:
        # Whether it reaches an iterator, or a mutable object that holds arrays, such as a model.
        self.is_stateful = False
        self.has_tracers = False
        self._undo: list[Callable[[], Any]] = []
        seen: dict[tuple[int, bool], Any] = {}
        todo = [(fn, False)]
        while todo and not self.is_stateful:
            item, in_object = todo.pop()
            self.is_stateful = isinstance(item, _DRAWN_FROM) or len(seen) > _MOST_OBJECTS
            self.is_stateful |= in_object and isinstance(item, jax.Array)
            self.has_tracers |= isinstance(item, jaxprs.Tracer)
            if (id(item), in_object) not in seen and not isinstance(item, _NOT_STATE):
                seen[id(item), in_object] = item
                todo += self._inside(item, in_object)

    def _inside(self, item: Any, in_object: bool) -> list[tuple[Any, bool]]:
        if isinstance(item, types.FunctionType):
            parts = [*(item.__closure__ or ()), item.__defaults__, *self._globals(item)]
            return [(part, False) for part in parts]
        if isinstance(item, types.MethodType):
            parts = [item.__func__, item.__self__]
        elif isinstance(item, functools.partial):
            parts = [item.func, item.args, item.keywords]
        elif isinstance(item, types.CellType):
            parts = self._cell(item)
        elif isinstance(item, list | dict):
            self._undo.append(functools.partial(_refill, item, item.copy()))
            parts = list(item.values() if isinstance(item, dict) else item)
        elif isinstance(item, tuple | Mapping):
            parts = list(item.values() if isinstance(item, Mapping) else item)
        elif type(item).__module__.startswith(("jax", "logging")):
            return []
        else:
            frozen = getattr(getattr(item, "__dataclass_params__", None), "frozen", False)
            slots = (getattr(item, name, None) for name in getattr(item, "__slots__", ()))
            own = [getattr(item, "__dict__", None), *slots]
            members = vars(type(item)).values()
            own += [x for x in members if isinstance(x, jax.Array) or _is_users_function(x)]
            return [(part, in_object or not frozen) for part in own]
        return [(part, in_object) for part in parts]

    def _cell(self, cell: types.CellType) -> list[Any]:
        try:
            held = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            return []
        self._undo.append(functools.partial(setattr, cell, "cell_contents", held))
        return [held]

    def _globals(self, fn: types.FunctionType) -> list[Any]:
        space = fn.__globals__
        names = _names_in(fn.__code__) if _is_users_function(fn) else ()
        held = {name: space[name] for name in names if name in space}
        self._undo.append(functools.partial(space.update, held))
        return list(held.values())

    def restore(self) -> None:
        for step in self._undo:
            step()


def updates_a_parameter(fn: Any) -> bool:
    """Whether it has `x += ...` for a parameter, which changes a NumPy array but not a tracer."""
    if (code := getattr(inspect.unwrap(fn), "__code__", None)) is None:
        return False
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return any(
        operation.opname == "BINARY_OP"
        and operation.argrepr.endswith("=")
        and store.argrepr.partition(",")[0] in parameters  # Python may join it with the next load.
        for operation, store in itertools.pairwise(dis.get_instructions(code))
    )


def _refill(container: Any, held: Any) -> None:
    if isinstance(container, list):
        container[:] = held
    else:
        container.update(held)
        for key in container.keys() - held.keys():
            del container[key]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_users_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and is_user_file(value.__code__.co_filename)
