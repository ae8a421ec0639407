"""Keeping a fused program's arithmetic that of eager JAX, which rounds after every operation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._compat import Jaxpr, Value, jaxprs, tracing
from ..._values import is_inexact
from ...graph import Trait, ops_with
from .._instructions import Instruction
from .._op import Op

# XLA rewrites each of these together with a reader: log(exp(x)) to x, sqrt(x * x) to abs(x),
# a / b / c to a / (b * c), a * b - c to one instruction. That can hide an overflow, or make a NaN.
_PRODUCTS = {"mul", "square", "integer_pow"}
_POWERS = {"div", "exp", "exp2", "pow", "sqrt", "rsqrt", "log", "log1p", "convert_element_type"}
_REWRITTEN = _PRODUCTS | _POWERS | ops_with(Trait.ADDS)
_SEEN_THROUGH = ops_with(Trait.COPIES | Trait.SHAPES) | {"neg", "abs"}


def primitives(op: Op) -> list[str]:
    """The names of an operation's primitives, with `jit` calls opened."""
    if "primitives" not in op.derived:
        op.derived["primitives"] = _primitives(op.jaxpr)
    return op.derived["primitives"]


def _primitives(jaxpr: Jaxpr) -> list[str]:
    names: list[str] = []
    for eqn in jaxpr.eqns:
        body = jaxprs.call_body(eqn.primitive.name, eqn.params)
        names += [eqn.primitive.name] if body is None else _primitives(body)
    return names


def sealed_slots(instructions: Sequence[Instruction]) -> set[int]:
    """The results that XLA would otherwise merge with the operation that reads them."""
    last: dict[int, tuple[int, str]] = {}  # By slot: the slot that computed it, and how.
    sealed = set()
    for op, operands, slots in instructions:
        names = set(primitives(op))
        sources = [last[operand] for operand in operands if operand in last]
        arithmetic = [name for name in primitives(op) if name in _REWRITTEN]
        scales = not (_PRODUCTS | _POWERS).isdisjoint(arithmetic)
        for slot, name in sources:
            if (name in _PRODUCTS and arithmetic) or (name in _POWERS and scales):
                sealed.add(slot)
        if arithmetic and is_inexact(op.outs[0].dtype):
            last.update((slot, (slot, arithmetic[-1])) for slot in slots)
        elif sources and names <= _SEEN_THROUGH:
            last.update(dict.fromkeys(slots, sources[0]))
    return sealed


def seal(value: Value, zero: Value) -> Any:
    """`value`, in a form that neither XLA nor LLVM sees through, and that still fuses.

    Its bits are flipped by `zero`, which the program takes as an input. That reads `value` once:
    XLA would store a value that a seal read twice, and then need more memory than `jit` does.
    """
    if not jnp.issubdtype(value.dtype, jnp.floating) or (bits := jnp.finfo(value.dtype).bits) < 8:
        return value
    words = jax.lax.bitcast_convert_type(value, jnp.dtype(f"uint{bits}"))
    words = jax.lax.bitwise_xor(words, jax.lax.convert_element_type(zero, words.dtype))
    sealed = jax.lax.bitcast_convert_type(words, value.dtype)
    return jaxprs.with_weak_type(sealed, jaxprs.typeof(value))


def apply(op: Op, args: Sequence[Value]) -> list[Value]:
    """The results of an operation, with the weak types that it was recorded with."""
    args = list(map(jaxprs.with_weak_type, args, op.ins))
    results = tracing.evaluate(op.jaxpr, args, tracing.bind_equation)
    return list(map(jaxprs.with_weak_type, results, op.outs))
