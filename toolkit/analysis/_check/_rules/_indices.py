"""Indices outside their array, which JAX clamps, fills, wraps or drops without a word."""

from __future__ import annotations

import functools

import numpy as np

from ....graph import Node, Tensor
from .._accesses import (
    Access,
    Mode,
    accesses,
    counts_behind,
    given_indices,
    has_chosen_mode,
    is_compared,
    is_computed,
    is_filled_in,
    is_trailing,
    writes_in,
)
from .._flow import SAME, Flow, is_at_users_line, visible
from .._probes import Probe, Sighting
from .._subject import Subject
from .._table import Breach, Results, rule


@rule("read-out-of-bounds")
def read_out_of_bounds(subject: Subject) -> Results:
    """A read whose index was clamped, or that gave a fill value, and reaches a result."""
    flow = subject.flow
    reads = [a for a in accesses(flow, "gather", "dynamic_slice") if not has_chosen_mode(a.node)]
    probes = [Probe(read.indices, read.outside, thorough=True) for read in reads]
    yield probes
    for read, probe in zip(reads, probes):
        node = read.node
        if probe.sightings and (
            consequence := subject.matters(node.outputs[0], read.indices, read.elements)
        ):
            at, filled = probe.sightings[0], node.params.get("mode") == Mode.FILL_OR_DROP
            outcome = (
                f"gave {node.params['fill_value']}" if filled else "read the nearest valid place"
            )
            yield Breach(
                visible(node).outputs[0],
                node,
                "A read is out of bounds",
                f"{read.describe(flow, at)} JAX {outcome} instead. {consequence}",
                "Make the array large enough, or correct the indices. If they are padding, mask "
                'what they read, or use `x.at[i].get(mode="fill", fill_value=0)`.',
                certain=True,
                choice=at.choice,
            )


@rule("write-out-of-bounds")
def write_out_of_bounds(subject: Subject) -> Results:
    """A write that was dropped, or moved back to fit, and is not padding."""
    flow = subject.flow
    writes = writes_in(flow)
    probes = [Probe(write.indices, write.outside, thorough=True) for write in writes]
    yield probes
    for write, probe in zip(writes, probes):
        node = write.node
        moved = node.op == "dynamic_update_slice" or node.params["mode"] == Mode.CLIP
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


def _is_padding(flow: Flow, write: Access, at: Sighting) -> bool:
    """A graph does not say whether `mode="drop"` was typed, since it is the default."""
    node, given = write.node, given_indices(flow, write)
    if is_filled_in(flow, given) or is_compared(flow, given):
        return True
    indices, updates = at.values(*node.inputs[1:3])
    outside = write.outside(np, indices)
    rows = outside.any(-1)
    lost = np.expand_dims(rows, node.params["dimension_numbers"].update_window_dims)
    if node.op == "scatter-add" and not (lost & (updates != 0)).any():
        return True
    sentinels = np.unique(indices[outside])
    if len(sentinels) > 1 or rows.all() or is_computed(flow, given):
        return False
    # One value marks them all. It is an index that is off by one if valid ones lead up to it.
    return is_trailing(rows) or not (indices[~outside] == sentinels[0] - 1).any()


@rule("cut-short")
def cut_short(subject: Subject) -> Results:
    """A static `size=` with too little room for what `nonzero`, `unique` or `repeat` found."""
    flow = subject.flow
    found = [
        (node, counts, node.outputs[0].shape[-1])
        for node in flow.forward("scatter-add")
        if (counts := counts_behind(flow, node)) and is_at_users_line(node)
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
