"""What Python did with a value between two operations, as far as bytecode can tell.

Some uses leave nothing on record: a comparison of a float, NumPy's look at an array's memory, a
call that hands its argument back. But the stacks of the operations show which instructions computed
something, and so the other instructions are the places where such a use may be.
"""

from __future__ import annotations

import builtins
import collections
import inspect
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from types import CodeType, ModuleType

import numpy as np

from ._bytecode import PyInstruction, listing
from ._expressions import (
    Expression,
    Expressions,
    Literal,
    Lookup,
    Name,
    Result,
    expressions,
    parts_of,
)
from ._files import cell_label, is_user_file
from ._stack import CodeFrame

_NUMPY = {"np", "numpy", "onp"}
_FAMILIAR = {"jax", "jnp", "lax", "math", *_NUMPY, *dir(builtins)}
_METHODS = {*dir(np.ndarray), *dir(list), *dir(dict), *dir(str), "replace", "_replace"}
_FORMATS = "FORMAT_", "CONVERT_VALUE"
_MOST_CALLS = 4  # How deep to read the functions that a function calls.

Keys = tuple[str, ...]  # A variable, and a path into what it holds.


class Activity:
    """The instructions that made operations, each with the functions that it called for that."""

    def __init__(self, stacks: Iterable[Sequence[CodeFrame]]) -> None:
        self._callees = collections.defaultdict[CodeType, dict[int, set[CodeType]]](dict)
        self._takers: dict[CodeType, dict[int, str]] = {}
        for stack in stacks:
            shown = [frame for frame in stack if frame.is_shown]
            for frame, inner in zip(shown, [*shown[1:], None]):
                callees = self._callees[frame.code].setdefault(frame.offset, set())
                callees.update([inner.code] if inner else ())

    def only_computes_with(self, code: CodeType, keys: Keys) -> bool:
        """Whether a function does nothing with a number but print it and give it to JAX."""
        pending, seen = [(code, keys)], set[tuple[CodeType, Keys]]()
        while pending:
            if (place := pending.pop()) not in seen:
                seen.add(place)
                onward = list(self._onward(*place))
                if None in onward:
                    return False
                pending += filter(None, onward)
        return True

    def _onward(self, code: CodeType, keys: Keys) -> Iterator[tuple[CodeType, Keys] | None]:
        """Each other variable that gets a value, and None for each use that cannot be followed."""
        found, instructions = expressions(code), listing(code).instructions
        closures = [x for x in code.co_consts if isinstance(x, CodeType)]
        yield from ((inner, keys) for inner in closures if keys[0] in inner.co_freevars)
        for now, after in zip(instructions, [*instructions[1:], instructions[0]]):
            call = found.calls.get(now.offset)
            for operand in found.operands[now.offset, now.op]:
                path = _keys_of(operand)
                is_method = call and operand is call.callee and isinstance(operand, Lookup)
                if is_method and (owner := path[:-1]) and owner == keys[: len(owner)]:
                    path = owner
                if not path or path != keys[: len(path)] or isinstance(after.argument, CodeType):
                    continue
                rest, callees = keys[len(path) :], self._callees[code].get(now.offset)
                if now.op in ("STORE_FAST", "STORE_DEREF"):
                    yield code, (now.argument, *rest)
                elif call and callees:
                    for callee in callees:
                        name = _parameter(callee, call, operand)
                        yield (callee, (name, *rest)) if name else None
                elif rest and (now.op in ("LOAD_ATTR", "LOAD_METHOD") or _is_keyed(found, now)):
                    pass  # The longer path is another instruction's operand.
                elif now.op.startswith(_FORMATS) or (call and call.function == "print"):
                    pass
                elif callees is None or callees:
                    yield None

    def host_calls(self, frame: CodeFrame) -> Iterator[int]:
        """The offsets of the later calls in which NumPy may take the result of a running one."""
        found = frame.expressions
        stores = found.stores_from.get(frame.offset, ())
        for call in (call for call in found.calls.values() if call.offset > frame.offset):
            names = {store.variable for store in stores if call.offset < found.end_of(store)}
            if self._gives_numpy(frame.code, call, {*names, found.calls.get(frame.offset, call)}):
                yield call.offset

    def _gives_numpy(
        self, code: CodeType, call: Result, values: Container[object], depth: int = _MOST_CALLS
    ) -> bool:
        """Whether a call may hand NumPy one of some expressions or variables."""
        arguments = call.arguments.values()
        given = [x for x in arguments if any(getattr(p, "name", p) in values for p in parts_of(x))]
        if not given:
            return False
        if any(not _NUMPY.isdisjoint(_keys_of(x)[:1]) for x in (call.callee, *arguments)):
            return True
        if (callees := self._callees[code].get(call.offset)) is None:
            return not _is_familiar(call)
        return any(
            self._gives_numpy(
                callee, inner, {_parameter(callee, call, x) for x in given}, depth - 1
            )
            for callee in callees
            if depth and is_user_file(callee.co_filename)
            for inner in expressions(callee).calls.values()
        )

    def idle_call_before(self, frame: CodeFrame) -> str | None:
        """A function that made no operation, and whose result a running instruction takes.

        It may be one with a custom derivative that returns its operand.
        """
        return self._takers_in(frame.code).get(frame.offset)

    def _takers_in(self, code: CodeType) -> dict[int, str]:
        """By offset, the instructions that take the result of such a call. -1 is `return`."""
        if code not in self._takers:
            takers = self._takers[code] = dict[int, str]()
            found = expressions(code)
            idle: dict[Expression, str] = {
                call: name for call in found.calls.values() if (name := self._idle(code, call))
            }
            stores = [store for stores in found.stores.values() for store in stores if idle]
            held: dict[str, str] = {}

            def source(value: Expression) -> str | None:
                parts = list(parts_of(value))
                names = (held.get(part.name) for part in parts if isinstance(part, Name))
                return next(filter(None, (*map(idle.get, parts), *names)), None)

            for store in sorted(stores, key=lambda store: store.offset):
                if name := source(store.value):
                    held[store.variable] = name
            for (offset, op), operands in found.operands.items() if idle else ():
                call, callees = found.calls.get(offset), self._callees[code].get(offset)
                given = (x for x in operands if not (call and callees and x is call.callee))
                if name := next(filter(None, map(source, given)), None):
                    takers[-1 if op == "RETURN_VALUE" else offset] = name
        return self._takers[code]

    def _idle(self, code: CodeType, call: Result) -> str | None:
        """The name of the idle call that this is, or whose result it returns."""
        if (callees := self._callees[code].get(call.offset)) is not None:
            users = (callee for callee in callees if is_user_file(callee.co_filename))
            return next(filter(None, (self._takers_in(callee).get(-1) for callee in users)), None)
        if not _may_apply_rule(call, code, None):
            return None
        return ".".join(_keys_of(call.callee)) or "a function"


def _may_apply_rule(
    call: Result, code: CodeType, space: Mapping[str, object] | None, depth: int = _MOST_CALLS
) -> bool:
    """False if it takes no variable, or calls a familiar function, or a plain one that does so."""
    has_star = listing(code).at(call.offset).op == "CALL_FUNCTION_EX"
    if not has_star and all(isinstance(x, Literal) for x in call.arguments.values()):
        return False
    if _is_familiar(call) and "map" not in call.function:
        return False
    own = *code.co_varnames, *code.co_freevars, *code.co_cellvars
    is_global = isinstance(call.callee, Name) and call.function not in own
    callee = (space or _globals_of(code.co_filename)).get(call.function) if is_global else None
    if not (depth and inspect.isfunction(callee)):
        return True
    inner = callee.__code__
    calls = expressions(inner).calls.values()
    return any(_may_apply_rule(x, inner, callee.__globals__, depth - 1) for x in calls)


def _globals_of(file: str) -> Mapping[str, object]:
    if cell_label(file):
        return vars(sys.modules["__main__"])
    spaces = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return next((space for space in spaces if space.get("__file__") == file), {})


def _is_familiar(call: Result) -> bool:
    """Whether it calls a class, or a function or method of Python's, NumPy's or JAX's."""
    is_method = isinstance(call.callee, Lookup) and call.function in _METHODS
    is_function = not _FAMILIAR.isdisjoint(_keys_of(call.callee)[:1])
    return is_method or is_function or call.function[:1].isupper()


def _keys_of(value: Expression) -> Keys:
    """`("config", "rate")` for `config.rate` or `config["rate"]`."""
    match value:
        case Name(name):
            return (name,)
        case Lookup(_, of, Literal(key)) if keys := _keys_of(of):
            return *keys, str(key)
    return ()


def _is_keyed(found: Expressions, now: PyInstruction) -> bool:
    return now.op == "BINARY_SUBSCR" and isinstance(found.operands[now.offset, now.op][-1], Literal)


def _parameter(callee: CodeType, call: Result, argument: Expression) -> str | None:
    """The parameter that an argument of a call becomes, or the object whose method is called."""
    names = callee.co_varnames[: callee.co_argcount + callee.co_kwonlyargcount]
    is_bound = names[:1] == ("self",)
    if argument is call.callee:
        return "self" if is_bound else None
    key = next((key for key, x in call.arguments.items() if x is argument), "")
    if key.isdigit():
        return next(iter(names[int(key) + is_bound : callee.co_argcount]), None)
    return key if key in names else None
