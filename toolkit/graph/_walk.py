"""Walking a body without recursion, since a lazy trace can be deeper than Python's stack."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from ._ir import IDENTITY, Node, Tensor


def operands_of(tensor: Tensor) -> tuple[Tensor, ...]:
    """The tensors that `tensor` is computed from. The slots of a `name` are independent."""
    node = tensor.node
    return (node.inputs[tensor.slot],) if node.op == IDENTITY else node.inputs


def ancestors(
    nodes: Sequence[Node], roots: Iterable[Tensor], known: Container[Tensor] = ()
) -> list[Node]:
    """Those of `nodes` that computing `roots` takes, in order, when `known` is at hand."""
    needed = {tensor for tensor in roots if tensor not in known}
    found = []
    for node in reversed(nodes):
        if wanted := [tensor for tensor in node.outputs if tensor in needed]:
            found.append(node)
            for tensor in wanted if node.op == IDENTITY else wanted[:1]:
                needed.update(t for t in operands_of(tensor) if t not in known)
    return found[::-1]
