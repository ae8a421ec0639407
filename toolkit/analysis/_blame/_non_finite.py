"""What the search knows about NaN and inf: how they pass an operation, and when they are meant.

`log(0)` makes an infinity, `inf - inf` turns one into NaN, and `x + NaN` only passes one on. The
-inf of an attention mask is no fault at all. The walk itself knows none of this.
"""

from __future__ import annotations

import numpy as np

from ..._values import NON_FINITE, is_inexact
from ...errors import UnavailableError
from ...graph import CONSTANT, INPUT, Node, Tensor, Trait, ops_with
from . import _flags
from ._element_rules import Reads
from ._trail import PASSING, Cause, Elements, Hop, Kind, Position, Verdict, hidden_in_library

_EXTREMES = {"max", "min", "reduce_max", "reduce_min", "cummax", "cummin", "clamp"}
_KEEPING_ZERO = ops_with(Trait.BROADCASTS | Trait.CASTS) | {"abs", "reduce_sum", "reshape"}
_UPDATES = ops_with(Trait.UPDATES)
_MOST_FLAGS = 64


def bad_elements(array: np.ndarray) -> np.ndarray:
    return ~np.isfinite(array)


def by_value(array: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    """The NaN, the +inf and the -inf elements among `mask`, leaving out any that are absent."""
    nan = mask & np.isnan(array)
    found = [nan]
    if (inf := mask & np.isinf(array) & ~nan).any():
        found += [inf & (array.real >= 0), inf & (array.real < 0)]
    return [np.asarray(part) for part in found if part.any()]


def judge_leaf(node: Node, array: np.ndarray) -> Kind:
    """An input or a constant is meant if it is a literal, a filler, or a mask of 0 and -inf."""
    if node.op == CONSTANT and (count := NON_FINITE.count(array)).bad == array.size:
        meant = array.size == 1 or not count.nan
    else:
        zero = array == 0
        meant = bool(zero.any() and (zero | (array == -np.inf)).all())
    return Kind.WRITTEN if meant else Kind.INPUT


def judge(position: Position, hop: Hop, mask: np.ndarray, read: Reads) -> Verdict:
    """Why the elements under `mask` have the value of `hop`, given the elements that they read."""
    node = hop.tensor.node
    arrays = _float_operands(position, node, read)
    if not is_inexact(hop.tensor.dtype):
        return _flags.judge(position, hop, read, arrays)

    def predicate() -> Reads:
        return {0: mask if node.inputs[0].shape else np.asarray(True)}

    is_nan = np.isnan(hop.value)
    found = _flags.where(read, {i: np.isnan(x) for i, x in arrays.items()})
    if found and is_nan:
        if node.op == "select_n" and all(position.is_literal(node.inputs[i]) for i in found):
            # Code that tests for NaN and then writes one, as `median` does, only passes it on.
            found |= predicate()
        return Verdict.of(None, node, found)
    same_sign = node.op in _EXTREMES
    infs = {i: x == hop.value if same_sign else np.isinf(x) for i, x in arrays.items()}
    if found := _flags.where(read, infs) or found:
        if not is_nan and _is_special_case(position, node, found):
            return Verdict.of(Kind.MADE, node, predicate())
        return Verdict.of(Kind.TURNED if is_nan else None, node, found)
    if node.op != "log" or is_nan:
        return Verdict(Kind.MADE)
    if masked := _exp_of_minus_inf(position, node.inputs[0], mask):
        return Verdict(None, [masked])
    of_flags = all(t.dtype == np.bool_ for t in position.maker(node.inputs[0]).outputs)
    return Verdict(Kind.WRITTEN if of_flags else Kind.MADE)  # `log(flags)` makes a mask.


def is_harmless(cause: Cause) -> bool:
    """Whether it is an infinity that was meant, or a NaN that only holds a place."""
    hops = list(cause.hop.path())
    return cause.kind == Kind.WRITTEN and (
        not np.isnan(hops[-1].value)
        or all(hop.tensor.node.op in (CONSTANT, *PASSING) for hop in hops)
    )


def is_placeholder(cause: Cause) -> bool:
    """Whether the user's own literal or data reaches the result with no arithmetic on the way."""
    node = cause.node
    in_library = any(outer.is_library_call for outer in node.enclosing())
    is_users = node.op == INPUT or (not in_library and node.stack[-1:] in ((), (node.frame,)))
    given = cause.kind in (Kind.INPUT, Kind.WRITTEN) and is_users
    return given and all(hop.is_copy for hop in cause.hop.path())


def is_mask(earlier: Cause, given: Cause) -> bool:
    """Whether an input's infinity was written on purpose by an earlier step.

    One +inf that is set among data is a bad element, and no mask.
    """
    ops = {hop.tensor.node.op for hop in earlier.hop.path()}
    stray = given.hop.value == np.inf and not ops.isdisjoint(_UPDATES)
    return earlier.kind == Kind.WRITTEN and not np.isnan(given.hop.value) and not stray


def is_carried_infinity(cause: Cause) -> bool:
    """Whether an infinity goes from an input to the result with no arithmetic on the way."""
    hops = list(cause.hop.path())
    carried = all(hop.is_copy for hop in hops)
    return cause.node.op == INPUT and bool(np.isinf(hops[-1].value)) and carried


def _float_operands(position: Position, node: Node, read: Reads) -> dict[int, np.ndarray]:
    arrays = {}
    for i, mask in read.items():
        if is_inexact(node.inputs[i].dtype) and mask.any():
            try:
                arrays[i] = position.array(node.inputs[i])
            except UnavailableError:
                if not node.is_callback:  # A callback's result can outlive its operands.
                    raise
    return arrays


def _is_special_case(position: Position, node: Node, found: Reads) -> bool:
    """Whether a library chose an infinity of its own for these numbers, as `slogdet` does for 0."""
    makers = [position.maker(node.inputs[i]) for i in found] if node.op == "select_n" else []
    if not makers or not all(n.op == CONSTANT and hidden_in_library(n, node) for n in makers):
        return False
    flags = [(position, node.inputs[0])]
    for inner, flag in flags:  # Does the library's predicate come from testing numbers?
        inner, flag = inner.source(flag)
        if hidden_in_library(flag.node, node) and len(flags) < _MOST_FLAGS:
            if any(is_inexact(tensor.dtype) for tensor in flag.node.inputs):
                return True
            flags += [(inner, tensor) for tensor in flag.node.inputs if tensor.dtype == np.bool_]
    return False


def _exp_of_minus_inf(position: Position, tensor: Tensor, mask: np.ndarray) -> Elements | None:
    """The -inf elements behind zeros that `exp` made of them. `log` only brings those back."""
    while not tensor.node.inner and tensor.node.op in (*_KEEPING_ZERO, "exp"):
        node, mask = tensor.node, position.reads(tensor, mask)[0][0]
        tensor = node.inputs[0]
        if node.op == "exp":
            return (tensor, mask) if (position.array(tensor)[mask] == -np.inf).all() else None
    return None
