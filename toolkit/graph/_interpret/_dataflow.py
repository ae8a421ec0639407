"""Forward dataflow analysis: a fact about each tensor, carried through loops and branches."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from .._ir import Branch, Loop, Tensor
from ._pure import PureBody, PureNode, is_error_if

Fact = TypeVar("Fact")


def propagate(
    code: PureBody | PureNode,
    inputs: Sequence[Fact],
    rule: Callable[[PureNode, Sequence[Fact]], Sequence[Fact] | None],
    join: Callable[[Fact, Fact], Fact],
) -> dict[Tensor, Fact]:
    """The fact of each tensor in a body or a node, at any depth, given those of its inputs.

    `rule` gives the facts of a node's outputs from those of its inputs. For a node with bodies it
    may give None, and then they are followed: a loop until the facts of its state stop changing.
    `join` merges two facts, where branches meet and where a loop comes round. The fact of the
    predicate that steers a loop or a branch is joined to those of all its outputs.
    """
    flow = _Dataflow(rule, join)
    if isinstance(code, PureBody):
        flow.body(code, inputs)
    else:
        flow.facts.update(zip(code.outputs, flow.node(code, inputs)))
    return flow.facts


@dataclasses.dataclass
class _Dataflow(Generic[Fact]):
    rule: Callable[[PureNode, Sequence[Fact]], Sequence[Fact] | None]
    join: Callable[[Fact, Fact], Fact]
    facts: dict[Tensor, Fact] = dataclasses.field(default_factory=dict)

    def body(self, body: PureBody, inputs: Sequence[Fact]) -> Sequence[Fact]:
        facts = self.facts
        facts.update(zip(body.parameters, inputs))
        for pure in body.nodes:
            facts.update(zip(pure.outputs, self.node(pure, [facts[t] for t in pure.inputs])))
        return [facts[tensor] for tensor in body.outputs]

    def node(self, pure: PureNode, inputs: Sequence[Fact]) -> Sequence[Fact]:
        if (outputs := self.rule(pure, inputs)) is not None:
            return outputs
        if isinstance(pure.node.inner, Loop):
            return self._loop(pure, inputs)
        if not isinstance(pure.node.inner, Branch):
            return self.body(pure.bodies[0], inputs)
        if is_error_if(pure.node):
            return self.body(pure.bodies[0], inputs[1:])
        each = [self.body(body, inputs[1:]) for body in pure.bodies]
        return [functools.reduce(self.join, facts, inputs[0]) for facts in zip(*each)]

    def _loop(self, pure: PureNode, inputs: Sequence[Fact]) -> Sequence[Fact]:
        loop, inputs, before = pure.loop, list(inputs), None
        while inputs != before:
            results = self.body(pure.bodies[-1], inputs[loop.test_consts :])
            state = [self.join(inputs[i], results[j]) for i, j in pure.state.items()]
            before, inputs = inputs, pure.with_state(inputs, state)
        test_consts, _, carry, _ = loop.split(inputs)
        outputs = [*carry, *results[loop.carries :]]
        if not loop.test:
            return outputs
        predicate = self.body(pure.bodies[0], [*test_consts, *carry])[0]
        return [self.join(predicate, fact) for fact in outputs]
