"""Finding a fault that only the compiled program has.

XLA may fuse a product into a sum, or keep more bits than a dtype holds, so a compiled program can
go bad where its operations, run one by one, do not.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ... import _progress
from ..._values import is_inexact
from ...errors import UnavailableError
from ...graph import INPUT, Body, PureBody, Tensor, ancestors
from ...replay import run_steps
from ._elements import to_host
from ._trail import Cause, Hop, Kind, Position, Suspects


def run_quietly(body: Body, args: Sequence[Any]) -> list[Any]:
    """A body's results, without its effects, or None for those that need one. To be traced."""
    plan = PureBody(body)
    values = dict(zip(plan.parameters, args))
    run_steps(plan.steps, values)
    return [values[tensor] for tensor in body.results]


@dataclasses.dataclass(eq=False)
class _Fused(Position):
    """Each value comes from a compiled program that has it as its only result."""

    arrays: dict[Tensor, np.ndarray] = dataclasses.field(default_factory=dict)

    def array(self, tensor: Tensor) -> np.ndarray:
        if tensor not in self.arrays:
            nodes = ancestors(self.replay.body.nodes, [tensor])
            given = [node for node in nodes if node.op == INPUT]
            rest = [node for node in nodes if node.op != INPUT]
            body = Body(tuple(given), (*given, *rest), (tensor,))
            arguments = [self.replay.value(node.outputs[0]) for node in given]
            with self.replay.replaying(), self.replay.place.settings.on_device_of(tensor.node):
                value = jax.jit(lambda xs: run_quietly(body, xs)[0])(arguments)
            if value is None:
                raise UnavailableError(f"{tensor.name} depends on a value that is unavailable.")
            self.arrays[tensor] = to_host(value)
        return self.arrays[tensor]


def narrow(scope: Position, result: Hop) -> Cause:
    """Bisect a result's ancestors for the first that is bad when compiled, and only then."""
    fused = _Fused(scope.replay)

    def spoiled(tensor: Tensor) -> np.ndarray:
        return ~np.isfinite(fused.array(tensor)) & np.isfinite(scope.array(tensor))

    def above(tensor: Tensor) -> set[Tensor]:
        nodes = ancestors(scope.replay.body.nodes, tensor.node.inputs)
        return {t for node in nodes if node.inputs for t in node.outputs if is_inexact(t.dtype)}

    if not spoiled(result.tensor).any():
        return Cause(Kind.UNREPEATABLE, scope, result)
    worst, suspects = result.tensor, above(result.tensor)
    tensors = [t for node in scope.replay.body.nodes for t in node.outputs]
    while suspects:
        _progress.report("Compiling parts of the program")
        ordered = [tensor for tensor in tensors if tensor in suspects]
        # An operand that is well clears all before it, and a bad middle halves what is left.
        for probe in dict.fromkeys([ordered[len(ordered) // 2], ordered[-1]]):
            if spoiled(probe).any():
                worst, suspects = probe, suspects & above(probe)
                break
            suspects -= {probe, *above(probe)}
    flow = Suspects(spoiled(worst), None if worst is result.tensor else result)
    return Cause(Kind.FUSED, fused, flow.hop(scope, worst, fused.array(worst)))
