"""Finding a fault that only the compiled program has.

XLA may fuse a product into a sum, or keep more bits than a dtype holds, so a compiled program can
go bad where its operations, run one by one, do not.
"""

from __future__ import annotations

import dataclasses

import jax
import numpy as np

from ... import _progress
from ..._values import is_inexact
from ...errors import UnavailableError
from ...graph import Tensor, ancestors, evaluate
from ._elements import to_host
from ._non_finite import bad_elements
from ._trail import Cause, Hop, Kind, Position, Suspects


@dataclasses.dataclass(eq=False)
class _Fused(Position):
    """Each value comes from a compiled program that has it as its only result."""

    arrays: dict[Tensor, np.ndarray] = dataclasses.field(default_factory=dict)

    def array(self, tensor: Tensor) -> np.ndarray:
        if tensor not in self.arrays:
            body = self.replay.pure.pruned([tensor])
            arguments = list(map(self.replay.value, body.parameters))
            with self.replay.replaying(), self.replay.settings.on_device_of(tensor.node):
                (value,) = jax.jit(lambda xs: evaluate(body, xs, effects=False)[0])(arguments)
            if value is None:
                raise UnavailableError(f"{tensor.name} depends on a value that is unavailable.")
            self.arrays[tensor] = to_host(_progress.awaited("Running a part", value))
        return self.arrays[tensor]


def narrow(position: Position, result: Hop) -> Cause:
    """Bisect a result's ancestors for the first that is bad when compiled, and only then."""
    fused = _Fused(position.replay)

    def spoiled(tensor: Tensor) -> np.ndarray:
        return bad_elements(fused.array(tensor)) & ~bad_elements(position.array(tensor))

    def above(tensor: Tensor) -> set[Tensor]:
        nodes = ancestors(position.replay.body.nodes, tensor.node.inputs)
        return {t for node in nodes if node.inputs for t in node.outputs if is_inexact(t.dtype)}

    if not spoiled(result.tensor).any():
        return Cause(Kind.UNREPEATABLE, position, result)
    worst, candidates = result.tensor, above(result.tensor)
    tensors = [t for node in position.replay.body.nodes for t in node.outputs]
    while candidates:
        _progress.report("Compiling parts of the program")
        ordered = [tensor for tensor in tensors if tensor in candidates]
        # A finite tensor clears its ancestors, and a bad one in the middle halves the rest.
        for probe in dict.fromkeys([ordered[len(ordered) // 2], ordered[-1]]):
            if spoiled(probe).any():
                worst, candidates = probe, candidates & above(probe)
                break
            candidates -= {probe, *above(probe)}
    found = Suspects(spoiled(worst), None if worst is result.tensor else result)
    return Cause(Kind.FUSED, fused, found.hop(position, worst, fused.array(worst)))
