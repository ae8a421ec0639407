"""Walking a body without recursion, since lazy mode's graphs are deeper than Python's stack."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from ._ir import IDENTITY, INPUT, Body, Node, Tensor, filler, set_fields, walk


def operands_of(tensor: Tensor) -> tuple[Tensor, ...]:
    """The tensors that `tensor` is computed from. The slots of a `name` are independent."""
    node = tensor.node
    return (node.inputs[tensor.slot],) if node.op == IDENTITY else node.inputs


def readers_in(body: Body) -> dict[Tensor, list[Node]]:
    """The nodes, at any depth, that read each tensor that is read at all."""
    readers: dict[Tensor, list[Node]] = {}
    for node in walk(body):
        for tensor in dict.fromkeys(node.inputs):
            readers.setdefault(tensor, []).append(node)
    return readers


def upstream(
    roots: Iterable[Tensor], operands: Callable[[Tensor], Iterable[Tensor]]
) -> dict[Tensor, None]:
    """`roots` and all that they need, as an ordered set. Its cost is that of what it finds.

    `operands` is asked once for each tensor, and gives none for one that need not be computed.
    """
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        for tensor in operands(pending.pop()):
            if tensor not in found:
                found[tensor] = None
                pending.append(tensor)
    return found


def ancestors(
    nodes: Sequence[Node], roots: Iterable[Tensor], known: Container[Tensor] = ()
) -> list[Node]:
    """Those of `nodes` that computing `roots` takes, in order, when `known` is at hand."""
    members, needed = set(nodes), set[Node]()

    def operands(tensor: Tensor) -> Sequence[Tensor]:
        if tensor in known or tensor.node not in members:
            return ()
        is_new = tensor.node not in needed
        needed.add(tensor.node)
        return operands_of(tensor) if is_new or tensor.node.op == IDENTITY else ()

    upstream(roots, operands)
    return [node for node in nodes if node in needed]


def _with_writes(nodes: Sequence[Node], roots: Sequence[Tensor]) -> list[Node]:
    """`ancestors`, and what writes to their refs, from which no edge leads to a read."""
    writers: list[Node] = []
    while True:
        kept = {*writers, *ancestors(nodes, [*roots, *(t for n in writers for t in n.inputs)])}
        refs = {tensor for node in kept for tensor in node.inputs if tensor.is_ref}
        more = [n for n in nodes if n not in kept and n.op != "get" and refs.intersection(n.inputs)]
        if not more:
            return [node for node in nodes if node in kept]
        writers += more


def pruned(body: Body, backward: bool) -> Body:
    """What a body's results need and, with `backward`, the derivative code of that, and its loss.

    It changes the nodes, so they must not yet be part of a `Graph`.
    """
    nodes = _with_writes(body.nodes, body.results)
    if backward:
        kept = set(nodes)
        roots = [t for node in body.nodes if node.differentiates in kept for t in node.outputs]
        roots += [t.cotangent for node in nodes for t in node.outputs if t.cotangent]
        roots += [
            t.loss for node in nodes for t in node.outputs if t.loss and not t.loss.node.parent
        ]
        nodes = _with_writes(body.nodes, [*body.results, *roots])
    kept, filled = set(nodes), []
    for node in nodes:
        for slot, tensor in enumerate(node.inputs):
            if tensor.node not in kept:  # Only a slot of a `name` can have lost its input.
                filled.append(empty := filler())
                set_fields(
                    node, inputs=(*node.inputs[:slot], *empty.outputs, *node.inputs[slot + 1 :])
                )
                set_fields(node.outputs[slot], aval=empty.outputs[0].aval)
        filled.append(node)
    body = Body(tuple(node for node in nodes if node.op == INPUT), tuple(filled), body.results)
    kept = set(walk(body))
    for node in kept:
        for field in "differentiates", "repeats":
            if getattr(node, field) not in kept:
                set_fields(node, **{field: None})
        for tensor in node.outputs:
            if any(link and link.node not in kept for link in (tensor.cotangent, tensor.loss)):
                set_fields(tensor, cotangent=None, loss=None)
    return body
