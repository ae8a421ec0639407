"""Why an operation made a NaN or an infinity from finite operands, and the repair that fits.

A rule looks at the operands, and gives None unless they bear its reason out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ...._values import is_inexact
from ....graph import Node, Trait, ops_with, walk
from .._search import Finding
from .._trail import Element
from ._operands import Operand, Operands, number, operands_at, short

GUARD = (
    "Guard the operand as well as the result: `safe = jnp.where(ok, x, 1.0)`, and then "
    "`jnp.where(ok, f(safe), 0.0)`. A `where` on the result alone sends back a zero, and zero "
    "times inf or NaN is NaN."
)

_ROUNDING = 32  # An error of up to so many times a dtype's epsilon is put down to rounding.
_SUMS = ops_with(Trait.ADDS) | {"reduce_sum"}
_PRODUCTS = ops_with(Trait.BILINEAR) | {"integer_pow", "square"}
_EXPONENTIALS = {"exp", "exp2", "expm1"}
# These are finite wherever their operands are, but for the limits of the dtype.
_ONLY_OVERFLOW = _SUMS | _PRODUCTS | _EXPONENTIALS | ops_with(Trait.CASTS | Trait.ACCUMULATES)
_ONLY_OVERFLOW |= {"abs", "cosh", "div", "fft", "pow", "reduce_precision", "reduce_prod", "sinh"}
_ONLY_OVERFLOW |= {"reduce_window_sum", "scatter-add", "scatter-mul", "triangular_solve", "psum"}


class Fault(NamedTuple):
    what: str  # It follows the operation's name.
    repair: str = ""
    overflow: bool = False
    detail: str = ""  # It takes the place of the operands' values.
    known: bool = True  # False if the operation is only known to be where it appears.


@dataclasses.dataclass(frozen=True)
class Evidence:
    """An operation that went wrong, with what it read."""

    finding: Finding
    operands: Operands

    @property
    def node(self) -> Node:
        return self.finding.cause.node

    @property
    def is_nan(self) -> bool:
        return bool(np.isnan(self.finding.cause.hop.value))

    @property
    def limits(self) -> np.finfo:
        return jnp.finfo(self.finding.cause.hop.tensor.dtype)

    def scalar(self, i: int = 0) -> float:
        """The element of a real operand that an elementwise operation read, or else NaN."""
        known = i in self.operands and not np.iscomplexobj(self.operands[i].values)
        return float(self.operands[i].values[0]) if known else np.nan

    def is_zero(self, i: int = 0) -> bool:
        """XLA may flush a subnormal number to zero."""
        smallest = min(float(self.limits.tiny), float(np.finfo(np.float32).tiny))
        return i in self.operands and float(abs(self.operands[i].values[0])) < smallest

    def matrix(self) -> np.ndarray:
        """The first operand's matrix that the bad element belongs to."""
        array = self.finding.cause.position.array(self.node.inputs[0])
        batch = self.finding.cause.hop.index[: array.ndim - 2]
        return array[batch].astype(np.result_type(array, np.float64))


FaultRule = Callable[[Evidence], Fault | None]
_RULES: dict[str, FaultRule] = {}


def fault_of(seen: Evidence) -> Fault:
    rule, op = _RULES.get(seen.node.op), seen.node.op
    if fault := rule and rule(seen):
        return fault
    if op in _ONLY_OVERFLOW:
        return _overflow(seen)
    if seen.node.is_callback:
        return Fault("gets it back from the host", "Look in the Python function that is called.")
    value = number(seen.finding.cause.hop.value)
    return Fault(f"gives {value} for finite operands, for a reason that was not found", known=False)


def _rule(ops: str) -> Callable[[FaultRule], FaultRule]:
    def register(rule: FaultRule) -> FaultRule:
        _RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


@_rule("log log1p log2 log2p1")
def _logarithm(seen: Evidence) -> Fault | None:
    edge = -1 if seen.node.op in ("log1p", "log2p1") else 0
    if seen.scalar() == edge or (not edge and seen.is_zero()):
        repair = "Keep the operand away from that point, with a clip or a small epsilon."
        if not edge and _has_underflowed(seen.operands[0]):
            repair = (
                "That zero is an underflow. Stay in log space, as `jax.nn.log_softmax`, "
                "`jax.nn.log_sigmoid` and `jax.nn.logsumexp` do."
            )
        elif not edge and not any(outer.op == "xlogy" for outer in seen.node.enclosing()):
            repair += " For x·log(y) where both can be 0, use `jax.scipy.special.xlogy`."
        return Fault("takes the logarithm of zero", repair)
    if seen.scalar() < edge:
        return Fault("takes the logarithm of a negative number", _keep_positive(seen, edge))
    return None


@_rule("sqrt rsqrt")
def _root(seen: Evidence) -> Fault | None:
    if seen.is_zero() and not seen.is_nan:
        return _by_zero(seen, 0)
    return (
        Fault("takes the root of a negative number", _keep_positive(seen))
        if seen.scalar() < 0
        else None
    )


@_rule("div rem")
def _division(seen: Evidence) -> Fault | None:
    if not seen.is_zero(1):
        return None
    fault = _by_zero(seen, 1)
    both = seen.node.op == "div" and seen.is_zero(0)
    return fault._replace(what="divides zero by zero") if both else fault


@_rule("pow integer_pow")
def _power(seen: Evidence) -> Fault | None:
    exponent = seen.node.params.get("y", seen.scalar(1))
    if seen.is_zero() and exponent < 0:
        return _by_zero(seen, 0)._replace(what="raises zero to a negative power")
    if seen.scalar() < 0 and exponent % 1 > 0:
        repair = _keep_positive(seen) + " For an odd root, use `jnp.sign(x) * jnp.abs(x) ** p`."
        return Fault("raises a negative number to a fractional power", repair)
    return None


@_rule("acos acosh asin atanh erf_inv")
def _bounded(seen: Evidence) -> Fault | None:
    is_ray = seen.node.op == "acosh"
    excess = 1 - seen.scalar() if is_ray else abs(seen.scalar()) - 1
    clip = "`jnp.maximum(x, 1 + 1e-6)`" if is_ray else "`jnp.clip(x, -1 + 1e-6, 1 - 1e-6)`"
    if excess == 0:
        return Fault(
            "is at a pole", f"Keep the operand strictly inside the domain, as {clip} does."
        )
    if not excess > 0:
        return None
    repair = "The operand is too far out for rounding to explain it. Check how it is scaled."
    if excess <= _ROUNDING * seen.limits.eps:
        repair = f"The operand is within rounding error of the edge. Clip it, as in {clip}."
    return Fault(f"is outside its domain, {'[1, inf)' if is_ray else '[-1, 1]'}", repair)


@_rule("digamma lgamma polygamma")
def _gamma(seen: Evidence) -> Fault | None:
    x = seen.scalar(len(seen.node.inputs) - 1)
    is_pole = x <= 0 and x % 1 == 0
    return Fault("is at a pole", "Keep the operand strictly positive.") if is_pole else None


@_rule("gather")
def _gather(seen: Evidence) -> Fault | None:
    repair = "Check the indices: labels must count from 0, and padding needs a valid index."
    return Fault("reads out of bounds, which JAX fills with NaN", repair) if seen.operands else None


@_rule("cholesky")
def _cholesky(seen: Evidence) -> Fault | None:
    eigenvalues = np.linalg.eigvalsh(seen.matrix())
    low, high = eigenvalues[0], eigenvalues[-1]
    noise = _ROUNDING * float(seen.limits.eps) * max(abs(low), abs(high))
    name = short(seen.operands[0].tensor)
    detail = f"the eigenvalues of `{name}` run from {number(low)} to {number(high)}"
    if low < -noise:
        repair = (
            "That is too negative for rounding to explain. Build the matrix so that it is positive "
            "definite, as `L @ L.T` is, or carry its factor instead."
        )
        return Fault("is given a matrix that is not positive definite", repair, detail=detail)
    if low <= noise:
        what = f"is given a matrix that is not positive definite to {seen.limits.dtype}'s precision"
        repair = "Add a little to the diagonal, or compute this part in a wider dtype."
        return Fault(what, repair, detail=detail)
    return None


@_rule("triangular_solve")
def _triangular_solve(seen: Evidence) -> Fault | None:
    zeros = np.flatnonzero(np.diagonal(seen.matrix()) == 0)
    if not zeros.size or seen.node.params["unit_diagonal"]:
        return None
    return Fault(
        f"is given a matrix that is singular in {seen.limits.dtype}",
        "Add a little to the diagonal, or solve by least squares, as `jnp.linalg.lstsq` does.",
        detail=f"element {zeros[0]} of the diagonal of `{short(seen.operands[0].tensor)}` is 0",
    )


def _keep_positive(seen: Evidence, edge: int = 0) -> str:
    operand = seen.operands[0]
    near = abs(seen.scalar() - edge) <= _ROUNDING * seen.limits.eps * abs(edge)
    if near or _has_cancelled(operand.first):
        return (
            "The operand is no more than the rounding error of the terms that it is summed from. "
            "Clamp it, as in `jnp.maximum(x, 1e-12)`, or use a formula in which they do not cancel."
        )
    return (
        "Keep the operand in the domain by construction, as `jax.nn.softplus` or `jnp.exp` of a "
        "free value is, or leave out the elements for which it cannot be."
    )


def _has_cancelled(start: Element, depth: int = 4) -> bool:
    """Whether a negative element is, or is scaled from, the rounding error of a sum."""
    *_, (position, tensor, index) = start.position.copied_from(start.tensor, start.at)
    node = tensor.node
    if not depth or node.inner or node.op not in (*_SUMS, "div", "dot_general", "mul"):
        return False
    terms = [x for x in operands_at(position, tensor, index).values() if is_inexact(x.tensor.dtype)]
    sizes = [float(np.abs(x.values).max()) for x in terms]
    size = np.prod(sizes) if node.op == "dot_general" else max(sizes) * (node.op in _SUMS)
    if abs(position.array(tensor)[index]) <= _ROUNDING * float(jnp.finfo(tensor.dtype).eps) * size:
        return True
    negative = (x for x in terms if x.values.size == 1 and x.values[0].real < 0)
    return any(_has_cancelled(x.first, depth - 1) for x in negative)


def _by_zero(seen: Evidence, i: int) -> Fault:
    dtype = seen.limits.dtype
    if _has_underflowed(seen.operands[i]):
        repair = (
            f"That zero is an underflow: the true value is too small for {dtype}. Scale the "
            "numbers that it is computed from towards 1, or use a wider dtype."
        )
    else:
        repair = "Keep the divisor from being zero, as in `x / jnp.where(d == 0, 1, d)`, or add an "
        repair += "epsilon that float16 can hold: 1e-8 is 0." if dtype == np.float16 else "epsilon."
    return Fault("divides by zero", repair)


def _has_underflowed(zero: Operand) -> bool:
    """Whether a zero stands for a product or an exponential that is too small for its dtype."""
    if zero.values[0] != 0:
        return True
    position, tensor, index = zero.first
    for _ in range(4):  # Through a root, a share or a sum of such zeros.
        *_, (position, tensor, index) = position.copied_from(tensor, index)
        node = tensor.node
        if node.inner or not node.inputs or not is_inexact(tensor.dtype):
            return False
        terms = list(operands_at(position, tensor, index).values())
        if node.op in _PRODUCTS:
            sizes = [np.abs(x.values).astype(np.float64) for x in terms]
            same = len({x.size for x in sizes}) == 1
            logs = np.log(sizes).sum(0) if same else np.log([x.max() for x in sizes]).sum()
            power = node.params.get("y", 2 if node.op == "square" else 1)
            return bool(
                -np.inf < np.max(logs) * power < np.log(float(jnp.finfo(tensor.dtype).tiny))
            )
        if node.op in ("exp", "exp2", "logistic"):
            return bool(np.isfinite(terms[0].values).all())
        terms = terms[:1] if node.op == "div" else terms
        if node.op not in (*_SUMS, "div", "real", "sqrt") or any(x.values.any() for x in terms):
            return False
        position, tensor, index = next((x for x in terms if not x.is_literal), terms[0]).first
    return False


def _overflow(seen: Evidence) -> Fault:
    hop, limits = seen.finding.cause.hop, seen.limits
    after = {later.tensor.node.op for later in hop.path()}
    normalises = any(h.tensor.node.op == "div" and np.isnan(h.value) for h in hop.path())
    if seen.node.op in _EXPONENTIALS and (normalises or after >= {"reduce_sum", "log"}):
        repair = (
            "Subtract the maximum first, or use `jax.nn.softmax` or `jax.nn.logsumexp`, which do."
        )
    elif seen.node.op in _EXPONENTIALS and after & {"log", "log1p"}:
        repair = "Stay in log space, with `jax.nn.softplus` or `jnp.logaddexp`."
    elif _trains(seen.finding):
        repair = "If the values grew over the steps before, the learning rate may be too large."
    elif any(hop.loops):
        repair = "If the values grew over the iterations before, the loop's steps may be too large."
    else:
        repair = "Find where the values first get out of scale: `li` lists what each is made from."
    if limits.bits < 32 and limits.max < 1e30:
        repair += " Or compute this part in float32."
    what = f"overflows {limits.dtype}, whose largest number is {float(limits.max):.5g}"
    return Fault(what, repair, overflow=True)


def _trains(finding: Finding) -> bool:
    """Whether earlier steps came before this one, which takes the gradient of a loss."""
    nodes = walk(finding.recording.graph.body, libraries=False)
    return bool(finding.recording.step) and any(t.loss for node in nodes for t in node.outputs)
