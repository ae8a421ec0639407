"""Results that depend on another example of the batch.

Much code mixes rows on purpose, so only three operations are suspected. An `Experiment` then shows
whether the examples were apart before one, and are not in the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....graph import INPUT, PARAMETER, Node, Tensor
from .._experiment import Experiment, data_behind, is_sharded, later
from .._flow import (
    PRODUCTS,
    SAME,
    Flow,
    is_at_users_line,
    is_elementwise,
    is_integer,
    is_real,
    is_users,
    scope,
    visible,
)
from .._patterns import Softmax
from .._probes import Probe, Sighting
from .._subject import Subject
from .._table import Breach, Results, Skip, rule


class _Mixer(NamedTuple):
    """An operation that would mix the examples, if there are `size` of them in `operand`."""

    node: Node
    operand: Tensor
    size: int
    repair: str
    axis: int = 0  # Of the result, where the examples are said to be.


@rule("examples-mix")
def examples_mix(subject: Subject) -> Results:
    """One example's result depends on another's, through a reshape, a softmax or a statistic."""
    flow = subject.flow
    found = [*_regroupings(flow), *_softmaxes(subject), *_whole_statistics(flow)]
    if any(is_sharded(mixer.node) for mixer in found):
        yield Skip("It does not look inside a `shard_map`.")
    first = {m.node.stack: m for m in reversed(found) if not is_sharded(m.node)}
    probes = {mixer: Probe([mixer.operand]) for mixer in reversed(first.values())}
    yield list(probes.values())
    for mixer, probe in probes.items():
        if probe.sightings and (breach := _try(flow, mixer, probe.sightings[0])):
            yield breach


def _try(flow: Flow, mixer: _Mixer, at: Sighting) -> Breach | None:
    node, operand, size, repair, axis = mixer
    after = later(flow, node.outputs[0], scope(node))
    rows = next((t for t in reversed(after) if t.shape[:1] == (size,) and is_real(t)), None)
    for data in data_behind(flow, at, operand):
        if not rows or data.shape[:1] != (size,) or not _is_batch(flow, data, rows, node):
            continue
        experiment = Experiment(at, data, 0, size)
        moved = dict(experiment.moved([operand, node.outputs[0], rows]))
        before, others = moved[operand], moved[rows][:-1].reshape(size - 1, -1).any(1)
        if node.op == "reshape":  # A change to the last axis alone comes from a weight.
            spread = np.moveaxis(moved[node.outputs[0]], axis, 0)[:-1].any()
            crosses = spread and not experiment.strays(before, -1).any()
        else:
            crosses = not before[:-1].any()
        if before.any() and crosses and others.any():
            return Breach(
                visible(node).outputs[0],
                node,
                "One example's result depends on another's",
                f"Changing only the last example of `{flow.name(data)}` changes "
                f"`{flow.name(rows)}` for {others.sum():,} of the other {size - 1:,}. They are "
                f"apart until this `{visible(node).op}` of {operand.type}.",
                repair,
                choice=at.choice,
            )
    return None


def _is_batch(flow: Flow, data: Tensor, result: Tensor, suspect: Node) -> bool:
    """Whether the leading axis holds examples. In `w @ x`, that of `w` looks just the same."""
    path = flow.downstream([data], flow.upstream([result]).__contains__)
    products = [t.node for t in path if t.node.op in PRODUCTS]
    if not products or any(t.node.op == "stop_gradient" and is_users(t.node) for t in path):
        return False
    if suspect.op == "reshape" or is_integer(data) or len(products) > 1 or flow.losses:
        return True
    biases = (t for made in path if made.node.op == "add" for t in made.node.inputs)
    return any(len(t.shape) > 1 and t.shape[0] == 1 < t.shape[-1] for t in biases)


def _regroupings(flow: Flow) -> Iterator[_Mixer]:
    """Reshapes that seem to move the examples to the leading axis, or away from it."""
    given = (node.outputs[0] for node in flow.every(INPUT, PARAMETER))
    sizes = {t.shape[0] for t in given if t.shape and not t.cotangent}
    repair = "`reshape` keeps the order of the elements. Use `transpose` to move an axis."
    for node in filter(is_users, flow.forward("reshape")):
        before, after = node.inputs[0].shape, node.outputs[0].shape
        if len(before) > 1 and len(after) > 1 and after[0] in sizes and 1 < after[0] != before[0]:
            yield _Mixer(node, node.inputs[0], after[0], repair)
        elif len(before) > 1 and before[0] in sizes and before[0] in after[1:]:
            axis = after.index(before[0], 1)
            if math.prod(after[:axis]) > 1 and after[0] % before[0]:
                yield _Mixer(node, node.inputs[0], before[0], repair, axis)


def _softmaxes(subject: Subject) -> Iterator[_Mixer]:
    """Softmaxes along the leading axis. That of a contrastive loss is square."""
    flow = subject.flow
    repair = "Take the softmax along the classes, which is usually `axis=-1`."
    for softmax in (s for s in subject.softmaxes if s.axes == (0,)):
        logits, (size, *rest) = softmax.logits, softmax.logits.shape
        has_classes = size > 1 and size not in rest and math.prod(rest) > 1
        if has_classes and flow.is_passed_in(logits, softmax.total) and not _pools(flow, softmax):
            yield _Mixer(softmax.total, logits, size, repair)


def _pools(flow: Flow, softmax: Softmax) -> bool:
    """Whether a softmax weighs the rows in order to sum them, as attention does."""
    weighted = flow.downstream([softmax.result], lambda t: is_elementwise(t) or t.node.op in SAME)
    for node in (n for t in weighted for n in flow.readers(t) if n is not softmax.total):
        sums_rows = node.op == "reduce_sum" and tuple(node.params["axes"]) == (0,)
        if node.op in PRODUCTS or (sums_rows and node.inputs[0].shape == softmax.logits.shape):
            return True
    return False


def _whole_statistics(flow: Flow) -> Iterator[_Mixer]:
    """Sums over examples and features at once. Batch normalisation keeps the features apart."""
    repair = "Give the statistic an axis: `axis=-1, keepdims=True`."
    for node in filter(is_at_users_line, flow.forward("reduce_sum")):
        x, axes = flow.source(node.inputs[0]), set(node.params["axes"])
        if len(x.shape) > 1 and {0, len(x.shape) - 1} <= axes and _normalises(flow, node, x):
            yield _Mixer(node, x, x.shape[0], repair)


def _normalises(flow: Flow, total: Node, x: Tensor) -> bool:
    """Whether a statistic of a layer's output is applied to that output."""
    before = flow.same_shape_behind(x)
    if 1 in (x.shape[0], x.shape[-1]) or not any(t.node.op in PRODUCTS for t in before):
        return False
    statistics = flow.downstream(total.outputs, lambda t: math.prod(t.shape) < math.prod(x.shape))
    readers = (n for t in statistics for n in flow.readers(t) if n.op in ("sub", "div", "mul"))
    return any(tensor in before for node in readers for tensor in flow.inputs(node))
