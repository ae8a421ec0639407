"""The cotangents that a graph does not link, where its structure still leaves no doubt."""

from __future__ import annotations

from .._ir import CONSTANT, IDENTITY, PARAMETER, Branch, Loop, Node, Tensor, is_float
from .._op_traits import Trait, traits
from ._derivatives import Derivatives, first_run, is_literal, is_recomputed, passed_to
from ._draft import Use


def cotangent_of(facts: Derivatives, tensor: Tensor) -> Tensor | None:
    """The linked one, the one that its derivative code reads, or that of a term used only here."""
    if tensor.cotangent:
        return tensor.cotangent
    if tensor.node.op != PARAMETER and (use := use_by_position(facts, tensor)):
        return use.tensor
    if found := _read_by_own_code(facts, tensor):
        return found
    for term in passed_to(tensor):
        found = cotangent_of(facts, term) if len(facts.forward_uses(term)) == 1 else None
        if found and not (found.node.from_rule and found.node.differentiates is None):
            return found
    return None


def _read_by_own_code(facts: Derivatives, tensor: Tensor) -> Tensor | None:
    """The one array that an operation's derivative code reads, besides what its call computed."""
    node = tensor.node
    if len(node.outputs) > 1 or isinstance(node.inner, Loop | Branch):
        return None
    code = facts.code(node)
    read = {t for part in code if part.op != "add_any" for t in part.inputs if t.node not in code}
    found = [t for t in read if _comes_back(facts, t, node)]
    if len(found) != 1 or found[0].type != tensor.type or not _pairs_up(facts, tensor):
        return None
    call = [n for n in facts.draft.body(node).nodes if n.stack == node.stack and not n.repeats]
    known = {t.node for part in call for t in part.inputs}.union(call, code)

    def is_residual(operand: Tensor) -> bool:
        sources = (first_run(t.node) for t in facts.sources(operand))
        return any(source in known or source.op == CONSTANT for source in sources)

    return found[0] if all(map(is_residual, read.difference(found))) else None


def transpose_of(facts: Derivatives, node: Node) -> Node | None:
    """The backward loop, branch or call of a forward one."""
    found = [n for n in facts.code(node) if node.inner and type(n.inner) is type(node.inner)]
    return found[0] if len(found) == 1 else None


def use_by_position(facts: Derivatives, tensor: Tensor) -> Use | None:
    """The cotangent of a loop's carry, or of one output of several, where its place tells it."""
    node = tensor.node
    if node.op == PARAMETER:
        use = _of_carry(facts, node)
    elif node.op == IDENTITY:
        return None
    elif not node.inner:  # Such as `split`, whose transpose joins one cotangent for each output.
        types = [t.type for t in node.outputs]
        joins = [n for n in facts.code(node) if n.op in ("concatenate", "stack")]
        fits = len(types) > 1 and len(joins) == 1 and [t.type for t in joins[0].inputs] == types
        use = Use(joins[0], tensor.slot) if fits else None
    else:
        use = None if len(node.outputs) == 1 and node.is_library_call else _of_output(facts, tensor)
    return use if use and _pairs_up(facts, tensor) else None


def _of_carry(facts: Derivatives, parameter: Node) -> Use | None:
    holder = parameter.parent
    if not (holder and isinstance(loop := holder.inner, Loop)):
        return None
    if not (backward := transpose_of(facts, holder)):
        return None
    at = _carries(facts, holder, backward).get(loop.body.parameters.index(parameter) - loop.consts)
    return None if at is None else Use(backward.bodies[0], at)


def _of_output(facts: Derivatives, tensor: Tensor) -> Use | None:
    node = tensor.node
    if not (backward := transpose_of(facts, node)):
        return None
    outputs, first = node.outputs, 0
    if isinstance(node.inner, Loop) and isinstance(loop := backward.inner, Loop):
        if tensor.slot < node.inner.carries:
            at = _carries(facts, node, backward).get(tensor.slot)
            return None if at is None else Use(backward, loop.consts + at)
        outputs, first = outputs[node.inner.carries :], loop.consts + loop.carries
    ours = [t for t in outputs if t.type == tensor.type and facts.forward_uses(t)]
    theirs = [
        Use(backward, position)
        for position, operand in enumerate(backward.inputs)
        if position >= first and operand.type == tensor.type and _comes_back(facts, operand, node)
    ]
    return theirs[ours.index(tensor)] if tensor in ours and len(ours) == len(theirs) else None


def _pairs_up(facts: Derivatives, tensor: Tensor) -> bool:
    """Whether its derivative code is surely its own. A line's runs pair up if each has some."""
    node = tensor.node.parent if tensor.node.op == PARAMETER else tensor.node
    assert node
    is_own = bool(tensor.loss) or all(map(facts.code, facts.runs_of_line(node)))
    return is_own and _has_known_axes(facts, tensor)


def _comes_back(facts: Derivatives, operand: Tensor, forward: Node) -> bool:
    """Whether an operand of derivative code is a cotangent, and not a residual."""
    for source in facts.sources(operand):
        node = source.node
        if facts.position[node] <= facts.position[forward] or is_recomputed(node):
            return False
        if node.op == CONSTANT:
            return False
        if node.op != PARAMETER:
            return node.phase == "backward"
    return True  # It is the carry of a backward loop.


def _carries(facts: Derivatives, forward: Node, backward: Node) -> dict[int, int]:
    """For the carries of a `scan`, those of its transpose that hold their cotangents.

    The transpose has one for each that has a tangent, in order. Before them come the running totals
    for the loop's constants.
    """
    loop, back = forward.inner, backward.inner
    assert isinstance(loop, Loop) and isinstance(back, Loop)

    def is_total(carry: int) -> bool:
        parameter = back.body.parameters[back.consts + carry].outputs[0]
        readers = [use.reader for use in facts.uses(parameter)]
        result = back.body.results[carry].node
        return readers == [result] and result.op == "add_any"

    theirs = [j for j in range(back.carries) if not is_total(j)]
    found: dict[int, int] = {}
    for kind in {tensor.type for tensor in forward.outputs[: loop.carries] if is_float(tensor)}:
        ours = [i for i in range(loop.carries) if forward.outputs[i].type == kind]
        alike = [j for j in theirs if backward.outputs[j].type == kind]
        found.update(zip(ours, alike) if len(ours) == len(alike) else ())
    return found


def parts_from_readers(facts: Derivatives, tensor: Tensor) -> list[Tensor]:
    """What each reader's derivative code gives a tensor, or nothing if one of them is unclear.

    `h + constant` shares the tangent of `h`, so its parts are never added up on their own.
    """
    parts = []
    for reader in dict.fromkeys(use.reader for use in facts.forward_uses(tensor)):
        if not isinstance(reader, Node) or reader.from_rule or len(reader.outputs) != 1:
            return []
        if Trait.FLAT in traits(reader):
            continue
        made = [t for t in facts.parts(reader) if t.type == tensor.type]
        rivals = [t for t in reader.inputs if t.type == tensor.type and not is_literal(t)]
        if reader.op == "mul" and len(set(rivals)) == 2:  # Its part is a product with the other.
            made = [
                t for t in made if not any(tensor in _first_runs(facts, x) for x in t.node.inputs)
            ]
            rivals = [tensor] if all(t.node.op == "mul" for t in made) else rivals
        is_complete = len(set(rivals)) == 1 and len(made) == 1
        if not is_complete or not cotangent_of(facts, reader.outputs[0]):
            return []
        parts += made
    return parts if _has_known_axes(facts, tensor) else []


def _first_runs(facts: Derivatives, operand: Tensor) -> list[Tensor]:
    """The forward tensors that an operand of derivative code is, or computes again."""
    found = ((first_run(t.node).outputs, t.slot) for t in facts.sources(operand))
    return [outputs[slot] for outputs, slot in found if slot < len(outputs)]


def _has_known_axes(facts: Derivatives, tensor: Tensor) -> bool:
    """`vmap` of a derivative may move the batch axis, which a shape with equal sizes would hide."""
    is_batched = not facts.losses or any(loss.shape for loss in facts.losses)
    return not is_batched or len(set(tensor.shape)) == len(tensor.shape)
