"""Recomputing tensors from a graph and its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from .._compat import jaxprs
from ..errors import UnavailableError
from ..graph import Body, Branch, Loop, Missing, Node, Tensor, ancestors, apply_node


class Replay:
    """The values of one run of one body."""

    def __init__(self, body: Body, arguments: Sequence[Any]) -> None:
        self.body = body
        self._values = {node.outputs[0]: x for node, x in zip(body.parameters, arguments)}

    def value(self, tensor: Tensor) -> Any:
        """A tensor of this body itself. Use `enter` for those of a body inside it."""
        with jaxprs.eagerly():
            for node in ancestors(self.body.nodes, [tensor], self._values):
                args = [self._values.get(t) for t in node.inputs]
                self._values.update(zip(node.outputs, _apply(node, args)))
            if isinstance(value := self._values[tensor], Missing):
                raise UnavailableError(f"{tensor.name} is unavailable: {value.reason}")
            return jnp.asarray(value)

    def iterations(self, node: Node) -> int:
        """How many times a loop's body ran."""
        loop = node.inner
        assert isinstance(loop, Loop)
        if loop.test is None:
            return loop.length
        test_consts, consts, carry, _ = loop.split([self.value(t) for t in node.inputs])
        count = 0
        while Replay(loop.test, [*test_consts, *carry]).results()[0].any():
            carry, count = Replay(loop.body, [*consts, *carry]).results(), count + 1
        return count

    def enter(self, node: Node, trip: int = 0) -> Replay:
        """The run of a call's body, of the branch that was taken, or of one trip round a loop.

        Trips count in the order in which they ran, so trip 0 of a reversed scan reads the last row.
        """
        inner, args = node.inner, [self.value(t) for t in node.inputs]
        if isinstance(inner, Branch):
            return Replay(inner.bodies[min(max(int(args[0]), 0), len(inner.bodies) - 1)], args[1:])
        if not isinstance(inner, Loop):
            return Replay(node.bodies[0], args)
        _, consts, carry, scanned = inner.split(args)
        for done in range(trip + 1):
            row = inner.length - 1 - done if inner.reverse else done
            replay = Replay(inner.body, [*consts, *carry, *(x[row] for x in scanned)])
            carry = replay.results()[: inner.carries]
        return replay

    def results(self) -> list[Any]:
        return [self.value(tensor) for tensor in self.body.results]


def _apply(node: Node, args: Sequence[Any]) -> Sequence[Any]:
    if node.stored is not None:
        return node.stored
    if node.effectful and not node.inner:
        return [Missing(f"it comes from {node.name}, which is never rerun.")] * len(node.outputs)
    if missing := next((x for x in args if isinstance(x, Missing)), None):
        return [missing] * len(node.outputs)
    return apply_node(node, args, _apply)
