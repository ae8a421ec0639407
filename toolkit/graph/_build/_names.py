"""Giving nodes the names that their authors would recognise."""

from __future__ import annotations

import collections
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .._ir import CONSTANT, INPUT, PARAMETER, Body, Branch, Loop, Node, Tensor, set_fields, walk
from ._assignments import Calls, Claim, Event
from ._origins import Place

GRADIENTS = "gradients/"
RECOMPUTED = "recomputed/"

# When two things want one name, the lower rank gets it.
_CHOSEN, _ARGUMENT, _VARIABLE, _HELD, _PARAMETER, _OPERATION = range(6)


class Mark(NamedTuple):
    """A call of `name` that renames the node that made its value."""

    place: Place
    tensor: Tensor


class _Wish(NamedTuple):
    rank: int
    scope: str
    leaf: str
    owner: Node | Tensor  # A tensor takes the name as an alias.


class Namer:
    """Gathers what is known about the names of one graph, and then hands them out."""

    def __init__(self, places: Mapping[Node, Place]) -> None:
        self.chosen: dict[Node, str] = {}  # By `name`.
        self.marks = collections.defaultdict[Node, list[Mark]](list)  # Those that follow a node.
        self.titles: dict[Node, str] = {}  # Better words for some operations.
        self._places = places
        self._held = collections.defaultdict[Tensor, list[str]](list)
        self._claims = collections.defaultdict[Node, list[Claim]](list)
        self._scopes: dict[Node, str] = {}
        self._steps: dict[Any, Any] = {}
        self._taken: dict[str, Node | Tensor] = {}
        self._reserved: set[str] = set()
        self._repeats: collections.Counter[str] = collections.Counter()

    def suggest(self, tensor: Tensor, name: str) -> None:
        self._held[tensor].append(name)

    def holds(self, tensor: Tensor, name: str) -> bool:
        return name in self._held.get(tensor, ())

    def study(self, body: Body) -> None:
        """Find the scopes and variables of a body, before anything is pruned from it."""
        events: list[Event] = []
        owners: list[Node] = []
        last_read: dict[Tensor, int] = {}
        for node in body.nodes:
            place = self._places.get(node)
            backward = node.phase == "backward"
            for tensor in node.inputs:
                if not (backward or self._again(node)) or tensor.phase == "backward":
                    last_read[tensor] = len(events)
            if place is None or node.op in (CONSTANT, PARAMETER):
                pass
            elif not backward and not place.recomputed:
                events.append(Event(place, [t for t in node.outputs if t.phase == "forward"]))
                owners.append(node)
                for inner in node.bodies:
                    self.study(inner)
            elif backward and (place.transposed or "jvp" not in place.transforms):
                events.append(Event(place, node.outputs, backward=True))
                owners.append(node)
            for mark in self.marks.get(node, ()):
                events.append(Event(mark.place, [mark.tensor]))
                owners.append(mark.tensor.node)
        last_read.update(dict.fromkeys(body.results, sys.maxsize))
        scopes = list(Calls(events, last_read, self._claim, self._steps).scopes())
        self._scopes.update(zip(owners, scopes))

    def name(self, body: Body) -> dict[str, Tensor]:
        """Name every node, and return further names for single tensors."""
        nodes = list(walk(body))
        self._reserved = {self.chosen[node] for node in nodes if node in self.chosen}
        self._name_forward(body, "")
        self._name_derived(body, set(nodes))
        for node in nodes:
            if place := self._places.get(node):
                set_fields(node, stack=place.stack.frames)
        return {name: owner for name, owner in self._taken.items() if isinstance(owner, Tensor)}

    def _claim(self, claim: Claim) -> None:
        self._claims[claim.tensor.node].append(claim)

    def _name_forward(self, body: Body, prefix: str) -> None:
        nodes = [node for node in body.nodes if node.phase != "backward" and not self._again(node)]
        for node in reversed(nodes):
            for tensor in node.inputs:
                if tensor.node.op == CONSTANT and tensor not in self._held:
                    self._scopes[tensor.node] = self._scopes.get(node, "")
        wishes = [wish for node in nodes for wish in self._wishes(node)]
        derived = (node for node in body.nodes if node.phase == "backward")
        wishes += [wish for node in derived for wish in self._aliases(node, None)]
        self._grant(prefix, sorted(wishes, key=lambda wish: wish.rank))
        for node in nodes:
            for inner, inner_prefix in _bodies(node):
                for parameter, leaf in zip(inner.parameters, self._parameter_names(node, inner)):
                    self.titles[parameter] = leaf
                self._name_forward(inner, inner_prefix)

    def _again(self, node: Node) -> bool:
        return node in self._places and self._places[node].recomputed

    def _wishes(self, node: Node) -> Iterator[_Wish]:
        scope = self._scopes.get(node, "")
        claims = [claim for claim in self._claims.get(node, ()) if claim.whole]
        claim = next((claim for claim in claims if not claim.shared), None)
        held = self._held.get(node.outputs[0]) if len(node.outputs) == 1 else None
        if node in self.chosen:
            wish = _Wish(_CHOSEN, scope, self.chosen[node], node)
        elif held and node.op == INPUT:
            wish = _Wish(_ARGUMENT, "", held[0], node)
        elif claim:
            wish = _Wish(_VARIABLE, scope, claim.variable, node)
        elif held:
            wish = _Wish(_HELD, scope, held[0], node)
        elif claims:
            wish = _Wish(_HELD, scope, claims[0].variable, node)
        else:
            wish = _Wish(
                _PARAMETER if node.op == PARAMETER else _OPERATION, scope, self._word(node), node
            )
        yield wish
        yield from self._aliases(node, wish.leaf)

    def _aliases(self, node: Node, leaf: str | None) -> Iterator[_Wish]:
        if node not in self._claims and self._held.keys().isdisjoint(node.outputs):
            return
        claims = (claim for claim in self._claims.get(node, ()) if not claim.shared)
        wishes = [_Wish(_VARIABLE, c.scope, c.variable, c.tensor) for c in claims]
        wishes += [
            _Wish(_HELD, "", name, t) for t in node.outputs for name in self._held.get(t, ())
        ]
        seen: set[Any] = {(leaf, tensor) for tensor in node.outputs[:1]}
        for wish in wishes:
            if (wish.leaf, wish.owner) not in seen:
                seen.add((wish.leaf, wish.owner))
                yield wish

    def _word(self, node: Node) -> str:
        return self.titles.get(node) or ("const" if node.op == CONSTANT else node.op)

    def _grant(self, prefix: str, wishes: Iterable[_Wish]) -> None:
        """Give out names: first those that are free, so that a suffix never takes a real `h_1`."""
        late = []
        for wish in wishes:
            name = prefix + wish.scope + wish.leaf
            if name in self._taken or (wish.rank != _CHOSEN and wish.leaf in self._reserved):
                late.append((name + "_in" if wish.rank == _PARAMETER else name, wish))
            else:
                self._give(name, wish.owner)
        for name, wish in late:
            self._give(self._free(name, wish.rank != _PARAMETER), wish.owner)

    def _free(self, base: str, suffixed: bool = False) -> str:
        name = base
        while suffixed or name in self._taken or name.rpartition("/")[2] in self._reserved:
            self._repeats[base] += 1
            name, suffixed = f"{base}_{self._repeats[base]}", False
        return name

    def _give(self, name: str, owner: Node | Tensor) -> None:
        self._taken[name] = owner
        if isinstance(owner, Node):
            set_fields(owner, name=name)

    def _name_derived(self, body: Body, kept: Container[Node], outer: str = "") -> None:
        """Name derivative and recomputed code after the forward code, which has its names."""
        for node in body.nodes:
            if not node.name:
                self._give(self._free(self._derived_name(node, kept, outer)), node)
            for inner, prefix in _bodies(node):
                derived = node.name.startswith((GRADIENTS, RECOMPUTED))
                self._name_derived(inner, kept, prefix if derived else GRADIENTS + prefix)

    def _derived_name(self, node: Node, kept: Container[Node], outer: str) -> str:
        original, word = node.differentiates, self._word(node)
        if node.repeats is not None and node.repeats in kept and node.repeats.name:
            return RECOMPUTED + node.repeats.name.removeprefix(RECOMPUTED)
        if node.phase == "forward":
            return (outer if outer.startswith(RECOMPUTED) else RECOMPUTED) + word
        if (
            original is None
            or not original.name
            or (node.parent and original is node.parent.differentiates)
        ):
            return GRADIENTS + outer.removeprefix(GRADIENTS) + word
        name = GRADIENTS + original.name.removeprefix(GRADIENTS)
        return name if node.inner and original.inner else f"{name}/{word}"

    def _parameter_names(self, node: Node, body: Body) -> list[str]:
        """A loop's state is named as its body calls it, and anything else as it is outside."""
        loop = node.inner if isinstance(node.inner, Loop) else None
        operands = node.inputs[len(node.inputs) - len(body.parameters) :]
        if loop and body is loop.test:
            test_consts, _, carry, _ = loop.split(node.inputs)
            operands = (*test_consts, *carry)
        names = [self._outside(tensor) for tensor in operands]
        own = [self.titles.get(parameter) for parameter in body.parameters]
        if loop and body is loop.body and not all(own[loop.consts :]):
            own[loop.consts :] = self._state_names(loop)
        return [mine or outside for mine, outside in zip(own, names)]

    def _outside(self, tensor: Tensor) -> str:
        node = tensor.node
        claims = (c.variable for c in self._claims.get(node, ()) if c.tensor is tensor)
        if node.op == INPUT:
            return node.name
        return next(claims, None) or node.name.rpartition("/")[2] or self._word(node)

    def _state_names(self, loop: Loop) -> list[str]:
        """Names from the body's code, for a loop whose own were lost to a transformation."""
        places = (self._places[node] for node in loop.body.nodes if node in self._places)
        points = (p.stack.points[d] for p in places for d in p.stack.users if d >= p.base)
        code = next((point.code for point in points), None)
        carry, row = "carry", "x"
        if code and code.co_argcount == 2 and loop.test is None:
            carry, row = code.co_varnames[:2]
        counts = (
            (carry, loop.carries),
            (row, len(loop.body.parameters) - loop.consts - loop.carries),
        )
        return [
            f"{word}/{i}" if count > 1 else word for word, count in counts for i in range(count)
        ]


def _bodies(node: Node) -> list[tuple[Body, str]]:
    """The bodies of a node, each with the prefix of its names."""
    inner, prefix = node.inner, node.name + "/"
    if isinstance(inner, Branch):
        words = ["false", "true"] if len(inner.bodies) == 2 else range(len(inner.bodies))
        return [(body, f"{prefix}{word}/") for body, word in zip(inner.bodies, words)]
    if isinstance(inner, Loop) and inner.test:
        return [(inner.test, prefix + "test/"), (inner.body, prefix)]
    return [(body, prefix) for body in node.bodies]
