"""What a function assigns, calls and returns, as expressions rebuilt from its bytecode.

We run the instructions once, in order, on a stack of expressions in place of values. For `y, _ =
self.cell(x)` that gives `Store("y", Unpacked(Result(Lookup(Name("self"), "cell"), ...), 0))`. An
instruction may have computed arrays, and its `offset` is what a traceback then shows.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from types import CodeType
from typing import Any, TypeAlias

from ._bytecode import ALWAYS_JUMPS, COLLECTS, ENDS, IGNORED, PyInstruction, listing


@dataclasses.dataclass(eq=False, slots=True)
class Name:
    name: str


@dataclasses.dataclass(eq=False, slots=True)
class Literal:
    value: object


@dataclasses.dataclass(eq=False, slots=True)
class Lookup:
    """`of.key` or `of[key]`."""

    offset: int
    of: Expression
    key: Expression


@dataclasses.dataclass(eq=False, slots=True)
class Unpacked:
    """One target of `a, b = of`. A starred target leaves the `count` unknown."""

    offset: int
    of: Expression
    index: int
    count: int | None


@dataclasses.dataclass(eq=False, slots=True)
class LoopVariable:
    """The variable of a `for` loop."""

    of: Expression


@dataclasses.dataclass(eq=False, slots=True)
class Result:
    """What a call or an operator gave. Arguments go by their keywords, or else their positions."""

    offset: int
    callee: Expression = None
    arguments: dict[str, Expression] = dataclasses.field(default_factory=dict)

    @property
    def function(self) -> str:
        """The last word of what is called: `vmap` for `jax.vmap`."""
        match self.callee:
            case Name(name) | Lookup(key=Literal(str(name))):
                return name
        return ""


@dataclasses.dataclass(eq=False, slots=True)
class Built:
    """A tuple, a list or a dict that is written out."""

    parts: dict[str, Expression]


@dataclasses.dataclass(eq=False, slots=True)
class Collected:
    """A comprehension, whose loop starts at `offset`. It is `[]` until it has an `element`."""

    offset: int
    element: Expression = None


@dataclasses.dataclass(eq=False, slots=True)
class Conditional:
    """`first if condition else second`."""

    first: Expression
    second: Expression


Expression: TypeAlias = (
    Name
    | Literal
    | Lookup
    | Unpacked
    | LoopVariable
    | Result
    | Built
    | Collected
    | Conditional
    | None
)


@dataclasses.dataclass(eq=False, slots=True)
class Store:
    """An assignment. The variable of `self.h = ...` is `.h`."""

    offset: int
    variable: str
    value: Expression
    sources: frozenset[int]  # The offsets of the instructions whose results make up the value.
    loop: int | None  # Where the comprehension in it starts, if it has one.


@dataclasses.dataclass(eq=False, slots=True)
class Change:
    """`variable[key] = value`. With no key it appends the value or, with none, does more."""

    offset: int
    key: str | None
    value: Expression = None


_NULL = Literal(None)  # What Python pushes beside a function, in place of `self`.
_SLICE = Literal(slice(None))  # Any slice.
_STORES = {"STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"}
_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLASSDEREF")
_MUTATES = {"append", "extend", "insert", "pop", "update", "setdefault", "reverse", "clear"}
_KEEPS_TOP = {"GET_ITER", "RESUME", "MAKE_CELL", "COPY_FREE_VARS", *IGNORED}
_ONLY_POPS = ("POP", "STORE", "DELETE", "END_FOR", "DICT_", "LIST_EXTEND", "SET_UPDATE", "JUMP")


class Expressions:
    """The assignments, calls and returns of one code object."""

    def __init__(self, code: CodeType) -> None:
        self.calls: dict[int, Result] = {}  # By offset.
        self.returns: list[Expression] = []
        self.stores = collections.defaultdict[str, list[Store]](list)  # By variable, in order.
        self.stores_from = collections.defaultdict[int, list[Store]](list)  # By their `sources`.
        self.changes = collections.defaultdict[str, list[Change]](list)  # By variable, in order.
        self.subscripts = collections.defaultdict[str, list[int]](list)  # Where `x[0]` is read.
        # What each instruction takes, by its offset and its name, as two may share an offset.
        self.operands: dict[tuple[int, str], list[Expression]] = {}
        self._stack: list[Expression] = []
        self._taken: list[Expression] = []  # By the current instruction.
        self._keywords: tuple[str, ...] = ()
        self._run(listing(code).instructions)

    def end_of(self, store: Store) -> float:
        """Where the variable of an assignment is next assigned."""
        later = (x.offset for x in self.stores[store.variable] if x.offset > store.offset)
        return min(later, default=math.inf)

    def _run(self, instructions: list[PyInstruction]) -> None:
        waiting: dict[int, list[Expression]] = {}  # The stack at each target of a jump.
        ends_loop = {now.offset for now in instructions if now.op == "END_FOR"}
        falls_through = True
        for now in instructions:
            if (arriving := waiting.pop(now.offset, None)) is not None:
                self._stack = _merged(self._stack, arriving) if falls_through else arriving
            elif not falls_through:
                self._stack = []  # An exception handler starts here.
            self._taken = self.operands.setdefault((now.offset, now.op), [])
            self._step(now)
            if ("JUMP" in now.op or now.op == "FOR_ITER") and now.argument > now.offset:
                # Python 3.11 drops a loop's iterator as it jumps, and later ones at the target.
                drops = now.op == "FOR_ITER" and now.argument not in ends_loop
                taken = self._stack[:-2] if drops else self._stack[:]
                waiting[now.argument] = _merged(waiting.get(now.argument, taken), taken)
                self._pop(now.op.endswith("OR_POP"))
            falls_through = now.op not in ALWAYS_JUMPS and now.op not in ENDS

    def _pop(self, count: int) -> list[Any]:
        kept = max(len(self._stack) - count, 0)
        taken, self._stack[kept:] = self._stack[kept:], []
        self._taken += taken
        return [None] * (count - len(taken)) + taken

    def _step(self, now: PyInstruction) -> None:
        offset, op, argument, effect, _ = now
        stack, pop = self._stack, self._pop
        if op == "KW_NAMES":
            self._keywords = argument
        elif op in _KEEPS_TOP:
            pass
        elif op.startswith(_LOADS):
            stack += [_NULL] * (effect - 1)
            stack.append(Name(argument))
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL"):
            stack.append(_NULL if op == "PUSH_NULL" else Literal(argument))
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [Lookup(offset, pop(1)[0], Literal(argument)), *[_NULL] * effect]
        elif op == "LOAD_SUPER_ATTR":
            parent = Result(offset, pop(3)[0])
            stack += [Lookup(offset, parent, Literal(argument)), *[_NULL] * (2 + effect)]
        elif op == "BINARY_SUBSCR":
            stack.append(found := Lookup(offset, *pop(2)))
            match found:
                case Lookup(_, Name(variable), Literal(int() | str())):
                    self.subscripts[variable].append(offset)
        elif op == "BUILD_SLICE":
            pop(argument)
            stack.append(_SLICE)
        elif op == "BINARY_SLICE":
            stack.append(Lookup(offset, pop(3)[0], _SLICE))
        elif op in _STORES:
            self._store(offset, argument, pop(1)[0])
        elif op == "STORE_ATTR":
            self._store(offset, "." + argument, pop(2)[0])
        elif op == "STORE_SUBSCR":
            value, container, key = pop(3)
            is_word = isinstance(key, Literal) and isinstance(key.value, str)
            change = Change(offset, key.value, value) if is_word else Change(offset, None)
            self._change(container, change)
        elif op == "DELETE_SUBSCR":
            self._change(pop(2)[0], Change(offset, None))
        elif op in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            self._call(now, pop(1 - effect))
        elif op in ("UNPACK_SEQUENCE", "UNPACK_EX"):
            (of,), count = pop(1), argument if op == "UNPACK_SEQUENCE" else None
            known = [Unpacked(offset, of, i, count) for i in range(count or argument & 0xFF)]
            stack += [None] * (1 + effect - len(known)) + known[::-1]
        elif op in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"):
            stack.append(_built(now, pop(1 - effect)))
        elif op in COLLECTS:
            element = pop(-effect)[-1]
            if len(stack) >= argument and isinstance(made := stack[-argument], Collected):
                made.element = element if argument > 1 else None  # `[*a, b]` has no loop.
        elif op == "FOR_ITER":
            stack.append(LoopVariable(stack[-1] if stack else None))
        elif op == "COPY":
            stack.append(stack[-argument] if len(stack) >= argument else None)
        elif op == "SWAP":
            swapped = pop(argument)
            stack += [swapped[-1], *swapped[1:-1], swapped[0]]
        elif op in ("RETURN_VALUE", "RETURN_CONST"):
            self.returns.append(pop(1)[0] if op == "RETURN_VALUE" else Literal(argument))
        elif op.startswith(_ONLY_POPS):
            pop(max(-effect, 0))
        else:
            pop(max(1 - effect, 0))
            stack += [Result(offset)] * max(effect, 1)

    def _call(self, now: PyInstruction, taken: list[Any]) -> None:
        callee, *given = [part for part in taken if part is not _NULL] or [None]
        keywords, self._keywords = self._keywords, ()
        if now.op == "CALL_KW":
            keywords = getattr(given.pop(), "value", ())
        keys = [*map(str, range(len(given) - len(keywords))), *keywords]
        arguments = {} if now.op == "CALL_FUNCTION_EX" else dict(zip(keys, given))
        self.calls[now.offset] = Result(now.offset, callee, arguments)
        self._stack.append(self.calls[now.offset])
        if isinstance(callee, Lookup) and (method := self.calls[now.offset].function) in _MUTATES:
            added = arguments.get("0") if method == "append" else None
            self._change(callee.of, Change(now.offset, None, added))

    def _change(self, container: Expression, change: Change) -> None:
        while isinstance(container, Lookup):
            container, change = container.of, Change(change.offset, None)
        if isinstance(container, Name):
            self.changes[container.name].append(change)

    def _store(self, offset: int, variable: str, value: Expression) -> None:
        parts = list(parts_of(value))
        sources = frozenset(p.offset for p in parts if isinstance(p, Result | Lookup | Unpacked))
        loop = next((p.offset for p in parts if isinstance(p, Collected) and p.element), None)
        self.stores[variable].append(store := Store(offset, variable, value, sources, loop))
        for source in sources:
            self.stores_from[source].append(store)


expressions = functools.lru_cache(maxsize=4096)(Expressions)


def _built(now: PyInstruction, taken: list[Any]) -> Expression:
    if not taken:
        return Collected(now.offset)
    if now.op == "BUILD_CONST_KEY_MAP":
        return Built(dict(zip(map(str, getattr(taken[-1], "value", ())), taken)))
    if now.op != "BUILD_MAP":
        return Built({str(i): part for i, part in enumerate(taken)})
    keys, values = taken[::2], taken[1::2]
    known = all(isinstance(key, Literal) for key in keys)
    return Built({str(key.value): x for key, x in zip(keys, values)}) if known else None


def _merged(first: list[Expression], second: list[Expression]) -> list[Expression]:
    return [a if a is b else Conditional(a, b) for a, b in zip(first, second)]


def parts_of(value: Expression) -> Iterator[Expression]:
    """An expression, and those whose values it holds or picks from. Operands are not among them."""
    pending, seen = [value], set[Expression]()
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        yield part
        match part:
            case Lookup(of=inner) | Unpacked(of=inner) | Collected(element=inner):
                pending.append(inner)
            case Built(parts):
                pending += parts.values()
            case Conditional(first, second):
                pending += first, second
