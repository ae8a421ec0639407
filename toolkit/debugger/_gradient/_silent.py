"""The signs of a custom rule that leaves no code: it hands its operand on, and sends nothing back.

Such a rule shows in the derivative code of whatever reads its result, unless that is a sum, which
has none. Then what was differentiated either got zeros, or got its gradient by another way.
Data that two sums read looks just like the second, so that counts only if such a rule exists.
"""

from __future__ import annotations

import dis
import functools
import gc
from typing import Any

import jax
import numpy as np

from ...graph import (
    CONSTANT,
    INPUT,
    Graph,
    Node,
    Tensor,
    ancestors,
    is_float,
    is_user_file,
    operands_of,
)
from ._afresh import Region

_SUMS = "add", "sub"
_BILINEAR = "mul", "dot_general", "conv_general_dilated"


def silenced(graph: Graph, region: Region, loss: Tensor) -> Tensor | None:
    """A term of a sum in the region whose gradient such a rule may have stopped."""
    nodes = region.body.nodes
    roots = [loss] if loss.node.parent is nodes[0].parent else region.ends
    forward = set(ancestors(nodes, roots))
    later = (tensor for node in nodes if node not in forward for tensor in node.outputs)
    zeros = {(tensor.shape, tensor.dtype) for tensor in later if _is_zero(tensor)}
    derived: dict[Node | None, list[Node]] = {}
    for node in nodes:
        derived.setdefault(node.differentiates, []).append(node)

    rule_exists = functools.cache(_rule_exists)

    def is_suspect(tensor: Tensor) -> bool:
        if (tensor.shape, tensor.dtype) in zeros and tensor.node.op == INPUT:
            return True
        readers = [n for n in graph.readers.get(tensor, ()) if n in forward]
        return sum(_may_send(n, tensor, derived) for n in readers) > 1 and rule_exists()

    terms = [t for n in region.nodes if n.op in _SUMS for t in n.inputs if t in region.tensors]
    vouched, suspect = set[Tensor](), set[Tensor]()
    for node in ancestors(nodes, terms):
        for tensor in filter(is_float, node.outputs):
            sources = () if node.op == "stop_gradient" else operands_of(tensor)
            if tensor.loss is loss or not vouched.isdisjoint(sources):
                vouched.add(tensor)  # A fresh gradient is checked against its cotangent.
            elif not suspect.isdisjoint(sources) or is_suspect(tensor):
                suspect.add(tensor)
    return next((term for term in terms if term in suspect), None)


def _may_send(reader: Node, tensor: Tensor, derived: dict[Node | None, list[Node]]) -> bool:
    """Whether the run may have sent a gradient from a reader to a tensor."""
    code = derived.get(reader, ())
    if reader.op in _BILINEAR and reader.inputs[0] is not reader.inputs[1]:
        other = reader.inputs[reader.inputs[0] is tensor]
        return any(other in node.inputs for node in code)
    return reader.op in _SUMS or bool(code)


def _is_zero(tensor: Tensor) -> bool:
    node = tensor.node.inputs[0].node if tensor.node.op == "broadcast_in_dim" else tensor.node
    value = node.stored[0] if node.op == CONSTANT and node.stored else 1
    return node.phase == "forward" and np.ndim(value) == 0 and value == 0


def _rule_exists() -> bool:
    rules = (x for x in gc.get_referrers(jax.custom_vjp) if type(x) is jax.custom_vjp)
    return any(_only_hands_on(rule.fwd) and _only_hands_on(rule.bwd) for rule in rules)


def _only_hands_on(fn: Any) -> bool:
    code = getattr(fn, "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return False
    computes = "CALL", "BINARY_OP", "UNARY"
    return not any(step.opname.startswith(computes) for step in dis.get_instructions(code))
