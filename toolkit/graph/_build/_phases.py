"""Telling forward code from derivative code.

A transposed equation has "transpose" in its name stack. A residual, such as the `0.5 / y` of
`y = sqrt(x)`, is computed beside its operation and has no such mark. We find it as the part of an
`OpGroup` that no forward code needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..._source import CallStack
from .._ir import CONSTANT, Body, Branch, Loop, Node, Phase, Tensor, is_float, set_fields, walk
from .._op_traits import Trait, ops_with
from ._op_groups import Groups, OpGroup, body_results, find_groups, group_by_node, match_groups
from ._origins import Origin

_PREPARES = ops_with(Trait.SHAPES | Trait.CASTS)
_NO_RESIDUALS = _PREPARES | {"add", "sub", "mul", "neg", "dot_general", "reduce_sum"}
_NO_RESIDUALS |= {"copy", "slice", "concatenate", "iota"}
# One branch makes these for the residuals of another.
_PADDING = {"broadcast_in_dim", "empty", "empty2"}


def mark_phases(
    body: Body, origins: Mapping[Node, Origin], known: Mapping[Node, Node]
) -> dict[Body, list[OpGroup]]:
    """Set every node's phase. `known` maps derivative nodes to the nodes they differentiate."""
    for node, original in known.items():
        _make_backward(node, original)
    bodies = [body, *(inner for node in walk(body) for inner in node.bodies)]
    groups = {inner: find_groups(inner, origins, known) for inner in bodies}
    if not any(groups.values()):
        return groups
    marker = _PhaseMarker(groups)
    pushed = (node for node in known if "transpose" not in origins[node].transforms)
    marker.tangents(body, {tensor: 1 for node in pushed for tensor in node.outputs})
    marker.residuals(body, body.results, body.results)
    match_groups(body, groups)
    for inner in reversed(bodies[1:] + bodies[:1]):  # A body comes before those in it.
        for group in groups[inner]:
            _attribute(group)
    for inner in bodies:
        _mark_constants(inner)
    return groups


class _PhaseMarker:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._group_of = group_by_node(groups)
        self._in_loops: set[CallStack] = set()

    def tangents(self, body: Body, tangents: dict[Tensor, int]) -> None:
        """Mark the tangents of forward mode. Each is kept with its depth of differentiation."""
        for node in body.nodes:
            group = self._group_of.get(node)
            if not (group and group.forward and group.origin.stack.forward_mode):
                for inner in node.bodies:
                    self.tangents(inner, {})
                continue
            depth = group.origin.transforms.count("jvp")
            carried = {t for t in node.inputs if tangents.get(t, depth + 1) <= depth}
            if node.inner:
                for inner in node.bodies:
                    pairs = zip(inner.parameters, node.operands_for(inner))
                    if inner is node.bodies[-1] or isinstance(node.inner, Branch):
                        tangents.update((p.outputs[0], depth) for p, t in pairs if t in carried)
                    self.tangents(inner, tangents)
                found = [t for t in node.outputs if any(r in tangents for r in body_results(t))]
            elif carried or _starts_tangent(node, group):
                _make_backward(node)
                found = list(node.outputs)
            else:
                found = []
            for tensor in found:
                tangents[tensor] = depth
                set_fields(tensor, phase="backward")

    def residuals(
        self, body: Body, wanted: Iterable[Tensor], used: Iterable[Tensor]
    ) -> set[Tensor]:
        """Mark the residuals in a body, and return the tensors that its forward code needs."""
        needed, read = set(wanted), set(used)
        beyond = set(read)  # What is read by another group.
        for node in body.nodes:
            read.update(node.inputs)
            group = self._group_of.get(node)
            beyond.update(t for t in node.inputs if self._group_of.get(t.node) is not group)
        for node in reversed(body.nodes):
            group = self._group_of.get(node)
            if node.phase == "backward" or node.op == CONSTANT:
                continue
            if group and not group.forward:
                continue
            if group and not group.origin.stack.lacks_tangent:
                if node is next(n for n in reversed(group.nodes) if n.phase == "forward"):
                    if not any(t in needed for n in group.primal for t in n.outputs):
                        needed.update(self._last_results(group, needed, read, beyond))
                    elif _ends_in_tangent(group, needed):
                        needed.difference_update(node.outputs)
                    if node.parent and isinstance(node.parent.inner, Loop):
                        self._in_loops.add(group.origin.op_stack)
                if node.outputs and not node.effectful and needed.isdisjoint(node.outputs):
                    _make_backward(node)
                    continue
            needed.update(self._operands(node, group, needed, read) if node.inner else node.inputs)
        return needed

    def _last_results(
        self, group: OpGroup, needed: set[Tensor], read: set[Tensor], beyond: set[Tensor]
    ) -> Sequence[Tensor]:
        """The forward results of a group that no forward code reads, such as a loss."""
        nodes = group.primal
        if group.origin.op_stack in self._in_loops and not nodes[0].parent:
            return []  # JAX has moved these residuals out of the loop.
        if not group.origin.op_stack.shown and nodes[0].op in _PADDING and nodes[0].parent:
            return []
        unread = [t for node in nodes if read.isdisjoint(node.outputs) for t in node.outputs[:1]]
        if unread and any(t in beyond for node in group.nodes for t in node.outputs):
            return unread
        if group.origin.custom and any(t in needed for node in nodes for t in node.inputs):
            return []  # The rule passed its operand through.
        first = next((node for node in nodes if node.op not in _NO_RESIDUALS), None)
        return first.outputs[:1] if first else unread

    def _operands(
        self, node: Node, group: OpGroup | None, needed: set[Tensor], read: set[Tensor]
    ) -> Sequence[Tensor]:
        """Mark the bodies of a forward node, and return the operands that are forward code."""
        loop = node.inner if isinstance(node.inner, Loop) else None
        carries = loop.carries if loop else 0
        slots = [t.slot for t in node.outputs if t in needed or t.slot < carries or not group]
        used = [t.slot for t in node.outputs if t in read]
        inside: set[Tensor] = set()
        for body in node.bodies:
            is_test = loop is not None and body is loop.test
            wanted = body.results if is_test else [body.results[slot] for slot in slots]
            extra = [] if is_test else [body.results[slot] for slot in used]
            inside |= self.residuals(body, wanted, [*wanted, *extra])
        for tensor in node.outputs if group else ():
            stacked = loop is not None and tensor.slot >= carries and tensor in read
            derived = any(result.phase == "backward" for result in body_results(tensor))
            if tensor not in needed and (stacked or derived):
                set_fields(tensor, phase="backward")
        if not group or not loop or loop.test:
            return node.inputs
        idle = inside.union(t for n in loop.body.nodes if n.phase == "forward" for t in n.inputs)
        return [t for t, p in zip(node.inputs, loop.body.parameters) if p.outputs[0] in idle]


def _starts_tangent(node: Node, group: OpGroup) -> bool:
    """Whether a node reads, for the first time, the tangent of an operand of its group."""
    before = [n for n in group.nodes[: group.nodes.index(node)] if n.phase == "forward"]
    transforms = group.origin.transforms  # `jacfwd` gives each tangent one more axis.
    batched = "vmap" in transforms[: transforms.index("jvp")]
    seen = {tensor for n in before for tensor in (*n.inputs, *n.outputs)}
    for tensor in node.inputs:
        if tensor in seen or not is_float(tensor):
            continue
        if (
            tensor.node.op == CONSTANT
            and node.op not in (n.op for n in before)
            and node.op != "mul"
        ):
            continue  # A number in a residual, and not a scalar tangent.
        for earlier in before:
            # An operand is reshaped just as its tangent is, and before any arithmetic.
            if earlier.op in _PREPARES and not (
                node.op == earlier.op and (batched or node.params == earlier.params)
            ):
                continue
            for primal in (t for t in earlier.inputs if t.node not in before):
                wider = batched and len(tensor.shape) > len(primal.shape)
                if primal.dtype == tensor.dtype and (wider or primal.shape == tensor.shape):
                    return True
    return False


def _ends_in_tangent(group: OpGroup, needed: set[Tensor]) -> bool:
    """Whether the last of two results is a tangent that went unseen, as in `jvp(f, [x], [x])`."""
    if not group.origin.stack.forward_mode or group.origin.custom or group.primal != group.nodes:
        return False
    roots = [node for node in group.nodes if not needed.isdisjoint(node.outputs)]
    return roots[1:] == group.nodes[-1:] and roots[0].outputs[0].shape == roots[1].outputs[0].shape


def _attribute(group: OpGroup) -> None:
    """Link a group's derivative code to its forward node, and find what `checkpoint` repeats."""
    source = group if group.forward else group.match
    primal = source.primal if source else []
    parent = group.nodes[0].parent
    original = primal[-1] if primal else parent and (parent.differentiates or parent)
    if not primal and group.only_adds and not group.origin.custom:
        original = group.nodes[0].inputs[-1].node.differentiates or original
    repeated = list(primal) if group.origin.recomputed else []
    for node in group.nodes:
        first_run = next((n for n in repeated if _alike(n, node)), None)
        if first_run:
            repeated.remove(first_run)
            _set_phase(node, "forward", None)
            set_fields(node, repeats=first_run)
            for tensor in node.outputs[
                len([t for t in first_run.outputs if t.phase == "forward"]) :
            ]:
                set_fields(tensor, phase="backward")
        elif node.phase == "backward" or (
            not group.forward and (source or group.origin.transposed)
        ):
            loops = (n for n in reversed(primal) if n.op == node.op and isinstance(n.inner, Loop))
            _make_backward(node, next(loops, original))
    if group.origin.custom and not group.origin.stack.lacks_tangent:
        # A rule that begins by calling its own function leaves that call, and so the rule, behind.
        kept = [node for node in group.primal if node.primitive]
        survives = len(kept) == 1 and kept[0].has_custom_rule
        for node in group.nodes:
            set_fields(node, from_rule=node.phase == "backward" or not survives)


def _alike(first: Node, second: Node) -> bool:
    return first.op == second.op and first.params.get("y") == second.params.get("y")


def _mark_constants(body: Body) -> None:
    """A constant belongs with the code that reads it."""
    forward = {t for node in body.nodes if node.phase == "forward" for t in node.inputs}
    for node in body.nodes:
        for tensor in node.inputs if node.phase == "backward" else ():
            if tensor.node.op == CONSTANT and tensor not in forward:
                _make_backward(tensor.node, node.differentiates)


def _make_backward(node: Node, original: Node | None = None) -> None:
    _set_phase(node, "backward", original)


def _set_phase(node: Node, phase: Phase, original: Node | None) -> None:
    for part in node.parts():
        set_fields(part, phase=phase, differentiates=original)
        for tensor in part.outputs:
            set_fields(tensor, phase=phase)
