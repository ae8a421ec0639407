"""What a program computed last, as arrays with history, though no variable holds them any more."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from ..._compat import Value
from ..._values import is_inexact
from ...replay import replaying
from .._segment import SHIFT, SLOT
from .._state import RUNTIME

_LOG, _FLOW = RUNTIME.log, RUNTIME.runs.flow
_MOST_BAD = 16


class Latest:
    """A `with` block in which the last program's results stay alive until the next has run."""

    def __enter__(self) -> Latest:
        with RUNTIME.lock:
            self._since, self._outer = _LOG.end << SHIFT, RUNTIME.latest
            self._results = RUNTIME.latest = collections.deque(maxlen=1)
        return self

    def __exit__(self, *_: object) -> None:
        RUNTIME.latest = self._outer
        self._results.clear()

    def results(self) -> list[jax.Array]:
        """The floats that the last program to give any gave."""
        with RUNTIME.lock:
            pairs = [(base + slot, x) for base, xs in self._results for slot, x in _by_slot(xs)]
        return [_made_at(at, x) for at, x in pairs if _is_float(x) and not x.is_deleted()]

    def bad_numbers(self) -> list[jax.Array]:
        """The logged numbers that are not finite, since the last step of the last run began.

        The training step behind the last result counts too. With no run, the whole block does.
        """
        with RUNTIME.lock:
            start, end = max(self._since, _LOG.first << SHIFT), _LOG.end << SHIFT
            _LOG.scalars.read()
            if all(map(math.isfinite, _LOG.scalars.between(start, end)[1])):
                return []
            bad = {
                at: x
                for first, stop in _last_steps(start, end)
                for at, x in zip(*_LOG.scalars.between(first & ~SLOT, stop))
                if not math.isfinite(x) and _FLOW.maker(at) >= first
            }
            return [_from_number(at, bad[at]) for at in sorted(bad)[-_MOST_BAD:]]


def _last_steps(start: int, end: int) -> Iterator[tuple[int, int]]:
    latest = RUNTIME.runs.locate_latest(start, end)
    yield max(latest.run.start(latest.step) if latest and latest.is_evident else 0, start), end
    last = end - (1 << SHIFT)
    training = RUNTIME.runs.training_behind(last + len(_FLOW.code(last).sites) - 1)
    if training and (anchor := training.run.anchor(training.step)) >= start:
        yield training.run.start(training.step), (anchor | SLOT) + 1


def _by_slot(results: dict[int, Value] | list[Value]) -> Iterable[tuple[int, Value]]:
    return results.items() if isinstance(results, dict) else enumerate(results)


def _is_float(x: Value) -> bool:
    return isinstance(x, jax.Array) and is_inexact(x.dtype)


def _from_number(address: int, number: float) -> jax.Array:
    instruction = _FLOW.instruction(_FLOW.maker(address))
    aval = instruction.op.outs[instruction.slots.index(address & SLOT)]
    with replaying():
        return _made_at(address, jax.device_put(np.full(aval.shape, number, aval.dtype)))


def _made_at(address: int, array: Value) -> jax.Array:
    array._made = address
    return array
