"""Broadcasting that nobody meant."""

from __future__ import annotations

from collections.abc import Iterator

from ....graph import Node, Tensor, Trait, traits
from .._flow import CAST, COMPARISONS, SAME, Flow, is_elementwise, is_rescaled, user_stack
from .._subject import Subject
from .._table import Breach, Results, rule

_EXPANDS = "broadcast_in_dim", "reshape"
_SQUARES = "square", "integer_pow"


@rule("outer-broadcast")
def outer_broadcast(subject: Subject) -> Results:
    """Shapes (n, 1) and (n,) broadcast to (n, n), which is then summed away."""
    flow = subject.flow
    for node in flow.forward("add", "sub", "mul", "div", *COMPARISONS):
        for column, row, size in _crossings(flow, node):
            total = _summed_away(flow, node.outputs[0], size)
            if total and not _is_deliberate(flow, node, column, row):
                given, name = flow.source(row.node.inputs[0]), flow.name(flow.behind(column))
                yield Breach(
                    node.outputs[0],
                    node,
                    f"{column.type} and {given.type} broadcast to {node.outputs[0].type}",
                    f"`{node.op}` pairs each of the {size} elements of `{name}` with "
                    f"all {size} of `{flow.name(given)}`. The {size * size:,} pairs are then only "
                    "summed, so no shape ever clashes, and it is lost which two belong together.",
                    "Give both the same shape, as with `x.squeeze(-1)` or `y[:, None]`. If every "
                    "pair is meant, write `x[:, None]` and `y[None, :]` on this line.",
                    related=[("Summed at", total)],
                )
                break


def _crossings(flow: Flow, node: Node) -> Iterator[tuple[Tensor, Tensor, int]]:
    """The operands, if rank promotion has put the same axis of each in a different place."""
    first, second = (_before_expansion(flow, tensor) for tensor in node.inputs)
    for column, row in (first, second), (second, first):
        promoted = row.node.op == "broadcast_in_dim" and row.node.frame == node.frame
        if not promoted or len(column.shape) != len(row.shape):
            continue
        added = set(range(len(row.shape))) - set(row.node.params["broadcast_dimensions"])
        for i in added & set(range(len(row.shape) - 1)):
            size = column.shape[i]
            if size > 1 and row.shape[i : i + 2] == (1, size) and column.shape[i + 1] == 1:
                yield column, row, size


def _before_expansion(flow: Flow, tensor: Tensor) -> Tensor:
    """Back to the axis of size 1, past what a library makes of an operand before it is used."""
    while True:
        node = (tensor := flow.source(tensor)).node
        arrays = [t for t in node.inputs if t.shape]
        stretches = node.op == "broadcast_in_dim" and len(node.inputs[0].shape) == len(tensor.shape)
        if not (stretches or node.op == "convert_element_type") or not arrays:
            return tensor
        tensor = arrays[0]


def _summed_away(flow: Flow, outer: Tensor, size: int) -> Node | None:
    """The sum that ends both axes, if all pairs are treated alike and used in no other way."""

    def is_square(tensor: Tensor) -> bool:
        return tensor.shape.count(size) >= outer.shape.count(size)

    pairs = flow.downstream(
        [outer], lambda t: is_square(t) and (is_elementwise(t) or t.node.op in SAME)
    )
    total = None
    for tensor in (t for t in pairs if t in flow.live):
        others = (t for t in flow.inputs(tensor.node) if t not in pairs and is_square(t))
        if tensor in flow.results or (
            tensor is not outer and any(_is_matrix(flow, t, outer, size) for t in others)
        ):
            return None
        for reader in (n for n in flow.readers(tensor) if n.outputs and n.outputs[0] not in pairs):
            if reader.outputs[0] not in flow.live:
                continue
            if reader.op != "reduce_sum":
                return None
            total = total or _last_sum(flow, reader, outer.shape.count(size) - 2, size)
    return total


def _is_matrix(flow: Flow, tensor: Tensor, outer: Tensor, size: int) -> bool:
    """Whether an array has its own value for each pair, and is not made from vectors too."""

    def is_full(t: Tensor) -> bool:
        return t.shape.count(size) >= outer.shape.count(size)

    def is_derived(t: Tensor) -> bool:
        return is_elementwise(t) or t.node.op in SAME

    found = flow.upstream([tensor], lambda t: is_full(t) and is_derived(t))
    return any(is_full(t) and not is_derived(t) for t in found)


def _last_sum(flow: Flow, first: Node, left: int, size: int) -> Node | None:
    def is_averaging(tensor: Tensor) -> bool:
        return is_rescaled(tensor) or tensor.node.op in {"reduce_sum", "neg", *CAST}

    sums = (t for t in flow.downstream(first.outputs, is_averaging) if t.node.op == "reduce_sum")
    return next((t.node for t in sums if t.shape.count(size) <= left), None)


def _is_deliberate(flow: Flow, node: Node, column: Tensor, row: Tensor) -> bool:
    """Whether the axis of size 1 was put there to make pairs, as in `x[:, None] - y`."""
    vector = flow.behind(row)
    roots = flow.same_shape_behind(column)
    if any(flow.behind(tensor) is vector for tensor in roots):
        return True
    for root in (t for t in roots if t.node.op in _EXPANDS):
        before = flow.source(root.node.inputs[0])
        if len(before.shape) >= len(root.shape) or flow.number(root) is not None:
            continue
        may_be_keepdims = Trait.REDUCES in traits(before.node)
        if user_stack(root.node)[-1:] == user_stack(node)[-1:] and not may_be_keepdims:
            return True
        # It may have had another purpose. Nobody wants all squared differences.
        squared = any(reader.op in _SQUARES for reader in flow.readers(node.outputs[0]))
        later = flow.downstream(node.outputs, is_elementwise)
        if not squared or any(Trait.TRANSCENDENTAL in traits(t.node) and t.shape for t in later):
            return True
    return False
