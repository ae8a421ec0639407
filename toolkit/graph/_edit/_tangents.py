"""Whether a backward pass went through a tensor. One that has no derivative code may still have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .._edges import flows
from .._ir import PARAMETER, Branch, Loop, Node, Tensor, is_float, primal_types
from .._op_traits import Trait, traits
from .._walk import operands_of, upstream
from ._cotangents import cotangent_of, transpose_of
from ._derivatives import Derivatives, is_literal, passed_to, terms_of


def has_code(facts: Derivatives, tensor: Tensor) -> bool:
    """Whether derivative code goes on from a tensor: its node's, or that of the body it enters."""
    node = tensor.node
    return any(map(facts.is_differentiated, node.enclosing() if node.op == PARAMETER else [node]))


def has_tangent(facts: Derivatives, tensor: Tensor) -> bool:
    """False only where the graph shows that no derivative passes through a tensor.

    One that ends there, as at the argument of `grad`, does not pass through.
    """
    node, terms = tensor.node, terms_of(tensor)
    if Trait.FLAT in traits(node) or not (node.inputs or node.op == PARAMETER):
        return False
    if tensor.loss:
        is_linked = any(term.loss is tensor.loss for term in terms[1:])
        has_rule = any(term.node.from_rule or term.node.has_custom_rule for term in terms)
        return is_linked or has_rule or any(has_code(facts, term) for term in terms)
    coded = [term for term in terms if facts.is_differentiated(term.node)]
    if tensor in coded and not isinstance(node.inner, Loop | Branch):
        return True
    if not facts.losses and coded:
        return True  # This may be forward mode, where a tangent is there even if nothing reads it.
    before = _before(facts, tensor)
    losses = {t.loss for t in before if t.loss or _is_end(facts, t)}
    may_vary = bool(losses) or _may_be_argument(facts, before[1:])
    for operand, reader in _next_with_code(facts, tensor):
        if reader and facts.is_differentiated(reader) and not _is_transposed(facts, reader):
            return True
        own = {t.loss for t in (reader.outputs if reader else [operand]) if t.loss}
        if None in losses or (losses & own if own else losses):
            return True
        if may_vary and (not reader or _may_send(facts, reader, operand)):
            return True
    return False


def _is_end(facts: Derivatives, tensor: Tensor) -> bool:
    """Whether it is known to have a tangent. A loop or a branch may have one for other outputs."""
    node = tensor.node
    is_plain = not isinstance(node.inner, Loop | Branch)
    return bool(tensor.loss) or (is_plain and facts.is_differentiated(node))


def _before(facts: Derivatives, tensor: Tensor) -> list[Tensor]:
    """A tensor and those that could give it a tangent, as far back as the first that have one."""

    def operands(t: Tensor) -> Sequence[Tensor]:
        if _is_end(facts, t) or Trait.FLAT in traits(t.node):
            return ()
        found: Sequence[Tensor] = facts.given_to(t) or operands_of(t)
        if isinstance(t.node.inner, Loop | Branch):
            found = [source for source, to in flows(t.node) if to is t]
        return [x for x in found if is_float(x) and x.phase != "backward"]

    return list(upstream([tensor], operands))


def _may_be_argument(facts: Derivatives, tensors: Sequence[Tensor]) -> bool:
    """Whether the program uses a gradient that is not known to be another tensor's, and may fit."""
    nodes = facts.position
    claimed = {t.cotangent for node in nodes for t in node.outputs if not node.inputs}
    for gradient in (t for node in nodes if node.phase == "backward" for t in node.outputs):
        if gradient not in claimed and facts.forward_uses(gradient):
            types = primal_types(gradient)
            if any((t.shape, t.dtype) in types and not is_literal(t) for t in tensors):
                return True
    return False


def _next_with_code(facts: Derivatives, tensor: Tensor) -> Iterator[tuple[Tensor, Node | None]]:
    """The nearest differentiated nodes after a tensor, each with the operand that leads there.

    A tensor on the way that has a cotangent comes with None.
    """
    reached = dict.fromkeys(pending := [tensor])
    while pending:
        if (current := pending.pop()).loss:
            yield current, None
            continue
        later: list[Tensor] = []
        for use in facts.forward_uses(current):
            reader = use.reader
            if not isinstance(reader, Node):
                later += facts.taken_from(use)
            elif facts.is_differentiated(reader) or reader.from_rule or reader.has_custom_rule:
                yield current, reader
                later += [t for t in reader.outputs if current in passed_to(t)]
            elif Trait.FLAT not in traits(reader):
                later += [t for t in reader.outputs if current in operands_of(t)]
        pending += (fresh := [t for t in later if is_float(t) and t not in reached])
        reached.update(dict.fromkeys(fresh))


def _is_transposed(facts: Derivatives, node: Node) -> bool:
    """Whether its derivative code is part of a backward pass, which comes after the loss."""
    if transpose_of(facts, node) or any(tensor.loss for tensor in node.outputs):
        return True
    after = max((facts.position[part] for part in facts.code(node)), default=-1)
    return any(facts.position[node] <= facts.position[loss.node] < after for loss in facts.losses)


def _may_send(facts: Derivatives, reader: Node, operand: Tensor) -> bool:
    """Whether a reader's derivative code makes a cotangent that no other operand accounts for."""
    if not facts.is_differentiated(reader):
        return reader.from_rule
    others = [t for t in reader.inputs if t is not operand]
    for part in facts.parts(reader):
        is_claimed = any(cotangent_of(facts, t) in facts.totals(part) for t in others)
        may_fit = part.type == operand.type or all(part.type != t.type for t in others)
        if may_fit and not is_claimed:
            return True
    return False
