"""Python numbers that JAX bakes into an operation, made into inputs once they change."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._compat import Params, Primitive, Value, jaxprs, tracing
from ..._values import is_inexact
from .._op import Op
from .._state import RUNTIME
from . import _interning
from ._session import Session

# How many different ones a site may bake into one segment. A stencil's windows gain from it.
_MOST_VALUES, _MOST_WINDOWS = 4, 64
PRIMITIVES = "slice", "integer_pow"
_LARGEST_EXPONENT = 2**24  # float32 holds every integer up to here.


class General(NamedTuple):
    """An operation that takes such numbers as operands."""

    op: Op
    operands: list[Value]
    shown: Callable[[], Any]  # Makes the jaxpr that graphs show.


def generalize(
    session: Session, primitive: Primitive, args: Sequence[Value], params: Params
) -> General | None:
    """For a `slice` or `integer_pow` whose numbers vary from segment to segment."""
    slicing = primitive.name == "slice"
    numbers = tuple(map(int, params["start_indices"])) if slicing else (params["y"],)
    sizes = tuple(map(int, map(operator.sub, params.get("limit_indices", ()), numbers)))
    if slicing and not _fits(numbers, sizes, params["strides"], jaxprs.typeof(args[0]).shape):
        return None
    stencil = slicing and 4 * math.prod(sizes) >= math.prod(jaxprs.typeof(args[0]).shape)
    if not _varies(session, numbers, _MOST_WINDOWS if stencil else _MOST_VALUES):
        return None
    if slicing:
        window = sizes, params["strides"] and tuple(map(int, params["strides"]))
        op = _interning.memoized(window, functools.partial(_slice, *window), (*args, *numbers))
    else:
        dtype = jaxprs.typeof(args[0]).dtype
        natural = jnp.issubdtype(dtype, jnp.integer) and numbers[0] >= 0
        if (
            not (natural or jnp.issubdtype(dtype, jnp.floating))
            or abs(numbers[0]) > _LARGEST_EXPONENT
        ):
            return None
        op = _interning.memoized("power", _power, (*args, *numbers))
    if op is None:
        return None

    def exact() -> Any:
        return tracing.to_jaxpr(lambda x, *_: [primitive.bind(x, **params)], op.ins)

    return General(op, [*args, *numbers], exact)


def generalize_roll(
    session: Session, x: Value, shifts: Sequence[int], axes: Sequence[int]
) -> General | None:
    """The same for `jnp.roll`."""
    fits = len(shifts) > 0 and max(map(abs, shifts)) < 2**31
    if not (fits and _varies(session, tuple(shifts), _MOST_WINDOWS)):
        return None

    def roll(x: Value, *shifts: Value) -> list[Value]:
        return [jnp.roll(x, jnp.stack(shifts), axes)]

    if (op := _interning.memoized(("roll", axes), roll, (x, *shifts))) is None:
        return None

    def exact() -> Any:
        return tracing.to_jaxpr(lambda x, *_: [jnp.roll(x, shifts, axes)], op.ins)

    return General(op, [x, *shifts], exact)


def _varies(session: Session, numbers: tuple[int, ...], most: int) -> bool:
    """Whether the current site had other numbers here in an earlier segment, or has had `most`."""
    site = RUNTIME.sites.here()
    if site.statics is None:
        return True
    counts = session.pending.statics if session.pending else {}
    nth = counts[site] = counts.get(site, -1) + 1
    if nth not in site.statics and len({numbers, *site.statics.values()}) > most:
        return True
    if site.statics.setdefault(nth, numbers) != numbers:
        site.statics = None
    return site.statics is None


def _fits(starts: Sequence[int], sizes: Sequence[int], strides: Any, shape: Sequence[int]) -> bool:
    """Whether `lax.slice` accepts a window. A dynamic slice would move one that does not fit."""
    if not len(starts) == len(sizes) == len(shape) == len(strides or shape):
        return False
    inside = all(0 <= at <= at + size <= end for at, size, end in zip(starts, sizes, shape))
    return inside and all(stride > 0 for stride in strides or ())


def _slice(sizes: tuple[int, ...], strides: Any, x: Value, *starts: Value) -> list[Value]:
    window = jax.lax.dynamic_slice_p.bind(x, *starts, slice_sizes=sizes)
    if any(stride != 1 for stride in strides or ()):
        window = jax.lax.slice(window, (0,) * x.ndim, sizes, strides)
    return [window]


def _power(x: Value, exponent: Value) -> list[Value]:
    if is_inexact(x.dtype):  # `pow` rounds the exponent to the base's dtype.
        wide = x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)
        power = jax.lax.pow(wide, jnp.broadcast_to(exponent, x.shape)).astype(x.dtype)
    else:
        power, square = jnp.ones_like(x), x
        for bit in range(31):
            power, square = jnp.where(exponent >> bit & 1, power * square, power), square * square
    return [jaxprs.with_weak_type(power, jaxprs.typeof(x))]
