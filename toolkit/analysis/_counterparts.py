"""Finding a tensor again in the graph of another step of the same run.

A name such as `mul_7` is no guide, since its number depends on what else the graph holds. Instead,
each node gets two keys, which are tried in turn:

- Its lineage is its operation and its line, with the lineage of each operand. That finds the loss
  in a step that also logs, or that has a shorter batch.
- Its place is its operation and its line, with the functions that led there. That finds it where
  something upstream has changed, as when the weights were pruned just before.

Nodes that share a key are paired in order, and only if both graphs have equally many of them.
"""

from __future__ import annotations

import collections
import contextlib
import linecache
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence

from .._source import Frame, is_user_file
from ..errors import ToolkitError
from ..graph import (
    CONSTANT,
    INPUT,
    Body,
    Graph,
    Node,
    Tensor,
    Trait,
    readers_in,
    traits,
    variable_of,
    walk,
)

Keyed = Iterable[tuple[Node, Hashable]]


class Counterparts:
    """For the nodes and tensors of one body, the same ones in an `other`. None is for no match."""

    def __init__(self, body: Body, other: Body) -> None:
        self._readers, self._nodes = readers_in(body), {node: node for node in walk(body)}
        if body is not other:
            names = [node.name for node in body.parameters]
            lineages = _lineages(body, names), _lineages(other, _parameters_as_in(body, other))
            self._nodes = _paired(_places(body), _places(other)) | _paired(*lineages)

    def node(self, node: Node) -> Node | None:
        return self._nodes.get(node)

    def made(self, tensor: Tensor) -> Tensor | None:
        """What the same operation gives there."""
        twin = self.node(tensor.node)
        return twin.outputs[tensor.slot] if twin and tensor.slot < len(twin.outputs) else None

    def read(self, tensor: Tensor) -> Tensor | None:
        """What the same readers read there, however that was made."""
        readers = self._readers.get(tensor, ())
        for reader in readers:
            if (twin := self.node(reader)) and len(twin.inputs) == len(reader.inputs):
                return twin.inputs[reader.inputs.index(tensor)]
        # A Python number is an input that is cast in one graph, and a plain constant in another.
        beyond = (self.read(node.outputs[0]) for node in readers if Trait.CASTS in traits(node))
        return next(filter(None, beyond), None) or self.made(tensor)


_KNOWN = weakref.WeakKeyDictionary[Graph, weakref.WeakKeyDictionary[Graph, Counterparts]]()


def counterparts(graph: Graph, tensors: Iterable[Tensor], other: Graph) -> dict[Tensor, Tensor]:
    """Some tensors of `graph` as `other` has them. Where the keys fail, the user's name decides."""
    if graph.body is other.body:
        return {tensor: tensor for tensor in tensors}
    if other not in (known := _KNOWN.setdefault(graph, weakref.WeakKeyDictionary())):
        known[other] = Counterparts(graph.body, other.body)
    found = {t: known[other].made(t) or _by_name(graph, t, other) for t in tensors}
    return {tensor: twin for tensor, twin in found.items() if twin}


def _paired(ours: Keyed, theirs: Keyed) -> dict[Node, Node]:
    groups = collections.defaultdict[Hashable, tuple[list[Node], list[Node]]](lambda: ([], []))
    for side, keyed in enumerate((ours, theirs)):
        for node, key in keyed:
            groups[key][side].append(node)
    return {x: y for a, b in groups.values() if len(a) == len(b) for x, y in zip(a, b)}


def _lineages(body: Body, parameters: Sequence[Hashable]) -> Iterator[tuple[Node, int]]:
    """Shapes and Python's numbers are left out, since they may change from step to step."""
    keys = dict(zip(body.parameters, map(hash, parameters)))
    for node in body.nodes[len(parameters) :]:
        if node.op == CONSTANT and not node.outputs[0].shape:
            continue
        operands = ((keys.get(t.node), t.slot) for t in node.inputs if not _is_python_number(t))
        keys[node] = hash((node.op, node.phase, _text(node.frame), *operands))
        for i, inner in enumerate(node.bodies):
            yield from _lineages(inner, [(keys[node], i, j) for j in range(len(inner.parameters))])
    yield from keys.items()


def _places(body: Body) -> Iterator[tuple[Node, Hashable]]:
    for node in walk(body):
        if node.inputs and node.stack:
            callers = (frame.function for frame in node.stack if is_user_file(frame.file))
            yield node, (node.op, node.phase, _text(node.frame), _text(node.stack[-1]), *callers)


def _is_python_number(tensor: Tensor) -> bool:
    """Whether it may be one. A graph has those as constants, or else as inputs."""
    while tensor.node.op == "convert_element_type":
        tensor = tensor.node.inputs[0]
    return not tensor.shape and tensor.node.op in (INPUT, CONSTANT)


def _text(frame: Frame | None) -> Hashable:
    """A line goes by its text, since its number shifts when a cell is edited and run again."""
    return frame and (linecache.getline(frame.file, frame.line).strip() or frame.line)


def _parameters_as_in(body: Body, other: Body) -> list[str]:
    """What `body` calls each parameter of `other`.

    Another variable may have held it, as in the first step. It is then known by its first use.
    """
    shared = {node.name for node in body.parameters} & {node.name for node in other.parameters}

    def first_uses(own: Body) -> Iterator[tuple[Node, Hashable]]:
        readers = readers_in(own)
        for tensor in (node.outputs[0] for node in own.parameters if node.name not in shared):
            for reader in readers.get(tensor, ())[:1]:
                use = reader.op, _text(reader.frame), reader.inputs.index(tensor)
                yield tensor.node, (*use, len(tensor.shape))

    renamed = _paired(first_uses(other), first_uses(body))
    return [renamed.get(node, node).name for node in other.parameters]


def _by_name(graph: Graph, tensor: Tensor, other: Graph) -> Tensor | None:
    names = [tensor.name] if tensor.node.op == INPUT or variable_of(tensor.node) else []
    names += [name for name, aliased in graph.aliases.items() if aliased is tensor]
    names += [n for tree in graph.trees.values() for n, t in tree.named().items() if t is tensor]
    for name in names:
        with contextlib.suppress(ToolkitError):
            found = other.tensor(f"^{name}")
            if (found.node.op, len(found.shape)) == (tensor.node.op, len(tensor.shape)):
                return found
    return None
