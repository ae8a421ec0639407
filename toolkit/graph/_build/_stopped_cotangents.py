"""Finding where a custom rule that left no code stopped a cotangent.

A `custom_vjp` that returns its operand, and whose backward function returns `None`, adds nothing to
a differentiated jaxpr. It shows in its neighbours: the operation after it computes a cotangent that
nothing reads, and the operation before it is never transposed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ._cotangent_flow import Flow
from .._ir import IDENTITY
from .._ir import PARAMETER
from .._ir import Branch
from .._ir import Loop
from .._ir import Tensor
from .._ir import is_float
from .._ir import set_fields
from ._op_groups import OpGroup
from .._walk import operands_of

# Transposing one of these may take no code.
_HANDS_ON = {"add", "sub", "add_any", IDENTITY, "copy", "convert_element_type", "pvary"}
_FLAT = {"stop_gradient", "sign", "floor", "ceil", "round"}  # JAX sends no cotangent through these.


def mark_stopped(flow: Flow, loss: Tensor | None, groups: Sequence[OpGroup]) -> None:
    """Set `from_rule` on those neighbours. `groups` are the sites of one backward pass."""
    groups = [group for group in groups if not group.incidental]
    stopped = {group.match for group in groups if group.match and _is_unread(group, flow)}
    ends = [t for group in groups if group.match for t in flow.operands(group.match)]
    reached = {flow.site_of.get(tensor.node) for tensor in _behind([*ends, loss] if loss else ends)}
    stopped |= {site for site in reached - flow.transposed if site and _needs_transpose(site)}
    # Where one line ran several times, the guess of which run it was may be wrong.
    lines = {site.place.site for site in stopped}
    stopped |= {g.match for g in groups if g.match and not g.sure and g.place.site in lines}
    for site in stopped:
        for node in site.primal:
            set_fields(node, from_rule=True)


def _is_unread(group: OpGroup, flow: Flow) -> bool:
    # Rules, loops and branches also compute cotangents that nobody asked for.
    nodes = (n for n in group.nodes if not isinstance(n.inner, Loop | Branch))
    made = (tensor for node in nodes for tensor in node.outputs if is_float(tensor))
    return not group.place.custom and not all(map(flow.is_used, made))


def _needs_transpose(site: OpGroup) -> bool:
    place = site.place
    once = site.forward and place.transforms.count("jvp") == 1 and not place.stack.forward_mode
    computes = any(node.op not in _HANDS_ON | _FLAT for node in site.primal)
    has_tangent = place.stack.active or site.primal != site.nodes  # The rest are its factors.
    return once and computes and has_tangent and not (place.custom or place.library)


def _behind(ends: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tensors from which a derivative could reach the ends, at any depth."""
    seen = set(pending := list(filter(is_float, ends)))
    while pending:
        yield (tensor := pending.pop())
        fresh = [t for t in _sources(tensor) if is_float(t) and t not in seen]
        seen.update(fresh)
        pending += fresh


def _sources(tensor: Tensor) -> Sequence[Tensor]:
    node, holder = tensor.node, tensor.node.parent
    if node.op in _FLAT or (node.primitive and node.primitive.name.startswith("custom_")):
        return ()
    if node.inner:
        bodies = (node.inner.body,) if isinstance(node.inner, Loop) else node.bodies
        return [body.results[tensor.slot] for body in bodies]
    if node.op != PARAMETER or holder is None:
        return operands_of(tensor)
    body = next(body for body in holder.bodies if node in body.parameters)
    index, loop = body.parameters.index(node), holder.inner
    operand = holder.inputs[index - len(body.parameters)]
    if isinstance(loop, Loop) and 0 <= index - loop.consts < loop.carries:
        return operand, body.results[index - loop.consts]
    return (operand,)
