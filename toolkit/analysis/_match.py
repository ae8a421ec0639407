"""Pairing the tensors of two graphs, which may come from different code or dtypes."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from ..graph import CONSTANT, Body, Node, Tensor, Trait, ops_with

_CONVERTING = ops_with(Trait.COPIES | Trait.CASTS) | {"device_put", "sharding_constraint"}


def match(a: Body, b: Body, parameters: Mapping[Node, Node]) -> dict[Node, Node]:
    """The node of `b` that plays the part of each node of `a`, where there is one.

    A name that the user gave decides, unless one side uses it more often, since then the numbers
    after it have shifted. It does so even if the shapes differ. Otherwise a node is the one that
    does the same to the same operands.
    """
    pairs, taken = dict(parameters), set(parameters.values())
    own, other = operations(a), operations(b)
    counts, other_counts = (Counter(map(_stem, nodes)) for nodes in (own, other))
    named = {node.name: node for node in other}
    for node in own:
        partner, stem = named.get(node.name), _stem(node)
        if (
            partner
            and is_chosen(node)
            and counts[stem] == other_counts[stem]
            and (_fit(node, partner) or len(node.outputs) == len(partner.outputs) == 1)
        ):
            pairs[node] = partner
            taken.add(partner)
    readers: dict[tuple[str, Node | None], list[Node]] = defaultdict(list)
    for node in other:
        for source in _sources(node) or [None]:
            readers[node.op, source].append(node)
    for node in own:
        if node in pairs:
            continue
        sources = [_paired_source(pairs, t) for t in node.inputs if _root(t).node.op != CONSTANT]
        keys = [source for source in sources if source] if sources else [None]
        free = (n for key in keys for n in readers[node.op, key] if n not in taken)
        fitting = [n for n in free if _fit(node, n)]
        exact = [n for n in fitting if _sources(n) == sources]
        # An operand that only one side has means an edit upstream, and leaves the node the same.
        near = [
            n
            for n in fitting
            if all(x is y or x is None or y not in taken for x, y in zip(sources, _sources(n)))
        ]
        if partner := next(iter(exact or near), None):
            pairs[node] = partner
            taken.add(partner)
    return pairs


def match_by_name(a: Iterable[Node], b: Iterable[Node]) -> dict[Node, Node]:
    """Pair inputs by name, and what is left in order, if as many are left on each side."""
    named = {node.name: node for node in b}
    pairs = {node: named.pop(node.name) for node in a if node.name in named}
    left = [node for node in a if node not in pairs]
    return pairs | dict(zip(left, named.values()) if len(left) == len(named) else ())


def operations(body: Body) -> list[Node]:
    """The nodes that compute something."""
    return [node for node in body.nodes[len(body.parameters) :] if node.op != CONSTANT]


def is_plumbing(node: Node) -> bool:
    """Whether a node only changes a dtype or a device, and has no name of the user's."""
    return node.op in _CONVERTING and not is_chosen(node)


def _stem(node: Node) -> str:
    """A name without the number that tells it from others: `h` for `h_2`."""
    return re.sub(r"_[0-9]+$", "", node.name)


def is_chosen(node: Node) -> bool:
    """Whether its name is a variable's. Derivative code is only named after the forward code."""
    return node.phase != "backward" and _stem(node).rpartition("/")[2] != node.op


def _fit(a: Node, b: Node) -> bool:
    """Whether their outputs have the same shapes. A loop's residuals need not be the same."""
    ours, theirs = ([t.shape for t in n.outputs if t.phase == n.phase] for n in (a, b))
    return ours == theirs


def paired_outputs(a: Node, b: Node) -> dict[Tensor, Tensor]:
    """The outputs of two paired nodes that play the same part."""
    if [t.shape for t in a.outputs] == [t.shape for t in b.outputs]:
        return dict(zip(a.outputs, b.outputs))
    return dict(zip(*([t for t in n.outputs if t.phase == n.phase] for n in (a, b))))


def _root(tensor: Tensor) -> Tensor:
    """The tensor before any changes of dtype or device."""
    while tensor.node.op in _CONVERTING:
        tensor = tensor.node.inputs[tensor.slot]
    return tensor


def _sources(node: Node) -> list[Node | None]:
    roots = (_root(tensor).node for tensor in node.inputs)
    return [root for root in roots if root.op != CONSTANT]


def _paired_source(pairs: Mapping[Node, Node], tensor: Tensor) -> Node | None:
    """The other side's source for an operand, looking through conversions on both sides."""
    while tensor.node not in pairs and tensor.node.op in _CONVERTING:
        tensor = tensor.node.inputs[tensor.slot]
    other = pairs.get(tensor.node)
    if other is None or tensor.slot >= len(other.outputs):
        return None
    return _root(other.outputs[tensor.slot]).node
