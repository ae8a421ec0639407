"""Linking each differentiated tensor to its loss and to the cotangent that JAX computed for it.

The transposed `OpGroup` of an operation reads the cotangent of the forward group's result, and
makes those of its operands. A link is made only where that leaves no doubt. A tensor without one
can still be differentiated again, as far as the nearest tensors that have one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .._ir import CONSTANT, IDENTITY, INPUT, Body, Branch, Loop, Node, Tensor, is_float, set_fields
from .._op_traits import Trait, ops_with
from .._walk import upstream
from ._cotangent_flow import CotangentFlow
from ._op_groups import Groups, OpGroup
from ._stopped_cotangents import Searched, mark_stopped

_PASSES_THROUGH = ops_with(Trait.ADDS) | {IDENTITY}  # Their transposes compute nothing.
_BILINEAR = ops_with(Trait.BILINEAR)

Pair = tuple[OpGroup, OpGroup]  # A transposed group, and the forward one that it matches.


def link_cotangents(top: Body, groups: Groups) -> None:
    if not any(group.origin.transposed for found in groups.values() for group in found):
        return
    flow, searched = CotangentFlow(top, groups), Searched()
    for body in groups:
        holder = body.nodes[0].parent if body.nodes else None
        if holder and holder.phase != "forward":
            continue
        for backward_pass in _passes(body, flow):
            transposes = _with_inner(backward_pass, groups)
            start = flow.position[backward_pass[0].nodes[0]]
            loss = _loss(list(_first_order(backward_pass)), flow, start)
            mark_stopped(flow, loss, transposes, searched)
            if loss:
                _Linker(flow, loss).link(list(_first_order(transposes)), top)


def _passes(body: Body, flow: CotangentFlow) -> Iterator[list[OpGroup]]:
    """The transposed groups of each backward pass in a body."""
    backward_pass: list[OpGroup] = []
    for node in body.nodes:
        group = flow.group_of.get(node)
        if group and not group.forward:
            if group.origin.transposed and node is group.nodes[0]:
                backward_pass.append(group)
        elif backward_pass and node.op != CONSTANT and node.phase == "forward":
            yield backward_pass
            backward_pass = []
    if backward_pass:
        yield backward_pass


def _with_inner(backward_pass: Sequence[OpGroup], groups: Groups) -> list[OpGroup]:
    transposes = list(backward_pass)
    for group in transposes:
        bodies = (body for node in group.nodes for body in node.bodies)
        transposes += [inner for b in bodies for inner in groups[b] if inner.origin.transposed]
    return transposes


def _first_order(transposes: Sequence[OpGroup]) -> Iterator[Pair]:
    """Under a second derivative a tensor has two cotangents, and neither is linked."""
    for group in transposes:
        once = group.origin.transforms.count("transpose") == 1 and not group.incidental
        if once and group.match and group.match.origin.transforms.count("jvp") == 1:
            yield group, group.match


def _loss(pairs: Sequence[Pair], flow: CotangentFlow, start: int) -> Tensor | None:
    """What the backward pass at position `start` differentiates: the sum of its first results."""
    for tensor in (t for _, forward in pairs for node in forward.primal for t in node.outputs):
        if tensor.loss and flow.position[tensor.loss.node] < start:
            return tensor.loss  # The pass is one step of lazy mode's own, which is already linked.
        if tensor.loss:
            return None  # The pass is itself differentiated, as a gradient penalty is.
    starts = [(group, forward) for group, forward in pairs if not flow.incoming(group)]
    sure = (forward for group, forward in starts if group.sure)
    terms = {t for forward in sure if (t := flow.result(forward, scalar=True))}
    # A pullback of the user's own cotangent has no seed, and no loss.
    seed = next(filter(None, (flow.seed(group) for group, _ in starts)), None)
    if seed is None or len(terms) < len(starts):
        return None
    loss = max(terms, key=lambda tensor: flow.position[tensor.node])
    while True:
        readers = [node for node in flow.forward_readers(loss) if node in flow.group_of]
        readers = [node for node in readers if flow.position[node] < start]
        sums = [n for n in readers if n.op in _PASSES_THROUGH and n.outputs[0].shape == loss.shape]
        covered = terms & _terms(loss)
        goes_on = len(readers) == 1 and sums and sums[0].op == "add" and loss not in flow.results
        if covered == terms and not goes_on:
            set_fields(loss, loss=loss, cotangent=seed)
            return loss
        if not sums:
            return None
        node = max(sums, key=lambda node: len(terms & _terms(node.outputs[0])))
        loss = node.outputs[node.inputs.index(loss) if node.op == IDENTITY else 0]


def _terms(total: Tensor) -> set[Tensor]:
    """A tensor, and all that were added up to make it."""
    return set(upstream([total], lambda t: t.node.inputs if t.node.op in _PASSES_THROUGH else ()))


class _Linker:
    """Makes the links of one backward pass."""

    def __init__(self, flow: CotangentFlow, loss: Tensor) -> None:
        self._flow, self._loss = flow, loss

    def link(self, pairs: Sequence[Pair], top: Body) -> None:
        flow, linked = self._flow, []
        pairs = [(group, forward) for group, forward in pairs if group.sure]
        for group, forward in pairs:
            incoming = flow.incoming(group) or list(filter(None, [flow.seed(group)]))
            if len(incoming) == 1 and (result := flow.result(forward)):
                self._set(result, incoming[0], group)
                linked.append(result)
        for group, forward in pairs:
            if not _batched(group):
                self._link_operands(group, forward)
        self._link_sums([tensor for tensor in linked if tensor.loss is self._loss])
        for node in top.parameters:
            self._link_addend(node.outputs[0])

    def _link_operands(self, group: OpGroup, forward: OpGroup) -> None:
        """Link inputs, and the operands of custom rules, to what the transpose gave them."""
        flow, custom = self._flow, forward.origin.custom
        operands = flow.operands(forward)
        # These also compute cotangents that nobody asked for, and that are never added up.
        eager = custom or any(isinstance(node.inner, Loop | Branch) for node in forward.nodes)
        for tensor in dict.fromkeys(operands):
            wanted = tensor.node.op == INPUT or (custom and tensor.node.op != CONSTANT)
            if tensor.loss or not wanted or not is_float(tensor):
                continue
            rivals = [t for t in operands if t is not tensor and t.shape == tensor.shape]
            rivals = [t for t in rivals if is_float(t) and (eager or t.node.op != CONSTANT)]
            made = [t for t in flow.outgoing(group) if t.shape == tensor.shape]
            made = [t for t in made if flow.is_used(t)]
            if eager:
                reading = {flow.group_of.get(node) for node in flow.forward_readers(tensor)}
                returned = tensor.node.op != INPUT and tensor in flow.results
                alone = reading - {None} == {forward} and not returned
                made = [t for t in made if alone and (flow.readers(t) or t in flow.results)]
            if rivals:  # The cotangent of one operand of a product reads only the other.
                bilinear = len(operands) == 2 and forward.primal[-1].op in _BILINEAR and not eager
                reads = {t: flow.sources(t, (group, forward)) for t in made if bilinear}
                made = [t for t in reads if rivals[0] in reads[t] and tensor not in reads[t]]
            if len(made) == 1 and (total := self._total(made[0], tensor)):
                self._set(tensor, total, group)

    def _total(self, part: Tensor, tensor: Tensor) -> Tensor | None:
        """A cotangent once all its parts are added up, or None if a rule still has to act on it."""
        later = self._flow.onward(part)
        if tensor.node.op != INPUT:
            # `h + constant` shares the tangent of `h`, so a running total may be that of `h`.
            shared = part.node.op == "add_any" and tensor.node.op in _PASSES_THROUGH
            return None if shared or any(_is_stray(group) for _, group in later) else part
        while len(later) == 1 and later[0][0].op == "add_any":
            later = self._flow.onward(part := later[0][0].outputs[0])
        return None if later else part

    def _link_sums(self, pending: list[Tensor]) -> None:
        """A sum has the cotangent of a term that is used nowhere else."""
        flow = self._flow
        while pending:
            term = pending.pop()
            readers = flow.forward_readers(term)
            if len(readers) != 1 or term in flow.results or term.cotangent is None:
                continue
            (node,), maker = readers, flow.group_of.get(term.cotangent.node)
            group, slot = flow.group_of.get(node), node.inputs.index(term)
            if not group or group.origin.custom or (maker and _is_stray(maker)):
                continue
            if node.op in ("add", IDENTITY) or (node.op == "sub" and not slot):
                total = node.outputs[slot if node.op == IDENTITY else 0]
                if (total.shape, total.dtype, total.loss) == (term.shape, term.dtype, None):
                    set_fields(total, loss=self._loss, cotangent=term.cotangent)
                    pending.append(total)

    def _link_addend(self, tensor: Tensor) -> None:
        """An input that is only added to something, as a bias is, has the cotangent of the sum."""
        flow = self._flow
        readers = [node for node in flow.readers(tensor) if node in flow.group_of]
        if tensor.loss or len(readers) != 1 or readers[0].op != "add":
            return
        (total,), cotangent = readers[0].outputs, readers[0].outputs[0].cotangent
        if cotangent and total.loss is self._loss and total.shape == tensor.shape:
            # Only a gradient that was asked for is used beyond the backward pass.
            used = cotangent in flow.results or flow.forward_readers(cotangent)
            if used and sum(t.node.op == INPUT for t in readers[0].inputs) == 1:
                set_fields(tensor, loss=self._loss, cotangent=cotangent)

    def _set(self, tensor: Tensor, cotangent: Tensor, group: OpGroup) -> None:
        shape, loss = tensor.shape, self._loss
        # `vmap` of a derivative may put the batch on another axis than the forward code has it.
        moved = _batched(group) and len(set(shape)) < len(shape)
        loops = [_loop_lengths(t.node) for t in (tensor, cotangent)]
        fits = cotangent.shape == shape and set(loss.shape) <= set(shape) and loops[0] == loops[1]
        if fits and not (moved or tensor.loss):
            set_fields(tensor, loss=loss, cotangent=cotangent)


def _batched(group: OpGroup) -> bool:
    transforms = group.origin.transforms
    return "vmap" in transforms[: transforms.index("transpose")]


def _is_stray(group: OpGroup) -> bool:
    """Whether this may be a rule with no forward code, such as one that clips gradients."""
    return group.origin.custom and not group.sure


def _loop_lengths(node: Node) -> list[object]:
    return [outer.inner.length for outer in node.enclosing() if isinstance(outer.inner, Loop)]
