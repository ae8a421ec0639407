"""Why derivative code went wrong: the function has no derivative there, or its formula fails."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from ....errors import UnavailableError
from ....graph import CONSTANT, Node, walk
from ....replay import choose, loops_around
from .._element_rules import is_elementwise
from .._search import Finding
from .._trail import Position
from ._faults import GUARD, Fault
from ._operands import Operand, listed, number, operands_at
from ._places import library_function

_KEEP_AWAY = f"Keep the operand away from that point, say with a small epsilon. {GUARD}"
_DECOMPOSITIONS = {"eig": 0, "eigh": 1, "svd": 0}  # The output that has the spectrum.

# Where the first derivative of each operation is infinite or does not exist.
_SINGULAR: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(["sqrt", "rsqrt", "cbrt", "log", "log2"], lambda x: x == 0),
    **dict.fromkeys(["acos", "acosh", "asin", "atanh", "erf_inv"], lambda x: abs(x) == 1),
    **dict.fromkeys(["div", "rem"], lambda _, y: y == 0),
    "log1p": lambda x: x == -1,
    "atan2": lambda y, x: x == y == 0,
    "pow": lambda x, y: x == 0 and y.real < 1 and y != 0,
}


def of_derivative(finding: Finding, fault: Fault, reason: str) -> tuple[str, str]:
    """The reason and the repair, given those of the operation within the derivative."""
    node, forward = finding.cause.node, finding.cause.node.differentiates
    is_rule = forward is None or forward.frame != node.frame  # One that the user wrote.
    at = _forward_operands(finding, forward) if forward and not is_rule else []
    if not at and _is_slope_of_root(node):  # A rule may differentiate the user's code again.
        return "`sqrt` has an infinite derivative at 0.", _KEEP_AWAY
    if forward is None or is_rule or any(outer.has_custom_rule for outer in node.enclosing()):
        function = library_function(node)
        return f"In the derivative{f' of `{function}`' if function else ''}, {reason}", fault.repair
    point = ", ".join(number(operand.values[0]) for operand in at)
    point = f"({point})" if len(at) > 1 else point
    if at and forward.op in _SINGULAR and _SINGULAR[forward.op](*(x.values[0] for x in at)):
        kind = "no" if np.isnan(finding.cause.hop.value) else "an infinite"
        return f"`{forward.op}` has {kind} derivative at {point}, and {listed(at)}.", _KEEP_AWAY
    if fault.overflow:
        repair = "Scale the loss down, normalise what it passes through, or use a wider dtype."
        return f"In the derivative of `{forward.op}`, {reason}", repair
    if at:
        subject = f"JAX's formula for a derivative of `{forward.op}` fails at {point}"
        is_whole = forward.op == "pow" and at[1].values[0].real % 1 == 0
        repair = (
            "Give whole exponents as Python integers, as in `x**2`." if is_whole else _KEEP_AWAY
        )
        return f"{subject}, where {listed(at)}. In it, {reason}", repair
    reason = f"In the derivative of `{forward.op}`, {reason}"
    if (repeated := _repeated_value(finding, forward)) is not None:
        return (
            f"{reason} It divides by the gaps in the spectrum, which has {number(repeated)} twice.",
            "Perturb the matrix so that they differ, or write a `jax.custom_vjp` that ignores "
            "tiny gaps.",
        )
    return reason, _KEEP_AWAY if node.op in ("div", "pow", "rsqrt") else fault.repair


def _is_slope_of_root(node: Node) -> bool:
    """Whether this is `0.5 / sqrt(x)`, on the line of that root."""
    if node.op != "div" or len(node.inputs) != 2:
        return False
    half, root = (tensor.node for tensor in node.inputs)
    return (half.op, root.op, root.line) == (CONSTANT, "sqrt", node.line)


def _position_of(finding: Finding, forward: Node) -> Position:
    """The run of a forward node that belongs to the derivative's iteration."""
    hop, tensor = finding.cause.hop, forward.outputs[0]
    ours, theirs = loops_around(hop.tensor.node), loops_around(forward)
    # A `while_loop` that runs backwards, as a checkpointed solver's does, counts in its own way.
    alike = (a is b or not getattr(a.inner, "test", None) for a, b in zip(ours, theirs))
    if len(ours) != len(theirs) or not all(alike):
        raise UnavailableError("The derivative runs in other loops than the forward code.")
    return Position(finding.replay).down_to(tensor, choose(tensor, hop.loops, hop.shards))


def _forward_operands(finding: Finding, forward: Node) -> list[Operand]:
    """The point at which an elementwise operation was differentiated."""
    hop, tensor = finding.cause.hop, forward.outputs[0]
    extra = len(hop.index) - len(tensor.shape)
    if is_elementwise(forward) and hop.tensor.shape[extra:] == tensor.shape:
        with contextlib.suppress(UnavailableError):
            found = operands_at(_position_of(finding, forward), tensor, hop.index[extra:])
            return list(found.values()) if len(found) == len(forward.inputs) else []
    return []


def _repeated_value(finding: Finding, forward: Node) -> float | None:
    """An eigenvalue or a singular value that a decomposition gave twice."""
    parts = [forward, *(node for body in forward.bodies for node in walk(body))]
    for node in (node for node in parts if node.op in _DECOMPOSITIONS and not node.inner):
        with contextlib.suppress(UnavailableError):
            spectrum = node.outputs[_DECOMPOSITIONS[node.op]]
            values = np.sort(_position_of(finding, node).array(spectrum))
            if (twice := values[..., 1:][np.diff(values) == 0]).size:
                return twice[0]
    return None
