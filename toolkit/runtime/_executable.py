"""One XLA program that lazy mode launches, counted and timed."""

from __future__ import annotations

import time
from collections.abc import Hashable

import jax

from .._compat import Function, PyTree, Value, config, tracing
from ._metrics import Totals

_ROUND_AS_EAGER = {"xla_allow_excess_precision": False}
_UNOPTIMIZED = {"xla_backend_optimization_level": 0}
_REPEATS_OF_A_CONSTANT = 8


class Executable:
    """`placed` says that some inputs are committed, so even an unused one may decide the device."""

    def __init__(
        self, fn: Function, totals: Totals, placed: bool, unoptimized: bool = False
    ) -> None:
        options = _ROUND_AS_EAGER | (_UNOPTIMIZED if unoptimized else {})
        self.jitted = jax.jit(fn, keep_unused=placed, compiler_options=options)
        self.number = Resident()  # The Python number that an operation which runs alone takes.
        self._totals, self._compiled = totals, False

    def __call__(self, *args: Value) -> PyTree:
        start, totals = time.perf_counter(), self._totals
        with config.tracing_allowed():
            results = self.jitted(*args)
        totals.executions += 1
        if self._compiled:
            totals.running_seconds += time.perf_counter() - start
        else:
            totals.compiling_seconds += time.perf_counter() - start
            totals.compiles += 1
            self._compiled = True
        return results


class Resident:
    """Spares an argument its transfer to the device, for as long as it stays the same."""

    def __init__(self) -> None:
        self._key: Hashable = None
        self._repeats, self._on_device = 0, None

    def get(self, value: Value, key: Hashable) -> Value:
        if key != self._key:
            self._key, self._repeats, self._on_device = key, 0, None
        elif self._on_device is not None and not self._on_device.is_deleted():
            return self._on_device
        elif self._repeats < _REPEATS_OF_A_CONSTANT:
            self._repeats += 1
        else:
            self._on_device = tracing.to_device(value)
        return value
