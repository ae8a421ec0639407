"""Positions that see their future, in a model whose triangular mask says that they should not."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ...._compat import Value
from ....graph import INPUT, Node, Tensor
from .._experiment import Experiment, data_behind, is_sharded, later
from .._flow import PRODUCTS, SAME, Flow, is_elementwise, is_real, scope, visible
from .._patterns import Softmax, one_hots
from .._probes import Probe, Sighting
from .._subject import Subject
from .._table import Breach, Results, Skip, rule

_TITLE = "A position sees its future"
_ORDERS = "ge", "gt", "le", "lt"


class _Attention(NamedTuple):
    scores: Tensor  # The product of queries and keys.
    softmax: Softmax
    mask: Tensor
    applied: Node  # Where the mask meets the scores or the weights.
    probe: Probe  # Whether the mask is triangular.

    @property
    def at(self) -> Sighting:
        return self.probe.sightings[0]


@rule("sees-future")
def sees_future(subject: Subject) -> Results:
    """A position's result depends on a later position, although there is a triangular mask."""
    flow = subject.flow
    squares = {s: scores for s in subject.softmaxes if (scores := _scores_of(flow, s))}
    layers = [
        layer for softmax, scores in squares.items() for layer in _masked(flow, scores, softmax)
    ]
    spare = {t: Probe([t], _is_triangular) for t in _unused_masks(flow, list(squares.values()))}
    yield [*(layer.probe for layer in layers), *spare.values()]
    if not (layers := [layer for layer in layers if layer.probe.sightings]):
        for mask in (mask for mask, probe in spare.items() if probe.sightings):
            node = next(s.total for s in squares if s.logits.shape[-1] == mask.shape[-1])
            yield Breach(
                visible(node).outputs[0],
                node,
                _TITLE,
                f"The triangular mask `{flow.name(mask)}` is never applied, so this attention "
                "weighs every position, the later ones too.",
                "Pass the mask to the attention.",
                related=[("The mask is made at", mask.node)],
            )
        return
    first = layers[0]
    if is_sharded(first.applied):
        yield Skip("It does not look inside a `shard_map`.")
        return
    yield from _unshifted_labels(flow, first, Sighting(subject.replay, {}))
    sides = {_blocks_above(np, *layer.at.values(layer.mask)).any() for layer in layers}
    example = _unpadded_example(*first.at.values(first.mask))
    if len(sides) > 1 or example is None:
        return  # Two masks, one for each direction, are meant to see everything.
    for around, at in {scope(first.applied): first.at, None: Sighting(subject.replay, {})}.items():
        if breach := _leak(flow, layers, around, at, example):
            yield breach
            return


def _is_scores(tensor: Tensor, like: Tensor) -> bool:
    return tensor.shape[-2:] == like.shape[-2:] and (
        is_elementwise(tensor) or tensor.node.op in SAME
    )


def _scores_of(flow: Flow, softmax: Softmax) -> Tensor | None:
    """If it is self-attention, its scores."""
    logits, shape = softmax.logits, softmax.logits.shape
    if softmax.logged or len(shape) < 2 or not 3 <= shape[-1] == shape[-2]:
        return None
    before = flow.upstream([logits], lambda t: _is_scores(t, logits))
    return next(
        (t for t in before if t.node.op == "dot_general" and t.shape[-2:] == shape[-2:]), None
    )


def _masked(flow: Flow, scores: Tensor, softmax: Softmax) -> Iterator[_Attention]:
    """One for each square array that is applied to the scores or to the weights."""
    derived = flow.downstream([scores], lambda t: _is_scores(t, scores) and t in flow.live)
    for node in (t.node for t in derived if t.node.op in ("select_n", "add", "sub", "mul")):
        for mask in flow.inputs(node):
            if (
                mask not in derived
                and mask.shape[-2:] == scores.shape[-2:]
                and flow.number(mask) is None
            ):
                small = flow.behind(mask, {"broadcast_in_dim"})
                mask = small if small.shape[-2:] == mask.shape[-2:] else mask
                yield _Attention(scores, softmax, mask, node, Probe([mask], _is_triangular))


def _unused_masks(flow: Flow, scores: Sequence[Tensor]) -> Iterator[Tensor]:
    sizes = {tensor.shape[-2:] for tensor in scores}
    for node in flow.every(INPUT, *_ORDERS):
        mask = node.outputs[0]
        if mask.shape[-2:] in sizes and mask not in flow.live and not mask.is_ref:
            yield mask


def _blocks_above(xp: ModuleType, mask: Value) -> Value:
    """For each matrix, whether one value, not the diagonal's, fills what lies well above that."""
    corner, far = mask[..., :1, -1:], np.triu(np.ones(mask.shape[-2:], bool), 2)
    uniform = ((mask == corner) | ~far).all((-2, -1)) & (mask[..., -2, -1] == mask[..., 0, 1])
    return uniform & (xp.diagonal(mask, 0, -2, -1) != corner[..., 0]).any(-1)


def _is_triangular(xp: ModuleType, mask: Value) -> Value:
    return (_blocks_above(xp, mask) != _blocks_above(xp, xp.swapaxes(mask, -1, -2))).any()


def _unpadded_example(mask: np.ndarray) -> int | None:
    """An example with no padded query. Such a row is masked whole, and so attends to everything."""
    examples = mask.reshape(len(mask) if mask.ndim > 2 else 1, -1, *mask.shape[-2:])
    for number, matrices in enumerate(examples):
        diagonals = (np.diagonal(matrices, offset, 1, 2) for offset in (-1, 0, 1))
        if all((diagonal == diagonal[:, :1]).all() for diagonal in diagonals):
            return number
    return None


def _sequences(flow: Flow, at: Sighting, scores: Tensor) -> Iterator[tuple[Tensor, int]]:
    """The inputs that may be sequences, with their axis of time. One more may be for the labels."""
    size = scores.shape[-1]
    for data in sorted(data_behind(flow, at, scores), key=is_real):
        shape = data.shape[: len(data.shape) - is_real(data)]  # The last axis holds features.
        yield from ((data, axis) for axis, n in enumerate(shape[:2]) if n in (size, size + 1))


def _leak(
    flow: Flow, layers: Sequence[_Attention], around: Node | None, at: Sighting, example: int
) -> Breach | None:
    scores, size = layers[0].scores, layers[0].mask.shape[-1]
    products = [t for t in later(flow, layers[0].softmax.result, around) if t.node.op in PRODUCTS]
    for data, axis in _sequences(flow, at, scores):
        lead = [*data.shape[:axis], size]
        outputs = (t for t in reversed(products) if len(t.shape) > len(lead))
        output = next(
            (t for t in outputs if all(t.shape.count(n) >= lead.count(n) for n in lead)), None
        )
        if not output or (example and not (axis and example < data.shape[0])):
            continue
        experiment = Experiment(at, data, axis, size, example)
        moved = dict(experiment.moved([scores, output]))
        is_weight = is_real(data) and experiment.strays(moved[scores]).any()
        if (
            is_weight
            or not moved[scores].any()
            or not (strays := experiment.strays(moved[output])).any()
        ):
            continue
        needed = flow.upstream([output])
        path = [
            t for t in later(flow, data, around) if t in needed and size in t.shape and is_real(t)
        ]
        leaks = (t for t, found in experiment.moved(path) if experiment.strays(found).any())
        node, cause, repair = _blame(flow, next(leaks, output), layers)
        return Breach(
            visible(node).outputs[0],
            node,
            _TITLE,
            f"Changing only the last position of `{flow.name(data)}` changes {strays.sum():,} "
            f"elements of `{flow.name(output)}` at earlier positions, although attention has a "
            f"triangular mask. {cause}",
            repair,
            choice=at.choice,
            related=[("The mask is applied at", layers[0].applied)],
        )
    return None


def _blame(flow: Flow, first: Tensor, layers: Sequence[_Attention]) -> tuple[Node, str, str]:
    """The line, the cause and the repair, given the first tensor at which the future shows."""
    for layer in layers:
        softmax = layer.softmax
        inside = flow.downstream(
            [layer.scores], lambda t: t.node.op not in PRODUCTS and not t.node.inner
        )
        if not any(t in inside for t in flow.inputs(first.node)):
            continue
        if softmax.axes != (len(softmax.logits.shape) - 1,):
            return softmax.total, "The softmax is along the queries.", "Take it along the keys."
        if (layer.at.values(softmax.result)[0] == 0).any():
            made = flow.upstream([layer.mask], lambda t: len(t.shape) > 1)
            return (
                next((t.node for t in made if t.node.op in _ORDERS), layer.applied),
                "The mask lets later positions through.",
                "A query may see the keys up to its own: `jnp.tril(jnp.ones((n, n), bool))`.",
            )
        return (
            layer.applied,
            "The softmax still counts the masked scores.",
            "Mask before the softmax, with `jnp.where(mask, scores, -jnp.inf)`.",
        )
    return (
        first.node,
        f"The positions first mix in this `{visible(first.node).op}`.",
        "Make this causal too: pad a convolution on the left only, normalise each position by "
        "itself, and give every attention layer the mask.",
    )


def _unshifted_labels(flow: Flow, layer: _Attention, at: Sighting) -> Iterator[Breach]:
    """A loss whose label for each position is the very token that was embedded there."""
    before, after = flow.upstream([layer.scores]), flow.downstream([layer.softmax.result])
    reads = [
        node for node in flow.forward("gather") if is_real(node.outputs[0]) and not scope(node)
    ]
    embedded = [node.inputs[1] for node in reads if node.outputs[0] in before]
    labels = {node: node.inputs[1] for node in reads if flow.source(node.inputs[0]) in after}
    for call, _, _ in one_hots(flow):
        readers = (
            n
            for t in flow.downstream(call.outputs, lambda t: t.node.op in SAME)
            for n in flow.readers(t)
        )
        if not scope(call) and any(n.op == "mul" and n.outputs[0] in after for n in readers):
            labels[call] = call.inputs[0]
    size = layer.mask.shape[-1]
    for node, label in labels.items():
        for token in (
            t for t in embedded if math.prod(t.shape) == math.prod(label.shape) and size in t.shape
        ):
            tokens, targets = (x.reshape(-1, size) for x in at.values(token, label))
            if (tokens == targets).all() and (np.diff(tokens) < 0).any():
                yield Breach(
                    visible(node).outputs[0],
                    node,
                    "A position sees its own label",
                    f"All {tokens.size:,} labels are the tokens that the model is given at the "
                    "same positions. A causal model then only learns to copy its input.",
                    "Shift them by one: `inputs, labels = tokens[:, :-1], tokens[:, 1:]`.",
                )
                return
