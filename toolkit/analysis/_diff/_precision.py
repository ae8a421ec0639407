"""How far apart rounding alone can put two computations of a tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ..._compat import DType
from ..._values import is_inexact
from ...graph import Node, PureNode, Tensor, propagate
from ...replay import Replay

TF32 = 2.0**-10
BFLOAT16 = 2.0**-7
_TERMS_PER_EPSILON = 16  # A sum of up to so many counts as one rounding.
_PRODUCTS = "dot_general", "conv_general_dilated", "ragged_dot_general"


def tolerance_for(rounding: float) -> float:
    """Two thirds of the digits must agree."""
    return rounding ** (2 / 3)


def epsilon(*dtypes: DType) -> float:
    """That of the coarsest of these dtypes, or 0 if all are exact."""
    return max((float(jnp.finfo(dtype).eps) for dtype in dtypes if is_inexact(dtype)), default=0)


def product_rounding(replay: Replay, node: Node) -> float:
    """The epsilon to which the matrix products in a node may round their operands, or 0."""
    if node.inner:
        parts = (part for body in node.bodies for part in body.nodes)
        return max((product_rounding(replay, part) for part in parts), default=0)
    if node.op not in _PRODUCTS:
        return 0
    precision = node.params.get("precision")
    if isinstance(precision, lax.DotAlgorithmPreset | lax.DotAlgorithm):
        return _of_algorithm(precision)
    if node.inputs[0].dtype not in (jnp.float32, jnp.complex64):
        return 0
    platform = _platform(replay, node)
    if precision is None:
        return {"gpu": TF32, "tpu": BFLOAT16}.get(platform, 0)
    # A CPU could do better than it is asked to, but whoever asks compares with one that does not.
    fastest = TF32 if platform == "gpu" else BFLOAT16
    levels = {lax.Precision.DEFAULT: fastest, lax.Precision.HIGH: TF32}
    each = precision if isinstance(precision, Sequence) else [precision]
    return max(levels.get(level, 0) for level in each)


def _of_algorithm(algorithm: lax.DotAlgorithmPreset | lax.DotAlgorithm) -> float:
    """One that splits each operand into three parts or more has about twice their digits."""
    if isinstance(algorithm, lax.DotAlgorithm):
        rounding = epsilon(algorithm.lhs_precision_type, algorithm.rhs_precision_type)
        return rounding**2 if algorithm.num_primitive_operations > 1 else rounding
    operands, *rest = algorithm.name.split("_")
    known = {"TF32": TF32, "F16": TF32, "BF16": BFLOAT16, "ANY": epsilon(jnp.float8_e5m2)}
    passes = {"X3": 2, "X6": 3, "X9": 3}.get(rest[-1] if rest else "", 1)
    return known.get(operands, 0) ** passes


def _platform(replay: Replay, node: Node) -> str:
    if device := replay.settings.moved_to:
        return device.platform
    named = (part.device for part in (node, *node.enclosing()) if part.device)
    return next(named, "").partition(":")[0] or jax.default_backend()


def rounding_behind(replay: Replay) -> dict[Tensor, float]:
    """For each tensor, the epsilon of the coarsest dtype or product that it was computed with.

    This is for comparing with another library, which also adds up a product in another order.
    """
    own = [epsilon(tensor.dtype) for tensor in replay.pure.parameters]
    return propagate(replay.pure, own, functools.partial(_rounding, replay), max)


def _rounding(replay: Replay, pure: PureNode, inputs: Sequence[float]) -> list[float] | None:
    if pure.node.inner:
        return None
    inherited = max([product_rounding(replay, pure.node), _reordering(pure.node), *inputs])
    return [max(inherited, epsilon(tensor.dtype)) for tensor in pure.outputs]


def _reordering(node: Node) -> float:
    """The rounding of a product's sums, which grows as the root of their length."""
    if node.op == "dot_general":
        terms = math.prod(node.inputs[0].shape[i] for i in node.params["dimension_numbers"][0][0])
    elif node.op == "conv_general_dilated":
        kernel = node.inputs[1].shape
        terms = math.prod(kernel[i] for i in node.params["dimension_numbers"].rhs_spec[1:])
    else:
        return 0
    accumulated = min(epsilon(node.outputs[0].dtype), epsilon(jnp.float32))
    return accumulated * math.sqrt(terms / _TERMS_PER_EPSILON)
