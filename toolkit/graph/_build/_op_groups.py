"""Pairing JAX's derivative code with the forward code that it came from.

For `y = sqrt(x)`, `jax.grad` emits the primal `sqrt`, the residual `0.5 / y` and, later, the
transposed `mul`. All three carry one traceback, so we group consecutive nodes by it. JAX transposes
in reverse order, which tells us the forward group of a transposed one where a line ran many times.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from ..._source import CallStack
from .._ir import CONSTANT, PARAMETER, Body, Loop, Node, Tensor
from .._op_traits import Trait, ops_with
from ._origins import Origin

_KEEPS_NUMBER = ops_with(Trait.BROADCASTS | Trait.CASTS) | {"pvary", "reshard"}


@dataclasses.dataclass(eq=False, slots=True)
class OpGroup:
    """The consecutive nodes that came of differentiating one operation, without their constants."""

    origin: Origin
    nodes: list[Node]
    match: OpGroup | None = None  # For a transposed or recomputed group, the forward one.
    sure: bool = False  # The match is not a guess.

    @property
    def forward(self) -> bool:
        return not (self.origin.transposed or self.origin.recomputed)

    @property
    def primal(self) -> list[Node]:
        return [node for node in self.nodes if node.phase == "forward"]

    @property
    def only_adds(self) -> bool:
        """Whether it merely adds a cotangent that was passed through to one that was there."""
        return all(node.op == "add_any" for node in self.nodes)

    @property
    def only_zeros(self) -> bool:
        """Whether it merely makes zeros for later use, as JAX does ahead of a backward pass."""
        zeros = (n.op == "broadcast_in_dim" and is_number(n.inputs[0], 0) for n in self.nodes)
        return all(zeros) and not self.origin.custom

    @property
    def incidental(self) -> bool:
        return self.only_adds or self.only_zeros


Groups = Mapping[Body, Sequence[OpGroup]]  # Those of each body, in order.


def is_number(tensor: Tensor, number: int) -> bool:
    """Whether a tensor is this number, written in the program."""
    while tensor.node.op in _KEEPS_NUMBER and not tensor.shape:
        tensor = tensor.node.inputs[0]
    stored = tensor.node.stored
    if tensor.node.op != CONSTANT or tensor.shape or not stored or isinstance(stored[0], jax.Array):
        return False
    return tensor.dtype != jax.dtypes.float0 and bool(np.asarray(stored[0]) == number)


def body_results(tensor: Tensor) -> list[Tensor]:
    """The results of its node's bodies that a tensor comes from."""
    inner = tensor.node.inner
    bodies = (inner.body,) if isinstance(inner, Loop) else tensor.node.bodies
    return [body.results[tensor.slot] for body in bodies]


def group_by_node(groups: Groups) -> dict[Node, OpGroup]:
    return {node: group for found in groups.values() for group in found for node in group.nodes}


def find_groups(
    body: Body, origins: Mapping[Node, Origin], known: Mapping[Node, Node]
) -> list[OpGroup]:
    """The groups of one body, in order. `known` nodes are derivative code from another source."""
    groups: list[OpGroup] = []
    group = None
    for node in body.nodes:
        if node.op in (CONSTANT, PARAMETER):
            continue
        origin = origins.get(node)
        if origin is None or node in known or not {"jvp", "transpose"} & set(origin.transforms):
            group = None
        elif group and _continues(group.origin, origin):
            group.nodes.append(node)
        else:
            groups.append(group := OpGroup(origin, [node]))
    return groups


def _continues(first: Origin, origin: Origin) -> bool:
    if origin is first:
        return True
    same_kind = (origin.transposed, origin.recomputed) == (first.transposed, first.recomputed)
    return same_kind and origin.op_stack is first.op_stack and origin.stack is not first.stack


def match_groups(body: Body, groups: Groups) -> None:
    """Match the groups of a body, and of all the bodies in it."""
    pending: list[tuple[Body, Body | None, bool]] = [(body, None, True)]
    while pending:
        body, original, sure = pending.pop()
        earlier = [group for group in groups[original] if group.forward] if original else []
        _reunite_loops([*earlier, *groups[body]], groups)
        _match([*earlier, *groups[body]], sure)
        group_of = {node: group for group in groups[body] for node in group.nodes}
        for node in body.nodes:
            if node.inner:
                pending += _pairs(node, group_of.get(node))


def _reunite_loops(candidates: Sequence[OpGroup], groups: Groups) -> None:
    """On jax 0.7, a `scan` in a `checkpoint` loses its traceback, but its body keeps its own."""

    def inside(group: OpGroup) -> set[CallStack]:
        bodies = (body for node in group.nodes if node.op == "scan" for body in node.bodies)
        return {inner.origin.op_stack for body in bodies for inner in groups[body]}

    lost = [group for group in candidates if group.forward and not group.origin.op_stack.shown]
    for group in lost:
        if own := inside(group):
            again = {
                g.origin.op_stack for g in candidates if g.origin.recomputed and own & inside(g)
            }
            if len(again) == 1:
                group.origin = dataclasses.replace(group.origin, op_stack=again.pop())


def _pairs(node: Node, group: OpGroup | None) -> Iterator[tuple[Body, Body | None, bool]]:
    """Each body of a node, with the forward body that it derives from."""
    candidates = group.match.nodes if group and group.match else []
    originals = [n for n in candidates if n.op == node.op and len(n.bodies) == len(node.bodies)]
    for index, body in enumerate(node.bodies):
        if group and originals:
            yield body, originals[0].bodies[index], group.sure and len(originals) == 1
        else:
            yield body, None, group is None or group.forward


def _match(groups: Sequence[OpGroup], sure: bool) -> None:
    by_stack = collections.defaultdict[CallStack, list[OpGroup]](list)
    for group in groups:
        by_stack[group.origin.op_stack].append(group)
    for repeats in by_stack.values():
        _match_repeats(repeats, sure)


def _match_repeats(groups: Sequence[OpGroup], sure: bool) -> None:
    """Match the runs of one line of code: by what they read, or else last in, first out."""
    groups = [group for group in groups if not (group.forward and group.only_zeros)]
    active = [group for group in groups if group.forward and not group.origin.stack.lacks_tangent]
    transposed = [group for group in groups if group.origin.transposed and not group.incidental]
    users = collections.defaultdict[Tensor, set[OpGroup]](set)
    for group in active if len(active) > 1 else ():
        for node in group.nodes:
            for tensor in (*node.inputs, *node.outputs):
                users[tensor].add(group)
    in_step, counted = len(active) == len(transposed), []
    waiting: dict[OpGroup, None] = {}
    latest = None
    for group in groups:
        if group.forward:
            latest = group
            if not group.origin.stack.lacks_tangent:
                waiting[group] = None
            continue
        group.match = next(reversed(waiting), latest)
        if group.origin.recomputed or group.incidental or group.match is None:
            continue
        read = (users[t] for node in group.nodes for t in node.inputs if t in users)
        if len(fewest := min(read, key=len, default=set())) == 1:
            in_step = in_step and group.match in fewest
            group.match, group.sure = next(iter(fewest)), sure
        else:
            in_step = in_step and bool(waiting)
            counted.append(group)
        waiting.pop(group.match, None)
    for group in counted:
        group.sure = sure and in_step
    matches = collections.Counter(group.match for group in transposed)
    for group in transposed:  # Of two parts of one transpose, only one reads the cotangent.
        group.sure = group.sure and matches[group.match] == 1
