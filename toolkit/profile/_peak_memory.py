"""The most memory that is live at once, when operations run one by one in their order."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Container

from ..graph import PARAMETER, Body, Call, Loop, Node, Tensor
from ._cost import FREE, Sizes, shard_count


@dataclasses.dataclass(frozen=True)
class Peak:
    """The peak, the node that is running then, and the bytes of each live tensor, largest first."""

    bytes: int
    node: Node | None
    tensors: dict[Tensor, int]


def peak_of(body: Body, sizes: Sizes, ran: Container[Node], copies: int = 1) -> Peak:
    """Inputs and results stay live throughout. A body's parameters are its caller's tensors."""
    owner: dict[Tensor, Tensor] = {}  # Of the array behind a reshaped or renamed tensor.
    last: dict[Tensor, int] = {}
    for position, node in enumerate(body.nodes):
        last.update((owner.get(tensor, tensor), position) for tensor in node.inputs)
        if node.op in FREE and node.inputs and not node.inner:
            owner.update((new, owner.get(old, old)) for new, old in zip(node.outputs, node.inputs))
        else:
            last.update(dict.fromkeys(node.outputs, position))
    kept = [*body.results, *(node.outputs[0] for node in body.parameters)]
    last.update((owner.get(tensor, tensor), len(body.nodes)) for tensor in kept)
    nbytes = {t: sizes.nbytes(t) * copies for t in last if t.node.op != PARAMETER}
    freed: defaultdict[int, int] = defaultdict(int)
    for tensor, size in nbytes.items():
        freed[last[tensor]] += size

    live, most, at, within = 0, 0, -1, None
    for position, node in enumerate(body.nodes):
        made = sum(nbytes.get(tensor, 0) for tensor in node.outputs)
        moments: list[tuple[int, Peak | None]] = [(live + made, None)]
        for inner in (b for b in node.bodies if b.nodes and b.nodes[0] in ran):
            peak = peak_of(inner, sizes, ran, copies * shard_count(node))
            moments.append((live + made * _allocates_first(node) + peak.bytes, peak))
        height, inside = max(moments, key=lambda moment: moment[0])
        if height > most:
            most, at, within = height, position, inside
        live += made - freed[position]
    if at < 0:
        return Peak(0, None, {})
    node = body.nodes[at]
    begun = set(body.nodes[: at + (within is None or _allocates_first(node))])
    found = {t: size for t, size in nbytes.items() if t.node in begun and last[t] >= at and size}
    found |= within.tensors if within else {}
    if within and not node.is_library_call:
        node = within.node or node
    return Peak(most, node, dict(sorted(found.items(), key=lambda item: -item[1])))


def origin_of(tensor: Tensor) -> tuple[str, Node]:
    """What to call a live tensor, and the node that computed it.

    A residual that a loop stacks is only `scan:3` by itself, so it goes by the body's name for it.
    """
    source = tensor
    while source.phase == "backward" and source.node.phase == "forward":
        if not isinstance(inner := source.node.inner, Loop | Call):
            break
        source = inner.body.results[source.slot]
    node = source.node
    if source is tensor:
        return tensor.name, node
    return f"{(node.differentiates or node).name}, a residual ({tensor.name})", node


def _allocates_first(node: Node) -> bool:
    """Whether a node's outputs exist while its body runs. Only a loop's are not its body's own."""
    return isinstance(node.inner, Loop)
