"""Walking back from bad elements of a result to all the places that they came from.

One pass through the nodes, last first, carries a mask for each tensor: its bad elements that reach
the result. What a `where` or a branch discarded never enters a mask, and no node is visited twice.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ... import _progress
from ..._values import is_inexact
from ...graph import CONSTANT, INPUT, Branch, Loop, Node, PureNode, Shards, Tensor, Trait, traits
from . import _non_finite
from ._flags import Compared
from ._through_loops import out_of_loop, through_loop
from ._through_shards import across_shards, out_of_shard, through_shard_map
from ._trail import Cause, Kind, Position, SuspectMap, Suspects

Pending = SuspectMap[Tensor]  # Of the tensors of one body that the walk has yet to reach.


class Backtrack:
    """Finds the causes of some bad elements, or of a flag that is set."""

    def __init__(self, position: Position, tensor: Tensor, suspects: Suspects) -> None:
        self._found: dict[object, Cause] = {}
        leaving = self._body(position, Pending({tensor: suspects}))
        while position.parent and (node := position.node):  # It began inside this node's body.
            if isinstance(node.inner, Loop):
                leaving = out_of_loop(position, leaving, self._results)
            elif isinstance(node.inner, Shards):
                leaving = out_of_shard(position, leaving)
            position, pending = position.parent, Pending()
            _suspect_operands(position, node, leaving, pending)
            leaving = self._body(position, pending)

    @property
    def causes(self) -> list[Cause]:
        """The most blameworthy first, and among equals the one that ran first."""
        return sorted(reversed(self._found.values()), key=_rank)

    def _note(self, cause: Cause) -> None:
        """Keep every input, and otherwise the earliest of a kind, as each holds on to values.

        Of comparisons it keeps the latest, which is the one that a solver gave up on. But a
        comparison of codes only reads what an earlier one has decided.
        """
        if cause.kind == Kind.COMPARED:
            if _rank(cause) not in self._found or Compared.by(cause.node) == Compared.CODES:
                self._found[_rank(cause)] = cause
            return
        key = cause.kind, cause.node if cause.node.op == INPUT else cause.hop.tensor.phase
        self._found.pop(key, None)
        self._found[key] = cause

    def _body(self, position: Position, pending: Pending) -> SuspectMap[int]:
        """Follow suspects through one run of a body, to those of its parameters."""
        nodes = position.replay.body.nodes
        count = len(position.replay.body.parameters) if position.parent else 0
        for done, node in enumerate(reversed(nodes[count:]), 1):
            pure = position.replay.pure.of_node.get(node)
            if pure and node.uses_refs:
                self._refs(position, pure, pending)
            by_slot = {t.slot: pending.pop(t) for t in node.outputs if t in pending}
            if not by_slot:
                continue
            _progress.report("Walking back", done, len(nodes))
            if node.inner:
                self._nested(position, node, by_slot, pending)
                continue
            for slot, suspects in by_slot.items():
                for part in _parts(position, node.outputs[slot], suspects):
                    self._operation(position, node, part, pending)
        parameters = (node.outputs[0] for node in nodes[:count])
        return SuspectMap({i: pending[t] for i, t in enumerate(parameters) if t in pending})

    def _refs(self, position: Position, pure: PureNode, pending: Pending) -> None:
        """Follow what is read from a ref, or left in one, to anything bad that went in."""
        node = pure.node
        for tensor in pure.outputs[len(node.outputs) if node.inner else 0 :]:
            if tensor not in pending or not is_inexact(tensor.dtype):
                continue
            for part in _parts(position, tensor, pending.pop(tensor)):
                sources = (t for t in pure.inputs if is_inexact(t.dtype))
                masks = {t: _non_finite.bad_elements(position.array(t)) for t in sources}
                for source, mask in masks.items():
                    pending.add(source, part.over(mask, node))
                if part.toward and not any(map(np.any, masks.values())):
                    self._note(Cause(Kind.MADE, position, replace(part.toward, guess=node)))

    def _results(self, position: Position, by_slot: SuspectMap[int]) -> SuspectMap[int]:
        pending = Pending()
        for slot, suspects in by_slot.items():
            pending.add(position.replay.body.results[slot], suspects)
        return self._body(position, pending)

    def _nested(
        self, position: Position, node: Node, by_slot: Mapping[int, Suspects], pending: Pending
    ) -> None:
        entering = SuspectMap[int]()
        for slot, suspects in by_slot.items():
            for part in _parts(position, node.outputs[slot], suspects):
                entering.add(slot, part)
        if not entering:
            return
        if isinstance(node.inner, Loop):
            leaving = through_loop(position, node, entering, self._results)
        elif isinstance(node.inner, Shards):
            leaving = through_shard_map(position, node, entering, self._results)
        else:
            inside = position.enter(node)
            leaving = self._results(inside, entering)
            for slot, suspects in entering.items() if isinstance(node.inner, Branch) else ():
                result = inside.replay.body.results[slot]
                if not is_inexact(result.dtype) and inside.is_literal(result):
                    pending.add(node.inputs[0], suspects.over(np.asarray(True)))
        _suspect_operands(position, node, leaving, pending)

    def _operation(
        self, position: Position, node: Node, suspects: Suspects, pending: Pending
    ) -> None:
        hop = suspects.toward
        assert hop
        if node.op in (INPUT, CONSTANT):
            if is_inexact(hop.tensor.dtype):
                kind = _non_finite.judge_leaf(node, position.known_elements(hop.tensor))
                self._note(Cause(kind, position, hop))
            elif node.op == INPUT and hop.tensor.dtype == np.bool_:
                self._note(Cause(Kind.COMPARED, position, hop))
            return
        if Trait.COLLECTIVE in traits(node) and position.shards:
            read, exact = across_shards(position, hop, suspects)
        else:
            read, exact = position.reads(hop.tensor, suspects.mask)
        verdict = _non_finite.judge(position, hop, suspects.mask, read)
        if verdict.kind:
            self._note(Cause(verdict.kind, position, hop))
        for tensor, mask in verdict.sources:
            pending.add(tensor, suspects.over(mask, None if exact else node))


def _rank(cause: Cause) -> tuple[Kind, int]:
    return cause.kind, Compared.by(cause.node) if cause.kind == Kind.COMPARED else 0


def _parts(position: Position, tensor: Tensor, suspects: Suspects) -> Iterator[Suspects]:
    """Suspects, split by how they are bad, each part with the tensor added to its path."""
    array = position.array(tensor)
    is_flag = not is_inexact(tensor.dtype)
    for mask in [suspects.mask] if is_flag else _non_finite.by_value(array, suspects.mask):
        yield Suspects(mask, suspects.over(mask).hop(position, tensor, array), suspects.guess)


def _suspect_operands(
    position: Position, node: Node, leaving: SuspectMap[int], pending: Pending
) -> None:
    """Add the suspects that leave a node's body. A branch's numbers do not count its index."""
    operands = position.replay.pure.of_node[node].inputs  # With each ref as it is by then.
    for i, suspects in leaving.items():
        pending.add(operands[i + isinstance(node.inner, Branch)], suspects)
