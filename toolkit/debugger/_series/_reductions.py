"""What a series keeps of each value."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..._compat import Value
from ..._display import close_matches, did_you_mean
from ..._values import is_key
from ...errors import ArgumentTypeError, ToolkitError, UsageError
from ...graph import Tensor
from ...replay import repeats


def _wide(x: Value) -> Value:
    """As real numbers of 32 bits or more, so that a sum of many is not lost to rounding."""
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def _norm(x: Value, count: int = 1) -> Value:
    """It is scaled first, since the squares of a gradient that explodes would overflow."""
    x = jnp.abs(_wide(x))
    scale = jnp.max(x, initial=0)
    scale = jnp.where(jnp.isfinite(scale) & (scale > 0), scale, 1)
    root = jnp.sqrt(scale)  # XLA divides by multiplying, and 1 / 3e38 would be flushed to 0.
    scaled = jax.lax.optimization_barrier(x / root) / root
    return scale * jnp.sqrt(jnp.sum(jnp.square(scaled)) / float(count))


RANGE = "min", "mean", "max"
REDUCTIONS: dict[str, Callable[[Value], Value]] = {
    "mean": lambda x: jnp.mean(_wide(x)),
    "min": lambda x: jnp.min(_wide(x)),
    "max": lambda x: jnp.max(_wide(x)),
    "absmax": lambda x: jnp.max(jnp.abs(_wide(x))),
    "sum": lambda x: jnp.sum(_wide(x)),
    "std": lambda x: jnp.std(_wide(x)),
    "norm": _norm,
    "rms": lambda x: _norm(x, x.size),
    "zeros": lambda x: jnp.mean(x == 0),
    "range": lambda x: jnp.stack([REDUCTIONS[name](x) for name in RANGE]),
}


@dataclasses.dataclass(frozen=True)
class Reduction:
    name: str = ""
    fn: Callable[[Value], Value] | None = None

    @property
    def is_pure(self) -> bool:
        """Whether it is sure to give the same again. A user's function may read a global."""
        return self.fn is REDUCTIONS.get(self.name)

    def over_loops(self, tensor: Tensor) -> Callable[[Value], Value]:
        """Compiled, for a value that has an axis for each loop around its tensor."""
        reduce: Callable[[Value], Value] = functools.partial(self, tensor)
        for _ in filter(repeats, tensor.node.enclosing()):
            reduce = jax.vmap(reduce)
        return jax.jit(reduce)

    def __call__(self, tensor: Tensor, value: Value) -> Value:
        """Trace it on one value of a tensor."""
        try:
            result = self.fn(jnp.asarray(value)) if self.fn else value
            return jax.random.key_data(result) if is_key(result) else jnp.asarray(result)
        except ToolkitError:
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise UsageError(
                f"`reduce` failed on {tensor.name}, which is {tensor.type}, with "
                f"{type(error).__name__}: {reason:.300}. It must be a JAX function from one array "
                "to one array, such as jnp.max."
            ) from error


def usual_reduction(rank: int, is_alone: bool) -> Reduction:
    """What a plot shows when it is not told: an array's range, or the RMS of each of several."""
    return reduction(None if not rank else "range" if is_alone else "rms")


def reduction(reduce: str | Callable[[Value], Value] | Reduction | None) -> Reduction:
    if reduce is None or isinstance(reduce, Reduction):
        return reduce or Reduction()
    if callable(reduce):
        name = getattr(reduce, "__name__", "")
        return Reduction(name if name.isidentifier() else "reduced", reduce)
    known = ", ".join(REDUCTIONS)
    if not isinstance(reduce, str):
        raise ArgumentTypeError(
            f"`reduce` is a JAX function such as jnp.max, or one of {known}, not {reduce!r:.60}."
        )
    if reduce not in REDUCTIONS:
        hint = did_you_mean(close_matches(reduce, REDUCTIONS))
        raise UsageError(f"There is no reduction {reduce!r:.60}. They are {known}. {hint}".strip())
    return Reduction(reduce, REDUCTIONS[reduce])
