"""Python numbers that JAX bakes into an operation, made into inputs once they change."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._compat import jaxprs, tracing
from ..graph import is_inexact
from . import _ops, _sites
from ._ops import Op
from ._session import Session

_MOST_VALUES = 64  # Different ones that one site may bake into one trace.


def generalize(
    session: Session, primitive: Any, args: Sequence[Any], params: Any
) -> tuple[Op, list[Any], Callable[[], Any]] | None:
    """For a `slice` or `integer_pow` whose numbers vary from trace to trace: an operation that
    takes them as operands, those operands, and a maker of the jaxpr that graphs show."""
    slicing = primitive.name == "slice"
    numbers = tuple(map(int, params["start_indices"])) if slicing else (params["y"],)
    site = _sites.here()
    if site.statics is not None:
        counts = session.segment.counts if session.segment else {}
        nth = counts[site] = counts.get(site, -1) + 1
        new = nth not in site.statics
        same = site.statics.setdefault(nth, numbers) == numbers
        if same and not (new and len(set(site.statics.values())) > _MOST_VALUES):
            return None
        site.statics = None
    if slicing:
        if any(stride != 1 for stride in params["strides"] or ()):
            return None
        sizes = tuple(map(int, map(operator.sub, params["limit_indices"], numbers)))
        op = _ops.memoized(sizes, functools.partial(_slice, sizes), (*args, *numbers))
    else:
        if numbers[0] < 0 and not is_inexact(jaxprs.typeof(args[0]).dtype):
            return None
        op = _ops.memoized("power", _power, (*args, *numbers))
    if op is None:
        return None

    def exact() -> Any:
        return tracing.to_jaxpr(lambda x, *_: [primitive.bind(x, **params)], op.ins)

    return op, [*args, *numbers], exact


def _slice(sizes: tuple[int, ...], x: Any, *starts: Any) -> list[Any]:
    return [jax.lax.dynamic_slice_p.bind(x, *starts, slice_sizes=sizes)]


def _power(x: Any, exponent: Any) -> list[Any]:
    if is_inexact(x.dtype):
        power = jax.lax.pow(x, jnp.broadcast_to(exponent, x.shape))
    else:
        power, square = jnp.ones_like(x), x
        for bit in range(31):
            power, square = jnp.where(exponent >> bit & 1, power * square, power), square * square
    return [jaxprs.with_weak_type(power, jaxprs.typeof(x))]
