"""Where a backward pass goes on from the cotangent of one tensor, so where an edit's VJP belongs.

Most operations have derivative code that reads the cotangent of their result. A sum has none: its
terms all get the very same array. So in `y = a + b` one cotangent serves three tensors, and for an
edit of `a` we must tell which of its uses are on behalf of `a`. Where the graph leaves that open,
the edit is refused.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from .._ir import CONSTANT, PARAMETER, Node, Tensor, is_float
from ._cotangents import cotangent_of, parts_from_readers, use_by_position
from ._derivatives import Derivatives, Unclear, is_code_of, is_stray, passed_to, terms_of
from ._draft import Use
from ._tangents import has_code, has_tangent


class Onward(NamedTuple):
    """The `uses` of a cotangent on behalf of a tensor, and the tensors that share it that way."""

    uses: Sequence[Use] = ()
    sharing: Sequence[Tensor] = ()


def onward_uses(facts: Derivatives, tensor: Tensor) -> Onward:
    """There are none for a forward tensor through which nothing was differentiated."""
    if not is_float(tensor):
        return Onward()
    if use := use_by_position(facts, tensor):
        return Onward([use], [tensor])
    if not has_tangent(facts, tensor):
        return Onward()
    terms = terms_of(tensor)
    if cotangent := cotangent_of(facts, tensor):
        if cotangent.node.op == CONSTANT and not cotangent.shape:
            return Onward(_uses_of_seed(facts, tensor, terms), terms)
        uses = _SharedCotangent(facts, tensor, cotangent).uses()
        return Onward(uses, [term for term in terms if term.cotangent is cotangent])
    if any(has_code(facts, term) for term in terms) and passed_to(tensor):
        parts = parts_from_readers(facts, tensor)
        if uses := [use for part in parts for use in facts.uses(part)]:
            return Onward(uses, terms)
    raise Unclear("the graph does not show which array is its cotangent")


def _uses_of_seed(facts: Derivatives, tensor: Tensor, terms: Sequence[Tensor]) -> list[Use]:
    """The 1 that starts a backward pass is a literal, so each use may have its own constant."""
    uses = []
    for term in terms:
        seed = term.cotangent
        own = [u for u in facts.uses(seed) if is_code_of(u.reader, term.node)] if seed else []
        if seed and own and seed.node.op == CONSTANT:
            uses += [use for use in own if getattr(use.reader, "op", "") != "add_any"]
        elif not passed_to(term) or facts.is_differentiated(term.node):
            which = "its cotangent" if term is tensor else f"the cotangent of its term {term.name}"
            raise Unclear(f"the graph does not show where {which} goes")
    return uses


class _Ownership(enum.IntEnum):
    """Whether a use of a cotangent is on behalf of some tensor."""

    NO = 0
    MAYBE = 1
    YES = 2


class _SharedCotangent:
    """Sorts the uses of a cotangent into those for a tensor and its terms, and the others."""

    def __init__(self, facts: Derivatives, tensor: Tensor, cotangent: Tensor) -> None:
        self._facts, self._cotangent = facts, cotangent
        totals = [tensor]
        for total in totals:
            later = (t for t in facts.sums_of(total) if t not in totals)
            totals += [t for t in later if cotangent_of(facts, t) in (None, cotangent)]
        self._ours, self._others = self._given([tensor], None), self._given(totals[1:], tensor)

    def _given(self, tensors: Sequence[Tensor], skip: Tensor | None) -> list[Tensor]:
        """The terms that are handed this cotangent. One with another total hands that one on."""
        found = list(tensors)
        for tensor in found:
            if cotangent_of(self._facts, tensor) in (None, self._cotangent):
                found += [t for t in passed_to(tensor) if t not in found and t is not skip]
        return found

    def uses(self) -> list[Use]:
        found = []
        for use in self._facts.uses(self._cotangent):
            ours, others = (
                max((self._claim(use, term) for term in terms), default=_Ownership.NO)
                for terms in (self._ours, self._others)
            )
            # A use that nobody claims is not that of a tensor whose own code is all accounted for.
            if ours == others and (ours or len(self._ours) > 1):
                raise Unclear(
                    "it shares its cotangent with another term of a sum, and the graph does not "
                    "tell them apart"
                )
            found += [use] * (ours > others)
        return found

    def _claim(self, use: Use, term: Tensor) -> _Ownership:
        facts, reader = self._facts, use.reader
        adds = isinstance(reader, Node) and reader.op == "add_any"
        if not adds and is_code_of(reader, term.node):
            return _Ownership.YES if use_by_position(facts, term) in (None, use) else _Ownership.NO
        total = cotangent_of(facts, term)
        if total and total is not self._cotangent and adds:
            return _Ownership.YES if reader in self._additions(total) else _Ownership.NO
        if total and total is not self._cotangent:  # A rule with no forward code may lie between.
            return _Ownership.MAYBE if is_stray(reader) else _Ownership.NO
        if self._may_hand_on(term.node, use):
            return _Ownership.MAYBE
        if total and (passed_to(term) or facts.is_differentiated(term.node)):
            return _Ownership.NO
        if adds:
            is_shared = facts.forward_uses(term)[1:] or term.node.op == PARAMETER
            return _Ownership.MAYBE if is_shared else _Ownership.NO
        # The cotangent leaves as it is, which it cannot if another reader adds to it.
        senders = filter(facts.is_differentiated, facts.forward_readers(term))
        only_sums = all(any(term in passed_to(t) for t in node.outputs) for node in senders)
        return _Ownership.MAYBE if only_sums else _Ownership.NO

    def _may_hand_on(self, node: Node, use: Use) -> bool:
        """Whether a custom rule may be behind a use: by code of its own, or by doing nothing."""
        if not (node.from_rule or node.has_custom_rule):
            return False
        computes = any(is_code_of(u.reader, node) for u in self._facts.uses(self._cotangent))
        operands = [t for t in node.inputs if t.type == self._cotangent.type]
        operands = [t for t in operands if t.node.op != "stop_gradient"]
        is_own = is_stray(use.reader) or is_code_of(use.reader, node)
        return is_own or not computes or len(operands) > 1

    def _additions(self, total: Tensor) -> list[Node]:
        """The nodes that add up the parts of one tensor's cotangent."""
        found = [total.node] if total.node.op == "add_any" else []
        for node in found:
            parts = (t for t in node.inputs if t.node.op == "add_any" and t is not self._cotangent)
            found += [t.node for t in parts if len(self._facts.uses(t)) == 1]
        return found
