"""What a function can reach without being given it, through its closure and its globals."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, ModuleType

import jax
import numpy as np

from ._files import is_user_file
from ._objects import flatten

_MOST_OBJECTS = 2000  # That are opened in one search.


def reachable(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Functions or objects, and all that they lead to, each with a name. The nearest come first."""
    pending, seen, attributes = list(roots), dict[int, object](), set[str]()
    for name, value in pending:  # It grows.
        if isinstance(value, int | float | str | np.generic | np.ndarray | jax.Array):
            yield name, value
        elif id(value) not in seen and len(seen) < _MOST_OBJECTS:
            seen[id(value)] = value
            yield name, value
            pending += _parts(name, value, attributes)


def reachable_arrays(roots: Iterable[tuple[str, object]]) -> Iterator[object]:
    """The arrays among those, and in the pytrees among them, such as a library's layers."""
    for _, value in reachable(roots):
        if not isinstance(value, Mapping | list | tuple):
            yield from (leaf for _, leaf in flatten(value) if isinstance(leaf, jax.Array))


def _parts(name: str, value: object, attributes: set[str]) -> list[tuple[str, object]]:
    """What an object leads to. `attributes` gathers the names that the user's code looks up."""
    if inspect.isfunction(value):
        found: list[tuple[str, object]] = []
        own = is_user_file(value.__code__.co_filename)
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It is not yet assigned.
                found.append((variable if own else name, cell.cell_contents))
        if own:
            names = set(_names_in(value.__code__))
            attributes |= names
            found += [(n, value.__globals__[n]) for n in sorted(names) if n in value.__globals__]
        return found
    if isinstance(value, Mapping):
        return [
            (f"{name}[{key!r}]", x) for key, x in itertools.islice(value.items(), _MOST_OBJECTS)
        ]
    if isinstance(value, list | tuple):
        return [(f"{name}[{i}]", x) for i, x in enumerate(value[:_MOST_OBJECTS])]
    if isinstance(value, functools.partial):
        return [(name, x) for x in (value.func, value.args, value.keywords)]
    if inspect.ismethod(value):
        return [(name, value.__func__), ("self", value.__self__)]
    if isinstance(value, ModuleType) and not is_user_file(
        getattr(value, "__file__", None) or jax.__file__
    ):
        return []
    members = {**vars(type(value)), **getattr(value, "__dict__", {})}
    wanted = attributes | {"__call__", "__wrapped__"}
    return [(f"{name}.{key}", x) for key, x in members.items() if key in wanted]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
