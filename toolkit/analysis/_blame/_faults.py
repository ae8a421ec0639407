"""The kinds of fault in words: what went wrong, and the usual repair."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._compat import Value
from ...graph import Tensor


class Fault(NamedTuple):
    what: str  # It follows the operation's name.
    repair: str
    overflow: bool = False


GUARD = (
    "Guard the operand as well as the result: `safe = jnp.where(ok, x, 1.0)`, and then "
    "`jnp.where(ok, f(safe), 0.0)`. A `where` on the result alone sends back a zero, and zero "
    "times inf or NaN is NaN."
)
SINGULAR_DERIVATIVE = f"Keep the operand away from that point, say with a small epsilon. {GUARD}"
REPEATED_VALUES = (
    "The derivative divides by the gaps between eigenvalues or singular values. Perturb the "
    "matrix so that they differ, or write a `jax.custom_vjp` that ignores tiny gaps."
)
EXPLODING = (
    "The gradient explodes on its way back. Shorten the chain, normalise the layers, scale the "
    "loss down, or compute the gradient in a wider dtype."
)
MASK_MET = (
    "Keep at least one entry of each row unmasked, apply the mask with `jnp.where` and not by "
    "multiplying or subtracting, or use a large finite number such as `jnp.finfo(dtype).min / 2`."
)
WRITTEN = (
    "Check why this element is chosen, or is never overwritten. A library writes such values for "
    "operands outside its domain, as a density does outside its support."
)
SPECIAL_CASE = (
    "Keep the operands strictly inside the domain: clip a probability away from 0 and 1, or add a "
    "little to a matrix's diagonal."
)
BAD_INPUT = (
    "Replace the bad elements before any arithmetic, as in `jnp.where(jnp.isfinite(x), x, 0)`. "
    "Masking them out of the loss afterwards does not protect the gradient."
)
FUSED = (
    "The operands are within rounding error of the edge of the domain. Clamp them, or put a "
    "`jax.lax.optimization_barrier` on the terms that should cancel."
)

_CLAMP = "Clamp the operand if rounding took it there, as in `jnp.maximum(x, 1e-12)`."
_LOG_ZERO = Fault(
    "takes the logarithm of zero",
    "Stay in log space (`jax.nn.log_softmax`, `jax.nn.log_sigmoid`, `jax.nn.logsumexp`), use "
    "`jax.scipy.special.xlogy` for x·log(y), or add a small epsilon.",
)
_ZERO_DIVISOR = (
    "Keep the divisor from being zero, as in `x / jnp.where(d == 0, 1, d)`, or add an epsilon "
    "that the dtype can hold: 1e-8 is 0 in float16."
)
_SINGULAR = Fault(
    "is given a singular matrix",
    "Add a little to the diagonal, or use `jnp.linalg.lstsq` or `jnp.linalg.pinv`.",
)
_POLE = Fault("is at a pole", "Keep the operand strictly inside the function's domain.")
_OUTSIDE = Fault(
    "is outside its domain",
    "Clip the operand to just inside the domain, as in `jnp.clip(x, -1 + 1e-6, 1 - 1e-6)`.",
)
_CALLBACK = Fault("gets it back from the host", "Look in the Python function that is called.")
_DIVIDING = Fault("divides by zero", _ZERO_DIVISOR)

# For each operation, the fault when it gives NaN, and when it gives an infinity.
_FAULTS: dict[str, tuple[Fault | None, Fault | None]] = {
    "log log1p log2 log2p1": (Fault("takes the logarithm of a negative number", _CLAMP), _LOG_ZERO),
    "sqrt rsqrt": (Fault("takes the root of a negative number", _CLAMP), _DIVIDING),
    "pow": (
        Fault(
            "raises a negative number to a fractional power",
            "Clamp the base at 0, or use `jnp.sign(x) * jnp.abs(x) ** p`.",
        ),
        None,
    ),
    "div rem": (Fault("divides zero by zero", _ZERO_DIVISOR), None),
    "acos acosh asin atanh erf_inv": (_OUTSIDE, _POLE),
    "digamma lgamma polygamma zeta": (_POLE, _POLE),
    "gather": (
        Fault(
            "reads out of bounds, which JAX fills with NaN",
            "Check the indices: labels must count from 0, and padding needs a valid index.",
        ),
        None,
    ),
    "cholesky": (
        Fault(
            "is given a matrix that is not positive definite",
            "Symmetrise the matrix and add a little to its diagonal, or carry its factor instead.",
        ),
        None,
    ),
    "custom_linear_solve triangular_solve tridiagonal_solve": (_SINGULAR, _SINGULAR),
    "io_callback pure_callback": (_CALLBACK, _CALLBACK),
}
_BY_OP = {op: faults for ops, faults in _FAULTS.items() for op in ops.split()}


def fault_of(tensor: Tensor, value: Value, operands: Sequence[np.ndarray]) -> Fault:
    """Why an operation made this NaN or infinity from these finite elements of its operands."""
    op, is_nan = tensor.node.op, bool(np.isnan(value))
    divisor = {"div": 1, "rem": 1, "pow": 0, "integer_pow": 0}.get(op)
    by_zero = divisor is not None and len(operands) > divisor and not operands[divisor].any()
    if by_zero and not (is_nan and op == "div"):
        return _DIVIDING
    if fault := _BY_OP.get(op, (None, None))[not is_nan]:
        return fault
    if is_nan and op not in ("convert_element_type", "dot_general", "reduce_sum"):
        return Fault("is not defined there", "Keep the operands inside the operation's domain.")
    repair = (
        "Subtract the maximum first, or use `jax.nn.softmax`, `jax.nn.logsumexp` or "
        "`jax.nn.softplus`, which do."
        if op in ("exp", "exp2", "expm1")
        else "Find what makes the values grow: a step size or learning rate may be too large."
    )
    if tensor.dtype.itemsize < 4:
        repair += " Or compute this part in float32."
    largest = float(jnp.finfo(tensor.dtype).max)
    return Fault(f"overflows {tensor.dtype}, whose largest number is {largest:.5g}", repair, True)
