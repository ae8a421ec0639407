"""A function's loops and assignments, read from its bytecode, since its source may be gone."""

from __future__ import annotations

import bisect
import dis
import functools
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

TuplePath = tuple[int, ...]  # A position in nested tuples.
# A variable, or the targets that a value is unpacked into.
Target: TypeAlias = "str | tuple[Target, ...] | None"

_STORES = {"STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"}
_IGNORED = {"EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL"}
_POP_ONE = {"LOAD_ATTR", "LOAD_METHOD", "UNPACK_SEQUENCE", "UNPACK_EX"}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_COLLECTS = {"LIST_APPEND", "SET_ADD", "MAP_ADD"}
_ITERATES = {"FOR_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"}
_BUILT_IN_LOOPS = {"sum", "max", "min", "sorted", "map", "list", "tuple", "dict", "any", "all"}
_LOOPS_IN_C = {"reduce", "safe_map", "foreach", "unflatten"}
_LONGEST_STATEMENT = 256


class Destination(NamedTuple):
    """Where a value is assigned, and where it lies in what the function returns."""

    target: Target = None
    returned: TuplePath | None = None


class LoopSpan(NamedTuple):
    """The offsets of the first and the last instruction of a loop."""

    first: int
    last: int
    is_statement: bool  # A `for` or `while`, and not a comprehension.


class _PyInstruction(NamedTuple):
    offset: int
    op: str
    argument: Any
    effect: int  # On the height of the stack.
    position: tuple[int | None, ...] | None  # The line and column at which its expression starts.


class Listing:
    """The instructions of one code object. Offsets are those that `instruction_start` gives."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self._instructions = [part for instruction in bytecode for part in _unfused(instruction)]
        self._offsets = [now.offset for now in self._instructions]
        handlers = bytecode.exception_entries  # type: ignore[attr-defined]
        self._guarded = [(entry.start, entry.end) for entry in handlers if entry.lasti]
        self._is_generator_expression = code.co_name == "<genexpr>"

    @functools.cached_property
    def loops(self) -> list[LoopSpan]:
        """The function's loops, outermost first.

        A loop is a jump backwards, but an exception handler may also jump back to rejoin the code
        that it guards. So each instruction gets a region, which is the earliest entry from which
        it is reached: the function's start, or a handler's. A loop stays within one region.
        """
        regions: dict[int, int] = {}
        loops: dict[int, LoopSpan] = {}
        region, falls_through = 0, True
        for index, (offset, op, target, _, _) in enumerate(self._instructions):
            region = min(region if falls_through else offset, regions.get(offset, offset))
            regions[offset] = region
            falls_through = op not in _ALWAYS_JUMPS and op not in _ENDS
            if "JUMP" not in op and op not in ("FOR_ITER", "SEND"):
                continue
            if target > offset:
                regions[target] = min(region, regions.get(target, region))
            elif regions[target] == region:
                collects = any(i.op in _COLLECTS for i in self._instructions[index - 2 : index])
                is_statement = not (collects or self._is_generator_expression)
                loops[target] = LoopSpan(target, offset, is_statement)
        return sorted(loops.values())

    def hides_loop(self, offset: int) -> bool:
        *earlier, now = self._instructions[: bisect.bisect_right(self._offsets, offset)]
        if "CALL" not in now.op:
            return now.op in _ITERATES
        # The last load that starts where the call does is that of the function's name.
        loads = (i for i in earlier[::-1] if i.op.startswith("LOAD") and i.position == now.position)
        if (callee := next(loads, None)) is None:
            return False
        is_global = callee.op in ("LOAD_GLOBAL", "LOAD_NAME")
        return callee.argument in _LOOPS_IN_C or (is_global and callee.argument in _BUILT_IN_LOOPS)

    def in_with(self, offset: int) -> bool:
        return any(start <= offset < end for start, end in self._guarded)

    def unpacks(self, offset: int) -> bool:
        """Whether the instruction is that of `a, b = x`, which computes when `x` is an array."""
        return self._instructions[bisect.bisect_left(self._offsets, offset)].op == "UNPACK_SEQUENCE"

    def destination(self, offset: int) -> Destination:
        return self._follow(bisect.bisect_left(self._offsets, offset) + (not self.unpacks(offset)))

    def adds_arguments(self) -> bool:
        """Whether the function may have a call such as `f(extra, *args)`."""
        return any(now.op == "LIST_EXTEND" for now in self._instructions)

    @functools.cached_property
    def returned(self) -> dict[Target, TuplePath]:
        """The variables that the function returns, each with its position."""
        loads = (
            (now.argument, self._follow(i + 1).returned)
            for i, now in enumerate(self._instructions)
            if now.op.startswith(("LOAD_FAST", "LOAD_DEREF"))
        )
        return {name: path for name, path in loads if path is not None}

    def _follow(self, index: int) -> Destination:
        """Track the value on top of the stack until something takes it."""
        above, path = 0, TuplePath()
        for _ in range(_LONGEST_STATEMENT):
            _, op, argument, effect, _ = self._instructions[index]
            if op == "JUMP_FORWARD":
                index = bisect.bisect_left(self._offsets, argument)
                continue
            if op == "RETURN_VALUE" and not above:
                return Destination(returned=path)
            if "JUMP" in op or op.startswith(("RETURN", "RAISE", "RERAISE", "FOR_ITER")):
                break
            if op == "STORE_ATTR" and above == 1:
                return Destination(None if path else argument)
            if not above and (op in _STORES or op == "UNPACK_SEQUENCE"):
                return Destination(target_at(self._target(index)[0], path))
            if op == "SWAP":
                above = {0: argument - 1, argument - 1: 0}.get(above, above)
            elif op == "COPY":
                above = 0 if above == argument - 1 else above + 1
            elif op in ("BUILD_TUPLE", "BUILD_LIST") and argument > above:
                above, path = 0, (argument - 1 - above, *path)
            elif _popped(op, effect) > above:
                break
            else:
                above += effect
            index += 1
        return Destination()

    def _target(self, index: int) -> tuple[Target, int]:
        """The assignment that starts at `index`, and the index after it (-1 if that is unknown)."""
        while self._instructions[index].op in _IGNORED:
            index += 1
        _, op, argument, _, _ = self._instructions[index]
        if op in _STORES:
            return (None if argument == "_" else argument), index + 1
        if op.startswith("LOAD") and self._instructions[index + 1].op == "STORE_ATTR":
            return self._instructions[index + 1].argument, index + 2
        if op != "UNPACK_SEQUENCE":
            return None, (index + 1 if op == "POP_TOP" else -1)
        targets, index = [], index + 1
        for _ in range(argument):
            target, index = self._target(index) if index >= 0 else (None, -1)
            targets.append(target)
        return tuple(targets), index


listing = functools.lru_cache(maxsize=4096)(Listing)


def instruction_start(code: CodeType, offset: int) -> int:
    """One offset for a running instruction, however the interpreter has specialised it.

    Before Python 3.13 a frame may point into the cache that follows an instruction, or at the
    PRECALL ahead of a call, and which of them changes once the function is warm.
    """
    opcodes, cache, offset = code.co_code, dis.opmap["CACHE"], max(offset, 0)
    while opcodes[offset] == cache:
        offset -= 2
    if dis.opname[opcodes[offset]] == "PRECALL":
        offset += 2
        while opcodes[offset] == cache:
            offset += 2
    return offset


def target_at(target: Target, path: TuplePath) -> Target:
    """The part of an assignment that receives the element at `path`."""
    for position in path:
        if not isinstance(target, tuple) or position >= len(target):
            return None
        target = target[position]
    return target


def _unfused(instruction: dis.Instruction) -> list[_PyInstruction]:
    offset, op, argument = instruction.offset, instruction.opname, instruction.argval
    position = instruction.positions and instruction.positions[::2]
    if "_FAST_" in op and isinstance(argument, tuple):  # Python 3.13 fuses pairs of these.
        halves = [word + "_FAST" for word in op.split("_") if word in ("LOAD", "STORE")]
        return [
            _PyInstruction(offset, half, name, 1 if half == "LOAD_FAST" else -1, position)
            for half, name in zip(halves, argument)
        ]
    if op == "CALL":  # Python 3.11 splits this effect between PRECALL and CALL.
        effect = -argument - 1
    else:
        effect = 0 if op in _IGNORED else dis.stack_effect(instruction.opcode, instruction.arg)
    return [_PyInstruction(offset, op, argument, effect, position)]


def _popped(op: str, effect: int) -> int:
    """How many values an instruction takes from the stack."""
    if op in _POP_ONE:
        return 1
    if op in _IGNORED or op.startswith(("LOAD", "PUSH")):
        return 0
    pushes_nothing = op.startswith(("STORE", "POP"))
    return -effect if pushes_nothing else 1 - effect
