"""The table of patches, and what its rows are given."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import tracing
from ..aliases import Function
from ..jit_calls import JitLog
from ._patching import Installation, Need, Patch

TABLE: list[Patch] = []
lasting = Installation(TABLE)
install, adapt_libraries, uninstall = lasting.install, lasting.adapt_libraries, lasting.undo


class Hooks(NamedTuple):
    """What the lasting patches need from lazy mode."""

    array_type: type
    trace_type: type
    tracer_type: type  # The tape's.
    recording_types: frozenset[type]  # Of lazy mode's trace, and of those that lead to it.
    operand_types: frozenset[type]  # Of the arrays and tracers that have lazy mode's methods.
    before_delete: Callable[[Sequence[Any]], object]  # Given arrays that may lose their memory.
    materialize: Function
    note_use: Function  # Given an array whose value Python is about to have.
    # Given a function of JAX's own, its options, a way to call it, and the arguments: the result,
    # or None to leave the call to JAX.
    shortcut: Function
    index: Function  # Given "get", an index and an array: the result, or None.
    # Given the trace, and a `jit` call's function, options and arguments: its result, or None.
    repeat: Function
    dispatch: Function  # Given the trace and a `TracedCall`: its flat results, or None.
    vjp: Function  # Stands in for `jax.vjp` under `grad` and `jacrev`, or returns None.
    extend: Callable[[Any], None]  # Given each new trace of `vmap` and `jvp`.
    jit_log: Callable[[], JitLog | None]  # Who wants to know of this thread's recompiles.

    def is_lazy(self) -> bool:
        """Whether lazy mode is on, with no transformation above it."""
        return type(tracing.state.trace) is self.trace_type

    def is_recording(self) -> bool:
        """Whether the current trace is lazy mode's, or a transformation's that leads to it."""
        return type(tracing.state.trace) in self.recording_types


def row(
    need: Need, *targets: str, fixed_in: tuple[int, ...] | None = None
) -> Callable[[Function], Patch]:
    def add(replace: Function) -> Patch:
        TABLE.append(Patch(need, targets, replace, fixed_in))
        return TABLE[-1]

    return add


def view_of(module: types.ModuleType, **changed: object) -> types.ModuleType:
    """A module as one of its importers will see it, with some attributes changed."""
    view = types.ModuleType(module.__name__)
    vars(view).update(changed, __getattr__=functools.partial(getattr, module))
    return view
