"""The path by which code reaches what it calls, such as `self.blocks[i].attn`."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ._expressions import (
    Expression,
    Expressions,
    Literal,
    Lookup,
    LoopVariable,
    Name,
    Result,
    Unpacked,
)

# Functions that give a function which calls their first argument.
_WRAPPERS = {"vmap", "jit", "checkpoint", "remat", "partial", "Partial", "named_call"}


class Index(enum.Enum):
    """A key that the code does not spell out."""

    ITERATION = enum.auto()  # It counts the iterations of a loop, from 0.
    UNKNOWN = enum.auto()


Path = tuple[str | Index, ...]  # A variable, and then attributes and keys.


class Callee(NamedTuple):
    path: Path
    transformed: bool  # The code calls `jax.vmap(self.linear)` or the like.


def callee_at(code: Expressions, offset: int) -> Callee | None:
    """What the instruction at `offset` calls, if the code reaches it by a path."""
    if offset not in code.calls:
        return None
    callee = _assigned(code.calls[offset].callee, code, offset)
    transformed = False
    while isinstance(callee, Result) and callee.function.removeprefix("filter_") in _WRAPPERS:
        callee, transformed = callee.arguments.get("0"), True
    path = path_of(callee if transformed else code.calls[offset].callee, code, offset)
    return Callee(path, transformed) if path else None


def path_of(value: Expression, code: Expressions, offset: int) -> Path | None:
    """The path that an expression spells, through the variables assigned before `offset`."""
    match value:
        case Name(name):
            earlier = [store for store in code.stores.get(name, ()) if store.offset < offset]
            found = earlier and path_of(earlier[-1].value, code, earlier[-1].offset - 1)
            return found or (name,)
        case Lookup(_, of, Literal(key)) if isinstance(key, str | int):
            is_from_end = isinstance(key, int) and key < 0
            return _below(of, Index.UNKNOWN if is_from_end else str(key), code, offset)
        case Lookup(_, of, key):
            counts = _counts(_assigned(key, code, offset))
            return _below(of, Index.ITERATION if counts else Index.UNKNOWN, code, offset)
        case Unpacked(_, LoopVariable(Result() as call), index):
            function = call.function
            if function == "zip" or (function, index) == ("enumerate", 1):
                rows = call.arguments.get(str(index) if function == "zip" else "0")
                return path_of(LoopVariable(rows), code, offset)
            if (function, index) == ("items", 1) and isinstance(call.callee, Lookup):
                return _below(call.callee.of, Index.UNKNOWN, code, offset)
        case Unpacked(_, of, index):
            return _below(of, str(index), code, offset)
        case LoopVariable(Result() as call):
            if call.function == "values" and isinstance(call.callee, Lookup):
                return _below(call.callee.of, Index.UNKNOWN, code, offset)
            if call.function == "reversed":
                return _below(call.arguments.get("0"), Index.UNKNOWN, code, offset)
        case LoopVariable(Lookup(_, of, Literal(slice()))):
            return _below(of, Index.UNKNOWN, code, offset)
        case LoopVariable(of):
            return _below(of, Index.ITERATION, code, offset)
        case Result(callee=Name("super")):
            return ("super",)
    return None


def _below(of: Expression, key: str | Index, code: Expressions, offset: int) -> Path | None:
    path = path_of(of, code, offset)
    return path and (*path, key)


def _assigned(value: Expression, code: Expressions, offset: int) -> Expression:
    """What a variable was last given before `offset`. Any other expression is itself."""
    stores = code.stores.get(value.name, ()) if isinstance(value, Name) else ()
    return next((store.value for store in reversed(stores) if store.offset < offset), value)


def _counts(value: Expression) -> bool:
    """Whether it is the `i` of `for i in range(n)` or of `for i, x in enumerate(xs)`."""
    match value:
        case LoopVariable(Result() as call):
            return call.function == "range" and len(call.arguments) == 1
        case Unpacked(_, LoopVariable(Result() as call), 0):
            return call.function == "enumerate" and len(call.arguments) == 1
    return False
