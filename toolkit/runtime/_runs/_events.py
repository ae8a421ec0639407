"""An instruction, seen as a possible update of a loop's state."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..._compat import Aval, DType, Jaxpr, frames, jaxprs
from ..._values import is_inexact
from .._call_sites import CallSite
from .._log import Code
from .._op import Op
from ._loops import CodeLoop, around


class Rank(enum.IntEnum):
    """Where recurrences nest, the state that is differentiated sets the steps."""

    PLAIN = 0
    JITTED = 1  # A call of a jitted function of the user's, or of their framework's.
    GRADIENT = 2  # Such a call that differentiates, or the start of an un-jitted `grad`.


class StateEvent(NamedTuple):
    rank: Rank
    key: Hashable  # The same wherever this is called from, and whatever a batch's shape.
    origin: Hashable  # The function or the line that it is.
    is_call: bool
    loops: tuple[CodeLoop, ...]  # For a gradient, those around the call of `grad`.
    state: tuple[int, ...]  # Which of its operands may be the state.
    types: frozenset[tuple[object, DType]]  # The shapes and dtypes of that state.

    def is_like(self, other: StateEvent) -> bool:
        """Whether both may update one state: one function does, and so do the calls of one loop."""
        return self.rank is other.rank and (
            self.key == other.key
            or (self.is_call and other.is_call and self.loops == other.loops != ())
        )


def event_at(code: Code, at: int) -> StateEvent:
    if (event := code.derived.get(at)) is None:
        event = code.derived[at] = _event(code, at)
    return event


def heavy_positions(code: Code) -> Sequence[int]:
    """Those of a code's instructions that are not `PLAIN`."""
    if (found := code.derived.get(Rank)) is None:
        calls = (at for at in range(len(code.sites)) if _is_call(code, at))
        found = code.derived[Rank] = sorted({*calls, *code.roots})
    return found


def _is_call(code: Code, at: int) -> bool:
    """A jitted call, or a `scan` or a `pmap` that takes gradients, which is as good as one."""
    op = code.pattern.instructions[at].op
    if op.users_jit:  # Under `grad` it is called again for its backward half, which is no update.
        return not any(frames.is_backward_pass(frame.code) for frame in code.sites[at].stack.frames)
    if not (op.contents.users_code or op.contents.devices):
        return False
    return not code.sites[at].stack.differentiations and bool(_differentiated(op))


def positions_like(code: Code, event: StateEvent) -> Sequence[int]:
    if (found := code.derived.get(key := (StateEvent, event))) is None:
        among = heavy_positions(code) if event.rank else range(len(code.sites))
        found = code.derived[key] = [at for at in among if event.is_like(event_at(code, at))]
    return found


def _event(code: Code, at: int) -> StateEvent:
    op, site = code.pattern.instructions[at].op, code.sites[at]
    loops, grads = around(site), site.stack.differentiations
    outside = tuple(loop for loop in loops if not grads or loop.depth < grads[0])
    if root := code.roots.get(at):
        types = types_of(root.avals)
        origin = _line(site, grads[0] if grads else None)
        key = hash(tuple((x.shape, x.dtype) for x in root.avals))  # Quicker to compare.
        return StateEvent(Rank.GRADIENT, key, origin, False, outside, (root.operand,), types)
    state = tuple(range(len(op.ins)))
    if not _is_call(code, at):
        line = _line(site, None), op.label
        return StateEvent(Rank.PLAIN, line, line, False, loops, state, types_of(op.outs))
    differentiated = _differentiated(op)
    if grads and not any(loop.is_shown for loop in loops[len(outside) :]):
        differentiated, loops = differentiated or _floats(op, state), outside
    rank, state = (Rank.GRADIENT, differentiated) if differentiated else (Rank.JITTED, state)
    body = op.jaxpr.eqns[0].params["jaxpr"] if op.users_jit else None
    function = op.label, jaxprs.source_of(body) if body else _line(site, None)
    shown = tuple(loop for loop in loops if loop.is_shown)
    return StateEvent(
        rank, function, function, True, shown, state, types_of([op.ins[i] for i in state])
    )


def _line(site: CallSite, outside: int | None) -> Hashable:
    """The innermost frame that the user sees. Code compares by value, so a rerun cell is equal."""
    shown = [frame for frame in site.stack.frames[:outside] if frame.is_shown]
    return (shown[-1].code, shown[-1].offset) if shown else None


def types_of(avals: Sequence[Aval]) -> frozenset[tuple[object, DType]]:
    return frozenset((getattr(x, "shape", None), getattr(x, "dtype", None)) for x in avals)


def _floats(op: Op, operands: Sequence[int]) -> tuple[int, ...]:
    return tuple(i for i in operands if is_inexact(getattr(op.ins[i], "dtype", None)))


def _differentiated(op: Op) -> tuple[int, ...]:
    """The floating-point operands that a call's backward pass depends on.

    So it has the weights, but not an accumulator of gradients or the running mean of a batch norm.
    """
    if (found := op.derived.get(Rank)) is None:
        found = op.derived[Rank] = _floats(op, _behind_backward_pass(op.jaxpr))
    return found


def _behind_backward_pass(closed: Jaxpr) -> list[int]:
    jaxpr, needed = jaxprs.open_jaxpr(closed)[0], set[int]()
    for eqn in reversed(jaxpr.eqns):
        transposed = "transpose" in jaxprs.name_stack(eqn.source_info.name_stack)[1]
        if transposed or not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
        elif (body := jaxprs.call_body(eqn.primitive.name, eqn.params)) is not None:
            needed.update(id(eqn.invars[i]) for i in _behind_backward_pass(body))
        elif any(map(_behind_backward_pass, jaxprs.jaxprs_in(eqn.params))):
            needed.update(map(id, eqn.invars))
    return [i for i, var in enumerate(jaxpr.invars) if id(var) in needed]
