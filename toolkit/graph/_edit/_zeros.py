"""Ending a backward pass behind a tensor that an edit has replaced.

JAX never computes with a cotangent that it knows to be zero. If we did, `0 * inf` would bring back
the very NaN that the edit was meant to take out.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np

from .._interpret import PureBody, PureNode, propagate
from .._ir import CONSTANT, IDENTITY, Body, Tensor, set_fields
from .._op_traits import Trait, traits
from ._draft import Draft

_NUMBERS = int, float, np.ndarray, np.generic
_KEEPS_ZERO = "neg", "reduce_sum", "slice"


class _Zero(enum.IntEnum):
    NO = 0
    WRITTEN = 1  # A 0 in the program, which does give NaN with an infinity.
    STOPPED = 2


def skip_stopped(draft: Draft, stopped: Collection[Tensor]) -> None:
    """Put zeros in place of each product that has one of these cotangents for a factor."""
    if not stopped:
        return
    body = PureBody.of(draft.graph.body)
    rule = functools.partial(_rule, stopped)
    facts = propagate(body, [_Zero.NO] * len(body.parameters), rule, _summed)
    zeros: dict[tuple[Body, object], Tensor] = {}
    for tensor, fact in facts.items():
        node, aval = tensor.node, tensor.aval
        if fact == _Zero.STOPPED and (Trait.BILINEAR in traits(node) or node.op == "div"):
            if (key := (draft.body(node), aval)) not in zeros:
                fill = functools.partial(jnp.zeros, aval.shape, aval.dtype)
                zeros[key] = draft.made_in(node, key[0], fill, [])
            set_fields(node, op=IDENTITY, inputs=(zeros[key],), primitive=None, params={})


def _rule(
    stopped: Collection[Tensor], pure: PureNode, inputs: Sequence[_Zero]
) -> list[_Zero] | None:
    node, kind = pure.node, traits(pure.node)
    if any(tensor in stopped for tensor in pure.outputs):
        fact = _Zero.STOPPED
    elif node.inner:
        return None
    elif node.op == CONSTANT:
        value = node.stored[0] if node.stored and not node.outputs[0].shape else None
        is_number = isinstance(value, _NUMBERS) or hasattr(value, "val")
        fact = _Zero.WRITTEN if is_number and np.asarray(value) == 0 else _Zero.NO
    elif node.phase != "backward":
        fact = inputs[0] if Trait.BROADCASTS in kind and inputs[0] == _Zero.WRITTEN else _Zero.NO
    elif Trait.BILINEAR in kind or node.op == "div":
        factors = inputs[:1] if node.op == "div" else inputs
        fact = _Zero.STOPPED if _Zero.STOPPED in factors else _Zero.NO
    elif kind & (Trait.ADDS | Trait.REARRANGES | Trait.SELECTS):
        fact = functools.reduce(_summed, inputs[Trait.SELECTS in kind :])
    elif kind & (Trait.COPIES | Trait.SHAPES | Trait.CASTS) or node.op in _KEEPS_ZERO:
        fact = inputs[0]
    else:
        fact = _Zero.NO
    return [fact] * len(pure.outputs)


def _summed(first: _Zero, second: _Zero) -> _Zero:
    return max(first, second) if first and second else _Zero.NO
