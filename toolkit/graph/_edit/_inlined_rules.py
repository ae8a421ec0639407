"""Editing a function with a custom derivative that lazy mode ran inline.

Its operations are in the caller's body, followed by an empty call that holds the rule and hands on
their results. The user's variable may name either.
"""

from __future__ import annotations

from .._ir import Tensor
from .._walk import ancestors
from ._draft import Draft


def through_rule(draft: Draft, tensor: Tensor) -> Tensor:
    """The call's output, for such a function's result. An edit further in outdates the rule."""
    nodes = draft.body(tensor.node).nodes
    for call in nodes[nodes.index(tensor.node) :]:
        if not (results := call.inlined_results):
            continue
        operands = call.inputs[call.params["num_consts"] :]
        if tensor in operands or tensor.node.stack[: len(call.stack)] != call.stack:
            continue
        if tensor in results:
            handed_on = [
                call.inputs[call.bodies[0].parameters.index(t.node)] for t in call.bodies[0].results
            ]
            slot = next(i for i, t in enumerate(handed_on) if tensor in t.node.inputs)
            return through_rule(draft, call.outputs[slot])
        if tensor.node in ancestors(nodes, results, operands):
            draft.open(call)
    return tensor
