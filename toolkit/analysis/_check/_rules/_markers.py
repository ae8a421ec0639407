"""Labels and indices that stand for "none", such as -1 or -100, but that JAX takes as they are."""

from __future__ import annotations

import functools
import math
from types import ModuleType

import numpy as np

from ...._compat import Value
from ...._display import counted
from ....graph import CONSTANT, Tensor, apply_node
from .._accesses import (
    MOVES,
    Access,
    Mode,
    accesses,
    before_wrapping,
    given_indices,
    is_compared,
    is_computed,
    is_filled_in,
    is_trailing,
    writes_in,
)
from .._flow import SAME, Flow, is_integer, is_real, scope, visible
from .._patterns import one_hots
from .._probes import Probe, Sighting
from .._subject import Subject
from .._table import Breach, Results, rule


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
        for read in accesses(flow, "gather")
        if flow.source(read.node.inputs[0]) in scores
        for labels in given_indices(flow, read)
        if math.prod(labels.shape) == math.prod(read.node.outputs[0].shape) > 1
        and scope(labels.node) is scope(read.node)
        and _is_wrapped_for(flow, read, labels)
        and not is_computed(flow, [labels])
    }
    yield list(probes.values())
    for (node, labels), probe in probes.items():
        picked = node.outputs[0]
        is_wrapped = functools.partial(lambda shape, _, x: (x < 0).reshape(shape), picked.shape)
        if probe.sightings and (consequence := subject.matters(picked, [labels], is_wrapped)):
            (values,) = probe.sightings[0].values(labels)
            yield Breach(
                visible(node).outputs[0],
                node,
                "A negative label is not ignored",
                f"{(values < 0).sum():,} of {values.size:,} labels are negative, such as "
                f"{values.min()}. A negative index counts from the end, so each picks a real "
                f"class. {consequence}",
                "Mask those losses: `jnp.where(labels >= 0, losses, 0)`.",
                choice=probe.sightings[0].choice,
            )


def _negative_writes(flow: Flow) -> Results:
    found = [
        (write, index)
        for write in writes_in(flow)
        if write.node.params.get("mode") == Mode.FILL_OR_DROP
        for index in given_indices(flow, write)
        if is_integer(index) and flow.number(index) is None and _is_wrapped_for(flow, write, index)
    ]
    probes = [Probe([index], lambda _, index: index < 0, thorough=True) for _, index in found]
    yield probes
    for (write, index), probe in zip(found, probes):
        for at in probe.sightings:
            (values,) = at.values(index)
            negative = values < 0
            listed = values.size > 2 and not negative.all() and not is_computed(flow, [index])
            is_marker = is_filled_in(flow, [index]) or (
                listed
                and (negative.sum() > 1 or (is_trailing(negative) and index.node.op != CONSTANT))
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


def _is_wrapped_for(flow: Flow, write: Access, index: Tensor) -> bool:
    steps = flow.upstream(write.indices, lambda t: t.node.op in MOVES)
    return any((raw := before_wrapping(flow, t)) and flow.behind(raw) is index for t in steps)


def _changes_anything(write: Access, negative: np.ndarray, at: Sighting) -> bool:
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
        if flow.is_passed_in(node.inputs[0], test) and not is_compared(flow, [node.inputs[0]])
    ]
    probes = [
        Probe(node.inputs[:1], functools.partial(_lacks_class, classes), thorough=True)
        for node, classes, _ in calls
    ]
    yield probes
    for (node, classes, test), probe in zip(calls, probes):
        given = node.inputs[0]
        if not probe.sightings or is_filled_in(flow, [given]) or _is_place_in_line(flow, given):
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
    steps = MOVES | {"add", "sub", "mul", "reduce_sum", "reduce_max"}
    found = flow.upstream([labels], lambda t: t.node.op in steps)
    return any(t.node.op == "cumsum" for t in found)


def _lacks_class(classes: int, xp: ModuleType, labels: Value) -> Value:
    """A negative label is the usual way to leave an example out, unless all are -1 or 1."""
    wide = labels.astype(np.float32)
    signs = (classes == 2) & (xp.abs(wide) == 1).all() & (wide > 0).any()
    return (wide >= classes) | (signs & (wide < 0))


def _is_empty_row(xp: ModuleType, labels: Value, classes: Value) -> Value:
    return (labels > classes.max()) | (labels < 0)
