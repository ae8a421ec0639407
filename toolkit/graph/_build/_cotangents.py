"""Linking each differentiated tensor to its loss and to the cotangent that JAX computed for it.

The transposed code of a site, its group, reads the cotangent of the site's result, and makes those
of its operands. A link is made only where that leaves no doubt. A tensor without one can still be
differentiated afresh, as far as the nearest tensors that have one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ._cotangent_flow import Flow
from .._ir import CONSTANT
from .._ir import IDENTITY
from .._ir import INPUT
from .._ir import Body
from .._ir import Branch
from .._ir import Loop
from .._ir import Node
from .._ir import Tensor
from .._ir import is_float
from .._ir import set_fields
from ._op_groups import OpGroup
from ._stopped_cotangents import mark_stopped

_HANDS_ON = {"add", "sub", "add_any", IDENTITY}  # Their transposes compute nothing.
_BILINEAR = {"mul", "dot_general", "conv_general_dilated"}

Pair = tuple[OpGroup, OpGroup]  # A group, and its forward site.


def link_cotangents(top: Body, sites: Mapping[Body, Sequence[OpGroup]]) -> None:
    if not any(site.place.transposed for found in sites.values() for site in found):
        return
    flow = Flow(top, sites)
    for body in sites:
        holder = body.nodes[0].parent if body.nodes else None
        for run in _passes(body, flow) if holder is None or holder.phase == "forward" else ():
            groups = _with_inner(run, sites)
            loss = _loss(list(_first_order(run)), flow, flow.position[run[0].nodes[0]])
            mark_stopped(flow, loss, groups)
            if loss:
                _Linker(flow, loss).link(list(_first_order(groups)), top)


def _passes(body: Body, flow: Flow) -> Iterator[list[OpGroup]]:
    """The groups of each backward pass in a body."""
    run: list[OpGroup] = []
    for node in body.nodes:
        site = flow.site_of.get(node)
        if site and not site.forward:
            if site.place.transposed and node is site.nodes[0]:
                run.append(site)
        elif run and node.op != CONSTANT and node.phase == "forward":
            yield run
            run = []
    if run:
        yield run


def _with_inner(run: Sequence[OpGroup], sites: Mapping[Body, Sequence[OpGroup]]) -> list[OpGroup]:
    groups = list(run)
    for group in groups:
        bodies = (body for node in group.nodes for body in node.bodies)
        groups += [site for body in bodies for site in sites[body] if site.place.transposed]
    return groups


def _first_order(groups: Sequence[OpGroup]) -> Iterator[Pair]:
    """Under a second derivative a tensor has two cotangents, and neither is linked."""
    for group in groups:
        once = group.place.transforms.count("transpose") == 1 and not group.incidental
        if once and group.match and group.match.place.transforms.count("jvp") == 1:
            yield group, group.match


def _loss(pairs: Sequence[Pair], flow: Flow, start: int) -> Tensor | None:
    """What the backward pass at position `start` differentiates: the sum of its first results."""
    for tensor in (t for _, site in pairs for node in site.primal for t in node.outputs):
        if tensor.loss and flow.position[tensor.loss.node] < start:
            return tensor.loss  # The pass is one step of lazy mode's own, which is already linked.
        if tensor.loss:
            return None  # The pass is itself differentiated, as a gradient penalty is.
    starts = [(group, site) for group, site in pairs if not flow.incoming(group)]
    terms = {t for group, site in starts if group.sure and (t := flow.result(site, scalar=True))}
    # A pullback of the user's own cotangent has no seed, and no loss.
    seed = next(filter(None, (flow.seed(group) for group, _ in starts)), None)
    if seed is None or len(terms) < len(starts):
        return None
    loss = max(terms, key=lambda tensor: flow.position[tensor.node])
    while True:
        readers = [node for node in flow.forward_readers(loss) if node in flow.site_of]
        readers = [node for node in readers if flow.position[node] < start]
        sums = [n for n in readers if n.op in _HANDS_ON and n.outputs[0].shape == loss.shape]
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
    found, pending = {total}, [total]
    while pending:
        node = pending.pop().node
        fresh = set(node.inputs) - found if node.op in _HANDS_ON else set()
        found |= fresh
        pending += fresh
    return found


class _Linker:
    """Makes the links of one backward pass."""

    def __init__(self, flow: Flow, loss: Tensor) -> None:
        self._flow, self._loss = flow, loss

    def link(self, pairs: Sequence[Pair], top: Body) -> None:
        flow, linked = self._flow, []
        pairs = [(group, site) for group, site in pairs if group.sure]
        for group, site in pairs:
            incoming = flow.incoming(group) or list(filter(None, [flow.seed(group)]))
            if len(incoming) == 1 and (result := flow.result(site)):
                self._set(result, incoming[0], group)
                linked.append(result)
        for group, site in pairs:
            if not _batched(group):
                self._link_operands(group, site)
        self._link_sums([tensor for tensor in linked if tensor.loss is self._loss])
        for node in top.parameters:
            self._link_addend(node.outputs[0])

    def _link_operands(self, group: OpGroup, site: OpGroup) -> None:
        """Link inputs, and the operands of custom rules, to what the group gave them."""
        flow, custom = self._flow, site.place.custom
        operands = flow.operands(site)
        # These also compute cotangents that nobody asked for, and that are never added up.
        eager = custom or any(isinstance(node.inner, Loop | Branch) for node in site.nodes)
        for tensor in dict.fromkeys(operands):
            wanted = tensor.node.op == INPUT or (custom and tensor.node.op != CONSTANT)
            if tensor.loss or not wanted or not is_float(tensor):
                continue
            rivals = [t for t in operands if t is not tensor and t.shape == tensor.shape]
            rivals = [t for t in rivals if is_float(t) and (eager or t.node.op != CONSTANT)]
            made = [t for t in flow.outgoing(group) if t.shape == tensor.shape]
            made = [t for t in made if flow.is_used(t)]
            if eager:
                sites = {flow.site_of.get(node) for node in flow.forward_readers(tensor)} - {None}
                alone = sites == {site} and (tensor.node.op == INPUT or tensor not in flow.results)
                made = [t for t in made if alone and (flow.readers(t) or t in flow.results)]
            if rivals:  # The cotangent of one factor of a product reads only the other.
                bilinear = len(operands) == 2 and site.primal[-1].op in _BILINEAR and not eager
                reads = {t: flow.sources(t, (group, site)) for t in made if bilinear}
                made = [t for t in reads if rivals[0] in reads[t] and tensor not in reads[t]]
            if len(made) == 1 and (total := self._total(made[0], tensor)):
                self._set(tensor, total, group)

    def _total(self, part: Tensor, tensor: Tensor) -> Tensor | None:
        """A cotangent once all its parts are added up, or None if a rule still has to act on it."""
        later = self._flow.onward(part)
        if tensor.node.op != INPUT:
            # `h + constant` shares the tangent of `h`, so a running total may be that of `h`.
            shared = part.node.op == "add_any" and tensor.node.op in _HANDS_ON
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
            (node,), maker = readers, flow.site_of.get(term.cotangent.node)
            site, slot = flow.site_of.get(node), node.inputs.index(term)
            if not site or site.place.custom or (maker and _is_stray(maker)):
                continue
            if node.op in ("add", IDENTITY) or (node.op == "sub" and not slot):
                total = node.outputs[slot if node.op == IDENTITY else 0]
                if (total.shape, total.dtype, total.loss) == (term.shape, term.dtype, None):
                    set_fields(total, loss=self._loss, cotangent=term.cotangent)
                    pending.append(total)

    def _link_addend(self, tensor: Tensor) -> None:
        """An input that is only added to something, as a bias is, has the cotangent of the sum."""
        flow = self._flow
        readers = [node for node in flow.readers(tensor) if node in flow.site_of]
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
        loops = [[loop.length for loop in _loops(t.node)] for t in (tensor, cotangent)]
        fits = cotangent.shape == shape and set(loss.shape) <= set(shape) and loops[0] == loops[1]
        if fits and not (moved or tensor.loss):
            set_fields(tensor, loss=loss, cotangent=cotangent)


def _batched(group: OpGroup) -> bool:
    transforms = group.place.transforms
    return "vmap" in transforms[: transforms.index("transpose")]


def _is_stray(group: OpGroup) -> bool:
    """Whether this may be a rule with no forward code, such as one that clips gradients."""
    return group.place.custom and not group.sure


def _loops(node: Node) -> Iterator[Loop]:
    while node.parent:
        node = node.parent
        if isinstance(node.inner, Loop):
            yield node.inner
