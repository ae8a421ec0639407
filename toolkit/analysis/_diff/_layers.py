"""Pairing each iteration of a `scan` with the layer that another run has unrolled in Python."""

from __future__ import annotations

import collections
import re
from collections.abc import Container, Iterator, Sequence

from ...graph import Body, Node, Tensor
from .._match import is_chosen, operations
from ._sites import Site, length_if_unrolled


def unrolled_pairs(
    scanned: Body, unrolled: Body, paired: Container[Node]
) -> Iterator[tuple[Site, Site]]:
    """The sites in the `scan`s of one body that have no partner, each with one of the other."""
    others = _by_role([node for node in operations(unrolled) if node not in paired])
    for loop in operations(scanned):
        if loop in paired or not (length := length_if_unrolled(loop)):
            continue
        for role, inner in _by_role(operations(loop.bodies[-1])).items():
            layers = _layers(others.get(role, []), len(inner), length)
            for iteration, layer in enumerate(layers):
                for ours, theirs in zip(inner, layer):
                    others[role].remove(theirs)
                    yield Site(ours, (iteration,)), Site(theirs)


def _by_role(nodes: Sequence[Node]) -> dict[object, list[Tensor]]:
    """The forward tensors under their variable's name or, without one, their operation and line."""
    found = collections.defaultdict[object, list[Tensor]](list)
    for node in nodes:
        if node.phase == "forward" and not node.repeats and node.outputs:
            word = re.sub(r"_[0-9]+$", "", node.name.rpartition("/")[2])
            found[word if is_chosen(node) else (node.op, node.frame)].append(node.outputs[0])
    return dict(found)


def _layers(tensors: Sequence[Tensor], each: int, length: int) -> list[Sequence[Tensor]]:
    """So many tensors for each layer, or no layers if their number leaves the pairing in doubt.

    The same name may be used before and after the layers, on lines that run only once.
    """
    if len(tensors) != each * length:
        runs = collections.Counter(tensor.node.stack for tensor in tensors)
        tensors = [tensor for tensor in tensors if runs[tensor.node.stack] % length == 0]
    if len(tensors) != each * length:
        return []
    return [tensors[i : i + each] for i in range(0, len(tensors), each)]
