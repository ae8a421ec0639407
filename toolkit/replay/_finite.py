"""Finding the tensors that hold NaN or inf, while reading as few of them as possible.

Most operations cannot lose a NaN or an inf. So a finite result vouches for its operands, and a bad
operand condemns its result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._values import has_inf_or_nan
from ..graph import IDENTITY, Tensor

_WINDOW_BYTES = 16 << 20
_WINDOW_TENSORS = 256

_FLOATS = {np.dtype(kind) for kind in (jnp.bfloat16, "float16", "float32", "float64")}
_MOVES = {"broadcast_in_dim", "copy", "neg", "reshape", "squeeze", "stop_gradient", "transpose"}
_KEEPS = _MOVES | {"abs", "add", "add_any", "concatenate", "convert_element_type", "cos"}
_KEEPS |= {"dot_general", "log", "mul", "reduce_sum", "sin", "sqrt", "square", "sub"}


def non_finite(values: Iterable[tuple[Tensor, Any]], room: int) -> list[Tensor]:
    """Those that hold NaN or inf. Values come in execution order, and are judged some at a time."""
    verdicts: dict[Tensor, bool] = {}
    window, size = [], 0
    for tensor, value in values:
        operands = _strict_operands(tensor)
        if any(map(verdicts.get, operands)):
            verdicts[tensor] = True
        elif operands and tensor.node.op in _MOVES and operands[0] in verdicts:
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
    window: Sequence[tuple[Tensor, Any, Sequence[Tensor]]], verdicts: dict[Tensor, bool]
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
