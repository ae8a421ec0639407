"""Finding the tensors that hold NaN or inf, while reading as few of them as possible.

Most operations cannot lose a NaN or an inf. If the result of one is finite then so are its
operands, and if an operand is not then neither is the result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from .._compat import Value
from .._values import has_inf_or_nan
from ..graph import IDENTITY, Tensor, Trait, ops_with

_WINDOW_BYTES = 16 << 20
_WINDOW_TENSORS = 256

_FLOATS = {np.dtype(kind) for kind in (jnp.bfloat16, "float16", "float32", "float64")}
# The result of one of these is finite exactly when its operand is.
_SAME_VERDICT = ops_with(Trait.SHAPES) | {"copy", "neg", "stop_gradient"}
# These keep any NaN or inf of their operands, and may make more.
_KEEPS = _SAME_VERDICT | ops_with(Trait.ADDS | Trait.CASTS) | {"concatenate", "reduce_sum"}
_KEEPS |= {"abs", "cos", "dot_general", "log", "mul", "sin", "sqrt", "square"}


def non_finite(values: Iterable[tuple[Tensor, Value]], room: int) -> list[Tensor]:
    """Those that hold NaN or inf. Values come in execution order, and are judged some at a time."""
    verdicts: dict[Tensor, bool] = {}
    window, size = [], 0
    for tensor, value in values:
        operands = _strict_operands(tensor)
        if any(map(verdicts.get, operands)):
            verdicts[tensor] = True
        elif operands and tensor.node.op in _SAME_VERDICT and operands[0] in verdicts:
            verdicts[tensor] = False
        else:
            window.append((tensor, value, operands))
            size += tensor.nbytes
            if size > min(_WINDOW_BYTES, room // 4) or len(window) == _WINDOW_TENSORS:
                _judge(window, verdicts)
                window, size = [], 0
    _judge(window, verdicts)
    return [tensor for tensor, bad in verdicts.items() if bad]


def _judge(
    window: Sequence[tuple[Tensor, Value, Sequence[Tensor]]], verdicts: dict[Tensor, bool]
) -> None:
    """Go backwards while the values are finite, and forwards over the rest."""
    for tensor, value, operands in reversed(window):
        if tensor not in verdicts:
            verdicts[tensor] = has_inf_or_nan(tensor, value)
        if verdicts[tensor]:
            break
        verdicts.update(dict.fromkeys(operands, False))
    for tensor, value, operands in window:
        if tensor not in verdicts:
            verdicts[tensor] = any(map(verdicts.get, operands)) or has_inf_or_nan(tensor, value)


def _strict_operands(tensor: Tensor) -> Sequence[Tensor]:
    """The operands in which any NaN or inf is sure to leave one in `tensor`."""
    node = tensor.node
    if node.inner or tensor.dtype not in _FLOATS or 0 in tensor.shape:
        return ()
    if node.op == IDENTITY:
        return node.inputs[tensor.slot : tensor.slot + 1]
    if node.op in _KEEPS or (node.op == "integer_pow" and node.params["y"] > 0):
        return [operand for operand in node.inputs if operand.dtype in _FLOATS]
    return node.inputs[:1] if node.op == "div" else ()
