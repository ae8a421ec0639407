"""What flows into and out of the groups of a graph that JAX has differentiated."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

from .._ir import CONSTANT, PARAMETER, Body, Branch, Loop, Node, Tensor, is_float, walk
from ._op_groups import Groups, OpGroup, group_by_node, is_number


class CotangentFlow:
    """Questions about the tensors that forward groups and transposed groups read and make."""

    def __init__(self, body: Body, groups: Groups) -> None:
        self.group_of = group_by_node(groups)
        every = itertools.chain(*groups.values())
        # The forward groups that have a transpose.
        self.transposed = {g.match for g in every if g.origin.transposed and not g.incidental}
        self.results = set(body.results)  # Those of any body, apart from its residuals.
        self._returned = set(body.results)
        self.position: dict[Node, int] = {}
        self._readers = collections.defaultdict[Tensor, list[Node]](list)
        for position, node in enumerate(walk(body)):
            self.position[node] = position
            for tensor in node.inputs:
                self._readers[tensor].append(node)
            self._returned.update(tensor for inner in node.bodies for tensor in inner.results)
            for inner in (node.inner.body,) if isinstance(node.inner, Loop) else node.bodies:
                forward = (tensor for tensor in node.outputs if tensor.phase == "forward")
                self.results.update(inner.results[tensor.slot] for tensor in forward)

    def readers(self, tensor: Tensor) -> Sequence[Node]:
        """The nodes that read a tensor, once for each time that they do."""
        return self._readers.get(tensor, ())

    def is_used(self, tensor: Tensor) -> bool:
        return tensor in self._readers or tensor in self._returned

    def forward_readers(self, tensor: Tensor) -> list[Node]:
        return [n for n in self.readers(tensor) if n.phase == "forward" and not n.repeats]

    def operands(self, group: OpGroup) -> list[Tensor]:
        """What a forward group reads from elsewhere, once for each time that it does."""
        return [t for n in group.primal for t in n.inputs if self.group_of.get(t.node) is not group]

    def result(self, group: OpGroup, scalar: bool = False) -> Tensor | None:
        """The one differentiable result of a forward group or, if asked, its one scalar result."""
        found = []
        for tensor in (tensor for node in group.primal for tensor in node.outputs):
            readers = self.forward_readers(tensor)
            inside = readers and all(self.group_of.get(node) is group for node in readers)
            leaves = tensor in self.results or not inside
            if leaves and tensor.phase == "forward" and is_float(tensor):
                found.append(tensor)
        if not found:
            return None
        first, *rest = found
        if first.node.is_library_call:
            # A library's call also returns the forward values that its derivative needs.
            spare = all(t.node is first.node and not self.forward_readers(t) for t in rest)
            used = self.forward_readers(first) or not first.shape
            found = [first] if used and spare and self.results.isdisjoint(rest) else found
        elif isinstance(first.node.inner, Loop | Branch) and not scalar:
            return None  # A loop's transpose also reads running totals.
        if scalar and len(found) > 1:
            found = [tensor for tensor in found if not tensor.shape]
        return found[0] if len(found) == 1 else None

    def incoming(self, group: OpGroup) -> list[Tensor]:
        """The cotangents that a transposed group reads."""
        return list(dict.fromkeys(filter(self._is_cotangent, self._outside(group))))

    def outgoing(self, group: OpGroup) -> list[Tensor]:
        """The cotangents that a transposed group makes."""
        made = (tensor for node in group.nodes for tensor in node.outputs)
        return [t for t in made if all(self.group_of.get(n) is not group for n in self.readers(t))]

    def seed(self, group: OpGroup) -> Tensor | None:
        """The 1 from which a backward pass starts, if this group reads it."""
        return next((t for t in self._outside(group) if is_float(t) and is_number(t, 1)), None)

    def sources(self, tensor: Tensor, groups: Sequence[OpGroup]) -> set[Tensor]:
        """What some groups compute a tensor from. Recomputed tensors count as the first ones."""
        found, pending = set(), [tensor]
        while pending:
            node = (tensor := pending.pop()).node
            if node.repeats and tensor.slot < len(node.repeats.outputs):
                pending.append(node.repeats.outputs[tensor.slot])
            elif tensor not in found:
                found.add(tensor)
                pending += node.inputs if self.group_of.get(node) in groups else ()
        return found

    def onward(self, cotangent: Tensor) -> list[tuple[Node, OpGroup]]:
        """The transposed nodes that read a cotangent, each with its group."""
        pairs = ((node, self.group_of.get(node)) for node in self.readers(cotangent))
        return [(node, group) for node, group in pairs if group and group.origin.transposed]

    def _outside(self, group: OpGroup) -> Iterator[Tensor]:
        """What a group reads from elsewhere, other than to add to it."""
        for node in group.nodes:
            if node.op != "add_any":
                yield from (t for t in node.inputs if self.group_of.get(t.node) is not group)

    def _is_cotangent(self, tensor: Tensor) -> bool:
        while tensor.node.op == PARAMETER and (holder := tensor.node.parent):
            body = next(body for body in holder.bodies if tensor.node in body.parameters)
            index, loop = body.parameters.index(tensor.node), holder.inner
            if holder.phase == "forward":
                return False
            if isinstance(loop, Loop) and loop.consts <= index < loop.consts + loop.carries:
                return True
            tensor = holder.operands_for(body)[index]
            if self.group_of.get(holder) is self.group_of.get(tensor.node):
                return any(map(self._is_cotangent, tensor.node.inputs))
        group = self.group_of.get(tensor.node)
        if group is None:  # Lazy mode's own backward pass has no groups.
            return tensor.phase == "backward" and tensor.node.op != CONSTANT
        return group.origin.transposed and not group.only_zeros
