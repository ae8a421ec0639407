"""Layers that pass nothing on, or that are given the wrong kind of number."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from ...._compat import Value
from ....graph import Node, Tensor
from .._flow import PRODUCTS, SAME, Flow, is_elementwise, is_real, visible
from .._probes import Probe
from .._subject import Subject
from .._table import Breach, Results, rule

_MOST = 0.9  # Of the units. A healthy layer has up to half of them off, even in a large batch.
_FEWEST_ROWS, _FEWEST_ELEMENTS = 8, 32  # With less, units are off by chance.
_SATURATES_AT = {"tanh": 3.0, "logistic": 6.0}  # Beyond it the slope is under 1% of its largest.


def _hidden(flow: Flow, *ops: str) -> Iterator[tuple[Node, Tensor]]:
    """The activations that lie between two layers, each with its operand."""
    affine = SAME | {"add", "sub", "split", "slice"}
    if "max" in ops:  # Perhaps with a normalisation. Before a tanh, a product is part of `gelu`.
        affine |= {"mul", "div"}
    for node in flow.forward(*ops):
        operands = [t for t in flow.inputs(node) if flow.number(t) is None]
        bounds = [flow.number(t) for t in node.inputs if flow.number(t) is not None]
        if len(operands) != 1 or any(bounds) or not is_real(x := operands[0]):
            continue
        before = flow.upstream([x], lambda t: t.node.op in affine)
        if math.prod(x.shape) < _FEWEST_ELEMENTS or not any(t.node.op in PRODUCTS for t in before):
            continue
        after = flow.downstream(node.outputs, lambda t: t.node.op not in PRODUCTS and bool(t.shape))
        gates_itself = any(
            x in flow.inputs(t.node) and t.node is not node and t.node.op == "mul" for t in after
        )
        if not gates_itself and any(n.op in PRODUCTS for t in after for n in flow.readers(t)):
            yield node, x


def _dead_share(xp: ModuleType, x: Value) -> Value:
    return (x < 0).reshape(-1, x.shape[-1]).all(0).mean()


def _are_dead(xp: ModuleType, x: Value) -> Value:
    few = min(math.prod(x.shape[:-1]), x.shape[-1]) < _FEWEST_ROWS
    return _dead_share(xp, x) >= (1 if few else _MOST)


@rule("dead-units")
def dead_units(subject: Subject) -> Results:
    """A ReLU layer in which nearly every unit is off for every example."""
    flow = subject.flow
    probes = {node: Probe([x], _are_dead) for node, x in _hidden(flow, "max")}
    yield list(probes.values())
    for node, probe in probes.items():
        for at in probe.sightings[:1]:
            (x,) = at.values(*probe.tensors)
            units = x.shape[-1]
            yield Breach(
                visible(node).outputs[0],
                node,
                "A layer's units are dead",
                f"{round(_dead_share(np, x) * units):,} of {units:,} units are off in all "
                f"{x.size // units:,} rows, so they pass on nothing and get no gradient. Their "
                f"inputs average {x.astype(float).mean():.3g}.",
                "Look for a large learning rate, a negative bias or inputs that are not "
                "normalised. `leaky_relu` and `gelu` can recover.",
                choice=at.choice,
            )


def _saturated_share(limit: float, xp: ModuleType, x: Value) -> Value:
    return (xp.abs(x) > limit).mean()


@rule("saturated-units")
def saturated_units(subject: Subject) -> Results:
    """A tanh or sigmoid layer whose inputs are nearly all so large that it is flat."""
    shares = {
        node: (x, functools.partial(_saturated_share, _SATURATES_AT[node.op]))
        for node, x in _hidden(subject.flow, *_SATURATES_AT)
    }
    probes = {
        node: Probe([x], functools.partial(lambda share, xp, x: share(xp, x) >= _MOST, share))
        for node, (x, share) in shares.items()
    }
    yield list(probes.values())
    for node, probe in probes.items():
        for at in probe.sightings[:1]:
            (x,) = at.values(*probe.tensors)
            yield Breach(
                visible(node).outputs[0],
                node,
                "A layer's units are saturated",
                f"{shares[node][1](np, x):.0%} of the inputs of `{visible(node).op}` lie beyond "
                f"±{_SATURATES_AT[node.op]:g}, where it is flat and passes on almost no gradient. "
                f"Their median size is {np.median(np.abs(x.astype(float))):.3g}.",
                "Normalise the inputs, and scale the weights by 1 / sqrt(fan_in).",
                choice=at.choice,
            )


@rule("probabilities-as-logits")
def probabilities_as_logits(subject: Subject) -> Results:
    """A softmax or a sigmoid whose result is given to a loss that takes logits."""
    flow = subject.flow
    squashed = {s.result: "softmax" for s in subject.softmaxes if not s.logged}
    squashed |= {node.outputs[0]: "sigmoid" for node in flow.forward("logistic")}
    for logits, loss in _logit_losses(subject):
        made = flow.behind(logits, SAME | {"slice"})
        if kind := squashed.get(made):
            yield Breach(
                visible(made.node).outputs[0],
                made.node,
                f"A {kind} is given to a loss that takes logits",
                f"`{flow.name(visible(made.node).outputs[0])}` already holds probabilities, and "
                "the loss turns them into probabilities again. As logits they lie between 0 and 1, "
                "so no class can be more than 2.72 times as likely as another, and the loss stays "
                "high.",
                f"Give the loss the logits, and apply the {kind} only to report predictions.",
                related=[("The loss is at", loss)],
            )


def _logit_losses(subject: Subject) -> Iterator[tuple[Tensor, Node]]:
    """The logits of each logarithm of a softmax or of a sigmoid, and that logarithm."""
    flow = subject.flow
    squashes = [(s.logits, s.result) for s in subject.softmaxes if not s.logged]
    squashes += [(node.inputs[0], node.outputs[0]) for node in flow.forward("logistic")]
    yield from ((s.logits, s.result.node) for s in subject.softmaxes if s.logged)
    guards = SAME | {"add", "max", "min", "clamp", "gather"}
    for logits, result in squashes:
        guarded = flow.downstream(
            [result], lambda t: t.node.op in guards and _has_one_array(flow, t)
        )
        logs = (n for t in guarded for n in flow.readers(t) if n.op == "log")
        yield from ((logits, node) for node in logs)
    for node in flow.forward("log1p"):  # `softplus(x)` is `max(x, 0) + log1p(exp(-abs(x)))`.
        if (power := flow.source(node.inputs[0]).node).op == "exp":
            x = flow.source(power.inputs[0])
            while x.node.op in ("neg", "abs") or (
                x.node.op == "sub" and flow.number(x.node.inputs[1]) == 0
            ):
                x = flow.behind(x.node.inputs[0])
            yield x, node


def _has_one_array(flow: Flow, tensor: Tensor) -> bool:
    arrays = sum(flow.number(t) is None for t in tensor.node.inputs)
    return arrays == 1 or not is_elementwise(tensor)
