"""Which loss a gradient is of, when the user does not say."""

from __future__ import annotations

from ...errors import UsageError
from ...graph import Graph, Node, Tensor, ancestors, is_float, walk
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
    if tensor and len(candidates) > 1:
        start = lifted(tensor, graph.body)
        candidates = [t for t in candidates if start in needed_for(graph, t)] or candidates
    if len(candidates) == 1:
        return candidates[0]
    how = "Say what to differentiate, with `of='loss'` or `grad --of loss`."
    if not candidates:
        raise UsageError(
            f"This run has no loss that it differentiated, and no scalar result. {how}"
        )
    names = ", ".join(t.name for t in candidates[:5]) + ", …" * (len(candidates) > 5)
    raise UsageError(f"This could be the gradient of any of {names}. {how}")


def needed_for(graph: Graph, tensor: Tensor) -> list[Node]:
    """The nodes of the graph's own body that a tensor, at any depth, is computed from."""
    roots = lifted(tensor, graph.body).outputs if tensor.node.parent else [tensor]
    return ancestors(graph.body.nodes, roots)


def is_first_order(graph: Graph, tensor: Tensor) -> bool:
    """Whether it depends on no derivative, so that its gradient is a first derivative."""
    return all(node.phase != "backward" for node in needed_for(graph, tensor))
