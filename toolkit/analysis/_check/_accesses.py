"""Reads and writes by index, and how the program came by those indices."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from types import ModuleType

import numpy as np
from jax import lax

from ..._compat import Value
from ...graph import Node, Tensor, Trait, ops_with
from ._flow import CAST, COMPARISONS, SAME, Flow, is_forward, is_integer, is_real
from ._probes import Sighting

MOVES = SAME | {"slice", "concatenate"}
Mode = lax.GatherScatterMode


@dataclasses.dataclass(frozen=True, eq=False)
class Access:
    """A read or a write, and the largest start that each of its indices may have."""

    node: Node
    indices: tuple[Tensor, ...]  # One array with a column for each axis, or a scalar for each.
    axes: tuple[int, ...]
    window: tuple[int, ...]

    @property
    def sizes(self) -> list[int]:
        return [self.node.inputs[0].shape[axis] for axis in self.axes]

    def starts(self, xp: ModuleType, *indices: Value) -> Value:
        return xp.stack(indices) if self.node.op.startswith("dynamic") else indices[0]

    def outside(self, xp: ModuleType, *indices: Value) -> Value:
        """For each index and axis, whether it is out of bounds."""
        starts = self.starts(xp, *indices)
        last = np.minimum(np.subtract(self.sizes, self.window), np.iinfo(starts.dtype).max)
        return (starts < 0) | (starts > last.astype(starts.dtype))

    def elements(self, xp: ModuleType, *indices: Value) -> Value:
        """Which elements of the result come from such an index, or all of them for a write."""
        bad = self.outside(xp, *indices)
        if self.node.op != "gather":
            return bad.any()
        return xp.expand_dims(bad.any(-1), self.node.params["dimension_numbers"].offset_dims)

    def describe(self, flow: Flow, at: Sighting) -> str:
        values = at.values(*self.indices)
        starts, bad = self.starts(np, *values), self.outside(np, *values)
        first = tuple(np.argwhere(bad)[0])
        size, window, index = self.sizes[first[-1]], self.window[first[-1]], int(starts[first])
        index -= size * (index < 0)  # As it was before it wrapped round once.
        rows = bad.any(-1)
        share = f"{rows.sum():,} of {rows.size:,} indices are out of bounds. " * (rows.size > 1)
        what = f"A slice of {window} starts at {index}" if window > 1 else f"An index is {index}"
        array = flow.name(flow.behind(self.node.inputs[0], CAST))
        return f"{share}{what}, but axis {self.axes[first[-1]]} of `{array}` has size {size}."


def accesses(flow: Flow, *ops: str) -> Iterator[Access]:
    for node in flow.forward(*ops):
        operand, params = node.inputs[0], node.params
        if node.op == "gather":
            indices, axes = node.inputs[1:2], params["dimension_numbers"].start_index_map
            window = params["slice_sizes"]
        elif node.op.startswith("dynamic"):
            indices = node.inputs[1 + (node.op == "dynamic_update_slice") :]
            axes, window = range(len(indices)), params.get("slice_sizes") or node.inputs[1].shape
        else:
            numbers = params["dimension_numbers"]
            indices, axes = node.inputs[1:2], numbers.scatter_dims_to_operand_dims
            sizes = (node.inputs[2].shape[axis] for axis in numbers.update_window_dims)
            single = *numbers.inserted_window_dims, *numbers.operand_batching_dims
            window = [1 if axis in single else next(sizes) for axis in range(len(operand.shape))]
        access = Access(node, indices, tuple(axes), tuple(window[axis] for axis in axes))
        given = [t for t in given_indices(flow, access) if flow.is_passed_in(t, node)]
        literal = [flow.number(t) for t in indices]
        if given and axes and 0 not in node.outputs[0].shape and literal.count(0) < len(literal):
            yield access


def given_indices(flow: Flow, access: Access) -> list[Tensor]:
    """The indices as the user gave them: before they were joined, and negative ones wrapped."""
    found, pending = [], list(access.indices)
    while pending:
        tensor = flow.behind(pending.pop())
        if tensor.node.op == "concatenate" and tensor.node.frame == access.node.frame:
            pending += tensor.node.inputs
        elif wrapped := before_wrapping(flow, tensor):
            pending.append(wrapped)
        else:
            found.append(tensor)
    return [t for t in found if flow.number(t) is None] or found


def before_wrapping(flow: Flow, tensor: Tensor) -> Tensor | None:
    """For `where(i < 0, i + n, i)`, which JAX makes of an index, `i`."""
    if tensor.node.op != "select_n" or len(operands := flow.inputs(tensor.node)) != 3:
        return None
    test, kept, moved = (flow.behind(t) for t in operands)
    is_wrap = test.node.op == "lt" and moved.node.op == "add"
    return operands[1] if is_wrap and flow.behind(test.node.inputs[0]) is kept else None


def has_chosen_mode(node: Node) -> bool:
    """Whether the user chose what an index out of bounds gives. `vmap` clips a dynamic slice."""
    mode, fill = node.params.get("mode"), node.params.get("fill_value")
    if mode == Mode.CLIP:
        return not (
            "vmap" in node.transforms and node.params["indices_are_sorted"] | (node.op == "gather")
        )
    if mode != Mode.FILL_OR_DROP or fill is None:
        return False
    result = node.outputs[0]
    if is_integer(result):
        limits = np.iinfo(result.dtype)
        return bool(fill != (limits.min or limits.max))
    return bool(fill == fill) if is_real(result) else not fill


def is_compared(flow: Flow, indices: list[Tensor]) -> bool:
    """Whether the program tests these indices itself, and so knows that some are not valid."""
    roots = [flow.behind(t, MOVES) for t in indices if flow.number(t) is None]
    same = flow.downstream(roots, lambda t: t.node.op in MOVES)
    for node in (n for t in same for n in flow.readers(t) if n.op in COMPARISONS):
        chosen = flow.downstream(node.outputs, lambda t: t.node.op in SAME | {"select_n"})
        wraps = any(before_wrapping(flow, t) for t in chosen if is_integer(t))
        against = [flow.behind(t) for t in flow.inputs(node) if t not in same]
        if not wraps and against and against[0].node.op != "iota" and node.outputs[0] in flow.live:
            return True
    return False


def is_filled_in(flow: Flow, indices: list[Tensor]) -> bool:
    """Whether the program puts one value in place of some indices, as `where(valid, i, n)` does."""

    def fills(node: Node) -> bool:
        chooses = node.op in ("select_n", "pad", "concatenate", "scatter", "dynamic_update_slice")
        operands = node.inputs[node.op == "select_n" :]
        return (
            chooses
            and any(not flow.behind(t).shape for t in operands)
            and not before_wrapping(flow, node.outputs[0])
        )

    found = flow.upstream(
        indices, lambda t: is_integer(t) and (t.node.op in MOVES or not t.node.inputs)
    )
    return any(fills(t.node) for t in found if t.node.outputs)


def is_computed(flow: Flow, indices: list[Tensor]) -> bool:
    arithmetic = "add", "sub", "mul", "div", "iota", "cumsum", "floor", "argmax"
    return any(flow.behind(t, MOVES).node.op in arithmetic for t in indices)


def is_trailing(bad: np.ndarray) -> bool:
    """Whether the marked elements, and only those, end the rows. Padding does."""
    rows = np.atleast_1d(bad).astype(np.int8)
    return bool(rows.size > 1 and (np.diff(rows, axis=-1) >= 0).all())


def writes_in(flow: Flow) -> list[Access]:
    found = accesses(flow, "dynamic_update_slice", *ops_with(Trait.SCATTERS))
    return [a for a in found if not has_chosen_mode(a.node) and not counts_behind(flow, a.node)]


def counts_behind(flow: Flow, node: Node) -> Tensor | None:
    """If this scatter is how `nonzero`, `unique` or `repeat` fill a static size, their counts."""
    if node.op != "scatter-add" or flow.number(node.inputs[2]) != 1:
        return None
    index = flow.behind(node.inputs[1])
    index = flow.behind(before_wrapping(flow, index) or index, SAME | {"max"})
    sums = (n for n in flow.readers(node.outputs[0]) if n.op == "cumsum" and is_forward(n))
    if index.node.op != "cumsum" or not any(sums):
        return None
    counts = flow.behind(index.node.inputs[0], CAST)
    if counts.node.op != "scatter" or not is_integer(counts):
        return counts
    return flow.source(counts.node.inputs[0])  # `repeat` rolls its counts, and clears the first.
