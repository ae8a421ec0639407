"""A cause in words, with the elements and values behind it."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from ..._compat import Value
from ..._values import NON_FINITE, is_inexact, is_numeric
from ...errors import UnavailableError
from ...graph import CONSTANT, INPUT, Node, Tensor, Trait, ops_with
from ...replay import choose, loops_around, repeats, value_at
from .._match import is_chosen
from . import _faults
from ._element_rules import is_elementwise
from ._elements import Index, first, only, to_host
from ._search import Finding, loss_is_finite
from ._trail import PASSING, Cause, Hop, Kind, Position

_DECOMPOSITIONS = {"eig", "eigh", "svd"}
_MOVES = ops_with(Trait.SHAPES | Trait.SELECTS) | {"slice"}
_MOST_OPERANDS = 2


@dataclasses.dataclass(frozen=True)
class Operand:
    """The elements of an operand that one element was computed from."""

    tensor: Tensor
    index: Index  # Of the first of them.
    values: np.ndarray

    def __str__(self) -> str:
        name = element(self.tensor, self.index)
        if self.tensor.node.op == CONSTANT and not self.index:
            name = "the constant"
        if self.values.size == 1:
            return f"{name} is {number(self.values[0])}"
        sizes = np.abs(self.values) if np.iscomplexobj(self.values) else self.values
        low, high = number(sizes.min()), number(sizes.max())
        spread = f"are all {low}" if low == high else f"lie between {low} and {high}"
        return f"the {sizes.size:,} elements read from `{label(self.tensor)}` {spread}"


def label(tensor: Tensor) -> str:
    return tensor.node.name if len(tensor.node.outputs) == 1 else tensor.name


def element(tensor: Tensor, index: Index) -> str:
    return f"`{label(tensor)}{list(index) if index else ''}`"


def number(value: Value) -> str:
    value = np.asarray(value).item()
    if isinstance(value, int):
        return str(value)
    return "NaN" if value != value else f"{value + 0:.6g}"


def explain(finding: Finding) -> tuple[str, str]:
    """What went wrong, and the usual repair."""
    cause, hop = finding.cause, finding.cause.hop
    made = f"{element(hop.tensor, hop.index)} is {number(hop.value)}"
    if finding.problem:
        return f"{made}, and it cannot be followed back. {finding.problem}", ""
    if cause.kind == Kind.UNREPEATABLE:
        return (
            f"{made}, but it is finite when it is recomputed, compiled or not. The run depended on "
            "something that the graph does not hold, such as how it was fused or its device.",
            "",
        )
    if cause.kind == Kind.INPUT:
        array = cause.position.known_elements(hop.tensor)
        kind = "saved elements" if cause.position.excerpt(hop.tensor) else "elements"
        count = f"{NON_FINITE.count(array).bad:,} of its {array.size:,} {kind}"
        more = f" Not finite: {count}." if array.size > 1 else ""
        if hop.tensor.is_ref:
            return (
                f"{made} as it is read from a ref, whose earlier writes could not be followed."
                f"{more}",
                "Writes are followed within one jitted function. Put `jax.jit` around the code "
                "that writes to the ref and reads it, and ask again.",
            )
        return f"{made} as it comes in.{more}", _faults.BAD_INPUT
    if cause.kind == Kind.WRITTEN:
        if hop.tensor.node.op == INPUT:
            return f"{made} as it comes in, and it reaches the result.", _faults.WRITTEN
        subject = "This line, or a function that it calls,"
        return (
            f"{subject} writes {number(hop.value)}, which reaches the result.",
            _faults.WRITTEN,
        )
    if cause.kind == Kind.MADE and cause.node.op == "select_n":
        name = label(visible(cause).tensor)
        return (
            f"The function behind `{name}` gives {number(hop.value)} for these operands, "
            "which lie at a pole or outside its domain."
        ), _faults.SPECIAL_CASE
    op, operands = f"`{cause.node.op}`", _operands(cause.position, hop)
    values = " and ".join(list(dict.fromkeys(map(str, operands)))[:_MOST_OPERANDS])
    if cause.kind == Kind.COMPARED:
        return f"The check compares with {op}, where {values or made}.", ""
    if cause.kind == Kind.TURNED:
        return f"{op} turns an infinity into NaN: {values}.", _faults.MASK_MET
    fault = _faults.fault_of(hop.tensor, hop.value, [operand.values for operand in operands])
    reason = f"{op} {fault.what}: {values}." if values else f"{op} {fault.what}."
    if cause.kind == Kind.FUSED:
        return (
            f"It happens only when the program is compiled as a whole. {reason}",
            _faults.FUSED,
        )
    if hop.tensor.phase == "backward":
        return _derivative(finding, fault, reason)
    if any(h.tensor.phase == "backward" for h in hop.path()) and loss_is_finite(finding.replay):
        return f"{reason} The loss stays finite, but its gradient does not.", (
            fault.repair if fault.overflow else _faults.GUARD
        )
    return reason, fault.repair


def _derivative(finding: Finding, fault: _faults.Fault, reason: str) -> tuple[str, str]:
    cause, hop = finding.cause, finding.cause.hop
    forward = cause.node.differentiates
    if fault.overflow:
        return f"In the derivative, {reason}", _faults.EXPLODING
    if forward is None or forward.frame != cause.node.frame:  # A rule that the user wrote.
        if _is_slope_of_root(cause.node):  # Such a rule may differentiate the user's code again.
            return "`sqrt` has an infinite derivative at 0.", _faults.SINGULAR_DERIVATIVE
        return f"In the derivative, {reason}", fault.repair
    subject = f"`{forward.op}` has {'no' if np.isnan(hop.value) else 'an infinite'} derivative"
    if at := _forward_operands(finding, forward):
        point = ", ".join(number(operand.values[0]) for operand in at)
        values = " and ".join(map(str, at))
        point = f"({point})" if len(at) > 1 else point
        return f"{subject} at {point}, and {values}.", _faults.SINGULAR_DERIVATIVE
    inside = {forward.op, *(node.op for body in forward.bodies for node in body.nodes)}
    repair = _faults.REPEATED_VALUES if inside & _DECOMPOSITIONS else _faults.SINGULAR_DERIVATIVE
    return f"{subject} here. In working it out, {reason}", repair


def _is_slope_of_root(node: Node) -> bool:
    """Whether this is `0.5 / sqrt(x)`, on the line of that root."""
    if node.op != "div" or len(node.inputs) != 2:
        return False
    half, root = (tensor.node for tensor in node.inputs)
    return (half.op, root.op, root.line) == (CONSTANT, "sqrt", node.line)


def _forward_operands(finding: Finding, forward: Node) -> list[Operand]:
    """The point at which an elementwise operation was differentiated."""
    hop, shape = finding.cause.hop, forward.outputs[0].shape
    depth = len(loops_around(forward))
    aligned = hop.tensor.shape[len(hop.index) - len(shape) :] == shape
    if not (is_elementwise(forward) and aligned and depth == len(hop.loops)):
        return []
    found = []
    for tensor in forward.inputs:
        trailing = hop.index[len(hop.index) - len(tensor.shape) :]
        index = tuple(min(i, size - 1) for i, size in zip(trailing, tensor.shape))
        try:
            choice = choose(tensor, hop.loops, hop.shards)
            value = to_host(value_at(finding.replay, tensor, choice))[index]
        except UnavailableError:
            return []
        found.append(Operand(tensor, index, np.atleast_1d(value)))
    return found


def _operands(position: Position, hop: Hop) -> list[Operand]:
    """What the bad element was computed from."""
    node, found = hop.tensor.node, []
    read, _ = position.reads(hop.tensor, only(hop.index, hop.tensor.shape))
    if node.op == "gather":
        read = {1: _stray_indices(position, node)}
    for i, mask in read.items():
        tensor = node.inputs[i]
        if mask.any() and is_numeric(tensor.dtype):
            with contextlib.suppress(UnavailableError):
                values = position.array(tensor)[mask]
                if node.op == "gather" or NON_FINITE.count(values):
                    worst = int(np.argmax(_extremity(values)))
                    mask = only(tuple(np.argwhere(mask)[worst]), mask.shape)
                    values = values[worst : worst + 1]
                found.append(Operand(*_familiar(position, tensor, first(mask)), values))
    return found


def _familiar(position: Position, tensor: Tensor, index: Index) -> tuple[Tensor, Index]:
    """The same element under the name that the user knows it by, before it was moved about."""
    while True:
        position, tensor = position.source(tensor)
        node = tensor.node
        hidden = node.parent is not None and node.parent.is_library_call
        if hidden and node.is_library_call:
            position = position.enter(node)
            tensor = position.replay.body.results[tensor.slot]
            continue
        if node.inner or node.op not in _MOVES or (is_chosen(node) and not hidden):
            return tensor, index
        read = position.reads(tensor, only(index, tensor.shape))[0]
        i = next(i for i, mask in read.items() if mask.any())
        tensor, index = node.inputs[i], first(read[i])


def _stray_indices(position: Position, node: Node) -> np.ndarray:
    """A mask of the indices of a `gather` that are out of bounds."""
    indices = position.array(node.inputs[1])
    axes = list(node.params["dimension_numbers"].start_index_map)
    last = np.subtract(node.inputs[0].shape, node.params["slice_sizes"])[axes]
    return (indices < 0) | (indices > last)


def _extremity(values: np.ndarray) -> np.ndarray:
    return np.abs(values.astype(np.result_type(values, np.float32)))


def visible(cause: Cause) -> Hop:
    """The hop to name: the library call around the cause, or the tensor that takes a literal."""
    best = cause.hop
    if cause.kind in (Kind.INPUT, Kind.COMPARED) or (
        best.tensor.phase == "backward" and cause.kind != Kind.WRITTEN
    ):
        return best
    calls = []
    for outer in reversed(cause.node.enclosing()):
        if repeats(outer) or outer.frame != cause.node.frame:
            break
        calls += [outer] if outer.is_library_call else []
    for hop in cause.hop.path():
        node = hop.tensor.node
        if cause.kind == Kind.WRITTEN:
            if node.frame != cause.node.frame and best.tensor.node.op not in (CONSTANT, *PASSING):
                break
            best = hop
        elif node in calls and is_inexact(hop.tensor.dtype):
            best = hop
    return best
