"""Indices outside their array, which JAX clamps, fills, wraps or drops without a word."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from types import ModuleType

import numpy as np
from jax import lax

from ...._compat import Value
from ...._display import counted
from ....graph import CONSTANT, Node, Tensor, Trait, apply_node, ops_with
from .._flow import (
    COMPARISONS,
    SAME,
    Flow,
    is_at_users_line,
    is_forward,
    is_integer,
    is_real,
    scope,
    visible,
)
from .._patterns import one_hots
from .._probes import Probe, Sighting
from .._subject import Subject
from .._table import Breach, Results, rule

_MOVES = SAME | {"slice", "concatenate"}
_MODE = lax.GatherScatterMode


@dataclasses.dataclass(frozen=True, eq=False)
class _Access:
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
        array = flow.name(flow.behind(self.node.inputs[0], ("convert_element_type",)))
        return f"{share}{what}, but axis {self.axes[first[-1]]} of `{array}` has size {size}."


def _accesses(flow: Flow, *ops: str) -> Iterator[_Access]:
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
        access = _Access(node, indices, tuple(axes), tuple(window[axis] for axis in axes))
        given = [t for t in _given(flow, access) if flow.is_passed_in(t, node)]
        literal = [flow.number(t) for t in indices]
        if given and axes and 0 not in node.outputs[0].shape and literal.count(0) < len(literal):
            yield access


def _given(flow: Flow, access: _Access) -> list[Tensor]:
    """The indices as the user gave them: before they were joined, and negative ones wrapped."""
    found, pending = [], list(access.indices)
    while pending:
        tensor = flow.behind(pending.pop())
        if tensor.node.op == "concatenate" and tensor.node.frame == access.node.frame:
            pending += tensor.node.inputs
        elif wrapped := _wrapped(flow, tensor):
            pending.append(wrapped)
        else:
            found.append(tensor)
    return [t for t in found if flow.number(t) is None] or found


def _wrapped(flow: Flow, tensor: Tensor) -> Tensor | None:
    """For `where(i < 0, i + n, i)`, which JAX makes of an index, `i`."""
    if tensor.node.op != "select_n" or len(operands := flow.inputs(tensor.node)) != 3:
        return None
    test, kept, moved = (flow.behind(t) for t in operands)
    is_wrap = test.node.op == "lt" and moved.node.op == "add"
    return operands[1] if is_wrap and flow.behind(test.node.inputs[0]) is kept else None


def _was_asked_for(node: Node) -> bool:
    """Whether the user chose what an index out of bounds gives. `vmap` clips a dynamic slice."""
    mode, fill = node.params.get("mode"), node.params.get("fill_value")
    if mode == _MODE.CLIP:
        return not (
            "vmap" in node.transforms and node.params["indices_are_sorted"] | (node.op == "gather")
        )
    if mode != _MODE.FILL_OR_DROP or fill is None:
        return False
    result = node.outputs[0]
    if is_integer(result):
        limits = np.iinfo(result.dtype)
        return bool(fill != (limits.min or limits.max))
    return bool(fill == fill) if is_real(result) else not fill


def _is_compared(flow: Flow, indices: list[Tensor]) -> bool:
    """Whether the program tests these indices itself, and so knows that some are not valid."""
    roots = [flow.behind(t, _MOVES) for t in indices if flow.number(t) is None]
    same = flow.downstream(roots, lambda t: t.node.op in _MOVES)
    for node in (n for t in same for n in flow.readers(t) if n.op in COMPARISONS):
        chosen = flow.downstream(node.outputs, lambda t: t.node.op in SAME | {"select_n"})
        wraps = any(_wrapped(flow, t) for t in chosen if is_integer(t))
        against = [flow.behind(t) for t in flow.inputs(node) if t not in same]
        if not wraps and against and against[0].node.op != "iota" and node.outputs[0] in flow.live:
            return True
    return False


def _is_filled_in(flow: Flow, indices: list[Tensor]) -> bool:
    """Whether the program puts one value in place of some indices, as `where(valid, i, n)` does."""

    def fills(node: Node) -> bool:
        chooses = node.op in ("select_n", "pad", "concatenate", "scatter", "dynamic_update_slice")
        operands = node.inputs[node.op == "select_n" :]
        return (
            chooses
            and any(not flow.behind(t).shape for t in operands)
            and not _wrapped(flow, node.outputs[0])
        )

    found = flow.upstream(
        indices, lambda t: is_integer(t) and (t.node.op in _MOVES or not t.node.inputs)
    )
    return any(fills(t.node) for t in found if t.node.outputs)


def _is_computed(flow: Flow, indices: list[Tensor]) -> bool:
    arithmetic = "add", "sub", "mul", "div", "iota", "cumsum", "floor", "argmax"
    return any(flow.behind(t, _MOVES).node.op in arithmetic for t in indices)


def _is_trailing(bad: np.ndarray) -> bool:
    """Whether the marked elements, and only those, end the rows. Padding does."""
    rows = np.atleast_1d(bad).astype(np.int8)
    return bool(rows.size > 1 and (np.diff(rows, axis=-1) >= 0).all())


@rule("read-out-of-bounds")
def read_out_of_bounds(subject: Subject) -> Results:
    """A read whose index was clamped, or that gave a fill value, and reaches a result."""
    flow = subject.flow
    reads = [a for a in _accesses(flow, "gather", "dynamic_slice") if not _was_asked_for(a.node)]
    probes = [Probe(read.indices, read.outside, thorough=True) for read in reads]
    yield probes
    for read, probe in zip(reads, probes):
        node = read.node
        if probe.sightings and subject.matters(node.outputs[0], read.indices, read.elements):
            at, filled = probe.sightings[0], node.params.get("mode") == _MODE.FILL_OR_DROP
            outcome = (
                f"gave {node.params['fill_value']}" if filled else "read the nearest valid place"
            )
            yield Breach(
                visible(node).outputs[0],
                node,
                "A read is out of bounds",
                f"{read.describe(flow, at)} JAX {outcome} instead, and the results depend on that.",
                "Make the array large enough, or correct the indices. If they are padding, mask "
                'what they read, or use `x.at[i].get(mode="fill", fill_value=0)`.',
                certain=True,
                choice=at.choice,
            )


def _writes(flow: Flow) -> list[_Access]:
    found = _accesses(flow, "dynamic_update_slice", *ops_with(Trait.SCATTERS))
    return [a for a in found if not _was_asked_for(a.node) and not _counted(flow, a.node)]


@rule("write-out-of-bounds")
def write_out_of_bounds(subject: Subject) -> Results:
    """A write that was dropped, or moved back to fit, and is not padding."""
    flow = subject.flow
    writes = _writes(flow)
    probes = [Probe(write.indices, write.outside, thorough=True) for write in writes]
    yield probes
    for write, probe in zip(writes, probes):
        node = write.node
        moved = node.op == "dynamic_update_slice" or node.params["mode"] == _MODE.CLIP
        seen = (at for at in probe.sightings if moved or not _is_padding(flow, write, at))
        if (at := next(seen, None)) and subject.matters(
            node.outputs[0], write.indices, write.elements
        ):
            outcome = (
                "moved the write back to fit, over other elements" if moved else "dropped the write"
            )
            yield Breach(
                visible(node).outputs[0],
                node,
                "A write is out of bounds",
                f"{write.describe(flow, at)} JAX {outcome}.",
                "Make the array large enough, or correct the indices. To drop some on purpose, say "
                "which: `x.at[jnp.where(valid, i, len(x))]`.",
                certain=moved,
                choice=at.choice,
            )


def _is_padding(flow: Flow, write: _Access, at: Sighting) -> bool:
    """A graph does not say whether `mode="drop"` was typed, since it is the default."""
    node, given = write.node, _given(flow, write)
    if _is_filled_in(flow, given) or _is_compared(flow, given):
        return True
    indices, updates = at.values(*node.inputs[1:3])
    outside = write.outside(np, indices)
    rows = outside.any(-1)
    lost = np.expand_dims(rows, node.params["dimension_numbers"].update_window_dims)
    if node.op == "scatter-add" and not (lost & (updates != 0)).any():
        return True
    sentinels = np.unique(indices[outside])
    if len(sentinels) > 1 or rows.all() or _is_computed(flow, given):
        return False
    # One value marks them all. It is an index that is off by one if valid ones lead up to it.
    return _is_trailing(rows) or not (indices[~outside] == sentinels[0] - 1).any()


@rule("negative-index")
def negative_index(subject: Subject) -> Results:
    """A negative index that marks padding or an ignored label, but wraps round to the end."""
    yield from _negative_writes(subject.flow)
    yield from _negative_labels(subject)


def _negative_labels(subject: Subject) -> Results:
    """A cross-entropy that picks a class by a label such as PyTorch's -100."""
    flow = subject.flow
    logged = [t for s in subject.softmaxes if s.logged for t in (s.logits, s.result)]
    scores = flow.downstream(logged, lambda t: t.node.op in SAME | {"sub", "neg"})
    probes = {
        (read.node, labels): Probe([labels], lambda _, labels: labels < 0)
        for read in _accesses(flow, "gather")
        if flow.source(read.node.inputs[0]) in scores
        for labels in _given(flow, read)
        if math.prod(labels.shape) == math.prod(read.node.outputs[0].shape) > 1
        and scope(labels.node) is scope(read.node)
        and _is_wrapped_for(flow, read, labels)
        and not _is_computed(flow, [labels])
    }
    yield list(probes.values())
    for (node, labels), probe in probes.items():
        picked = node.outputs[0]
        is_wrapped = functools.partial(lambda shape, _, x: (x < 0).reshape(shape), picked.shape)
        if probe.sightings and subject.matters(picked, [labels], is_wrapped):
            (values,) = probe.sightings[0].values(labels)
            yield Breach(
                visible(node).outputs[0],
                node,
                "A negative label is not ignored",
                f"{(values < 0).sum():,} of {values.size:,} labels are negative, such as "
                f"{values.min()}. A negative index counts from the end, so each picks a real "
                "class, and the results depend on that.",
                "Mask those losses: `jnp.where(labels >= 0, losses, 0)`.",
                choice=probe.sightings[0].choice,
            )


def _negative_writes(flow: Flow) -> Results:
    found = [
        (write, index)
        for write in _writes(flow)
        if write.node.params.get("mode") == _MODE.FILL_OR_DROP
        for index in _given(flow, write)
        if is_integer(index) and flow.number(index) is None and _is_wrapped_for(flow, write, index)
    ]
    probes = [Probe([index], lambda _, index: index < 0, thorough=True) for _, index in found]
    yield probes
    for (write, index), probe in zip(found, probes):
        for at in probe.sightings:
            (values,) = at.values(index)
            negative = values < 0
            listed = values.size > 2 and not negative.all() and not _is_computed(flow, [index])
            is_marker = _is_filled_in(flow, [index]) or (
                listed
                and (negative.sum() > 1 or (_is_trailing(negative) and index.node.op != CONSTANT))
            )
            marker = int(values[negative][0])
            if not is_marker or (values[negative] != marker).any() or -marker > max(write.sizes):
                continue
            if _changes_anything(write, negative, at):
                yield Breach(
                    visible(write.node).outputs[0],
                    write.node,
                    "A negative index wraps round, and is not dropped",
                    f"`{flow.name(index)}` is {marker} in {counted(int(negative.sum()), 'place')}, "
                    "as padding would be. A negative index counts from the end, even under "
                    '`mode="drop"`, so real data is written over.',
                    "Pad with an index past the end, or pass `wrap_negative_indices=False` with "
                    '`mode="drop"`.',
                    choice=at.choice,
                )
                break


def _is_wrapped_for(flow: Flow, write: _Access, index: Tensor) -> bool:
    steps = flow.upstream(write.indices, lambda t: t.node.op in _MOVES)
    return any((raw := _wrapped(flow, t)) and flow.behind(raw) is index for t in steps)


def _changes_anything(write: _Access, negative: np.ndarray, at: Sighting) -> bool:
    """Whether the result would be another, had the writes at negative indices been dropped."""
    node = write.node
    operand, indices, updates, result = at.values(*node.inputs, *node.outputs)
    if negative.size != indices[..., 0].size:
        return False
    dropped = np.where(negative.reshape(*indices.shape[:-1], 1), -1, indices).astype(indices.dtype)
    without = np.asarray(apply_node(node, [operand, dropped, updates])[0])
    return not np.array_equal(without, result, equal_nan=is_real(node.outputs[0]))


@rule("label-out-of-range")
def label_out_of_range(subject: Subject) -> Results:
    """A label that `one_hot` has no class for, so that its row is all zeros."""
    flow = subject.flow
    calls = [
        (node, classes, test)
        for node, classes, test in one_hots(flow)
        if flow.is_passed_in(node.inputs[0], test) and not _is_compared(flow, [node.inputs[0]])
    ]
    probes = [
        Probe(node.inputs[:1], functools.partial(_lacks_class, classes), thorough=True)
        for node, classes, _ in calls
    ]
    yield probes
    for (node, classes, test), probe in zip(calls, probes):
        given = node.inputs[0]
        if not probe.sightings or _is_filled_in(flow, [given]) or _is_place_in_line(flow, given):
            continue
        at = probe.sightings[0]
        (labels,) = at.values(node.inputs[0])
        bad = _lacks_class(classes, np, labels)
        is_marker = (
            len(np.unique(labels[bad])) == 1 and labels[bad][0] > 2 * classes and not bad.all()
        )
        if not is_marker and subject.matters(test.outputs[0], test.inputs, _is_empty_row):
            yield Breach(
                visible(node).outputs[0],
                node,
                "A label is outside one_hot",
                f"{bad.sum():,} of {bad.size:,} labels, such as {labels[bad][0]}, are not among "
                f"the {classes} classes, 0 to {classes - 1}. Each gives a row of zeros.",
                "Count the classes again, and number the labels from 0.",
                choice=at.choice,
            )


def _is_place_in_line(flow: Flow, labels: Tensor) -> bool:
    """Whether it is a running count. That is how experts drop the tokens over their capacity."""
    steps = _MOVES | {"add", "sub", "mul", "reduce_sum", "reduce_max"}
    found = flow.upstream([labels], lambda t: t.node.op in steps)
    return any(t.node.op == "cumsum" for t in found)


def _lacks_class(classes: int, xp: ModuleType, labels: Value) -> Value:
    """A negative label is the usual way to leave an example out, unless all are -1 or 1."""
    wide = labels.astype(np.float32)
    signs = (classes == 2) & (xp.abs(wide) == 1).all() & (wide > 0).any()
    return (wide >= classes) | (signs & (wide < 0))


def _is_empty_row(xp: ModuleType, labels: Value, classes: Value) -> Value:
    return (labels > classes.max()) | (labels < 0)


def _counted(flow: Flow, node: Node) -> Tensor | None:
    """If this scatter is how `nonzero`, `unique` or `repeat` fill a static size, their counts."""
    if node.op != "scatter-add" or flow.number(node.inputs[2]) != 1:
        return None
    index = flow.behind(node.inputs[1])
    index = flow.behind(_wrapped(flow, index) or index, SAME | {"max"})
    sums = (n for n in flow.readers(node.outputs[0]) if n.op == "cumsum" and is_forward(n))
    if index.node.op != "cumsum" or not any(sums):
        return None
    counts = flow.behind(index.node.inputs[0], ("convert_element_type",))
    if counts.node.op != "scatter" or not is_integer(counts):
        return counts
    return flow.source(counts.node.inputs[0])  # `repeat` rolls its counts, and clears the first.


@rule("cut-short")
def cut_short(subject: Subject) -> Results:
    """A static `size=` with too little room for what `nonzero`, `unique` or `repeat` found."""
    flow = subject.flow
    found = [
        (node, counts, node.outputs[0].shape[-1])
        for node in flow.forward("scatter-add")
        if (counts := _counted(flow, node)) and is_at_users_line(node)
    ]
    # A size of 1 asks for the first match. A program that counts the matches knows of the rest.
    found = [(n, c, size) for n, c, size in found if size > 1 and not _is_totalled(flow, c, n)]
    tests = (functools.partial(lambda size, _, x: x.sum(-1) > size, size) for *_, size in found)
    probes = [Probe([counts], test, thorough=True) for (_, counts, _), test in zip(found, tests)]
    yield probes
    for (node, counts, size), probe in zip(found, probes):
        for at in probe.sightings[:1]:
            most = at.values(counts)[0].sum(-1).max()
            yield Breach(
                visible(node).outputs[0],
                node,
                "A result is cut short by its static size",
                f"There are {most:,} elements to give, and room for {size:,}. The rest are lost.",
                "Make the size an upper bound, and mask what is filled in.",
                choice=at.choice,
            )


def _is_totalled(flow: Flow, counts: Tensor, scatter: Node) -> bool:
    same = flow.downstream([flow.behind(counts)], lambda t: t.node.op in SAME)
    sums = (n for t in same for n in flow.readers(t) if n.op == "reduce_sum")
    return any(
        n.outputs[0] in flow.live and (n.frame != scatter.frame or n.outputs[0] in flow.results)
        for n in sums
    )
