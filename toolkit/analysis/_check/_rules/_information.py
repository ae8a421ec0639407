"""Results that depend on what they must not see: another example, or the future.

Both rules change one example or one position of an input, run the forward pass again, and look at
which results moved.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from types import ModuleType

import jax.numpy as jnp
import numpy as np

from ...._compat import Value
from ...._values import to_numpy
from ....graph import Node, Shards, Tensor
from ....replay import Memory, Replay, available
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
from .._probes import Probe, Sighting, stream
from .._subject import Subject
from .._table import Breach, Results, Skip, rule


class _Experiment:
    """Two runs of a body, between which the last entries along one axis of one input differ."""

    def __init__(self, at: Sighting, data: Tensor, axis: int, size: int, example: int = 0) -> None:
        parameters = list(at.run.pure.parameters)
        arguments = at.run.fetch(parameters)
        position = parameters.index(data)
        old = to_numpy(available(data.name, arguments[position]))
        part = (example,) * (axis > 0) + (slice(None),) * (axis - 1) + (slice(size - 1, None),)
        # Values from elsewhere in the array are valid ones, even as indices.
        others = (np.roll(old, shift, axis)[part] for shift in range(1, size))
        new = old.copy()
        new[part] = next((x for x in others if (x != old[part]).any()), old[part] + is_real(data))
        changed = [*arguments[:position], jnp.asarray(new), *arguments[position + 1 :]]
        budget = at.run.memory.room
        self._runs = [
            Replay(at.run.body, given, Memory(budget // 2)) for given in (arguments, changed)
        ]
        self._size = size

    def moved(self, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Each tensor, with the elements that differ by more than rounding."""
        for (tensor, a), (_, b) in zip(*(stream(run, tensors) for run in self._runs)):
            a, b = (to_numpy(available(tensor.name, x)).astype(np.float32) for x in (a, b))
            eps = float(jnp.finfo(tensor.dtype).eps) if is_real(tensor) else 0
            sizes = np.abs(a[np.isfinite(a)])
            noise = max(1e-4, 4 * eps) * (np.abs(a) + (np.median(sizes) if sizes.size else 0))
            yield tensor, np.abs(a - b) > noise

    def strays(self, moved: np.ndarray) -> np.ndarray:
        """Those that lie at the last index of no axis, however the axes were merged."""
        moved, size = moved.copy(), self._size
        for axis, length in enumerate(moved.shape):
            if length % size == 0:
                index = np.arange(length)
                last = (index % size == size - 1) | (index >= length - length // size)
                np.moveaxis(moved, axis, 0)[last] = False
        return moved


def _inputs_behind(flow: Flow, at: Sighting, tensor: Tensor) -> list[Tensor]:
    """The inputs of a body that a tensor depends on, apart from the trained ones."""
    behind = flow.upstream([tensor])
    found = (t for t in at.run.pure.parameters if t in behind and not t.is_ref)
    trained = {t for t in flow.graph.inputs if t.cotangent}
    return [t for t in found if (is_real(t) or is_integer(t)) and t not in trained]


def _later(flow: Flow, tensor: Tensor, around: Node | None) -> list[Tensor]:
    """What forward code in one scope makes of a tensor, up to any gradient, in order."""
    found = (t for t in flow.downstream([tensor]) if t in flow.live and scope(t.node) is around)
    return sorted(found, key=lambda t: flow.position[t.node])


def _is_sharded(node: Node) -> bool:
    return any(isinstance(outer.inner, Shards) for outer in node.enclosing())


_IN_SHARDS = Skip("It does not look inside a `shard_map`.")


@rule("examples-mix")
def examples_mix(subject: Subject) -> Results:
    """One example's result depends on another's, through a reshape, a softmax or a statistic."""
    flow = subject.flow
    suspects = [*_regroupings(flow), *_softmaxes(subject), *_whole_statistics(subject)]
    probes = [Probe(node.inputs[:1]) for node, _, _ in suspects]
    if any(_is_sharded(node) for node, _, _ in suspects):
        yield _IN_SHARDS
    yield probes
    tried: set[object] = set()
    for (node, size, repair), probe in zip(suspects, probes):
        if not probe.sightings or _is_sharded(node) or (node.stack, node.op) in tried:
            continue
        tried.add((node.stack, node.op))
        at, operand, output = probe.sightings[0], node.inputs[0], node.outputs[0]
        rows = [
            t for t in _later(flow, output, scope(node)) if t.shape[:1] == (size,) and is_real(t)
        ]
        batches = [t for t in _inputs_behind(flow, at, operand) if t.shape[:1] == (size,)]
        for data in batches if rows else ():
            if not _is_batch(flow, data, rows[-1], node):
                continue
            experiment = _Experiment(at, data, 0, size)
            moved = dict(experiment.moved([operand, output, rows[-1]]))
            others = moved[rows[-1]][:-1].reshape(size - 1, -1).any(1)
            apart = moved[operand].any() and not experiment.strays(moved[operand]).any()
            if apart and others.any() and _crosses(node, size, moved[operand], moved[output]):
                yield Breach(
                    visible(node).outputs[0],
                    node,
                    "One example's result depends on another's",
                    f"Changing only the last example of `{flow.name(data)}` changes "
                    f"`{flow.name(rows[-1])}` for {others.sum():,} of the other {size - 1:,}. They "
                    f"are apart until this `{visible(node).op}` of {operand.type}.",
                    repair,
                    choice=at.choice,
                )
                break


def _crosses(node: Node, size: int, before: np.ndarray, after: np.ndarray) -> bool:
    """Whether it is this operation that takes the change out of its example."""
    if node.op == "reshape":
        return bool(after[:-1].any())
    axes = (axis for axis in node.params["axes"] if before.shape[axis] == size)
    return any(not np.moveaxis(before, axis, 0)[:-1].any() for axis in axes)


def _is_batch(flow: Flow, data: Tensor, result: Tensor, suspect: Node) -> bool:
    """Whether the leading axis holds examples. In `w @ x`, that of `w` looks just the same."""
    behind = flow.upstream([result])
    path = [t for t in flow.downstream([data], lambda t: t in behind)]
    products = [t.node for t in path if t.node.op in PRODUCTS]
    if not products or any(t.node.op == "stop_gradient" and is_users(t.node) for t in path):
        return False
    if suspect.op == "reshape" or is_integer(data) or len(products) > 1 or flow.losses:
        return True
    biases = (t for made in path if made.node.op == "add" for t in made.node.inputs)
    return any(len(t.shape) > 1 and t.shape[0] == 1 < t.shape[-1] for t in biases)


def _regroupings(flow: Flow) -> Iterator[tuple[Node, int, str]]:
    """Reshapes that give a leading axis which the operand had elsewhere, or not at all."""
    sizes = {
        t.shape[0]
        for n in flow.position
        if not n.inputs
        for t in n.outputs
        if t.shape and n.op in ("input", "parameter") and not t.cotangent
    }
    for node in filter(is_users, flow.forward("reshape")):
        before, after = node.inputs[0].shape, node.outputs[0].shape
        if len(before) > 1 and len(after) > 1 and after[0] in sizes and 1 < after[0] != before[0]:
            yield (
                node,
                after[0],
                "`reshape` keeps the order of the elements. Use `transpose` to move an axis.",
            )


def _softmaxes(subject: Subject) -> Iterator[tuple[Node, int, str]]:
    """Softmaxes along the leading axis, other than to pool along it or in a contrastive loss."""
    flow = subject.flow
    for softmax in subject.softmaxes:
        shape = softmax.logits.shape
        if (
            softmax.axes != (0,)
            or shape[0] < 2
            or shape.count(shape[0]) > 1
            or math.prod(shape[1:]) < 2
        ):
            continue
        weighted = flow.downstream(
            [softmax.result], lambda t: is_elementwise(t) or t.node.op in SAME
        )
        readers = [
            n for t in weighted if t.shape[:1] == shape[:1] for n in flow.readers(t) if n.outputs
        ]
        pools = any(
            n.op in PRODUCTS
            or (n.op == "reduce_sum" and tuple(n.params["axes"]) == (0,) and n.outputs[0].shape)
            for n in readers
            if n is not softmax.total
        )
        if not pools and flow.is_passed_in(softmax.logits, softmax.total):
            yield (
                softmax.total,
                shape[0],
                "Take the softmax along the classes, which is usually `axis=-1`.",
            )


def _whole_statistics(subject: Subject) -> Iterator[tuple[Node, int, str]]:
    """Sums over examples and features at once. Batch normalisation keeps the features apart."""
    flow = subject.flow
    for node in flow.forward("reduce_sum"):
        x, axes = flow.source(node.inputs[0]), node.params["axes"]
        if (
            len(x.shape) < 2
            or not {0, len(x.shape) - 1} <= set(axes)
            or 1 in (x.shape[0], x.shape[-1])
        ):
            continue
        before = flow.same_shape_behind(x)
        layers = [t for t in before if t.node.op in PRODUCTS]
        statistics = _smaller(flow, node, math.prod(x.shape))
        readers = (n for t in statistics for n in flow.readers(t) if n.op in ("sub", "div", "mul"))
        returns = any(t in before for n in readers for t in flow.inputs(n))
        if layers and returns and is_at_users_line(node) and x.shape[0] != x.shape[-1]:
            yield node, x.shape[0], "Give the statistic an axis: `axis=-1, keepdims=True`."


def _smaller(flow: Flow, node: Node, size: int) -> dict[Tensor, None]:
    return flow.downstream(node.outputs, lambda t: math.prod(t.shape) < size)


@rule("sees-future")
def sees_future(subject: Subject) -> Results:
    """A position's result depends on a later position, although attention has a triangular mask."""
    flow = subject.flow
    found = [(s, *pair) for s in subject.softmaxes if not s.logged for pair in _masks(flow, s)]
    probes = [Probe([mask], _is_triangular) for _, mask, _ in found]
    yield probes
    masked = [(*entry, p.sightings[0]) for entry, p in zip(found, probes) if p.sightings]
    if not masked:
        return
    softmax, mask, _, at = masked[0]
    if _is_sharded(softmax.total):
        yield _IN_SHARDS
        return
    (pattern,) = at.values(mask)
    sides = {bool(_blocks_above(np, at.values(m)[0]).any()) for _, m, _, at in masked}
    if len(sides) > 1 or (example := _unpadded_example(pattern)) is None:
        return  # Two masks, one for each direction, are meant to see everything.
    for around, place in {scope(softmax.total): at, None: Sighting(subject.replay, {})}.items():
        if evidence := _future_leak(flow, place, around, masked, example):
            yield evidence
            return


def _masks(flow: Flow, softmax: Softmax) -> Iterator[tuple[Tensor, Node]]:
    """The square arrays that are applied to the scores or to the weights, and where each is."""
    shape = softmax.logits.shape
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 3:
        return

    def is_scores(tensor: Tensor) -> bool:
        return tensor.shape[-2:] == shape[-2:] and (
            is_elementwise(tensor) or tensor.node.op in SAME
        )

    before = flow.upstream([softmax.logits], is_scores)
    products = [t for t in before if t.node.op == "dot_general" and t.shape[-2:] == shape[-2:]]
    scores = flow.downstream(products, is_scores)
    for node in (
        t.node for t in scores if t.node.op in ("select_n", "add", "sub", "mul") and t in flow.live
    ):
        for mask in (
            t for t in flow.inputs(node) if t not in scores and t.shape[-2:] == shape[-2:]
        ):
            if flow.number(mask) is None:
                small = flow.behind(mask, {"broadcast_in_dim"})
                yield small if small.shape[-2:] == shape[-2:] else mask, node


def _blocks_above(xp: ModuleType, mask: Value) -> Value:
    """For each matrix, whether one value, not the diagonal's, fills what lies well above that."""
    corner, far = mask[..., :1, -1:], np.triu(np.ones(mask.shape[-2:], bool), 2)
    uniform = ((mask == corner) | ~far).all((-2, -1)) & (mask[..., -2, -1] == mask[..., 0, 1])
    return uniform & (xp.diagonal(mask, 0, -2, -1) != corner[..., 0]).any(-1)


def _is_triangular(xp: ModuleType, mask: Value) -> Value:
    return (_blocks_above(xp, mask) != _blocks_above(xp, xp.swapaxes(mask, -1, -2))).any()


def _unpadded_example(mask: np.ndarray) -> int | None:
    """An example with no padded query. Such a row is masked whole, and so attends to everything."""
    size = mask.shape[-1]
    for example, matrices in enumerate(
        mask.reshape(len(mask) if mask.ndim > 2 else 1, -1, size, size)
    ):
        diagonals = (np.diagonal(matrices, offset, 1, 2) for offset in (-1, 0, 1))
        if all((diagonal == diagonal[:, :1]).all() for diagonal in diagonals):
            return example
    return None


def _future_leak(
    flow: Flow,
    at: Sighting,
    around: Node | None,
    masked: Sequence[tuple[Softmax, Tensor, Node, Sighting]],
    example: int,
) -> Breach | None:
    softmax, mask, applied, _ = masked[0]
    size = mask.shape[-1]
    scores = next(
        t
        for t in flow.upstream(applied.inputs, lambda t: t.node.op != "dot_general")
        if t.node.op == "dot_general" and t.shape[-2:] == (size, size)
    )
    products = [t for t in _later(flow, softmax.result, around) if t.node.op in PRODUCTS]
    inputs = _inputs_behind(flow, at, scores)
    for data in sorted(inputs, key=is_real):
        for axis in (i for i, n in enumerate(data.shape[:2]) if n in (size, size + 1)):
            lead = [*data.shape[:axis], size]
            outputs = [
                t
                for t in products
                if len(t.shape) > len(lead) and all(t.shape.count(n) >= lead.count(n) for n in lead)
            ]
            is_features = is_real(data) and axis == len(data.shape) - 1
            if not outputs or is_features or (example and not (axis and example < data.shape[0])):
                continue
            experiment = _Experiment(at, data, axis, size, example)
            moved = dict(experiment.moved([scores, outputs[-1]]))
            # A weight with an axis of this size would move every score.
            is_sequence = moved[scores].any() and (
                is_integer(data) or not experiment.strays(moved[scores]).any()
            )
            if not is_sequence or not (strays := experiment.strays(moved[outputs[-1]])).any():
                continue
            needed = flow.upstream([outputs[-1]])
            path = [
                t
                for t in _later(flow, data, around)
                if t in needed and size in t.shape and is_real(t)
            ]
            leaks = (t for t, found in experiment.moved(path) if experiment.strays(found).any())
            node, cause, repair = _blame(flow, next(leaks, outputs[-1]), masked)
            return Breach(
                visible(node).outputs[0],
                node,
                "A position sees its future",
                f"Changing only the last position of `{flow.name(data)}` changes {strays.sum():,} "
                f"elements of `{flow.name(visible(outputs[-1].node).outputs[0])}` at earlier "
                "positions, although attention "
                f"has a triangular mask. {cause}",
                repair,
                choice=at.choice,
                related=[("The mask is applied at", applied)],
            )
    return None


def _blame(
    flow: Flow, first: Tensor, masked: Sequence[tuple[Softmax, Tensor, Node, Sighting]]
) -> tuple[Node, str, str]:
    """The line, the cause and the repair, given the first tensor at which the future shows."""
    for softmax, mask, applied, at in masked:
        inside = flow.downstream([softmax.logits], lambda t: t.node.op not in PRODUCTS)
        if first not in inside and not any(t in inside for t in flow.inputs(first.node)):
            continue
        if softmax.axes != (len(softmax.logits.shape) - 1,):
            return softmax.total, "The softmax is along the queries.", "Take it along the keys."
        if (at.values(softmax.result)[0] == 0).any():
            made = flow.upstream([mask], lambda t: len(t.shape) > 1)
            makers = (t.node for t in made if t.node.op in ("ge", "gt", "le", "lt"))
            return (
                next(makers, applied),
                "The mask lets later positions through.",
                "A query may see the keys up to its own: `jnp.tril(jnp.ones((n, n), bool))`.",
            )
        return (
            applied,
            "The softmax still counts the masked scores.",
            "Mask before the softmax, with `jnp.where(mask, scores, -jnp.inf)`.",
        )
    return (
        first.node,
        f"The positions first mix in this `{visible(first.node).op}`.",
        "Make this causal too: pad a convolution on the left only, normalise each position by "
        "itself, and give every attention layer the mask.",
    )
