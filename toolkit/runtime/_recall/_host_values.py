"""The floats that a step took from the host, and which of its inputs NumPy may have made them from.

A batch that a variable holds as NumPy data is not on the record until an operation takes it. So
`x[1:]` is NumPy's work, and comes in as another input, with no edge from `x`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..._compat import Value
from ..._compat.frames import Role
from ..._source import CallStack, Holder
from ..._values import is_inexact
from ...graph import Tensor
from .._instructions import Instruction, index_of, is_scalar
from .._log import Birth, Kept, Log, NumpyKind, birth_of
from .._segment import Segment
from ._from_log import Spans, segments_of
from ._to_graph import Assembly, input_key

ANY_TIME = Birth(math.inf)


class _HostValue(NamedTuple):
    """An instruction takes a float that the host had during the step."""

    position: int
    stack: CallStack
    is_argument: bool  # Of a jitted function.
    tensor: Tensor | None = None
    holder: Holder | None = None


def computed_numbers(segment: Segment, instruction: Instruction, at: int) -> Iterator[Value]:
    """The floats that the instruction `at` takes, apart from those written in the code."""
    for operand, aval in zip(instruction.operands, instruction.op.ins):
        if is_scalar(operand) and is_inexact(getattr(aval, "dtype", None)):
            number = segment.scalars[index_of(operand)]
            literals = (x for f in segment.trail[2 * at].stack.frames for x in f.code.co_consts)
            if not any(x is number for x in literals):
                yield number


def float_inputs(segment: Segment, instruction: Instruction) -> Iterator[Value]:
    """The floating-point arrays that an instruction takes from outside its segment."""
    return (segment.inputs[index] for index in _float_positions(instruction))


def _float_positions(instruction: Instruction) -> Iterator[int]:
    for operand, aval in zip(instruction.operands, instruction.op.ins):
        if operand < 0 and not is_scalar(operand) and is_inexact(getattr(aval, "dtype", None)):
            yield index_of(operand)


def birth_of_fed(kept: Kept) -> Birth:
    if type(kept.kind) is NumpyKind:
        return ANY_TIME
    return birth_of(kept.array) if kept.array is not None else getattr(kept, "birth", Birth())


def numpy_gaps(
    log: Log, spans: Spans, assembly: Assembly, shown: Iterable[int], start: int
) -> Iterator[tuple[Tensor, int]]:
    """Each NumPy input, with the first instruction that takes what may have been made from it.

    `shown` has the positions of the graph's instructions, of which `start` is the first.
    """
    inputs = ((s, o) for s, o in assembly.sources.values() if o < 0 and not is_scalar(o))
    holders = (segment.holders[index_of(operand)] for segment, operand in inputs)
    if not any(holder and holder.is_numpy for holder in holders):
        return
    values = list(_host_values(log, spans, assembly, set(shown), start))
    sources = {x.tensor: x for x in values if x.tensor and x.holder and x.holder.is_numpy}
    for tensor, source in sources.items():
        if later := next((x for x in values if _may_come_from(x, source)), None):
            yield tensor, later.position


def _host_values(
    log: Log, spans: Spans, assembly: Assembly, shown: set[int], start: int
) -> Iterator[_HostValue]:
    for segment, span in segments_of(log, spans):
        for at in (at for at in span if segment.base + at in shown):
            instruction, stack = segment.instructions[at], segment.trail[2 * at].stack
            where = segment.base + at, stack, instruction.op.users_jit
            for index in _float_positions(instruction):
                kept = segment.inputs[index]
                if type(kept) is Kept and birth_of_fed(kept).position >= start:
                    tensor = assembly.at(input_key(segment, index))
                    yield _HostValue(*where, tensor, segment.holders[index])
            numbers = list(computed_numbers(segment, instruction, at))
            if numbers and _is_users_call(stack):  # A library has many numbers of its own.
                # Outside the loss, Python's floats are such as the learning rate.
                in_loss = any(frame.role & Role.GRAD for frame in stack.frames)
                if in_loss or any(type(x) is not float for x in numbers):
                    yield _HostValue(*where)


def _may_come_from(value: _HostValue, source: _HostValue) -> bool:
    """Whether NumPy may have computed a value from an input, in the code that takes that input.

    What that code was given beside it, as labels are given beside a batch, is held fixed.
    """
    if value.tensor is source.tensor or (value.is_argument and value.position == source.position):
        return False
    if not (value.holder and source.holder) or value.holder == source.holder:
        return True
    variable = value.holder.variable
    depth, start = (_depth_of(x.holder, x.stack) for x in (value, source))
    if depth != start or depth < 0:
        return depth > start
    code = variable.code
    is_parameter = variable.name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return not (is_parameter or source.stack.frames[depth].loops)


def _depth_of(holder: Holder | None, stack: CallStack) -> int:
    """That of the frame which has a variable, or -1 for a global."""
    variable = holder and holder.variable
    if not variable or variable.is_global or not variable.code.co_flags & inspect.CO_OPTIMIZED:
        return -1
    return next((i for i, f in enumerate(stack.frames) if f.code is variable.code), -1)


def _is_users_call(stack: CallStack) -> bool:
    """Whether the user's own line gave an operation its operands."""
    inner = stack.frames[stack.user_depths[-1] + 1 :] if stack.user_depths else stack.frames
    return not any(f.is_shown or f.is_operation or f.library_function or f.role for f in inner)
