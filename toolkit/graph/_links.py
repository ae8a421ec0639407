"""Linking each differentiated tensor to its loss and to the cotangent that JAX computed for it.

The transposed code of a site reads the cotangent of the site's result, and makes those of its
operands. A link is made only where that leaves no doubt. A tensor without one can still be
differentiated afresh, as far as the nearest tensors that have one.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp

from ._ir import CONSTANT, IDENTITY, PARAMETER, Body, Call, Loop, Node, Tensor, settle, walk
from ._sites import Site, is_number

_HANDS_ON = {"add", "sub", "add_any", IDENTITY}  # Their transposes compute nothing.


def link_cotangents(body: Body, sites: Mapping[Body, Sequence[Site]]) -> None:
    if any(site.place.transposed for found in sites.values() for site in found):
        _Linker(body, sites).link()


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype is not None and jnp.issubdtype(tensor.dtype, jnp.inexact)


class _Linker:
    def __init__(self, body: Body, sites: Mapping[Body, Sequence[Site]]) -> None:
        self._sites, self._top = sites, body
        self._site_of = {node: s for found in sites.values() for s in found for node in s.nodes}
        self._readers = collections.defaultdict[Tensor, list[Node]](list)
        self._results = set(body.results)  # Those of any body, apart from its residuals.
        for node in walk(body):
            slots = [tensor.slot for tensor in node.outputs if tensor.phase == "forward"]
            for inner in (node.inner.body,) if isinstance(node.inner, Loop) else node.bodies:
                self._results.update(inner.results[slot] for slot in slots)
        self._position: dict[Node, int] = {}
        for inner in sites:
            for position, node in enumerate(inner.nodes):
                self._position[node] = position
                for tensor in node.inputs:
                    self._readers[tensor].append(node)

    def link(self) -> None:
        for body in self._sites:
            holder = body.nodes[0].parent if body.nodes else None
            if holder is None or holder.phase == "forward":
                for run in self._passes(body):
                    self._link_pass(run)

    def _passes(self, body: Body) -> Iterator[list[Site]]:
        """The transposed sites of each backward pass in a body."""
        run: list[Site] = []
        for node in body.nodes:
            site = self._site_of.get(node)
            if site and not site.forward:
                if site.place.transposed and node is site.nodes[0]:
                    run.append(site)
            elif run and node.op != CONSTANT and node.phase == "forward":
                yield run
                run = []
        if run:
            yield run

    def _link_pass(self, run: Sequence[Site]) -> None:
        if (loss := self._loss(run)) is None:
            return
        pending, groups = list(run), []
        while pending:
            group = pending.pop()
            bodies = (body for node in group.nodes for body in node.bodies)
            pending += [s for body in bodies for s in self._sites[body] if s.place.transposed]
            if _first_order(group) and group.sure:
                groups.append(group)
        for group in groups:
            result, incoming = self._result(group.match), self._incoming(group)
            if result and len(incoming) == 1:
                self._set(result, loss, incoming[0], group)
            elif result and not incoming and (one := self._seed(group)):
                self._set(result, loss, one, group)
        for group in groups:
            self._link_operand(group, loss)
        self._link_sums(groups, loss)

    def _loss(self, run: Sequence[Site]) -> Tensor | None:
        """What a backward pass differentiates: the sum of the results that it starts from."""
        starts = [g for g in run if not g.incidental and g.match and _first_order(g)]
        for group in starts:  # A pass may be one step of a larger one, which is already linked.
            for tensor in (t for node in group.match.primal for t in node.outputs):  # type: ignore[union-attr]
                if tensor.loss:
                    return tensor.loss
        starts = [group for group in starts if not self._incoming(group)]
        results = [self._result(group.match, scalar=True) for group in starts]
        terms = {tensor for tensor in results if tensor}
        if not terms or len(terms) < len(results) or not all(group.sure for group in starts):
            return None
        loss = max(terms, key=lambda tensor: self._position[tensor.node])
        while True:
            readers = [
                n for n in self._readers[loss] if n.phase == "forward" and n in self._site_of
            ]
            sums = [n for n in readers if n.op in _HANDS_ON and n.outputs[0].shape == loss.shape]
            whole = terms <= _terms(loss)
            alone = len(readers) == 1 and loss not in self._results
            if whole and not (sums and alone and sums[0].op == "add"):
                break
            wider = (
                n for n in sums if whole or terms & _terms(n.outputs[0]) > terms & _terms(loss)
            )
            if (node := next(wider, sums[0] if sums else None)) is None:
                return None
            loss = node.outputs[node.inputs.index(loss) if node.op == IDENTITY else 0]
        seed = next(filter(None, map(self._seed, starts)), None)
        if seed is None:  # A pullback of the user's own cotangent has no loss.
            return None
        settle(loss, loss=loss, cotangent=seed)
        return loss

    def _result(self, site: Site | None, scalar: bool = False) -> Tensor | None:
        """The one differentiable result of a forward site."""
        found = []
        for tensor in (t for node in (site.primal if site else ()) for t in node.outputs):
            readers = [node for node in self._readers.get(tensor, ()) if node.phase == "forward"]
            inside = readers and all(self._site_of.get(node) is site for node in readers)
            if tensor.phase == "forward" and is_float(tensor):
                if tensor in self._results or not inside:
                    found.append(tensor)
        if (
            site
            and len(found) > 1
            and isinstance(found[0].node.inner, Call)
            and len(site.primal) == 1
        ):
            # A library's call also returns the forward values that its derivative needs.
            rest = (node for tensor in found[1:] for node in self._readers.get(tensor, ()))
            if found[0].node.inner.library and all(node.phase == "backward" for node in rest):
                first = [n for n in self._readers.get(found[0], ()) if n.phase == "forward"]
                found = found[:1] if first or not found[0].shape else []
        if scalar and len(found) > 1:
            found = [tensor for tensor in found if not tensor.shape]
        elif found and found[0].node.inner and not isinstance(found[0].node.inner, Call):
            return found[0] if scalar else None  # A loop's transpose also reads running totals.
        return found[0] if len(found) == 1 else None

    def _outside(self, group: Site) -> Iterator[Tensor]:
        """What a transposed site reads from elsewhere, other than to add to it."""
        for node in group.nodes:
            if node.op != "add_any":
                yield from (t for t in node.inputs if self._site_of.get(t.node) is not group)

    def _incoming(self, group: Site) -> list[Tensor]:
        """The cotangents that a transposed site reads."""
        return list(dict.fromkeys(filter(self._is_cotangent, self._outside(group))))

    def _is_cotangent(self, tensor: Tensor) -> bool:
        while tensor.node.op == PARAMETER and (holder := tensor.node.parent):
            body = next(body for body in holder.bodies if tensor.node in body.parameters)
            index, loop = body.parameters.index(tensor.node), holder.inner
            if holder.phase == "forward":
                return False
            if isinstance(loop, Loop) and loop.consts <= index < loop.consts + loop.carries:
                return True
            tensor = holder.inputs[index - len(body.parameters)]
            if self._site_of.get(holder) is self._site_of.get(tensor.node):
                return tensor.node.op != CONSTANT and any(
                    map(self._is_cotangent, tensor.node.inputs)
                )
        site = self._site_of.get(tensor.node)
        if site is None:  # Lazy mode's own backward pass has no sites.
            return tensor.phase == "backward" and tensor.node.op != CONSTANT
        return site.place.transposed and not site.only_zeros

    def _seed(self, group: Site) -> Tensor | None:
        """The 1 from which a backward pass starts, if this site reads it."""
        return next((t for t in self._outside(group) if is_float(t) and is_number(t, 1)), None)

    def _link_operand(self, group: Site, loss: Tensor) -> None:
        """Link the operand of a custom rule that nothing else reads, to what the rule gave."""
        site = group.match
        if site is None or not site.place.custom:
            return
        operands = {
            t for n in site.nodes for t in n.inputs if self._site_of.get(t.node) is not site
        }
        made = [t for node in group.nodes for t in node.outputs if self._leaves(t, group)]
        for tensor in operands:
            readers = (self._site_of.get(node) for node in self._readers[tensor])
            alone = all(s is None or s is site or not s.forward for s in readers)
            alike = [t for t in made if t.shape == tensor.shape]
            rivals = sum(
                t.shape == tensor.shape and is_float(t) for t in operands if t.node.op != CONSTANT
            )
            if alone and tensor not in self._results and len(alike) == rivals == 1:
                later = (self._site_of.get(node) for node in self._readers.get(alike[0], ()))
                if tensor.node.op != CONSTANT and not any(s and _is_stray(s) for s in later):
                    self._set(tensor, loss, alike[0], group)

    def _leaves(self, tensor: Tensor, group: Site) -> bool:
        return all(self._site_of.get(node) is not group for node in self._readers.get(tensor, ()))

    def _link_sums(self, groups: Sequence[Site], loss: Tensor) -> None:
        """A sum has the cotangent of a term that is used nowhere else."""
        pending = [t for g in groups if (t := self._result(g.match)) and t.loss is loss]
        while pending:
            term = pending.pop()
            readers = [node for node in self._readers[term] if node.phase == "forward"]
            readers = [node for node in readers if node.repeats is None]
            if len(readers) != 1 or term in self._results or term.cotangent is None:
                continue
            (node,), maker = readers, self._site_of.get(term.cotangent.node)
            site, slot = self._site_of.get(node), node.inputs.index(term)
            # A rule with no forward code, such as one that clips gradients, may lie in between.
            if not site or site.place.custom or (maker and _is_stray(maker)):
                continue
            if node.op in ("add", IDENTITY) or (node.op == "sub" and not slot):
                total = node.outputs[slot if node.op == IDENTITY else 0]
                if (total.shape, total.dtype, total.loss) == (term.shape, term.dtype, None):
                    settle(total, loss=loss, cotangent=term.cotangent)
                    pending.append(total)

    def _set(self, tensor: Tensor, loss: Tensor, cotangent: Tensor, group: Site) -> None:
        transforms, shape = group.place.transforms, tensor.shape
        # `vmap` of a derivative may put the batch on another axis than the forward code has it.
        moved = "vmap" in transforms[: transforms.index("transpose")] and len(set(shape)) < len(
            shape
        )
        loops = [[loop.length for loop in _loops(t.node)] for t in (tensor, cotangent)]
        fits = cotangent.shape == shape and set(loss.shape) <= set(shape) and loops[0] == loops[1]
        if fits and not (moved or tensor.loss):
            settle(tensor, loss=loss, cotangent=cotangent)


def _first_order(group: Site) -> bool:
    place, site = group.place, group.match
    return place.transforms.count("transpose") == 1 and (
        site is not None and not group.incidental and site.place.transforms.count("jvp") == 1
    )


def _is_stray(group: Site) -> bool:
    return group.place.custom and not group.sure


def _terms(total: Tensor) -> set[Tensor]:
    """A tensor, and all that were added up to make it."""
    found, pending = {total}, [total]
    while pending:
        node = pending.pop().node
        fresh = set(node.inputs) - found if node.op in _HANDS_ON else set()
        found |= fresh
        pending += fresh
    return found


def _loops(node: Node) -> Iterator[Loop]:
    while node.parent:
        node = node.parent
        if isinstance(node.inner, Loop):
            yield node.inner
