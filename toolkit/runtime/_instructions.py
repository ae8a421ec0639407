"""The structure of a segment: what equal segments share, and so the key of the compile cache."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .._compat import Aval, Value
from ._op import Op

# An operand is a number: a result's slot from 0 up, or an input or a scalar below 0.


def input_operand(index: int) -> int:
    return -2 * index - 2


def scalar_operand(index: int) -> int:
    return -2 * index - 1


def index_of(operand: int) -> int:
    """The position of an input among the inputs, or of a scalar among the scalars."""
    return (-operand - 1) // 2


def is_scalar(operand: int) -> bool:
    return operand < 0 and operand % 2 == 1


class Instruction(NamedTuple):
    op: Op
    operands: Sequence[int]
    slots: range


def decode(code: Sequence[Any]) -> list[Instruction]:
    """Recording writes one flat list: each operation, its first slot, and its operands."""
    instructions, at = [], 0
    while at < len(code):
        op, first = code[at], code[at + 1]
        at, start = at + 2 + len(op.ins), at + 2
        instructions.append(Instruction(op, code[start:at], range(first, first + len(op.outs))))
    return instructions


def needed(instructions: Sequence[Instruction], slots: Iterable[int]) -> list[Instruction]:
    """The instructions that computing `slots` takes."""
    wanted, found = set(slots), []
    for instruction in reversed(instructions):
        if not wanted.isdisjoint(instruction.slots):
            wanted.update(instruction.operands)
            found.append(instruction)
    return found[::-1]


def producers_of(instructions: Sequence[Instruction]) -> dict[int, int]:
    """The position of the instruction that fills each slot."""
    return {slot: at for at, made in enumerate(instructions) for slot in made.slots}


class Runnable(Protocol):
    """Compiled instructions. It gives the values of its `outputs`, by slot."""

    outputs: frozenset[int]

    def __call__(self, inputs: Sequence[Value], scalars: Sequence[Value]) -> dict[int, Value]: ...


class Pattern:
    """A sequence of instructions, with the placement of their inputs."""

    def __init__(self, code: Sequence[Any], placement: Hashable = ()) -> None:
        self.key = placement, *code
        self.program: Runnable | None = None
        self.runs = self.failures = 0
        self.recording_seconds = 0.0  # In the runs that had its program.
        self.account: Any = None  # Until it has a program, how near it is to earning one.
        self._reads: dict[Sequence[int], frozenset[int]] = {}

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        return decode(list(self.key[1:]))

    @functools.cached_property
    def operand_types(self) -> Mapping[int, Aval]:
        """The type of each input and scalar."""
        pairs = (pair for op, operands, _ in self.instructions for pair in zip(operands, op.ins))
        return {operand: aval for operand, aval in pairs if operand < 0}

    @functools.cached_property
    def producers(self) -> Mapping[int, int]:
        return producers_of(self.instructions)

    def inputs_behind(self, slots: Sequence[int]) -> frozenset[int]:
        """The positions of the inputs that recomputing `slots` takes."""
        if (found := self._reads.get(slots)) is None:
            operands = (o for made in needed(self.instructions, slots) for o in made.operands)
            found = frozenset(index_of(o) for o in operands if o < 0 and not is_scalar(o))
            self._reads = {slots: found}
        return found
