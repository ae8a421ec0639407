"""Finding the arrays of which a run read only a part, so that a saved file can leave the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from .._values import is_deleted, is_numeric
from ..graph import (
    CONSTANT,
    IDENTITY,
    INPUT,
    Call,
    Excerpt,
    Graph,
    Missing,
    Node,
    Tensor,
    Trait,
    apply_node,
    traits,
)
from ..replay import Replay


class _NeedsAll(Exception):
    """Something uses the array as a whole, or nobody can tell which elements it reads."""


def excerpts(graph: Graph, replay: Replay) -> dict[Tensor, Excerpt]:
    """The inputs and constants that were only indexed into, each with the elements that were read.

    A parameter that the run differentiated stays whole, since its gradient has every element.
    """
    tensors = [node.outputs[0] for node in graph.body.nodes if node.op in (INPUT, CONSTANT)]
    if any(jax.export.is_symbolic_dim(size) for tensor in tensors for size in tensor.shape):
        return {}
    values = dict(zip(graph.inputs, graph.arguments or ()))
    values |= {tensor: tensor.node.stored[0] for tensor in tensors if tensor.node.stored}
    if not all(getattr(x, "is_fully_addressable", True) for x in values.values()):
        return {}  # A replay would need every process, and each saves alone.
    varying, found = _varying(graph), {}
    for tensor, value in values.items():
        if not tensor.shape or tensor.loss or tensor.is_ref or not is_numeric(tensor.dtype):
            continue
        if isinstance(value, Missing) or is_deleted(value):
            continue
        try:
            reads = list(_reads(graph, replay, tensor))
        except _NeedsAll:
            continue
        mask = np.zeros(tensor.shape, bool)
        with replay.replaying():
            for node, indices in reads:
                mask[_coordinates(node, indices)] = True
            if mask.all():
                continue
            kept = np.asarray(value, tensor.dtype)[mask] if reads else np.zeros(0, tensor.dtype)
        edges = np.flatnonzero(np.diff(mask.reshape(-1), prepend=False, append=False))
        spans = edges.reshape(-1, 2).astype(np.min_scalar_type(mask.size))
        constant_indices = all(varying.isdisjoint(node.inputs[1:]) for node, _ in reads)
        found[tensor] = Excerpt.of(tensor.shape, spans, kept, constant_indices)
    return found


def _varying(graph: Graph) -> set[Tensor]:
    """The tensors, in calls too, that other arguments or another run could change."""
    varying = set(graph.inputs)
    nodes = list(reversed(graph.body.nodes))
    while nodes:
        node = nodes.pop()
        if node.effectful or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        if isinstance(node.inner, Call):
            pairs = zip(node.inner.body.parameters, node.operands_for(node.inner.body))
            varying.update(inner.outputs[0] for inner, outer in pairs if outer in varying)
            nodes += reversed(node.inner.body.nodes)
    return varying


def _reads(graph: Graph, replay: Replay, tensor: Tensor) -> Iterator[tuple[Node, list[np.ndarray]]]:
    """Each operation that indexes into a tensor, with the values of its indices."""
    if tensor in replay.body.results:
        raise _NeedsAll
    for node in graph.readers.get(tensor, ()):
        slots = [slot for slot, operand in enumerate(node.inputs) if operand is tensor]
        if node.op == IDENTITY:
            for slot in slots:
                yield from _reads(graph, replay, node.outputs[slot])
        elif node.is_library_call and not (node.has_custom_rule or node.effectful):
            for slot in slots:  # Such as `jnp.take`.
                parameter = node.bodies[0].parameters[slot].outputs[0]
                yield from _reads(graph, replay.enter(node), parameter)
        elif Trait.INDEXES in traits(node) and slots == [0]:
            indices = replay.fetch(node.inputs[1:])
            if any(isinstance(x, Missing) for x in indices):
                raise _NeedsAll
            with replay.replaying():
                indices = [np.asarray(x, t.dtype) for x, t in zip(indices, node.inputs[1:])]
            yield node, indices
        else:
            raise _NeedsAll


def _coordinates(node: Node, indices: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Where the elements that it gives come from: it is run on each axis's positions."""
    if node.op == "gather":
        node = dataclasses.replace(node, params={**node.params, "fill_value": -1})
    shape = node.inputs[0].shape

    @jax.jit  # XLA then never builds the positions of the whole array.
    def run(indices: list[np.ndarray]) -> list[jax.Array]:
        positions = (jax.lax.broadcasted_iota(np.int32, shape, i) for i in range(len(shape)))
        return [apply_node(node, [axis, *indices])[0] for axis in positions]

    found = list(map(np.asarray, run(indices)))
    return tuple(axis[found[0] >= 0] for axis in found)
