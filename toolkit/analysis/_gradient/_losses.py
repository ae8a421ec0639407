"""Which loss a gradient is of, when the user does not say."""

from __future__ import annotations

from collections.abc import Container

from ...errors import UsageError
from ...graph import IDENTITY, Graph, Node, Tensor, ancestors, is_float, walk
from ._again import lifted


def losses_of(graph: Graph) -> list[Tensor]:
    """What the step differentiated, in order."""
    return list(dict.fromkeys(t.loss for node in walk(graph.body) for t in node.outputs if t.loss))


def loss_for(graph: Graph, tensor: Tensor | None) -> Tensor:
    """What the step differentiated or, if nothing, its scalar result."""
    # A loss with a gradient penalty differentiates something itself, and either could be meant.
    outer = [t for t in graph.outputs if len(graph.outputs) == 1 and is_float(t) and not t.shape]
    outer = [t for t in outer if not is_first_order(graph, t) and t.phase == "forward"]
    if tensor and tensor.loss and not outer:
        return tensor.loss
    if not (candidates := [*dict.fromkeys([*losses_of(graph), *outer])]):
        scalars = (t for t in dict.fromkeys(graph.outputs) if is_float(t) and not t.shape)
        candidates = [t for t in scalars if is_first_order(graph, t)]
        if visited := visited_by_backward(graph):  # It has a loss, which is not linked.
            candidates = [t for t in candidates if _may_be_loss(t, visited)]
    if tensor and len(candidates) > 1:
        start = lifted(tensor, graph.body)
        candidates = [t for t in candidates if start in needed_for(graph, t)] or candidates
    if len(candidates) == 1:
        return candidates[0]
    how = "Say what to differentiate, with `of='loss'` or `grad --of loss`."
    if not candidates:
        raise UsageError(
            f"This run shows no loss that it differentiated, and no scalar result to take. {how}"
        )
    names = ", ".join(t.name for t in candidates[:5]) + ", …" * (len(candidates) > 5)
    raise UsageError(f"This could be the gradient of any of {names}. {how}")


def needed_for(graph: Graph, tensor: Tensor) -> list[Node]:
    """The nodes of the graph's own body that a tensor, at any depth, is computed from."""
    roots = lifted(tensor, graph.body).outputs if tensor.node.parent else [tensor]
    return ancestors(graph.body.nodes, roots)


def visited_by_backward(graph: Graph) -> set[Node]:
    """The nodes, at any depth, that a backward pass may have gone through."""
    nodes = list(walk(graph.body))
    derived = filter(None, {n.differentiates for n in nodes if "transpose" in n.transforms})
    ends = [*losses_of(graph), *(tensor for node in derived for tensor in node.outputs)]
    visited = set[Node]()
    for body in (graph.body, *(body for node in nodes for body in node.bodies)) if ends else ():
        visited.update(ancestors(body.nodes, ends))
    return visited


def _may_be_loss(tensor: Tensor, visited: Container[Node]) -> bool:
    """Whether it is no auxiliary result. A sum leaves no derivative code, so its terms tell."""
    node = tensor.node
    if node in visited or "jvp" not in node.transforms:
        return True
    terms = (t for t in node.inputs if t.node.inputs)
    return node.op in ("add", "sub", IDENTITY) and any(_may_be_loss(t, visited) for t in terms)


def is_first_order(graph: Graph, tensor: Tensor) -> bool:
    """Whether it depends on no derivative, so that its gradient is a first derivative."""
    return all(node.phase != "backward" for node in needed_for(graph, tensor))
