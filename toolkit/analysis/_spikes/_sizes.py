"""How large the tensors of a step are. All is reduced on the device, in one program for a code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._compat import Value
from ...graph import CONSTANT, PARAMETER, Loop, Node, Tap, Tensor, Trait, is_float, traits
from ._code import SAME_NUMBERS, StepCode, is_number, unconverted


class Gauge(NamedTuple):
    """The largest magnitude in a tensor or, for one that is divided by, the smallest."""

    tensor: Tensor
    is_divisor: bool = False


class Gauges(Tap):
    """Those of the forward pass, in order. One in a loop has a reading for each iteration."""

    def __init__(self, code: StepCode) -> None:
        inputs = [tensor for tensor in code.given if tensor in code.forward and tensor.shape]
        self.all = [Gauge(t) for t in (*inputs, *code.weights) if is_number(t) and is_float(t)]
        for pure in code.pure.nodes:
            if any(t in code.forward and t in code.learned for t in pure.outputs):
                self.all += _gauges(pure.node)
        self.all = [gauge for gauge in dict.fromkeys(self.all) if 0 not in gauge.tensor.shape]
        super().__init__(gauge.tensor for gauge in self.all)
        self._code, self._divisors = code, {g.tensor for g in self.all if g.is_divisor}

    def __call__(
        self, tensor: Tensor, value: Value, iteration: tuple[Value, ...]
    ) -> tuple[Value, Value]:
        sizes = jnp.abs(value)
        return value, (sizes.max(), sizes.min() if tensor in self._divisors else None)

    def read(self, values: Mapping[Tensor, Value]) -> dict[Gauge, np.ndarray]:
        read = jax.device_get(self._code.run([self._code.loss], values, self))
        pairs = dict(zip(self.tensors, read))
        return {
            gauge: np.asarray(pair[gauge.is_divisor], np.float64)
            for gauge in self.all
            if (pair := pairs[gauge.tensor]) is not None
        }


def _gauges(node: Node) -> Iterator[Gauge]:
    if isinstance(node.inner, Loop) and not node.inner.test:
        for inner in node.inner.body.nodes:
            yield from _gauges(inner) if inner.phase != "backward" else ()
        return
    is_power = node.op == "integer_pow" and node.params["y"] < 0
    if not node.inner and (node.op in ("div", "rsqrt") or is_power):
        divisor = unconverted(node.inputs[-1])
        if is_float(divisor) and is_number(divisor) and divisor.node.op != CONSTANT:
            yield Gauge(divisor, is_divisor=True)
    is_new = not traits(node) & (SAME_NUMBERS | Trait.FLAT) or traits(node) & Trait.COPIES
    if is_new and node.op not in (CONSTANT, PARAMETER):
        results = (tensor for tensor in node.outputs if tensor.phase == "forward")
        yield from (Gauge(tensor) for tensor in results if is_float(tensor) and is_number(tensor))


def reading(gauge: Gauge, sizes: np.ndarray) -> float:
    """One number for all iterations."""
    return float(sizes.min() if gauge.is_divisor else sizes.max())


@jax.jit
def _distances(first: Sequence[Value], second: Sequence[Value]) -> Value:
    gaps = (jnp.abs(a - b).astype(np.float32) for a, b in zip(first, second))
    return jnp.stack([jnp.sqrt(jnp.sum(gap * gap)) for gap in gaps])


def distances(first: Sequence[Value], second: Sequence[Value]) -> np.ndarray:
    """The L2 norm of the difference of each pair."""
    return np.asarray(_distances(first, second), np.float64) if first else np.zeros(0)
