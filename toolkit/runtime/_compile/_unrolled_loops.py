"""Running a long segment as several programs, of which those of a loop's iterations are one.

XLA compiles each iteration of an unrolled loop anew, in a time that grows faster than their number.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from ..._compat import Value
from .._instructions import Instruction, index_of, input_operand, is_scalar, needed, scalar_operand
from . import _periods
from ._program import Program, Target

_SHARED: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()


class _Section(NamedTuple):
    program: Program
    inputs: list[int]  # As operands of the whole segment.
    scalars: list[int]  # As positions among its scalars.
    outputs: dict[int, int]  # Its slots, by those of the program.
    last_read: list[int]


class Pieces:
    """It is called as a `Program` is."""

    def __init__(
        self,
        groups: Sequence[Sequence[Instruction]],
        outputs: Collection[int],
        target: Target,
        scalars: Sequence[Value],
    ) -> None:
        self.outputs, wanted = frozenset(outputs), set(outputs)
        self._pieces: list[_Section] = []
        for group in reversed(groups):
            self._pieces.append(piece := _piece(group, wanted, target, scalars))
            wanted.update(piece.inputs)
        self._pieces.reverse()

    def __call__(self, inputs: Sequence[Value], scalars: Sequence[Value]) -> dict[int, Value]:
        values: dict[int, Value] = {}
        for piece in self._pieces:
            results = piece.program(
                [values[o] if o >= 0 else inputs[index_of(o)] for o in piece.inputs],
                [scalars[i] for i in piece.scalars],
            )
            for own, slot in piece.outputs.items():
                values[slot] = results[own]
            for slot in piece.last_read:
                del values[slot]
        return values


def _piece(
    group: Sequence[Instruction],
    wanted: set[int],
    target: Target,
    scalars: Sequence[Value],
) -> _Section:
    """Number a group's operands and results from 0, so that equal groups look the same."""
    own: dict[int, int] = {}
    inputs, numbers, instructions, count = list[int](), list[int](), list[Instruction](), 0
    for op, operands, slots in group:
        for operand in operands:
            if is_scalar(operand):
                own[operand] = scalar_operand(len(numbers))
                numbers.append(index_of(operand))
            elif operand not in own:
                own[operand] = input_operand(len(inputs))
                inputs.append(operand)
        made = range(count, count := count + len(slots))
        instructions.append(Instruction(op, tuple([own[o] for o in operands]), made))
        own.update(zip(slots, made))
    outputs = {new: slot for slot, new in own.items() if new >= 0 and slot in wanted}
    placed = {new: target.places[old] for old, new in own.items() if old in target.places}
    key = *instructions, tuple(outputs), tuple(placed.items()), target.home
    if (program := _SHARED.get(key)) is None:
        given = [scalars[i] for i in numbers]
        program = _SHARED[key] = Program(
            instructions, outputs, target._replace(places=placed), given, guess=False
        )
    last_read = [o for o in inputs if o >= 0 and o not in wanted]
    return _Section(program, inputs, numbers, outputs, last_read)


def program_for(
    instructions: Sequence[Instruction],
    outputs: Collection[int],
    target: Target,
    scalars: Sequence[Value],
    guess: bool,
    unoptimized: bool,
) -> Program | Pieces:
    instructions = needed(instructions, outputs)
    ranges = _periods.pieces([op for op, _, _ in instructions])
    if len(ranges) == 1:
        return Program(instructions, outputs, target, scalars, guess, unoptimized)
    groups = [instructions[part.start : part.stop] for part in ranges]
    return Pieces(groups, outputs, target, scalars)
