"""Telling forward code from derivative code.

Transposed code says what it is. A derivative's factor, such as the `0.5 / y` of `y = sqrt(x)`, is
computed beside its operation and does not: it is the part of a site that no forward code needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from .._ir import CONSTANT
from .._ir import Body
from .._ir import Branch
from .._ir import Loop
from .._ir import Node
from .._ir import Phase
from .._ir import Tensor
from .._ir import is_float
from .._ir import set_fields
from .._ir import walk
from ._origins import Place
from ._origins import Stack
from ._op_groups import OpGroup
from ._op_groups import align
from ._op_groups import find_sites

# Differentiating one of these computes no factor.
_PLAIN = {
    *("add", "sub", "mul", "neg", "dot_general", "reduce_sum", "convert_element_type", "copy"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate", "iota"),
}
_PREPARES = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}
_PADDING = {"broadcast_in_dim", "empty", "empty2"}  # One branch makes these for another's factors.


def mark_phases(
    body: Body, places: Mapping[Node, Place], known: Mapping[Node, Node]
) -> dict[Body, list[OpGroup]]:
    """Set every node's phase. `known` maps derivative nodes to the nodes they differentiate."""
    for node, original in known.items():
        _make_backward(node, original)
    bodies = [body, *(inner for node in walk(body) for inner in node.bodies)]
    sites = {inner: find_sites(inner, places, known) for inner in bodies}
    if not any(sites.values()):
        return sites
    marker = _Marker(sites)
    marker.tangents(body, {})
    marker.factors(body, body.results, body.results)
    align(body, sites)
    for inner in reversed(bodies[1:] + bodies[:1]):  # A body comes before those in it.
        for site in sites[inner]:
            _attribute(site)
    for inner in bodies:
        _mark_constants(inner)
    return sites


class _Marker:
    def __init__(self, sites: Mapping[Body, Sequence[OpGroup]]) -> None:
        self._sites = sites
        self._site_of = {node: s for found in sites.values() for s in found for node in s.nodes}
        self._in_loops: set[Stack] = set()

    def tangents(self, body: Body, tangents: dict[Tensor, int]) -> None:
        """Mark the tangents of forward mode. Each is kept with its depth of differentiation."""
        for node in body.nodes:
            site = self._site_of.get(node)
            if not (site and site.forward and site.place.stack.forward_mode):
                for inner in node.bodies:
                    self.tangents(inner, {})
                continue
            depth = site.place.transforms.count("jvp")
            carried = [tangents.get(tensor, depth + 1) <= depth for tensor in node.inputs]
            if node.inner:
                for inner in node.bodies:
                    pairs = zip(reversed(inner.parameters), reversed(carried))
                    if inner is node.bodies[-1] or isinstance(node.inner, Branch):
                        tangents.update((p.outputs[0], depth) for p, on in pairs if on)
                    self.tangents(inner, tangents)
                found = [t for t in node.outputs if any(r in tangents for r in _results(t))]
            elif any(carried) or _starts_tangent(node, site):
                _make_backward(node)
                found = list(node.outputs)
            else:
                found = []
            for tensor in found:
                tangents[tensor] = depth
                set_fields(tensor, phase="backward")

    def factors(self, body: Body, wanted: Iterable[Tensor], used: Iterable[Tensor]) -> set[Tensor]:
        """Mark the factors in a body, and return the tensors that its forward code needs."""
        needed, read = set(wanted), set(used)
        beyond = set(read)  # What is read by another site.
        for node in body.nodes:
            read.update(node.inputs)
            site = self._site_of.get(node)
            beyond.update(t for t in node.inputs if self._site_of.get(t.node) is not site)
        for node in reversed(body.nodes):
            site = self._site_of.get(node)
            if node.phase == "backward" or node.op == CONSTANT:
                continue
            if site and not site.forward:
                continue
            if site and not site.place.stack.inactive:
                if node is next(n for n in reversed(site.nodes) if n.phase == "forward"):
                    if not any(t in needed for n in site.primal for t in n.outputs):
                        needed.update(self._last_results(site, needed, read, beyond))
                    elif _ends_in_tangent(site, needed):
                        needed.difference_update(node.outputs)
                    if node.parent and isinstance(node.parent.inner, Loop):
                        self._in_loops.add(site.place.site)
                if node.outputs and not node.effectful and needed.isdisjoint(node.outputs):
                    _make_backward(node)
                    continue
            needed.update(self._operands(node, site, needed, read) if node.inner else node.inputs)
        return needed

    def _last_results(
        self, site: OpGroup, needed: set[Tensor], read: set[Tensor], beyond: set[Tensor]
    ) -> Sequence[Tensor]:
        """The forward results of a site that no forward code reads, such as a loss."""
        nodes = site.primal
        if site.place.site in self._in_loops and not nodes[0].parent:
            return []  # JAX has moved these factors out of the loop.
        if not site.place.site.frames and nodes[0].op in _PADDING and nodes[0].parent:
            return []
        unread = [t for node in nodes if read.isdisjoint(node.outputs) for t in node.outputs[:1]]
        if unread and any(t in beyond for node in site.nodes for t in node.outputs):
            return unread
        if site.place.custom and any(t in needed for node in nodes for t in node.inputs):
            return []  # The rule handed its operand on unchanged.
        first = next((node for node in nodes if node.op not in _PLAIN), None)
        return first.outputs[:1] if first else unread

    def _operands(
        self, node: Node, site: OpGroup | None, needed: set[Tensor], read: set[Tensor]
    ) -> Sequence[Tensor]:
        """Mark the bodies of a forward node, and return the operands that are forward code."""
        loop = node.inner if isinstance(node.inner, Loop) else None
        carries = loop.carries if loop else 0
        slots = [t.slot for t in node.outputs if t in needed or t.slot < carries or not site]
        used = [t.slot for t in node.outputs if t in read]
        inside: set[Tensor] = set()
        for body in node.bodies:
            is_test = loop is not None and body is loop.test
            wanted = body.results if is_test else [body.results[slot] for slot in slots]
            extra = [] if is_test else [body.results[slot] for slot in used]
            inside |= self.factors(body, wanted, [*wanted, *extra])
        for tensor in node.outputs if site else ():
            stacked = loop is not None and tensor.slot >= carries and tensor in read
            derived = any(result.phase == "backward" for result in _results(tensor))
            if tensor not in needed and (stacked or derived):
                set_fields(tensor, phase="backward")
        if not site or not loop or loop.test:
            return node.inputs
        idle = inside.union(t for n in loop.body.nodes if n.phase == "forward" for t in n.inputs)
        return [t for t, p in zip(node.inputs, loop.body.parameters) if p.outputs[0] in idle]


def _results(tensor: Tensor) -> list[Tensor]:
    """The results of its node's bodies that a tensor comes from."""
    inner = tensor.node.inner
    bodies = (inner.body,) if isinstance(inner, Loop) else tensor.node.bodies
    return [body.results[tensor.slot] for body in bodies]


def _starts_tangent(node: Node, site: OpGroup) -> bool:
    """Whether a node reads, for the first time, the tangent of an operand of its site."""
    before = [n for n in site.nodes[: site.nodes.index(node)] if n.phase == "forward"]
    transforms = site.place.transforms  # `jacfwd` gives each tangent one more axis.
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
            continue  # A number in a factor, and not a scalar tangent.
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


def _ends_in_tangent(site: OpGroup, needed: set[Tensor]) -> bool:
    """Whether the last of two results is a tangent that went unseen, as in `jvp(f, [x], [x])`."""
    if not site.place.stack.forward_mode or site.place.custom or site.primal != site.nodes:
        return False
    roots = [node for node in site.nodes if not needed.isdisjoint(node.outputs)]
    return roots[1:] == site.nodes[-1:] and roots[0].outputs[0].shape == roots[1].outputs[0].shape


def _attribute(site: OpGroup) -> None:
    """Point a site's derivative code at its forward node, and find what `checkpoint` repeats."""
    source = site if site.forward else site.match
    primal = source.primal if source else []
    parent = site.nodes[0].parent
    original = primal[-1] if primal else parent and (parent.differentiates or parent)
    if not primal and site.only_adds and not site.place.custom:
        original = site.nodes[0].inputs[-1].node.differentiates or original
    repeated = list(primal) if site.place.recomputed else []
    for node in site.nodes:
        twin = next((n for n in repeated if _alike(n, node)), None)
        if twin:
            repeated.remove(twin)
            _set_phase(node, "forward", None)
            set_fields(node, repeats=twin)
            for tensor in node.outputs[len([t for t in twin.outputs if t.phase == "forward"]) :]:
                set_fields(tensor, phase="backward")
        elif node.phase == "backward" or (not site.forward and (source or site.place.transposed)):
            loops = (n for n in reversed(primal) if n.op == node.op and isinstance(n.inner, Loop))
            _make_backward(node, next(loops, original))
    if site.place.custom and not site.place.stack.inactive:
        # A rule that begins by calling its own function leaves that call, and so the rule, behind.
        kept = [node.primitive.name for node in site.primal if node.primitive]
        survives = kept in (["custom_jvp_call"], ["custom_vjp_call"])
        for node in site.nodes:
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
    for part in (node, *(child for body in node.bodies for child in walk(body))):
        set_fields(part, phase=phase, differentiates=original)
        for tensor in part.outputs:
            set_fields(tensor, phase=phase)
