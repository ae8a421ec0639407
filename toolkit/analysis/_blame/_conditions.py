"""The flags behind a cause: what chose a value that was written on purpose, or held a loop back.

Each function gives places from which the walk can begin again.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._values import is_inexact
from ...graph import Branch, Loop, Node, Tensor, ancestors, is_error_if
from ._elements import Index, first, only
from ._flags import Compared
from ._trail import Cause, Hop, Position, Suspects

_ITERATIONS_TRIED = 4  # A solver that is held back retries at once, so a few show why.


class Lead(NamedTuple):
    """Some elements of a tensor that are worth following."""

    position: Position
    tensor: Tensor
    suspects: Suspects


class Condition(NamedTuple):
    """Why a value that was written on purpose got through, or why a loop went on for so long."""

    node: Node  # The `select`, branch or `while_loop`.
    test: Cause | None  # The comparison behind its flag.

    @property
    def is_loop(self) -> bool:
        return isinstance(self.node.inner, Loop)

    @property
    def is_numeric(self) -> bool:
        return self.test is not None and Compared.by(self.test.node) == Compared.NUMBERS


def chooser(cause: Cause) -> tuple[Node, Lead] | None:
    """The `select`, branch or `while_loop` that let a literal through, and the flag that it read.

    A loop does so by ending before it has overwritten the literal in its carry.
    """
    *_, top = cause.position.outward()
    hops = list(itertools.takewhile(lambda hop: hop.is_copy, cause.hop.path()))
    if fillers := [hop for hop in hops if _is_filler(cause, hop, top)]:
        around = *fillers[0].tensor.node.enclosing(), fillers[0].tensor.node
        hop = [hop for hop in fillers if hop.tensor.node in around][-1]  # The outermost loop.
        return hop.tensor.node, _ending(top.at(hop), hop.tensor.node, hop)
    for hop in hops:
        node = hop.tensor.node
        is_branch = isinstance(node.inner, Branch) and not is_error_if(node)
        if is_branch or (node.op == "select_n" and not node.inner):
            return node, _predicate(top.at(hop), node, hop.index, hop)
    return None


def _predicate(position: Position, node: Node, index: Index, toward: Hop) -> Lead:
    flag = node.inputs[0]
    return Lead(position, flag, Suspects(only(index[: len(flag.shape)], flag.shape), toward))


def _ending(position: Position, node: Node, toward: Hop) -> Lead:
    """The test of a `while_loop`, on the turn when it was false."""
    test = position.enter(node, position.replay.iterations(node), test=True)
    (flag,) = test.replay.body.results
    return Lead(test, flag, Suspects(np.ones(flag.shape, bool), toward))


def going_on(cause: Cause) -> Iterator[tuple[Node, Lead]]:
    """The `while_loop` whose count was compared, and its test on the last turn when it was true."""
    for tensor, index in _operands(cause, floats=False):
        *_, (position, tensor, _) = cause.position.copied_from(tensor, index)
        node = tensor.node
        if getattr(node.inner, "test", None) and (count := position.replay.iterations(node)):
            test = position.enter(node, count - 1, test=True)
            (flag,) = test.replay.body.results
            yield node, Lead(test, flag, Suspects(test.array(flag), cause.hop))


def tested_carry(node: Node) -> list[Tensor]:
    """The results of a `while_loop` that its test reads."""
    if not (isinstance(loop := node.inner, Loop) and loop.test):
        return []
    tested = set(ancestors(loop.test.nodes, loop.test.results))
    pairs = zip(loop.test.parameters[loop.test_consts :], node.outputs)
    return [tensor for parameter, tensor in pairs if parameter in tested]


def first_verdicts(cause: Cause) -> Iterator[Lead]:
    """The flags that each `while_loop` around a cause was given to test, and never changed."""
    for inside in cause.position.outward():
        if (node := inside.node) and (outside := inside.parent) and isinstance(node.inner, Loop):
            for flag in (tensor for tensor in tested_carry(node) if tensor.dtype == np.bool_):
                given = node.inner.split(node.inputs)[2][flag.slot]
                same = np.asarray(outside.array(given) == outside.array(flag))
                yield Lead(outside, given, Suspects(same))


def infinite_operands(cause: Cause) -> Iterator[Lead]:
    """The infinities that a comparison saw, other than literals."""
    for tensor, index in _operands(cause):
        if np.isinf(cause.position.array(tensor)[index]):
            yield Lead(cause.position, tensor, Suspects(only(index, tensor.shape), cause.hop))


def refusals(cause: Cause) -> Iterator[Lead]:
    """The predicates that kept a compared number from changing in the `while_loop` that it is from.

    An ODE solver's time stands still like that while it rejects its steps. Its step size shrinks
    too, so a comparison inside the loop leads to those that its operands were computed from.
    """
    yield from _refusals_behind(cause)
    for tensor, index in _operands(cause):
        *_, (position, tensor, index) = cause.position.copied_from(tensor, index)
        if isinstance(loop := tensor.node.inner, Loop) and loop.test:
            yield from _refusals(position, tensor, index, cause.hop)


def _refusals(position: Position, carry: Tensor, index: Index, toward: Hop) -> Iterator[Lead]:
    node, final = carry.node, position.array(carry)[index]
    loop = node.inner
    assert isinstance(loop, Loop)
    before = loop.body.parameters[loop.consts + carry.slot].outputs[0]
    iterations = range(position.replay.iterations(node))
    since = bisect.bisect(
        iterations, False, key=lambda i: position.enter(node, i).array(before)[index] == final
    )
    tried = *iterations[since : since + _ITERATIONS_TRIED], *iterations[-_ITERATIONS_TRIED:]
    for iteration in dict.fromkeys(tried):
        inside = position.enter(node, iteration)
        if inside.array(before)[index] == final:
            yield from _refused(inside, carry.slot, index, toward)


def _refusals_behind(cause: Cause) -> Iterator[Lead]:
    tensors = [cause.hop.tensor]
    for inside in cause.position.outward():
        if not (node := inside.node) or inside.is_test:
            return
        if getattr(node.inner, "test", None):
            behind = set(ancestors(inside.replay.body.nodes, tensors))
            for carry in (t for t in node.outputs if is_inexact(t.dtype) and not t.shape):
                for lead in _refused(inside, carry.slot, (), cause.hop):
                    *_, flag = lead.position.copied_from(lead.tensor, first(lead.suspects.mask))
                    if flag.tensor.node in behind:
                        behind.remove(flag.tensor.node)  # It holds back other parts too.
                        yield lead
            return
        tensors = list(node.outputs)


def _refused(inside: Position, slot: int, index: Index, toward: Hop) -> Iterator[Lead]:
    """The predicates by which one iteration gave back an element of the carry as it got it."""
    loop = inside.node and inside.node.inner
    assert isinstance(loop, Loop)
    copies = list(inside.copied_from(loop.body.results[slot], index))
    if copies[-1].tensor.node is loop.body.parameters[loop.consts + slot]:
        for there, tensor, at in copies:
            if tensor.node.op == "select_n" and not tensor.node.inner:
                yield _predicate(there, tensor.node, at, toward)


def _operands(cause: Cause, floats: bool = True) -> Iterator[tuple[Tensor, Index]]:
    """The element of each operand of a comparison that is not a literal, of floats or of counts."""
    hop = cause.hop
    read, _ = cause.position.reads(hop.tensor, only(hop.index, hop.tensor.shape))
    for i, mask in read.items():
        tensor = cause.node.inputs[i]
        if is_inexact(tensor.dtype) == floats and not cause.position.is_literal(tensor):
            yield tensor, first(mask)


def _is_filler(cause: Cause, hop: Hop, top: Position) -> bool:
    """Whether a `while_loop` gives back an element of its carry as it was given it."""
    node, loop = hop.tensor.node, hop.tensor.node.inner
    if not (isinstance(loop, Loop) and loop.test) or node in cause.node.enclosing():
        return False
    given = top.at(hop).array(loop.split(node.inputs)[2][hop.tensor.slot])
    return np.array_equal(given[hop.index], hop.value, equal_nan=True)
