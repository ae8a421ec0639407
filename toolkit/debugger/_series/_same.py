"""Finding a tensor again in another graph of the same run.

A name such as `mul_7` is no guide, since its number depends on what else the graph holds. So two
tensors are the same if the same line computed them in the same way from the same inputs, whatever
their shapes. Failing that, a name that the user gave decides.
"""

from __future__ import annotations

import collections
import contextlib
import linecache
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import ToolkitError
from ...graph import CONSTANT, INPUT, Body, Graph, Node, Tensor, variable_of


class _Origins:
    """A hash of how each tensor of a graph was computed."""

    def __init__(self, graph: Graph, inputs: Sequence[str]) -> None:
        self.of: dict[Tensor, int | None] = {}  # None is a constant number.
        self._add(graph.body, list(map(hash, inputs)))
        self.sharing = collections.defaultdict[int | None, list[Tensor]](list)
        for tensor, origin in self.of.items():
            self.sharing[origin].append(tensor)

    def _add(self, body: Body, given: Sequence[int | None]) -> None:
        self.of.update((node.outputs[0], x) for node, x in zip(body.parameters, given))
        for node in body.nodes[len(body.parameters) :]:
            if node.op == CONSTANT and not node.outputs[0].shape:
                self.of[node.outputs[0]] = None
                continue
            read = [self.of.get(t) for t in node.inputs if not _is_number(t)]
            own = hash((node.op, node.phase, _line(node), *filter(None, read)))
            self.of.update((t, hash((own, t.slot))) for t in node.outputs)
            for i, inner in enumerate(node.bodies):
                self._add(inner, [hash((own, i, at)) for at in range(len(inner.parameters))])


def _is_number(tensor: Tensor) -> bool:
    """Whether it may be one of Python's. A graph has those as constants, or else as inputs."""
    while tensor.node.op == "convert_element_type":
        tensor = tensor.node.inputs[0]
    return not tensor.shape and tensor.node.op in (INPUT, CONSTANT)


_ORIGINS = weakref.WeakKeyDictionary[Graph, dict[tuple[str, ...], _Origins]]()


def _origins(graph: Graph, inputs: tuple[str, ...]) -> _Origins:
    known = _ORIGINS.setdefault(graph, {})
    return known.get(inputs) or known.setdefault(inputs, _Origins(graph, inputs))


def _line(node: Node) -> str | None:
    return node.frame and linecache.getline(node.frame.file, node.frame.line).strip()


def _inputs_as_in(graph: Graph, other: Graph) -> tuple[str, ...]:
    """What `graph` calls each input of `other`.

    Another variable may have held it, as in the first step. It is then known by its first use.
    """

    def unshared(own: Graph, theirs: Graph) -> Mapping[Any, list[str]]:
        names, found = {t.name for t in theirs.inputs}, collections.defaultdict(list)
        for tensor in (t for t in own.inputs if t.name not in names):
            for node in own.readers.get(tensor, ())[:1]:
                use = node.op, _line(node), node.inputs.index(tensor), len(tensor.shape)
                found[use].append(tensor.name)
        return found

    ours, renamed = unshared(graph, other), dict[str, str]()
    for use, names in unshared(other, graph).items():
        renamed.update(zip(names, ours[use]) if len(names) == len(ours[use]) else ())
    return tuple(renamed.get(tensor.name, tensor.name) for tensor in other.inputs)


def counterparts(graph: Graph, tensors: Sequence[Tensor], other: Graph) -> Mapping[Tensor, Tensor]:
    """For each of some tensors of `graph`, the same one in `other`, if that has it."""
    if graph.body is other.body:
        return dict(zip(tensors, tensors))
    ours = _origins(graph, tuple(tensor.name for tensor in graph.inputs))
    theirs, found = _origins(other, _inputs_as_in(graph, other)), {}
    for tensor in tensors:
        origin = ours.of.get(tensor)
        twins, candidates = ours.sharing.get(origin, []), theirs.sharing.get(origin, [])
        if origin is not None and len(twins) == len(candidates):
            found[tensor] = candidates[twins.index(tensor)]
        elif named := _by_name(graph, tensor, other):
            found[tensor] = named
    return found


def _by_name(graph: Graph, tensor: Tensor, other: Graph) -> Tensor | None:
    names = [name for name, aliased in graph.aliases.items() if aliased is tensor]
    names += [n for tree in graph.trees.values() for n, t in tree.named().items() if t is tensor]
    for name in [tensor.name] * _has_own_name(tensor.node) + names:
        with contextlib.suppress(ToolkitError):
            found = other.tensor(f"^{name}")
            if (found.node.op, len(found.shape)) == (tensor.node.op, len(tensor.shape)):
                return found
    return None


def _has_own_name(node: Node) -> bool:
    return node.op == INPUT or variable_of(node) is not None
