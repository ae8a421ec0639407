"""Handing values from compiled code to Python, at a fraction of `jax.debug.callback`'s cost.

That one wraps every value in a new `jax.Array`, and runs twice under `jax.checkpoint`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from . import private, tracing
from .aliases import Value

Receiver = Callable[..., None]

_summary = core.Primitive("summary")
_summary.multiple_results = True


def send(receiver: Receiver, values: Sequence[Value]) -> None:
    """Call `receiver(*values)` each time that the code being traced runs."""
    if not private.debug_effect:
        raise private.unsupported("Logging inside `jit`", [private.debug_effect.__name__])
    _summary.bind(*values, receiver=receiver)


def is_staging() -> bool:
    """Whether the running code is being traced to a jaxpr, as under `jit` or `scan`."""
    return tracing.state.trace is not tracing.eval_trace and private.under_jit()


def concrete(value: Value) -> Any:
    """The array behind a tracer of un-jitted differentiation. Anything else is left as it is."""
    found = tracing.concrete_value(value)
    return value if found is None else found


@_summary.def_impl
def _receive(*values: Value, receiver: Receiver) -> list[Value]:
    receiver(*values)
    return []


@_summary.def_effectful_abstract_eval
def _effects(*avals: Any, receiver: Receiver) -> tuple[list[Any], set[Any]]:
    return [], {private.debug_effect}


def _jvp(
    primals: Sequence[Value], tangents: Any, *, receiver: Receiver
) -> tuple[list[Any], list[Any]]:
    send(receiver, primals)
    return [], []


def _lower(ctx: Any, *operands: Value, receiver: Receiver) -> Any:
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.ShardingContext) or context.num_devices > 1:
        gathered = mlir.lower_fun(lambda *xs: jax.debug.callback(receiver, *xs) or [])
        return gathered(ctx, *operands)
    receive = functools.partial(_receive, receiver=receiver)
    return mlir.emit_python_callback(
        ctx, receive, None, list(operands), ctx.avals_in, [], has_side_effect=True
    )[0]


def _batch(
    values: Sequence[Value], axes: Any, *, receiver: Receiver
) -> tuple[list[Any], list[Any]]:
    pairs = list(zip(values, axes))
    for i in range(next(x.shape[axis] for x, axis in pairs if axis is not None)):
        row = [x if axis is None else jax.lax.index_in_dim(x, i, axis, False) for x, axis in pairs]
        send(receiver, row)
    return [], []


ad.primitive_jvps[_summary] = _jvp
batching.primitive_batchers[_summary] = _batch
mlir.register_lowering(_summary, _lower, cacheable=False)
