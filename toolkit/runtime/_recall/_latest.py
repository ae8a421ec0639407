"""What a program computed last, as arrays with history, though no variable holds them any more."""

from __future__ import annotations

import math

import jax
import numpy as np

from ..._compat import Value, tracing
from ..._values import is_inexact
from ...replay import replaying
from .._segment import SHIFT, SLOT
from .._state import RUNTIME

_LOG, _FLOW = RUNTIME.log, RUNTIME.runs.flow
_MOST_BAD = 16


def log_position() -> int:
    """Where the step log ends by now."""
    with RUNTIME.lock:
        return _LOG.end << SHIFT


def last_results(since: int) -> list[jax.Array]:
    """The floats that the last program to run gave, if it ran after a `log_position`.

    If any is a logged number, such as a loss, those stand for all, and nothing is replayed.
    """
    with RUNTIME.lock:
        for number in reversed(range(max(since >> SHIFT, _LOG.first), _LOG.end)):
            held = ((number << SHIFT) + slot for slot in _LOG.entry(number).code.held)
            if floats := [at for at in held if _is_float(at)]:
                logged = [(at, x) for at in floats if (x := _LOG.scalars.get(at)) is not None]
                if logged or tracing.is_distributed():  # A replay needs every process.
                    return [_from_number(at, x) for at, x in logged]
                pairs = zip(floats, RUNTIME.replayer().values(floats, verify=False))
                return [_made_at(at, x) for at, x in pairs if isinstance(x, jax.Array)]
    return []


def last_bad_numbers(since: int) -> list[jax.Array]:
    """The logged numbers that are not finite, from the last step of the run behind the last result.

    With no run, they are from all that followed a `log_position`.
    """
    with RUNTIME.lock:
        start, end = max(since, _LOG.first << SHIFT), log_position()
        _LOG.scalars.read()
        if all(map(math.isfinite, _LOG.scalars.between(start, end)[1])):
            return []
        spans = [(start, end)]
        if (latest := RUNTIME.runs.locate_latest(start, end)) and latest.is_evident:
            spans = [(max(latest.run.start(latest.step), start), end)]
        last = end - (1 << SHIFT)
        training = RUNTIME.runs.training_behind(last + len(_FLOW.code(last).sites) - 1)
        if training and (anchor := training.run.anchor(training.step)) >= start:
            spans.append((training.run.start(training.step), (anchor | SLOT) + 1))
        bad = {
            at: x
            for first, stop in spans
            for at, x in zip(*_LOG.scalars.between(first & ~SLOT, stop))
            if not math.isfinite(x) and _FLOW.maker(at) >= first
        }
        return [_from_number(at, bad[at]) for at in sorted(bad)[-_MOST_BAD:]]


def _type_at(address: int) -> Value:
    instruction = _FLOW.instruction(_FLOW.maker(address))
    return instruction.op.outs[instruction.slots.index(address & SLOT)]


def _is_float(address: int) -> bool:
    return is_inexact(getattr(_type_at(address), "dtype", np.bool_))


def _from_number(address: int, number: float) -> jax.Array:
    aval = _type_at(address)
    with replaying():
        return _made_at(address, jax.device_put(np.full(aval.shape, number, aval.dtype)))


def _made_at(address: int, array: Value) -> jax.Array:
    array._made = address
    return array
