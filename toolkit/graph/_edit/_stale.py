"""What a run recorded, and that no longer holds once some of its tensors are edited."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Sequence

from ..._compat import Value
from .._excerpt import Excerpt
from .._graph import Graph
from .._interpret import PureBody, PureNode, propagate
from .._ir import CONSTANT, IDENTITY, PARAMETER, Missing, Node, Tensor, set_fields
from ._draft import Draft

_OTHER_ELEMENTS = Missing(
    "the file holds only the elements of it that the saved run read, and after the edit others "
    "may be read."
)


def affected(draft: Draft, changed: Collection[Tensor]) -> set[Tensor]:
    """The tensors that depend on the changed ones, at any depth."""

    def rule(pure: PureNode, inputs: Sequence[bool]) -> list[bool] | None:
        if pure.outputs and pure.outputs[0] in changed:
            return [True] * len(pure.outputs)
        return None if pure.node.inner else [any(inputs)] * len(pure.outputs)

    body = PureBody.of(draft.graph.body)
    facts = propagate(body, [t in changed for t in body.parameters], rule, operator.or_)
    return {tensor for tensor, varies in facts.items() if varies}


def reconnect_captured(draft: Draft) -> None:
    """Give bodies the tensors that they captured, in place of copies of the recorded values."""
    for node in list(draft.nodes()):
        if node.op == CONSTANT and (source := node.repeats) and node.parent and node.stored:
            (copy,) = node.outputs
            alike = [tensor for tensor in source.outputs if tensor.type == copy.type]
            if len(alike) == 1 and not source.parent and source.op != CONSTANT:
                real = draft.route(alike[0], draft.body(node))
                set_fields(node, op=IDENTITY, inputs=(real,), stored=None, repeats=None)


def forget_recorded(draft: Draft, varying: Collection[Tensor], arguments: list[Value]) -> None:
    """Drop the results of callbacks, and the excerpts of arrays, that the edits may change."""
    for node in draft.nodes():
        if not node.stored:
            continue
        if node.op != CONSTANT and any(t in varying for t in (*node.inputs, *node.outputs)):
            set_fields(node, stored=None)
        elif node.repeats and any(t in varying for t in node.repeats.outputs):
            reason = f"it is a copy of an output of {node.repeats.name}, made before the edit."
            set_fields(node, stored=(Missing(reason),))
        elif isinstance(node.stored[0], Excerpt) and _is_read_anew(draft, node.outputs[0], varying):
            set_fields(node, stored=(_OTHER_ELEMENTS,))
    for i, (tensor, value) in enumerate(zip(draft.graph.inputs, arguments)):
        if isinstance(value, Excerpt) and _is_read_anew(draft, tensor, varying):
            arguments[i] = _OTHER_ELEMENTS


def _is_read_anew(draft: Draft, tensor: Tensor, varying: Collection[Tensor]) -> bool:
    readers = [use.reader for use in draft.uses(tensor) if isinstance(use.reader, Node)]
    return any(
        _is_read_anew(draft, node.outputs[node.inputs.index(tensor)], varying)
        if node.op == IDENTITY
        else any(t in varying for t in (*node.inputs, *node.outputs))
        for node in readers
    )


def forget_after(graph: Graph, tensors: Collection[Tensor], same: Callable[[Tensor], bool]) -> None:
    """In a graph fresh from `edited`, drop all that Python may have made of these tensors' values.

    With one that is the `same` as before, it would have done the same, such as take one branch.
    """
    nodes = graph.body.nodes
    order = {node: i for i, node in enumerate(nodes)}

    def known_until(tensor: Tensor) -> int:
        return min(order[t.node] for t in (tensor.traced_until, tensor.read_after) if t)

    early = (t for t in sorted(tensors, key=known_until) if known_until(t) + 1 < len(nodes))
    if (tensor := next(itertools.filterfalse(same, early), None)) is None:
        return
    missing = Missing(
        f"the edit changes {tensor.name}, whose value Python had, as through `if`, `float` or "
        "NumPy. What Python made of it is not on record. Read it after the step, use `lax.cond` "
        "for a branch, pass a float as `jnp.asarray(t)`, or make the change in the code."
    )
    start = max(known_until(tensor) + 1, len(graph.body.parameters))
    for outer in nodes[start:]:
        for node in outer.parts():
            if node.op != PARAMETER:
                set_fields(node, stored=(missing,) * len(node.outputs))
