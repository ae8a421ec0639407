"""What a function does with the result of a call, read from its bytecode and not its source."""

from __future__ import annotations

import bisect
import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

Path = tuple[int, ...]  # A position in nested tuples.
Target = str | tuple[Any, ...] | None  # A variable, or the targets that a value is unpacked into.

_STORES = {"STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"}
_IGNORED = {"EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL"}
_POP_ONE = {"LOAD_ATTR", "LOAD_METHOD", "UNPACK_SEQUENCE", "UNPACK_EX"}
_LONGEST_STATEMENT = 256


class Fate(NamedTuple):
    """Where a value is assigned, and where it lies in what the function returns."""

    target: Target = None
    returned: Path | None = None


class _Step(NamedTuple):
    offset: int
    op: str
    argument: Any
    effect: int


class Listing:
    """The instructions of one code object."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self._steps = [step for instruction in bytecode for step in _steps(instruction)]
        self._offsets = [step.offset for step in self._steps]
        handlers = bytecode.exception_entries  # type: ignore[attr-defined]
        self._guarded = [(entry.start, entry.end) for entry in handlers if entry.lasti]
        self._loops = [
            (step.argument, step.offset)
            for i, step in enumerate(self._steps)
            # An exception handler lies at the end, and jumps back without making a loop.
            if "JUMP_BACKWARD" in step.op
            and all(before.op != "POP_EXCEPT" for before in self._steps[max(i - 4, 0) : i])
        ]

    def start_of(self, offset: int) -> int:
        """One offset for a running instruction, however the interpreter has specialised it."""
        index = max(bisect.bisect_right(self._offsets, offset) - 1, 0)
        return self._offsets[index + (self._steps[index].op == "PRECALL")]

    def in_loop(self, *offsets: int) -> bool:
        """Whether one loop holds all of these instructions."""
        return any(start <= min(offsets) and max(offsets) <= end for start, end in self._loops)

    def in_with(self, offset: int) -> bool:
        return any(start <= offset < end for start, end in self._guarded)

    def fate(self, offset: int) -> Fate:
        """What becomes of the result of the instruction at `offset`."""
        index = bisect.bisect_left(self._offsets, self.start_of(offset))
        unpacks = self._steps[index].op == "UNPACK_SEQUENCE"  # Iterating an array computes.
        return self._follow(index + (not unpacks))

    @functools.cached_property
    def returned(self) -> dict[Target, Path]:
        """The variables that the function returns, each with its position."""
        loads = (
            (step.argument, self._follow(i + 1).returned)
            for i, step in enumerate(self._steps)
            if step.op.startswith(("LOAD_FAST", "LOAD_DEREF"))
        )
        return {name: path for name, path in loads if path is not None}

    def _follow(self, index: int) -> Fate:
        """Track the value on top of the stack until something takes it."""
        above, path = 0, Path()
        for _ in range(_LONGEST_STATEMENT):
            _, op, argument, effect = self._steps[index]
            if op == "JUMP_FORWARD":
                index = bisect.bisect_left(self._offsets, argument)
                continue
            if op == "RETURN_VALUE" and not above:
                return Fate(returned=path)
            if "JUMP" in op or op.startswith(("RETURN", "RAISE", "RERAISE", "FOR_ITER")):
                break
            if op == "STORE_ATTR" and above == 1:
                return Fate(None if path else argument)
            if not above and (op in _STORES or op == "UNPACK_SEQUENCE"):
                return Fate(target_at(self._target(index)[0], path))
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
        return Fate()

    def _target(self, index: int) -> tuple[Target, int]:
        """The assignment that starts at `index`, and the index after it (-1 if that is unknown)."""
        while self._steps[index].op in _IGNORED:
            index += 1
        _, op, argument, _ = self._steps[index]
        if op in _STORES:
            return (None if argument == "_" else argument), index + 1
        if op.startswith("LOAD") and self._steps[index + 1].op == "STORE_ATTR":
            return self._steps[index + 1].argument, index + 2
        if op != "UNPACK_SEQUENCE":
            return None, (index + 1 if op == "POP_TOP" else -1)
        targets, index = [], index + 1
        for _ in range(argument):
            target, index = self._target(index) if index >= 0 else (None, -1)
            targets.append(target)
        return tuple(targets), index


listing = functools.lru_cache(maxsize=4096)(Listing)


def target_at(target: Target, path: Path) -> Target:
    """The part of an assignment that receives the element at `path`."""
    for position in path:
        if not isinstance(target, tuple) or position >= len(target):
            return None
        target = target[position]
    return target


def _steps(instruction: dis.Instruction) -> list[_Step]:
    offset, op, argument = instruction.offset, instruction.opname, instruction.argval
    if "_FAST_" in op and isinstance(argument, tuple):  # Python 3.13 fuses pairs of these.
        halves = [word + "_FAST" for word in op.split("_") if word in ("LOAD", "STORE")]
        pairs = zip(halves, argument)
        return [_Step(offset, half, name, 1 if half == "LOAD_FAST" else -1) for half, name in pairs]
    if op == "CALL":  # Python 3.11 splits this effect between PRECALL and CALL.
        return [_Step(offset, op, argument, -argument - 1)]
    effect = 0 if op in _IGNORED else dis.stack_effect(instruction.opcode, instruction.arg)
    return [_Step(offset, op, argument, effect)]


def _popped(op: str, effect: int) -> int:
    """How many values an instruction takes from the stack."""
    if op in _POP_ONE:
        return 1
    if op in _IGNORED or op.startswith(("LOAD", "PUSH")):
        return 0
    pushes_nothing = op.startswith(("STORE", "POP"))
    return -effect if pushes_nothing else 1 - effect
