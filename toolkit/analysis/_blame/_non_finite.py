"""What the search knows about NaN and inf: how they pass an operation, and when they are meant.

`log(0)` makes an infinity, `inf - inf` turns one into NaN, and `x + NaN` only passes one on. The
-inf of an attention mask is no fault at all. The walk itself knows none of this.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._values import NON_FINITE, is_inexact
from ...errors import UnavailableError
from ...graph import CONSTANT, INPUT, Node, Tensor, Trait, ops_with
from ._element_rules import Reads
from ._trail import PASSING, Cause, Hop, Kind, Position, hidden_in_library

_EXTREMES = {"max", "min", "reduce_max", "reduce_min", "cummax", "cummin", "clamp"}
_MONOTONE = {"and", "or", "reduce_and", "reduce_or"}  # Flags with the result's value decide it.
_KEEPING_ZERO = ops_with(Trait.BROADCASTS | Trait.CASTS) | {"abs", "reduce_sum", "reshape"}
_UPDATES = ops_with(Trait.UPDATES)
_CARRYING = PASSING | _UPDATES | ops_with(Trait.SELECTS) | {"device_put", "max", "min"}
_MOST_FLAGS = 64

Elements = tuple[Tensor, np.ndarray]  # A tensor, and a mask of some of its elements.


class Verdict(NamedTuple):
    """What one operation had to do with some bad elements of its result."""

    kind: Kind | None  # None if it only passed them on.
    sources: Sequence[Elements] = ()  # What to follow further back.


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
        return _judge_flag(position, hop, read, arrays)

    def predicate() -> Reads:
        return {0: mask if node.inputs[0].shape else np.asarray(True)}

    is_nan = np.isnan(hop.value)
    found = _where(read, {i: np.isnan(x) for i, x in arrays.items()})
    if found and is_nan:
        if node.op == "select_n" and all(position.is_literal(node.inputs[i]) for i in found):
            # Code that tests for NaN and then writes one, as `median` does, only passes it on.
            found |= predicate()
        return Verdict(None, _operands(node, found))
    same_sign = node.op in _EXTREMES
    infs = {i: x == hop.value if same_sign else np.isinf(x) for i, x in arrays.items()}
    if found := _where(read, infs) or found:
        if not is_nan and _is_special_case(position, node, found):
            return Verdict(Kind.MADE, _operands(node, predicate()))
        return Verdict(Kind.TURNED if is_nan else None, _operands(node, found))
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
    carried = all(hop.tensor.node.inner or hop.tensor.node.op in _CARRYING for hop in hops[1:])
    return cause.node.op == INPUT and bool(np.isinf(hops[-1].value)) and carried


def _judge_flag(
    position: Position, hop: Hop, read: Reads, arrays: Mapping[int, np.ndarray]
) -> Verdict:
    """Follow the flags that decided a flag, and the bad numbers that a comparison saw."""
    node = hop.tensor.node
    test = bad_elements if node.op == "is_finite" else np.isnan
    tests = {i: test(x) for i, x in arrays.items()}
    for i, mask in read.items():
        if (tensor := node.inputs[i]).dtype == np.bool_:
            deciding = node.op in _MONOTONE or mask.shape != node.outputs[0].shape
            tests[i] = position.array(tensor) == hop.value if deciding else mask
    found = _where(read, tests)
    return Verdict(None if found else Kind.COMPARED, _operands(node, found))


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


def _where(read: Reads, tests: Mapping[int, np.ndarray]) -> Reads:
    return {i: mask for i, test in tests.items() if (mask := np.asarray(read[i] & test)).any()}


def _operands(node: Node, read: Reads) -> list[Elements]:
    return [(node.inputs[i], mask) for i, mask in read.items()]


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
