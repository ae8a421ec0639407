"""Giving nodes the names that their authors would recognise."""

from __future__ import annotations

import collections
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from ..._source import CallStack
from .._ir import CONSTANT, INPUT, PARAMETER, Body, Branch, Loop, Node, Tensor, set_fields, walk
from ._assignments import CallFollower, Claim, Event, Transition
from ._origins import Origin

GRADIENTS = "gradients/"
RECOMPUTED = "recomputed/"

# When two things want one name, the lower rank gets it.
_CHOSEN, _ARGUMENT, _VARIABLE, _HELD, _PARAMETER, _OPERATION = range(6)


class Mark(NamedTuple):
    """A call of `name` that renames the node that made its value."""

    origin: Origin
    tensor: Tensor


class _Candidate(NamedTuple):
    """A name that a node or a tensor would take if it is free."""

    rank: int
    scope: str
    leaf: str
    owner: Node | Tensor  # A tensor takes the name as an alias.


class Namer:
    """Gathers what is known about the names of one graph, and then hands them out."""

    def __init__(self, origins: Mapping[Node, Origin]) -> None:
        self.chosen: dict[Node, str] = {}  # By `name`.
        self.marks = collections.defaultdict[Node, list[Mark]](list)  # Those that follow a node.
        self.titles: dict[Node, str] = {}  # What to call some nodes in place of their `op`.
        self._origins = origins
        self._held = collections.defaultdict[Tensor, list[str]](list)  # By `suggest`.
        self._claims = collections.defaultdict[Node, list[Claim]](list)
        self._scopes: dict[Node, str] = {}
        self._transitions: dict[tuple[CallStack, CallStack], Transition] = {}
        self._taken: dict[str, Node | Tensor] = {}
        self._reserved: set[str] = set()
        self._repeats: collections.Counter[str] = collections.Counter()

    def suggest(self, tensor: Tensor, name: str) -> None:
        self._held[tensor].append(name)

    def holds(self, tensor: Tensor, name: str) -> bool:
        return name in self._held.get(tensor, ())

    def find_variables(self, body: Body) -> None:
        """Find the scopes and variables of a body, before anything is pruned from it."""
        events: list[Event] = []
        owners: list[Node] = []
        last_read: dict[Tensor, int] = {}
        for node in body.nodes:
            origin = self._origins.get(node)
            backward = node.phase == "backward"
            for tensor in node.inputs:
                if not (backward or self._is_recomputed(node)) or tensor.phase == "backward":
                    last_read[tensor] = len(events)
            if origin is None or node.op in (CONSTANT, PARAMETER):
                pass
            elif not backward and not origin.recomputed:
                events.append(Event(origin, [t for t in node.outputs if t.phase == "forward"]))
                owners.append(node)
                for inner in node.bodies:
                    self.find_variables(inner)
            elif backward and (origin.transposed or "jvp" not in origin.transforms):
                events.append(Event(origin, node.outputs, backward=True))
                owners.append(node)
            for mark in self.marks.get(node, ()):
                events.append(Event(mark.origin, [mark.tensor]))
                owners.append(mark.tensor.node)
        last_read.update(dict.fromkeys(body.results, sys.maxsize))
        scopes = list(CallFollower(events, last_read, self._claim, self._transitions).scopes())
        self._scopes.update(zip(owners, scopes))

    def name(self, body: Body) -> dict[str, Tensor]:
        """Name every node, and return further names for single tensors."""
        nodes = list(walk(body))
        self._reserved = {self.chosen[node] for node in nodes if node in self.chosen}
        self._name_forward(body, "")
        self._name_derived(body, set(nodes))
        for node in nodes:
            if origin := self._origins.get(node):
                set_fields(node, stack=origin.stack.shown)
        return {name: owner for name, owner in self._taken.items() if isinstance(owner, Tensor)}

    def _claim(self, claim: Claim) -> None:
        self._claims[claim.tensor.node].append(claim)

    def _name_forward(self, body: Body, prefix: str) -> None:
        nodes = [
            node
            for node in body.nodes
            if node.phase != "backward" and not self._is_recomputed(node)
        ]
        for node in reversed(nodes):
            for tensor in node.inputs:
                if tensor.node.op == CONSTANT and tensor not in self._held:
                    self._scopes[tensor.node] = self._scopes.get(node, "")
        candidates = [candidate for node in nodes for candidate in self._candidates(node)]
        derived = (node for node in body.nodes if node.phase == "backward")
        candidates += [candidate for node in derived for candidate in self._aliases(node, None)]
        self._grant(prefix, sorted(candidates, key=lambda candidate: candidate.rank))
        for node in nodes:
            for inner, inner_prefix in _bodies(node):
                for parameter, leaf in zip(inner.parameters, self._parameter_names(node, inner)):
                    self.titles[parameter] = leaf
                self._name_forward(inner, inner_prefix)

    def _is_recomputed(self, node: Node) -> bool:
        return node in self._origins and self._origins[node].recomputed

    def _candidates(self, node: Node) -> Iterator[_Candidate]:
        scope = self._scopes.get(node, "")
        claims = [claim for claim in self._claims.get(node, ()) if claim.whole]
        claim = next((claim for claim in claims if not claim.shared), None)
        held = self._held.get(node.outputs[0]) if len(node.outputs) == 1 else None
        if node in self.chosen:
            candidate = _Candidate(_CHOSEN, scope, self.chosen[node], node)
        elif held and node.op == INPUT:
            candidate = _Candidate(_ARGUMENT, "", held[0], node)
        elif claim:
            candidate = _Candidate(_VARIABLE, scope, claim.variable, node)
        elif held:
            candidate = _Candidate(_HELD, scope, held[0], node)
        elif claims:
            candidate = _Candidate(_HELD, scope, claims[0].variable, node)
        else:
            candidate = _Candidate(
                _PARAMETER if node.op == PARAMETER else _OPERATION, scope, self._word(node), node
            )
        yield candidate
        yield from self._aliases(node, candidate.leaf)

    def _aliases(self, node: Node, leaf: str | None) -> Iterator[_Candidate]:
        if node not in self._claims and self._held.keys().isdisjoint(node.outputs):
            return
        claims = (claim for claim in self._claims.get(node, ()) if not claim.shared)
        candidates = [_Candidate(_VARIABLE, c.scope, c.variable, c.tensor) for c in claims]
        candidates += [
            _Candidate(_HELD, "", name, t) for t in node.outputs for name in self._held.get(t, ())
        ]
        seen: set[tuple[str | None, Node | Tensor]] = {
            (leaf, tensor) for tensor in node.outputs[:1]
        }
        for candidate in candidates:
            if (candidate.leaf, candidate.owner) not in seen:
                seen.add((candidate.leaf, candidate.owner))
                yield candidate

    def _word(self, node: Node) -> str:
        return self.titles.get(node) or ("const" if node.op == CONSTANT else node.op)

    def _grant(self, prefix: str, candidates: Iterable[_Candidate]) -> None:
        """Give out names: first those that are free, so that a suffix never takes a real `h_1`."""
        late = []
        for candidate in candidates:
            name = prefix + candidate.scope + candidate.leaf
            if name in self._taken or (
                candidate.rank != _CHOSEN and candidate.leaf in self._reserved
            ):
                late.append((name + "_in" if candidate.rank == _PARAMETER else name, candidate))
            else:
                self._give(name, candidate.owner)
        for name, candidate in late:
            self._give(self._free(name, candidate.rank != _PARAMETER), candidate.owner)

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
        names = [self._outside(tensor) for tensor in node.operands_for(body)]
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
        origins = (self._origins[node] for node in loop.body.nodes if node in self._origins)
        frames = (p.stack.frames[d] for p in origins for d in p.stack.user_depths if d >= p.base)
        code = next((frame.code for frame in frames), None)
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
