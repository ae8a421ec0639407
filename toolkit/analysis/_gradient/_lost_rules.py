"""When differentiating part of a run again must be refused, since a custom rule may be lost.

`jax.grad` replaces a `custom_vjp` call with its forward and backward code. Differentiating that
forward code again ignores the rule, so a gradient that the rule clipped would come out unclipped.
"""

from __future__ import annotations

import collections
from collections.abc import Container
from typing import NamedTuple

from ...graph import IDENTITY, Graph, Node, Tensor, is_float, operands_of, walk
from ._again import Region, RuleError, check_rules, lifted, region_of
from ._losses import is_first_order, losses_of, needed_for, visited_by_backward
from ._silent_rules import SUMS, silenced


class Witness(NamedTuple):
    """A wider region, whose targets have cotangents of `loss` that the run computed.

    If differentiating it again gives those, no lost rule acted on the way.
    """

    region: Region
    loss: Tensor


def check_region(graph: Graph, region: Region, loss: Tensor) -> list[Witness]:
    """Raise if the graph shows signs of a lost rule. The caller must still test the witnesses."""
    linked = loss.loss is loss
    check_rules(region)
    if not linked and (copy := _captured(graph, region)):
        raise RuleError(f"a jitted function captured it, or a tensor made from it, as {copy.name}")
    if not linked and (node := _in_doubt(graph, region)):
        raise RuleError(f"it would pass through {node.name}, just before which {node.doubt}")
    # A witness is of what the run differentiated, which need not be what is asked for.
    # A second derivative passes through a rule's forward code, so it says nothing of the rule.
    losses = [loss] if linked else [t for t in losses_of(graph) if is_first_order(graph, t)]
    witnesses = [w for known in losses if region.ends and (w := _witness(region, known))]
    checked = {tensor for witness in witnesses for tensor in witness.region.tensors}
    if rule := _stray_rule(graph, region, checked):
        raise RuleError(f"the custom rule behind {rule.name} may lie on the way")
    if term := silenced(graph, region, [loss, *losses], checked):
        raise RuleError(f"a custom rule may have stopped the gradient of {term.name}")
    if is_first_order(graph, loss) and (twice := _differentiated_twice(graph, region)):
        raise RuleError(f"a second derivative hides whether a custom rule acted on {twice.name}")
    return witnesses


def _witness(region: Region, loss: Tensor) -> Witness | None:
    """The same code, from the tensors in it and the nearest before it that have cotangents."""
    holder = region.body.nodes[0].parent
    nodes = *region.nodes, *(lifted(target, region.body) for target in region.targets)
    starts = dict.fromkeys(t for node in nodes for t in node.inputs if t not in region.ends)
    seen = set(pending := list(filter(is_float, starts)))
    found = []
    while pending:
        tensor = pending.pop()
        if tensor.loss is loss and tensor.node.parent is holder:
            found += [] if tensor.cotangent and _is_stray(tensor.cotangent.node) else [tensor]
        elif tensor.node.op != "stop_gradient":
            unseen = [t for t in operands_of(tensor) if is_float(t) and t not in seen]
            seen.update(unseen)
            pending += unseen
    try:
        wider = region_of(region.body, found, loss, through={*found, *region.tensors})
        check_rules(wider)
    except RuleError:
        return None
    return Witness(wider, loss) if found else None


def _stray_rule(graph: Graph, region: Region, checked: Container[Tensor]) -> Node | None:
    """A custom rule with no forward code, such as one that clips, where no check would see it."""
    nodes = list(walk(graph.body)) if region.ends else []
    if not (strays := dict.fromkeys(filter(_is_stray, nodes))):
        return None
    owners = collections.defaultdict(list)
    for tensor in (tensor for node in nodes for tensor in node.outputs):
        owners[tensor.cotangent].append(tensor)
    holders = (node for node in region.nodes if not any(t in checked for t in node.inputs))
    inside = (part for node in holders for body in node.bodies for part in walk(body))
    exposed = {tensor for tensor in region.tensors if tensor not in checked}
    exposed.update(tensor for node in inside for tensor in node.outputs)
    shapes = {tensor.shape for tensor in exposed}
    for node in strays:
        for gradient in node.outputs:
            if any(reader in strays for reader in graph.readers.get(gradient, ())):
                continue
            # The rule acts on the tensor whose cotangent it made, or on a sum that holds that one.
            acted = list(owners[gradient])
            for tensor in acted:
                sums = (n for n in graph.readers.get(tensor, ()) if n.op in (*SUMS, IDENTITY))
                acted += [t for n in sums for t in n.outputs if t not in acted]
            if not exposed.isdisjoint(acted) if acted else gradient.shape in shapes:
                return node
    return None


def _differentiated_twice(graph: Graph, region: Region) -> Node | None:
    """A node of the region whose derivative code is itself part of a loss."""
    derived = {node.differentiates for loss in losses_of(graph) for node in needed_for(graph, loss)}
    return next((node for node in region.nodes if node in derived), None)


def _in_doubt(graph: Graph, region: Region) -> Node | None:
    """A node that a rule may precede, and where no backward pass came by to show that."""
    doubted = [part for node in region.nodes for part in node.parts() if part.doubt and part.inputs]
    visited = visited_by_backward(graph) if doubted else ()
    unvisited = (node for node in doubted if node not in visited)
    return next((n for n in unvisited if not (n.parent and n.parent.is_library_call)), None)


def _captured(graph: Graph, region: Region) -> Node | None:
    """A constant in a body that is really one of the region's tensors."""
    nodes = {tensor.node for tensor in region.tensors}
    return next((node for node in walk(graph.body) if node.stored and node.repeats in nodes), None)


def _is_stray(node: Node) -> bool:
    """Whether it is a rule's backward code, with no forward node of its own."""
    owner = node.parent and node.parent.differentiates
    return node.from_rule and node.phase == "backward" and node.differentiates in (None, owner)
