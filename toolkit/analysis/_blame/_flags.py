"""What decides a flag, or a status code such as a solver's `result`.

A flag comes from other flags, or from a comparison. A code is a literal that some flag selected,
and that was then handed on. By every library's convention, the code 0 says that nothing happened.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping

import numpy as np

from ..._values import is_inexact, is_numeric
from ...graph import CONSTANT, INPUT, Node
from ._element_rules import Reads
from ._trail import Hop, Kind, Position, Verdict

_MONOTONE = {"and", "or", "reduce_and", "reduce_or"}  # Flags with the result's value decide it.
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class Compared(enum.IntEnum):
    """What a comparison is about, the most telling first."""

    NUMBERS = enum.auto()
    COUNTS = enum.auto()
    CODES = enum.auto()
    NOTHING = enum.auto()  # Such as a test for NaN that found none.

    @classmethod
    def by(cls, node: Node) -> Compared:
        if node.op not in COMPARISONS or node.inputs[0] is node.inputs[1]:
            return cls.NOTHING
        if is_inexact(node.inputs[0].dtype):
            return cls.NUMBERS
        return cls.CODES if node.op in ("eq", "ne") else cls.COUNTS


def judge(position: Position, hop: Hop, read: Reads, floats: Mapping[int, np.ndarray]) -> Verdict:
    """What to follow from some elements of a flag or a code. `floats` are those of its operands."""
    node = hop.tensor.node
    read = {i: part for i, part in read.items() if part.any()}
    if node.op == "select_n":
        return Verdict.of(None, node, _selected(position, node, read))
    if hop.tensor.dtype != np.bool_:
        return Verdict.of(None, node, _handed_on(position, hop, read))
    tests = {
        i: ~np.isfinite(x) if node.op == "is_finite" else np.isnan(x) for i, x in floats.items()
    }
    for i, part in read.items():
        if (tensor := node.inputs[i]).dtype == np.bool_:
            deciding = node.op in _MONOTONE or part.shape != node.outputs[0].shape
            tests[i] = position.array(tensor) == hop.value if deciding else part
    if found := where(read, tests):
        return Verdict.of(None, node, found)
    codes = _varying(position, node, read) if Compared.by(node) == Compared.CODES else []
    tests = {i: position.array(node.inputs[i]) != 0 for i in codes if len(codes) == 1}
    return Verdict.of(Kind.COMPARED, node, where(read, tests))


def where(read: Reads, tests: Mapping[int, np.ndarray]) -> Reads:
    """The elements that were read and pass a test, for each operand that has any."""
    return {i: mask for i, test in tests.items() if (mask := np.asarray(read[i] & test)).any()}


def _selected(position: Position, node: Node, read: Reads) -> Reads:
    """The choices that were taken or, where one is fixed, the predicate that took it."""
    fixed = {i for i in read if position.maker(node.inputs[i]).op in (CONSTANT, INPUT)}
    found = {i: part for i, part in read.items() if i not in fixed}
    if fixed:
        chosen = np.logical_or.reduce([read[i] for i in fixed])
        found[0] = np.asarray(chosen if node.inputs[0].shape else True)
    return found


def _handed_on(position: Position, hop: Hop, read: Reads) -> Reads:
    """The operand that a code is copied from, or else the only one that it is looked up by."""
    node = hop.tensor.node
    varying = _varying(position, node, read)
    if any(is_inexact(node.inputs[i].dtype) for i in varying):
        return {}
    if len(varying) == 1:
        return {i: read[i] for i in varying}
    return where(read, {i: position.array(node.inputs[i]) == hop.value for i in varying})


def _varying(position: Position, node: Node, read: Reads) -> list[int]:
    operands = ((i, node.inputs[i]) for i in read)
    return [i for i, t in operands if is_numeric(t.dtype) and not position.is_literal(t)]
