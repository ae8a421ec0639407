"""A function's instructions and loops, read from its bytecode, since its source may be gone."""

from __future__ import annotations

import bisect
import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

IGNORED = {"EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL"}
ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
COLLECTS = {"LIST_APPEND", "SET_ADD", "MAP_ADD"}
_ITERATES = {"FOR_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"}
_BUILT_IN_LOOPS = {"sum", "max", "min", "sorted", "map", "list", "tuple", "dict", "any", "all"}
_LOOPS_IN_C = {"reduce", "safe_map", "foreach", "unflatten"}


class LoopSpan(NamedTuple):
    """The offsets of the first and the last instruction of a loop."""

    first: int
    last: int
    is_statement: bool  # A `for` or `while`, and not a comprehension.


class PyInstruction(NamedTuple):
    offset: int
    op: str
    argument: Any
    effect: int  # On the height of the stack.
    position: tuple[int | None, ...] | None  # The line and column at which its expression starts.


class Listing:
    """The instructions of one code object. Offsets are those that `instruction_start` gives."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = [
            part for instruction in bytecode for part in _unfused(instruction, code)
        ]
        self._offsets = [now.offset for now in self.instructions]
        handlers = bytecode.exception_entries  # type: ignore[attr-defined]
        self._guarded = [(entry.start, entry.end) for entry in handlers if entry.lasti]
        self._handlers = [(range(entry.start, entry.end), entry.target) for entry in handlers]
        self._is_generator_expression = code.co_name == "<genexpr>"

    @functools.cached_property
    def _regions(self) -> dict[int, int]:
        """For each instruction, the earliest entry that reaches it: the start, or a handler's."""
        regions: dict[int, int] = {}
        region, falls_through = 0, True
        for offset, op, target, _, _ in self.instructions:
            region = min(region if falls_through else offset, regions.get(offset, offset))
            regions[offset] = region
            falls_through = op not in ALWAYS_JUMPS and op not in ENDS
            if _jumps(op) and target > offset:
                regions[target] = min(region, regions.get(target, region))
        return regions

    def _homes(self, offset: int) -> list[int]:
        """An offset and, if it is in a handler, the start of the code that this guards, and so on.

        Python may put a handler at the end of the function, outside the loop that it belongs to.
        """
        homes = [offset]
        while starts := [
            guarded.start
            for guarded, handler in self._handlers
            if handler == self._regions.get(homes[-1]) and guarded.start < handler
        ]:
            homes.append(min(starts))
        return homes

    @functools.cached_property
    def loops(self) -> list[LoopSpan]:
        """The function's loops, outermost first.

        A loop is a jump backwards, unless a handler only rejoins the code after what it guards.
        """
        loops: dict[int, LoopSpan] = {}
        for index, (offset, op, target, _, _) in enumerate(self.instructions):
            if (last := self._end_of_loop(offset, op, target)) is not None:
                collects = any(i.op in COLLECTS for i in self.instructions[index - 2 : index])
                is_statement = not (collects or self._is_generator_expression)
                last = max(last, loops[target].last) if target in loops else last
                loops[target] = LoopSpan(target, last, is_statement)
        return sorted(loops.values())

    def _end_of_loop(self, offset: int, op: str, target: Any) -> int | None:
        """If this instruction begins another iteration, how far its loop is known to reach."""
        if not _jumps(op) or target > offset:
            return None
        homes = (at for at in self._homes(offset) if self._regions.get(at) == self._regions[target])
        if (home := next(homes, -1)) < target:
            return None
        guards = (guarded[-1] for guarded, _ in self._handlers if guarded.start == home)
        return offset if home == offset else max(guards)

    def loops_around(self, offset: int) -> list[LoopSpan]:
        """The loops that hold an instruction, outermost first."""
        homes = self._homes(offset)
        found = ([x for x in self.loops if x.first <= at <= x.last] for at in reversed(homes))
        return list(dict.fromkeys(loop for loops in found for loop in loops))

    def leads_forward(self, start: int, end: int) -> bool:
        """Whether the code can get from one instruction to another within one iteration.

        It cannot from one arm of an `if` to the other, although that one comes later.
        """
        heads = {loop.first for loop in self.loops_around(end)}
        todo, seen = [start], set[int]()
        while todo and end not in seen:
            index = bisect.bisect(self._offsets, todo.pop()) - 1
            offset, op, target, _, _ = self.instructions[index]
            after = [handler for guarded, handler in self._handlers if offset in guarded]
            if op not in ENDS and op not in ALWAYS_JUMPS:
                after += self._offsets[index + 1 : index + 2]
            if _jumps(op) and not (target in heads and self._end_of_loop(offset, op, target)):
                after.append(target)
            todo += [at for at in after if at not in seen]
            seen.update(after)
        return end in seen

    def hides_loop(self, offset: int) -> bool:
        *earlier, now = self.instructions[: bisect.bisect_right(self._offsets, offset)]
        if "CALL" not in now.op:
            return now.op in _ITERATES
        # The last load that starts where the call does is that of the function's name.
        loads = (i for i in earlier[::-1] if i.op.startswith("LOAD") and i.position == now.position)
        if (callee := next(loads, None)) is None:
            return False
        is_global = callee.op in ("LOAD_GLOBAL", "LOAD_NAME")
        return callee.argument in _LOOPS_IN_C or (is_global and callee.argument in _BUILT_IN_LOOPS)

    def at(self, offset: int) -> PyInstruction:
        return self.instructions[bisect.bisect(self._offsets, offset) - 1]

    def in_with(self, offset: int) -> bool:
        return any(start <= offset < end for start, end in self._guarded)

    def has_handler(self, offset: int, start: int = -1) -> bool:
        """Whether an instruction is in a `try` or a `with` that begins after `start`."""
        for handler in (handler for guarded, handler in self._handlers if offset in guarded):
            return all(other.start > start for other, to in self._handlers if to == handler)
        return False

    def branches_in(self, loop: LoopSpan) -> bool:
        """Whether an iteration of the loop may skip some of its instructions."""
        inside = (now for now in self.instructions if loop.first <= now.offset <= loop.last)
        return any("JUMP" in now.op and "IF" in now.op for now in inside)

    def adds_arguments(self) -> bool:
        """Whether the function may have a call such as `f(extra, *args)`."""
        return any(now.op == "LIST_EXTEND" for now in self.instructions)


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


def _unfused(instruction: dis.Instruction, code: CodeType) -> list[PyInstruction]:
    offset, op, argument = instruction.offset, instruction.opname, instruction.argval
    position = instruction.positions and instruction.positions[::2]
    if "_FAST_" in op and isinstance(argument, tuple):  # Python 3.13 fuses pairs of these.
        halves = [word + "_FAST" for word in op.split("_") if word in ("LOAD", "STORE")]
        return [
            PyInstruction(offset, half, name, 1 if half == "LOAD_FAST" else -1, position)
            for half, name in zip(halves, argument)
        ]
    if op == "KW_NAMES":  # Python 3.11 does not look these up.
        argument = code.co_consts[instruction.arg or 0]
    if op == "CALL":  # Python 3.11 splits this effect between PRECALL and CALL.
        effect = -argument - 1
    else:
        effect = 0 if op in IGNORED else dis.stack_effect(instruction.opcode, instruction.arg)
    return [PyInstruction(offset, op, argument, effect, position)]


def _jumps(op: str) -> bool:
    return "JUMP" in op or op in ("FOR_ITER", "SEND")
