"""Walking back from bad elements of a result to all the places that they came from.

One sweep through the nodes, last first, carries a mask for each tensor: its bad elements that
reach the result. Masks and unselected branches never enter it, and no node is visited twice.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ... import _progress
from ..._values import is_inexact
from ...errors import UnavailableError
from ...graph import CONSTANT, INPUT, Branch, Loop, Node, PureNode, Tensor, is_callback, uses_refs
from ...replay import enclosing
from ._element_rules import Question, Reads, reads
from ._elements import kinds
from ._through_loops import out_of_loop, through_loop
from ._through_shards import COLLECTIVES, across_shards, out_of_shard, through_shard_map
from ._trail import Cause, Flows, Kind, Position, Suspects, is_library

_EXTREMES = {"max", "min", "reduce_max", "reduce_min", "cummax", "cummin", "clamp"}
_MONOTONE = {"and", "or", "reduce_and", "reduce_or"}
_KEEPING_ZERO = {"abs", "broadcast_in_dim", "convert_element_type", "reduce_sum", "reshape"}


class Backtrack:
    """Finds the causes of some bad elements, or of a flag that is set."""

    def __init__(self, scope: Position, tensor: Tensor, flow: Suspects) -> None:
        self._found: dict[object, Cause] = {}
        flows = self._body(scope, Flows({tensor: flow}))
        while scope.parent and (node := scope.node):  # It began inside a call, loop or branch.
            if isinstance(node.inner, Loop):
                flows = out_of_loop(scope, flows, self._results)
            elif node.op == "shard_map":
                flows = out_of_shard(scope, flows)
            scope, wanted = scope.parent, Flows()
            _want_operands(scope, node, flows, wanted)
            flows = self._body(scope, wanted)

    @property
    def causes(self) -> list[Cause]:
        """The most blameworthy first, and among equals the one that ran first."""
        return sorted(reversed(self._found.values()), key=lambda cause: cause.kind)

    def _note(self, cause: Cause) -> None:
        """Keep every input, and otherwise the earliest of a kind, as each holds on to values."""
        key = cause.kind, cause.node if cause.node.op == INPUT else cause.hop.tensor.phase
        self._found.pop(key, None)
        self._found[key] = cause

    def _body(self, scope: Position, wanted: Flows) -> Flows:
        """Follow flows through one run of a body. Gives those of its parameters, by position."""
        nodes = scope.replay.body.nodes
        count = len(scope.replay.body.parameters) if scope.parent else 0
        for position in reversed(range(count, len(nodes))):
            node = nodes[position]
            step = scope.replay.plan.of_node.get(node)
            if step and uses_refs(node):
                self._refs(scope, step, wanted)
            flows = {t.slot: wanted.pop(t) for t in node.outputs if t in wanted}
            if not flows:
                continue
            _progress.report("Walking back", len(nodes) - position, len(nodes))
            if node.inner:
                self._nested(scope, node, flows, wanted)
                continue
            for slot, flow in flows.items():
                for part in self._parts(scope, node.outputs[slot], flow):
                    self._operation(scope, node, part, wanted)
        outputs = (node.outputs[0] for node in nodes[:count])
        return Flows({i: wanted[tensor] for i, tensor in enumerate(outputs) if tensor in wanted})

    def _refs(self, scope: Position, step: PureNode, wanted: Flows) -> None:
        """Follow what is read from a ref, or left in one, to anything bad that went in."""
        node = step.node
        for tensor in step.outputs[len(node.outputs) if node.inner else 0 :]:
            if tensor not in wanted or not is_inexact(tensor.dtype):
                continue
            for flow in self._parts(scope, tensor, wanted.pop(tensor)):
                sources = (t for t in step.inputs if is_inexact(t.dtype))
                masks = {t: ~np.isfinite(scope.array(t)) for t in sources}
                for source, mask in masks.items():
                    wanted.add(source, flow.over(mask, node))
                if flow.toward and not any(map(np.any, masks.values())):
                    self._note(Cause(Kind.MADE, scope, replace(flow.toward, guess=node)))

    def _results(self, scope: Position, flows: Flows) -> Flows:
        wanted = Flows()
        for slot, flow in flows.items():
            wanted.add(scope.replay.body.results[slot], flow)
        return self._body(scope, wanted)

    def _parts(self, scope: Position, tensor: Tensor, flow: Suspects) -> Iterator[Suspects]:
        """A flow, split by what its elements are, with the tensor added to its path."""
        array = scope.array(tensor)
        for mask in kinds(array, flow.mask) if is_inexact(tensor.dtype) else [flow.mask]:
            yield Suspects(mask, flow.over(mask).hop(scope, tensor, array), flow.guess)

    def _nested(
        self, scope: Position, node: Node, flows: dict[int, Suspects], wanted: Flows
    ) -> None:
        entering = Flows()
        for slot, flow in flows.items():
            for part in self._parts(scope, node.outputs[slot], flow):
                entering.add(slot, part)
        if not entering:
            return
        if isinstance(node.inner, Loop):
            leaving = through_loop(scope, node, entering, self._results)
        elif node.op == "shard_map":
            leaving = through_shard_map(scope, node, entering, self._results)
        else:
            leaving = self._results(scope.enter(node), entering)
        _want_operands(scope, node, leaving, wanted)

    def _operation(self, scope: Position, node: Node, flow: Suspects, wanted: Flows) -> None:
        hop = flow.toward
        assert hop
        if node.op in (INPUT, CONSTANT):
            if is_inexact(hop.tensor.dtype):
                deliberate = _is_deliberate(node, scope.known_elements(hop.tensor))
                self._note(Cause(Kind.WRITTEN if deliberate else Kind.INPUT, scope, hop))
            return
        if node.op in COLLECTIVES and scope.shards:
            read, exact = across_shards(scope, hop, flow)
        else:
            read, exact = ask(scope, hop.tensor, flow.mask)
        if not is_inexact(hop.tensor.dtype):
            found = _behind_flag(scope, node, read, hop.value)
            if not found:
                self._note(Cause(Kind.COMPARED, scope, hop))
        else:
            found = self._behind_number(scope, node, read, flow, wanted)
        for position, mask in found.items():
            wanted.add(node.inputs[position], flow.over(mask, None if exact else node))

    def _behind_number(
        self, scope: Position, node: Node, read: Reads, flow: Suspects, wanted: Flows
    ) -> Reads:
        hop = flow.toward
        assert hop
        arrays = _floats(scope, node, read)
        is_nan = np.isnan(hop.value)
        found = _where(read, {i: np.isnan(x) for i, x in arrays.items()})
        if found and is_nan:
            if node.op == "select_n" and all(scope.is_literal(node.inputs[i]) for i in found):
                # Code that tests for NaN and then writes one, as `median` does, only passes it on.
                found[0] = flow.mask if node.inputs[0].shape else np.asarray(True)
            return found
        same_sign = node.op in _EXTREMES
        infs = {i: x == hop.value if same_sign else np.isinf(x) for i, x in arrays.items()}
        found = _where(read, infs) or found
        if found and not is_nan and _is_special_case(scope, node, found):
            self._note(Cause(Kind.MADE, scope, hop))
            return {0: flow.mask if node.inputs[0].shape else np.asarray(True)}
        if found and is_nan:
            self._note(Cause(Kind.TURNED, scope, hop))
        elif not found:
            if node.op != "log" or is_nan:
                self._note(Cause(Kind.MADE, scope, hop))
            elif masked := _exp_of_minus_inf(scope, node.inputs[0], flow.mask):
                wanted.add(masked[0], flow.over(masked[1]))
            else:
                of_flags = _is_flag(scope.maker(node.inputs[0]))  # `log(mask)` makes a mask.
                self._note(Cause(Kind.WRITTEN if of_flags else Kind.MADE, scope, hop))
        return found


def ask(scope: Position, tensor: Tensor, mask: np.ndarray) -> tuple[Reads, bool]:
    """The elements of each operand that these elements of a tensor read, and if that is exact."""
    node = tensor.node
    return reads(
        Question(node, tensor.slot, mask, lambda i: scope.array(node.inputs[i]), scope.programs)
    )


def _want_operands(scope: Position, node: Node, flows: Flows, wanted: Flows) -> None:
    operands = scope.replay.plan.of_node[node].inputs  # With each ref as it is by then.
    for position, flow in flows.items():
        wanted.add(operands[position + isinstance(node.inner, Branch)], flow)


def _floats(scope: Position, node: Node, read: Reads) -> dict[int, np.ndarray]:
    arrays = {}
    for position, mask in read.items():
        if is_inexact(node.inputs[position].dtype) and mask.any():
            try:
                arrays[position] = scope.array(node.inputs[position])
            except UnavailableError:
                if not is_callback(node):  # A callback's result can outlive its operands.
                    raise
    return arrays


def _where(read: Reads, tests: dict[int, np.ndarray]) -> Reads:
    return {i: mask for i, test in tests.items() if (mask := np.asarray(read[i] & test)).any()}


def _behind_flag(scope: Position, node: Node, read: Reads, value: object) -> Reads:
    """The flags that decided a flag, and the bad numbers that a comparison saw."""
    test = (lambda x: ~np.isfinite(x)) if node.op == "is_finite" else np.isnan
    tests = {i: test(x) for i, x in _floats(scope, node, read).items()}
    for position, mask in read.items():
        if (tensor := node.inputs[position]).dtype == np.bool_:
            deciding = node.op in _MONOTONE or mask.shape != node.outputs[0].shape
            tests[position] = scope.array(tensor) == value if deciding else mask
    return _where(read, tests)


def _is_special_case(scope: Position, node: Node, found: Reads) -> bool:
    """Whether a library chose an infinity of its own for these numbers, as `slogdet` does for 0."""

    def is_librarys(made: Node) -> bool:
        return any(is_library(outer) and outer.frame == node.frame for outer in enclosing(made))

    literals = [scope.maker(node.inputs[i]) for i in found] if node.op == "select_n" else []
    if not literals or not all(made.op == CONSTANT and is_librarys(made) for made in literals):
        return False
    flags = [(scope, node.inputs[0])]
    for inner, flag in flags:
        inner, flag = inner.source(flag)
        if is_librarys(flag.node) and len(flags) < 64:
            if any(is_inexact(tensor.dtype) for tensor in flag.node.inputs):
                return True
            flags += [(inner, tensor) for tensor in flag.node.inputs if tensor.dtype == np.bool_]
    return False


def _is_flag(node: Node) -> bool:
    return all(tensor.dtype == np.bool_ for tensor in node.outputs)


def _is_deliberate(node: Node, array: np.ndarray) -> bool:
    """Whether a given value is a literal, a filler, or an additive mask of 0 and -inf."""
    if node.op == CONSTANT and not np.isfinite(array).any():
        return array.size == 1 or not np.isnan(array).any()
    zero = array == 0
    return bool(zero.any() and (zero | (array == -np.inf)).all())


def _exp_of_minus_inf(
    scope: Position, tensor: Tensor, mask: np.ndarray
) -> tuple[Tensor, np.ndarray] | None:
    """The -inf elements behind zeros that `exp` made of them. `log` only brings those back."""
    while not tensor.node.inner and tensor.node.op in (*_KEEPING_ZERO, "exp"):
        node, mask = tensor.node, ask(scope, tensor, mask)[0][0]
        tensor = node.inputs[0]
        if node.op == "exp":
            return (tensor, mask) if (scope.array(tensor)[mask] == -np.inf).all() else None
    return None
