"""A graph as its author wrote it: the inputs, the layers' outputs and the variables."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from .._display import counted
from .._source import is_user_file
from ._graph import Graph
from ._ir import CONSTANT, IDENTITY, INPUT, PARAMETER, Loop, Node, Tensor, is_float, walk
from ._lookup import GRADIENTS, RECOMPUTED, RESULT, Tree

_MOST_LEAVES = 8  # A tree with more is one entry.
_NUMBER = re.compile(r"_[0-9]+$")


class Listed(NamedTuple):
    """A tensor under one of its names, or a whole tree."""

    name: str
    kind: str  # A module's class, or an operation.
    tensors: Sequence[Tensor]
    is_tree: bool = False

    @staticmethod
    def of(tensor: Tensor, name: str | None = None, kind: str | None = None) -> Listed:
        is_own = name is None or name == tensor.node.name
        return Listed(tensor.name if is_own else f"{name}:0", kind or tensor.node.op, (tensor,))

    @property
    def type(self) -> str:
        return counted(len(self.tensors), "array") if self.is_tree else self.tensors[0].type

    @property
    def nbytes(self) -> Any:
        return sum(tensor.nbytes for tensor in self.tensors)


def variable_of(node: Node) -> str | None:
    """The last part of a node's name, if that is a word of the user's and not its operation."""
    leaf = node.name.rpartition("/")[2]
    is_derived = node.name.startswith((GRADIENTS, RECOMPUTED))
    is_own = _NUMBER.sub("", leaf) in (node.op, "const") or leaf == node.op
    return None if is_own or is_derived or node.op == PARAMETER else leaf


def overview(graph: Graph) -> list[Listed]:
    """What has a name of the user's or a layer's, and the results, in execution order."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    entries, listed = list[Listed](), set[Tensor]()
    for tree in _trees(graph):
        if not listed.issuperset(tree.tensors):
            entries += _leaves(tree, listed)
            listed.update(tree.tensors)
    layers = list(_layers(graph))
    outputs = {entry.tensors[0]: entry.kind for entry in reversed(layers)}
    variables = dict(_variables(graph))
    # The `x` that each layer takes over adds nothing to that layer's entry.
    repeats = collections.Counter(_NUMBER.sub("", name) for name in variables.values())
    for tensor, name in variables.items():
        is_passing = tensor in outputs and repeats[_NUMBER.sub("", name)] > 1
        if not (is_passing or name in graph.scopes or tensor in listed):
            entries.append(
                Listed.of(tensor, name if name != tensor.name else None, outputs.get(tensor))
            )
    listed.update(variables, outputs)
    calls = (node.outputs[:1] for node in graph.nodes if _is_written(node))
    for tensor in dict.fromkeys((*graph.inputs, *(t for ts in calls for t in ts), *graph.outputs)):
        entries += [] if tensor in listed else [Listed.of(tensor)]
    shown = (entry for entry in (*layers, *entries) if entry.tensors[-1].node in position)
    return sorted(shown, key=lambda e: (position[e.tensors[-1].node], e.tensors[-1].slot))


def _trees(graph: Graph) -> Iterator[Tree]:
    roots = dict.fromkeys(t.node.name.partition("/")[0] for t in graph.inputs if "/" in t.node.name)
    given = (graph.directory.parts.get(root) for root in roots)
    yield from (tree for tree in given if isinstance(tree, Tree))
    yield from (tree for name, tree in graph.trees.items() if name not in graph.scopes)


def _leaves(tree: Tree, listed: set[Tensor]) -> list[Listed]:
    """A tree as one entry or, if few of its leaves are news, as those."""
    new = {name: tensor for name, tensor in tree.named().items() if tensor not in listed}
    if len(new) > _MOST_LEAVES:
        return [
            Listed(
                tree.name,
                "input" if tree.tensors[0].node.op == INPUT else "tree",
                tree.tensors,
                True,
            )
        ]
    own = {t for t in new.values() if t.label or (variable_of(t.node) and not t.node.inner)}
    is_result = tree.name == RESULT
    return [Listed.of(t, None if t in own or is_result else name) for name, t in new.items()]


def _layers(graph: Graph) -> Iterator[Listed]:
    """What each scope returned. A scope comes after those in it, which may give the same tensor."""
    for path, scope in sorted(graph.scopes.items(), key=lambda item: -item[0].count("/")):
        tree, tensor = graph.trees.get(path), graph.aliases.get(path)
        if scope.module is not None and tensor:
            yield Listed.of(tensor, path, scope.module)
        elif tree and (
            scope.module is not None or tree.leaves.get(()) not in (None, *graph.outputs)
        ):
            yield from (Listed.of(t, name, scope.module) for name, t in tree.named().items())


def _variables(graph: Graph) -> Iterator[tuple[Tensor, str]]:
    """Each tensor that a variable held, with its name. Later pairs are better."""
    aliases = [(t, name) for name, t in graph.aliases.items() if name not in graph.scopes]
    yield from reversed(aliases)
    for node in graph.nodes:
        if variable_of(node) and (node.op != CONSTANT or node.outputs[0].shape):
            yield from ((t, t.name) for t in node.outputs if t.phase == node.phase)
    for tensor, name in reversed(aliases):  # `h = self.linear(x)` is `h`, and not `linear/h`.
        scope = graph.scopes.get(tensor.node.name.rpartition("/")[0])
        if (
            scope
            and scope.module is not None
            and _NUMBER.sub("", name).endswith(_NUMBER.sub("", tensor.node.name.rpartition("/")[2]))
        ):
            yield tensor, name
    yield from ((graph.aliases[path], path) for path in graph.scopes if _shares_name(graph, path))


def _shares_name(graph: Graph, path: str) -> bool:
    """Whether a layer's output went to a variable of the same name, as in `q = self.q(x)`."""
    tensor = graph.aliases.get(path)
    return bool(tensor) and variable_of(graph.aliases[path].node) == path.rpartition("/")[2]


def _is_written(node: Node) -> bool:
    """Whether it calls a library's function that the user's code names, or an activation."""
    is_users = bool(node.stack) and is_user_file(node.stack[-1].file)
    is_forward = node.phase == "forward" and not node.name.startswith(RECOMPUTED)
    return node.is_library_call and is_forward and (is_users or hasattr(jax.nn, node.op))


def stacked_layers(graph: Graph) -> dict[Tensor, int]:
    """The tensors that have a first axis for layers, each with how many there are.

    Layers are the iterations of a `scan` over weights. That gives such an axis to those weights, to
    the tensors inside it, and to the gradients of both.
    """
    has_gradients = any(tensor.cotangent for tensor in graph.inputs)
    found: dict[Tensor, int] = {}
    for node in graph.body.nodes:
        if isinstance(loop := node.inner, Loop) and isinstance(loop.length, int):
            given = (
                t for t in map(_before_casts, loop.split(node.inputs)[3]) if t.node.op == INPUT
            )
            weights = [t for t in given if (t.cotangent if has_gradients else _is_in_tree(t))]
            if weights and node.phase == "forward":
                inside = (tensor for inner in walk(loop.body) for tensor in inner.outputs)
                found |= dict.fromkeys((*weights, *inside), loop.length)
    return found | {t.cotangent: count for t, count in found.items() if t.cotangent}


def _before_casts(tensor: Tensor) -> Tensor:
    while tensor.node.op in ("convert_element_type", "sharding_constraint", IDENTITY):
        tensor = tensor.node.inputs[tensor.slot]
    return tensor


def _is_in_tree(tensor: Tensor) -> bool:
    """Where nothing is differentiated, a stack of matrices in a pytree is taken for weights."""
    return is_float(tensor) and len(tensor.shape) > 2 and "/" in tensor.node.name
