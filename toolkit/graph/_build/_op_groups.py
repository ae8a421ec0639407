"""Pairing JAX's derivative code with the forward code that it came from.

JAX gives an operation's factors and its transpose the operation's own call stack, and transposes
in reverse order. So nodes fall into sites, and a transposed site has a forward one to match.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from .._ir import CONSTANT
from .._ir import PARAMETER
from .._ir import Body
from .._ir import Node
from .._ir import Tensor
from ._origins import Place
from ._origins import Stack

_RECASTS = {"broadcast_in_dim", "convert_element_type", "pvary", "reshard"}


@dataclasses.dataclass(eq=False, slots=True)
class OpGroup:
    """The consecutive nodes that came of differentiating one operation, without their constants."""

    place: Place
    nodes: list[Node]
    match: OpGroup | None = None  # For a transposed or recomputed site, the forward one.
    sure: bool = False  # The match is not a guess.

    @property
    def forward(self) -> bool:
        return not (self.place.transposed or self.place.recomputed)

    @property
    def primal(self) -> list[Node]:
        return [node for node in self.nodes if node.phase == "forward"]

    @property
    def only_adds(self) -> bool:
        """Whether it merely adds a cotangent that was handed on to one that was there."""
        return all(node.op == "add_any" for node in self.nodes)

    @property
    def only_zeros(self) -> bool:
        """Whether it merely makes zeros for later use, as JAX does ahead of a backward pass."""
        zeros = (n.op == "broadcast_in_dim" and is_number(n.inputs[0], 0) for n in self.nodes)
        return all(zeros) and not self.place.custom

    @property
    def incidental(self) -> bool:
        return self.only_adds or self.only_zeros


def is_number(tensor: Tensor, number: int) -> bool:
    """Whether a tensor is this number, written in the program."""
    while tensor.node.op in _RECASTS and not tensor.shape:
        tensor = tensor.node.inputs[0]
    stored = tensor.node.stored
    if tensor.node.op != CONSTANT or tensor.shape or not stored or isinstance(stored[0], jax.Array):
        return False
    return tensor.dtype != jax.dtypes.float0 and bool(np.asarray(stored[0]) == number)


def find_sites(body: Body, places: Mapping[Node, Place], known: Mapping[Node, Node]) -> list[OpGroup]:
    """The sites of one body, in order. `known` nodes are derivative code from another source."""
    sites: list[OpGroup] = []
    site = None
    for node in body.nodes:
        if node.op in (CONSTANT, PARAMETER):
            continue
        place = places.get(node)
        if place is None or node in known or not {"jvp", "transpose"} & set(place.transforms):
            site = None
        elif site and _continues(site.place, place):
            site.nodes.append(node)
        else:
            sites.append(site := OpGroup(place, [node]))
    return sites


def _continues(first: Place, place: Place) -> bool:
    if place is first:
        return True
    same_kind = (place.transposed, place.recomputed) == (first.transposed, first.recomputed)
    return same_kind and place.site is first.site and place.stack is not first.stack


def align(body: Body, sites: Mapping[Body, Sequence[OpGroup]]) -> None:
    """Match the sites of a body, and of all the bodies in it."""
    pending: list[tuple[Body, Body | None, bool]] = [(body, None, True)]
    while pending:
        body, original, sure = pending.pop()
        earlier = [site for site in sites[original] if site.forward] if original else []
        _match([*earlier, *sites[body]], sure)
        site_of = {node: site for site in sites[body] for node in site.nodes}
        for node in body.nodes:
            if node.inner:
                pending += _pairs(node, site_of.get(node))


def _pairs(node: Node, site: OpGroup | None) -> Iterator[tuple[Body, Body | None, bool]]:
    """Each body of a node, with the forward body that it derives from."""
    candidates = site.match.nodes if site and site.match else []
    twins = [n for n in candidates if n.op == node.op and len(n.bodies) == len(node.bodies)]
    for index, body in enumerate(node.bodies):
        if site and twins:
            yield body, twins[0].bodies[index], site.sure and len(twins) == 1
        else:
            yield body, None, site is None or site.forward


def _match(sites: Sequence[OpGroup], sure: bool) -> None:
    by_stack = collections.defaultdict[Stack, list[OpGroup]](list)
    for site in sites:
        by_stack[site.place.site].append(site)
    for repeats in by_stack.values():
        _match_repeats(repeats, sure)


def _match_repeats(sites: Sequence[OpGroup], sure: bool) -> None:
    """Match the runs of one line of code: by what they read, or else last in, first out."""
    sites = [site for site in sites if not (site.forward and site.only_zeros)]
    active = [site for site in sites if site.forward and not site.place.stack.inactive]
    transposed = [site for site in sites if site.place.transposed and not site.incidental]
    users = collections.defaultdict[Tensor, set[OpGroup]](set)
    for site in active if len(active) > 1 else ():
        for node in site.nodes:
            for tensor in (*node.inputs, *node.outputs):
                users[tensor].add(site)
    in_step, counted = len(active) == len(transposed), []
    waiting: dict[OpGroup, None] = {}
    latest = None
    for site in sites:
        if site.forward:
            latest = site
            if not site.place.stack.inactive:
                waiting[site] = None
            continue
        site.match = next(reversed(waiting), latest)
        if site.place.recomputed or site.incidental or site.match is None:
            continue
        read = (users[t] for node in site.nodes for t in node.inputs if t in users)
        if len(fewest := min(read, key=len, default=set())) == 1:
            in_step = in_step and site.match in fewest
            site.match, site.sure = next(iter(fewest)), sure
        else:
            in_step = in_step and bool(waiting)
            counted.append(site)
        waiting.pop(site.match, None)
    for site in counted:
        site.sure = sure and in_step
    matches = collections.Counter(site.match for site in transposed)
    for site in transposed:  # Of two parts of one transpose, only one reads the cotangent.
        site.sure = site.sure and matches[site.match] == 1
