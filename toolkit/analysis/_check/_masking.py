"""Whether bad elements reach any result, or are masked on the way, as padding is."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp

from ..._compat import Value
from ..._progress import awaited
from ..._values import is_inexact, is_numeric
from ...graph import Excerpt, Missing, Tensor, evaluate
from ...replay import Replay, jit_as_written
from ._flow import Flow
from ._probes import ValueTest, Watching, holds


def reaches_results(
    flow: Flow, replay: Replay, tensor: Tensor, operands: Sequence[Tensor], is_bad: ValueTest
) -> bool | None:
    """Whether the results change when the bad elements of `tensor` are given other values.

    `is_bad` takes `operands`, which are computed no later than `tensor`, and marks the elements.
    It gives None if that cannot be tried.
    """
    if not is_numeric(tensor.dtype):
        return None

    body = replay.pure.pruned(_watched(flow, tensor))

    def program(args: Sequence[Value], spoil: Value) -> list[Value]:
        tap = _Spoil(flow, tensor, operands, is_bad, spoil)
        return evaluate(body, args, tap=tap, effects=False)[0]

    given = replay.fetch(list(body.parameters))
    args = [
        None if isinstance(x, Missing) else x.padded() if isinstance(x, Excerpt) else x
        for x in given
    ]
    compiled = jit_as_written(program)
    plain, spoiled = awaited("Checking", (compiled(args, False), compiled(args, True)))
    if not plain or any(x is None for x in plain):
        return None
    pairs = (pair for pair in zip(plain, spoiled) if is_numeric(pair[0].dtype))
    if any(holds(lambda _, a, b: (a != b) & ((a == a) | (b == b)), pair) for pair in pairs):
        return True
    after = flow.downstream([tensor])  # What a callback gave is stored, and so cannot change.
    stored = (pure.node for pure in body.nodes if pure.stored is not None)
    touched = (flow.source(t) for node in stored for t in (*node.inputs, *node.outputs))
    return None if any(t in after for t in touched) else False


def _watched(flow: Flow, tensor: Tensor) -> list[Tensor]:
    """The results that a tensor reaches. A loss stands for its gradients, which are costly."""
    after = flow.downstream([tensor])
    made = (t for node in flow.graph.body.nodes for t in node.outputs)
    losses = [t for t in made if flow.source(t) in after and flow.source(t) in flow.losses]
    if "jvp" in tensor.node.transforms and not losses:
        return flow.outputs
    return [*losses, *(t for t in flow.outputs if flow.source(t) in after)] or flow.outputs


class _Spoil(Watching):
    def __init__(
        self, flow: Flow, tensor: Tensor, operands: Sequence[Tensor], is_bad: ValueTest, on: Value
    ) -> None:
        super().__init__(flow, [[*operands, tensor]])
        self._is_bad, self._on = is_bad, on

    def __call__(
        self, tensor: Tensor, value: Value, iteration: tuple[Value, ...]
    ) -> tuple[Value, None]:
        for _, (*operands, old) in self.completed(tensor, value):
            inexact = is_inexact(old.dtype)
            other = 3.25 - jnp.where(jnp.isfinite(old), old, 0) if inexact else ~old
            value = jnp.where(self._on & self._is_bad(jnp, *operands), other, old)
        return value, None
