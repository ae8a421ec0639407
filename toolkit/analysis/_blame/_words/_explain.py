"""A cause in words, with the elements and values behind it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...._values import NON_FINITE
from ....graph import INPUT, Loop, Sources
from .._elements import first, only
from .._flags import COMPARISONS
from .._search import Finding, loss_is_finite
from .._trail import Cause, Kind
from ._derivatives import of_derivative
from ._faults import GUARD, Evidence, fault_of
from ._operands import as_spelled, element, lineage, listed, number, operands_at
from ._places import library_function, site

# For a library's function that gives up, and the comparison by which it does.
_LIMITS = {
    (
        "expm",
        "gt",
    ): "The matrix's norm needs more squarings than `max_squarings` allows. Raise that, or "
    "scale the matrix down.",
}


class Explanation(NamedTuple):
    reason: str
    repair: str = ""
    known: bool = True  # Whether the reason was checked, and not only the place.


def explain(finding: Finding) -> Explanation:
    """What went wrong, and a repair whose premise holds."""
    reason, repair, known = _explain(finding)
    if name := site(finding.cause.node):
        reason += f" This is in the density of the site `{name}`."
    if finding.message:
        gist = " ".join(finding.message.partition("\n\n")[0].split())
        reason = f'The check says: "{gist}" {reason}'
    return Explanation(reason, repair, known)


def _explain(finding: Finding) -> Explanation:
    cause, hop = finding.cause, finding.cause.hop
    made = f"{element(hop.tensor, hop.index)} is {number(hop.value)}"
    if finding.problem:
        return Explanation(f"{made}, and it cannot be followed back. {finding.problem}")
    if cause.kind == Kind.UNREPEATABLE:
        return Explanation(
            f"{made}, but it is finite when it is recomputed, compiled or not. The run depended on "
            "something that the graph does not hold, such as how it was fused or its device."
        )
    if cause.kind == Kind.INPUT:
        return _of_input(cause, made)
    if cause.kind == Kind.COMPARED:
        reason = f"It fails because {_comparison(finding, cause)}"
        if finding.choice and (test := finding.choice.test):
            reason += (
                f" The loop went on to its last iteration because {_comparison(finding, test)}"
            )
        return Explanation(reason)
    if cause.node.op == INPUT:
        return Explanation(f"{made} as it comes in, and it reaches the result.")
    if cause.kind == Kind.WRITTEN or cause.node.op == "select_n":
        return _of_choice(finding, cause)
    operands = operands_at(cause.position, hop.tensor, hop.index)
    shown = as_spelled(operands, cause, Sources(finding.recording.graph))
    op, values = f"`{cause.node.op}`", listed(shown)
    if cause.kind == Kind.TURNED:
        return _of_turn(finding, f"{op} turns an infinity into NaN: {values}.")
    fault = fault_of(Evidence(finding, operands))
    values, sources = fault.detail or values, lineage(shown[:1] if fault.detail else shown)
    reason = f"{op} {fault.what}: {values}.{sources}" if values else f"{op} {fault.what}."
    repair = fault.repair
    if cause.kind == Kind.FUSED:
        reason = f"It happens only when the program is compiled as a whole. {reason}"
        repair = (
            "Fused operations round differently. Keep the operands further from the edge, or put "
            "a `jax.lax.optimization_barrier` on the terms that should cancel."
        )
    elif hop.tensor.phase == "backward":
        reason, repair = of_derivative(finding, fault, reason)
    elif any(h.tensor.phase == "backward" for h in hop.path()) and loss_is_finite(finding.replay):
        reason += " The loss stays finite, but its gradient does not."
        repair = repair if fault.overflow or cause.node.op == "gather" else GUARD
    return Explanation(reason, repair, fault.known)


def _of_input(cause: Cause, made: str) -> Explanation:
    tensor = cause.hop.tensor
    array = cause.position.known_elements(tensor)
    kind = "saved elements" if cause.position.excerpt(tensor) else "elements"
    count = f"{NON_FINITE.count(array).bad:,} of its {array.size:,} {kind}"
    more = f" Not finite: {count}." if array.size > 1 else ""
    if tensor.is_ref:
        return Explanation(
            f"{made} as it is read from a ref, whose earlier writes could not be followed.{more}",
            "Writes are followed within one jitted function. Put `jax.jit` around the code that "
            "writes to the ref and reads it, and ask again.",
        )
    repair = (
        "If it is data, replace the bad elements before any arithmetic, as in "
        "`jnp.where(jnp.isfinite(x), x, 0)`. Masking them out of a loss afterwards does not "
        "protect the gradient. If it was computed, ask about the code that computed it."
    )
    return Explanation(f"{made} as it comes in.{more}", repair)


def _of_turn(finding: Finding, reason: str) -> Explanation:
    repair = "Take the infinity out with `jnp.where` before any arithmetic is done on it."
    if finding.mask and finding.mask.hop.value == -np.inf:
        repair = "Mask with a large finite number, such as `jnp.finfo(dtype).min / 2`, or "
        if _subtracts_a_maximum(finding.cause):
            repair += "keep at least one entry of each row unmasked."
        else:
            repair += "take the masked elements out with `jnp.where` before this."
    if finding.mask and finding.choice and (finding.choice.is_numeric or finding.choice.is_loop):
        chosen = _of_choice(finding, finding.mask)
        return Explanation(f"{reason} {chosen.reason}", chosen.repair or repair)
    return Explanation(reason, repair)


def _subtracts_a_maximum(cause: Cause) -> bool:
    """Whether it is a softmax's `x - max(x)`. That maximum is -inf only if the whole row is."""
    hop, position = cause.hop, cause.position
    if cause.node.op != "sub":
        return False
    read, _ = position.reads(hop.tensor, only(hop.index, hop.tensor.shape))
    copies = position.copied_from(cause.node.inputs[1], first(read[1]))
    return any(copy.tensor.node.op in ("max", "reduce_max") for copy in copies)


def _of_choice(finding: Finding, written: Cause) -> Explanation:
    """For a value that was put there on purpose, the condition that let it through."""
    choice, value = finding.choice, number(written.hop.value)
    function = library_function(choice.node if choice else written.node)
    is_density = bool(site(written.node))
    subject = "The distribution" if is_density else f"`{function}`" if function else "The code"
    if choice is None:
        return Explanation(f"{subject} writes {value} here, and nothing replaces it on the way.")
    because = f" because {_comparison(finding, choice.test)}" if choice.test else "."
    if isinstance(choice.node.inner, Loop):
        return Explanation(
            f"{subject} fills an array with {value}, and its loop ends before it has written this "
            f"element. It ends{because if choice.test else ' for a reason that was not found.'}",
            "Use only the elements that were written, which `jnp.isfinite` tells, or let the loop "
            "run on. For a gradient, replace the others before any arithmetic.",
            known=bool(choice.test),
        )
    repair = _LIMITS.get((function or "", choice.test.node.op), "") if choice.test else ""
    if is_density and written.hop.value == -np.inf:
        repair = "It is impossible under that distribution. Check the data, or widen the support."
    return Explanation(f"{subject} chooses {value} on purpose{because}", repair)


def _comparison(finding: Finding, cause: Cause) -> str:
    """Such as "`x[1] > 0` is false: `x[1]` is -1."."""
    hop, node = cause.hop, cause.node
    truth = str(bool(hop.value)).lower()
    operands = operands_at(cause.position, hop.tensor, hop.index) if node.inputs else {}
    if node.op not in COMPARISONS or len(operands) != 2:
        values = f": {listed(operands.values())}" if operands else ""
        return f"{element(hop.tensor, hop.index)} is {truth}{values}."
    sides = as_spelled(operands, cause, Sources(finding.recording.graph))
    left, right = (number(x.values[0]) if x.is_literal else x.name for x in sides)
    varying = [x for x in sides if not x.is_literal]
    values = f": {listed(varying)}" if varying else ""
    return f"`{left} {COMPARISONS[node.op]} {right}` is {truth}{values}.{lineage(varying)}"
