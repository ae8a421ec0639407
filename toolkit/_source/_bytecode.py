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
    def loops(self) -> list[LoopSpan]:
        """The function's loops, outermost first.

        A loop is a jump backwards, but an exception handler may also jump back to rejoin the code
        that it guards. So each instruction gets a region, which is the earliest entry from which
        it is reached: the function's start, or a handler's. A loop stays within one region.
        """
        regions: dict[int, int] = {}
        loops: dict[int, LoopSpan] = {}
        region, falls_through = 0, True
        for index, (offset, op, target, _, _) in enumerate(self.instructions):
            region = min(region if falls_through else offset, regions.get(offset, offset))
            regions[offset] = region
            falls_through = op not in ALWAYS_JUMPS and op not in ENDS
            if "JUMP" not in op and op not in ("FOR_ITER", "SEND"):
                continue
            if target > offset:
                regions[target] = min(region, regions.get(target, region))
            elif regions[target] == region:
                collects = any(i.op in COLLECTS for i in self.instructions[index - 2 : index])
                is_statement = not (collects or self._is_generator_expression)
                loops[target] = LoopSpan(target, offset, is_statement)
        return sorted(loops.values())

    def leads_forward(self, start: int, end: int) -> bool:
        """Whether the code can get from one instruction to another with no jump backwards.

        It cannot from one arm of an `if` to the other, although that one comes later.
        """
        first, last = (bisect.bisect_left(self._offsets, offset) for offset in (start, end))
        targets = {handler for guarded, handler in self._handlers if start in guarded}
        is_reached = True
        for offset, op, target, _, _ in self._instructions[first:last]:
            if is_reached or offset in targets:
                if ("JUMP" in op or op in ("FOR_ITER", "SEND")) and target > offset:
                    targets.add(target)
                targets.update(handler for guarded, handler in self._handlers if offset in guarded)
                # A loop that is left behind may end, so its jump backwards leads on too.
                is_reached = op not in _ENDS and op not in _ALWAYS_JUMPS
                if op in _ALWAYS_JUMPS and target <= offset:
                    spans = [span for span in self.loops if span.first == target]
                    targets.update(self._after(span) for span in spans if end > span.last)
        return start < end and (is_reached or end in targets)

    def _after(self, loop: LoopSpan) -> int:
        return self._offsets[min(bisect.bisect(self._offsets, loop.last), len(self._offsets) - 1)]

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

    def in_with(self, offset: int) -> bool:
        return any(start <= offset < end for start, end in self._guarded)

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
