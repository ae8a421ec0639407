"""Cutting a graph at the tensors that are fed, and pruning it to those that are fetched."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax

from ..._display import plural
from ...errors import ArgumentTypeError, SlotError, UnknownNameError, UsageError
from .._excerpt import excerpt_in, refuse_other_indices
from .._graph import Graph
from .._ir import (
    IDENTITY,
    INPUT,
    Body,
    Branch,
    Call,
    Inner,
    Loop,
    Node,
    Shards,
    Tensor,
    filler,
    new_node,
    set_fields,
    walk,
)
from .._lookup import kept_trees

_KINDS: dict[type, str] = {Loop: "loop", Branch: "branch", Shards: "shard_map"}


class End(NamedTuple):
    """A feed or a fetch, with the words that an error uses for it."""

    tensor: Tensor
    label: str


def find_end(graph: Graph, name: str | Tensor, label: str) -> End:
    """A tensor at which the graph can be cut: one that has a single value in each run."""
    try:
        tensor = graph.tensor(name.name if isinstance(name, Tensor) else name)
    except (ArgumentTypeError, SlotError, UnknownNameError) as error:
        raise type(error)(f"{label}: {error}") from None
    for holder in reversed(tensor.node.enclosing()):
        if not isinstance(holder.inner, Call):
            kind = _KINDS[type(holder.inner)]
            raise UsageError(
                f"{label}: {tensor.name} is inside the body of the {kind} {holder.name}, so it has "
                f"no single value. Use an input or an output of {holder.name}."
            )
    return End(tensor, label)


def named_ends(graph: Graph, names: Iterable[str | Tensor] | str, kind: str) -> list[End]:
    listed = [names] if isinstance(names, str | Tensor) else names
    if not isinstance(listed, Iterable) or isinstance(listed, set | frozenset):
        raise ArgumentTypeError(f"Give each {kind} in a list of names, not {type(names).__name__}.")
    return [find_end(graph, name, f"{kind} {name!r:.200}") for name in listed]


def cut(graph: Graph, feeds: Sequence[End], fetches: Sequence[End], source: str = "") -> Graph:
    """The graph that takes `feeds` and returns `fetches`. `source` is the file that lists them."""
    if not fetches:
        raise UsageError(f"{source}There is no fetch. A subgraph needs at least one.")
    copier, labels = _Copier(), dict[Tensor, str]()
    for tensor, label in feeds:
        if tensor in labels:
            raise UsageError(f"{label}: {tensor.name} is already fed, by {labels[tensor]}.")
        labels[tensor] = label.removeprefix(source)
    opened = {holder for end in (*feeds, *fetches) for holder in end.tensor.node.enclosing()}
    steps = list(_flattened(graph.body, opened))
    needed = _needed(steps, labels.keys(), fetches)
    if unfed := [t for t in graph.inputs if t in needed and t not in labels]:
        names = ", ".join(t.node.name for t in unfed[:8]) + ", …" * (len(unfed) > 8)
        raise UsageError(
            f"{needed[unfed[0]]} needs the {plural(len(unfed), 'input')} {names}, which "
            f"{'are' if len(unfed) > 1 else 'is'} not fed. Feed that, or a tensor computed from it."
        )
    inputs = tuple(copier.feed(tensor) for tensor in labels)
    nodes = list(inputs)
    for step in steps:
        if isinstance(step, _Same):
            if step.tensor in needed and step.tensor not in labels:
                copier.tensors[step.tensor] = copier.tensors[step.source]
        elif step in needed:
            if excerpt_in(step):
                raise refuse_other_indices(step)
            nodes += copier.copy(step, needed)
    body = Body(inputs, tuple(nodes), tuple(copier.tensors[end.tensor] for end in fetches))
    copier.relink()
    aliases = {name: copier.tensors[t] for name, t in graph.aliases.items() if t in copier.tensors}
    for old, new in copier.tensors.items():  # The outputs of a call that was opened.
        if old.node in opened and not old.slot and new.node.name != old.node.name:
            aliases[old.node.name] = new
    in_tree = jax.tree.structure(((0,) * len(inputs), {}))
    out_tree, trees = (
        jax.tree.structure((0,) * len(fetches)),
        kept_trees(graph.trees, copier.tensors.get),
    )
    return Graph(
        body, in_tree, out_tree, aliases, sources=graph.sources, scopes=graph.scopes, trees=trees
    )


def without_callback_results(graph: Graph) -> Graph:
    """A graph to run on other inputs, for which what its callbacks once returned does not hold."""
    if not any(node.stored and node.effectful for node in walk(graph.body)):
        return graph
    copy = copy_of(graph)[0]
    for node in walk(copy.body):
        set_fields(node, stored=None if node.effectful else node.stored)
        for tensor in node.outputs:
            set_fields(tensor, traced_until=None, read_after=None)
    return copy


def copy_of(graph: Graph) -> tuple[Graph, dict[Tensor, Tensor]]:
    """An equal graph that shares no node with this one, and its tensor for each of this one's."""
    copier = _Copier()
    body, copies = copier.body(graph.body), copier.tensors
    copier.relink()
    for old, new in copies.items():
        links = {"loss": old.loss, "cotangent": old.cotangent}
        links |= {"traced_until": old.traced_until, "read_after": old.read_after}
        set_fields(new, **{field: copies.get(link) for field, link in links.items() if link})
        set_fields(new.node, stored=old.node.stored)
    aliases = {name: copies[tensor] for name, tensor in graph.aliases.items() if tensor in copies}
    trees = kept_trees(graph.trees, copies.get)
    return dataclasses.replace(graph, body=body, aliases=aliases, trees=trees), copies


class _Same(NamedTuple):
    """A tensor that passes into or out of a call that has been opened."""

    tensor: Tensor
    source: Tensor


def _flattened(body: Body, opened: set[Node]) -> Iterator[Node | _Same]:
    """A body's nodes, with each of the `opened` calls replaced by the nodes of its own body."""
    for node in body.nodes[len(body.parameters) :]:
        if node in opened:
            (inner,) = node.bodies
            yield from map(
                _Same, (p.outputs[0] for p in inner.parameters), node.operands_for(inner)
            )
            yield from _flattened(inner, opened)
            yield from map(_Same, node.outputs, inner.results)
        else:
            yield node


def _needed(
    steps: Sequence[Node | _Same], fed: Iterable[Tensor], fetches: Sequence[End]
) -> dict[Tensor | Node, str]:
    """What the fetches need, each with a fetch that needs it."""
    needed: dict[Tensor | Node, str] = {end.tensor: end.label for end in reversed(fetches)}
    known = set(fed)
    for step in reversed(steps):
        if isinstance(step, _Same):
            if step.tensor in needed and step.tensor not in known:
                needed.setdefault(step.source, needed[step.tensor])
            continue
        wanted = [t for t in step.outputs if t in needed and t not in known]
        if step.effectful:  # It may write to a ref that is read later.
            wanted += [t for t in step.inputs if t.is_ref and t in needed]
        if wanted:
            needed[step] = label = needed[wanted[0]]
            for tensor in (
                [step.inputs[t.slot] for t in wanted] if step.op == IDENTITY else step.inputs
            ):
                needed.setdefault(tensor, label)
    return needed


class _Copier:
    """Copies nodes, so that the graph they came from stays as it is."""

    def __init__(self) -> None:
        self.tensors: dict[Tensor, Tensor] = {}
        self._nodes: dict[Node, Node] = {}

    def feed(self, tensor: Tensor) -> Node:
        old = tensor.node
        name = old.name if len(old.outputs) == 1 else f"{old.name}/feed_{tensor.slot}"
        node = new_node(INPUT, (), [tensor.aval], name=name, stack=old.stack, phase="input")
        self.tensors[tensor] = node.outputs[0]
        return node

    def copy(self, old: Node, needed: Container[Tensor | Node] | None = None) -> list[Node]:
        """The copy of a node, after any constants that fill the unused slots of a `name`."""
        fillers, inputs = [], []
        for slot, tensor in enumerate(old.inputs):
            if needed is not None and old.op == IDENTITY and tensor not in self.tensors:
                fillers.append(filler(f"{old.name}/unused_{slot}"))
            inputs.append(
                self.tensors[tensor] if tensor in self.tensors else fillers[-1].outputs[0]
            )
        fields = {field.name: getattr(old, field.name) for field in dataclasses.fields(old)}
        for field in ("op", "inputs", "outputs", "parent"):
            del fields[field]
        if needed is not None and any(outer.has_custom_rule for outer in old.enclosing()):
            fields["from_rule"] = True
        if old.effectful:  # A copy runs on other inputs.
            fields["stored"] = None
        fields["inner"] = self._inner(old.inner)
        avals = [t.aval for t in (inputs if old.op == IDENTITY else old.outputs)]
        node = self._nodes[old] = new_node(old.op, inputs, avals, **fields)
        for before, after in zip(old.outputs, node.outputs):
            set_fields(after, phase=before.phase, sharding=before.sharding, label=before.label)
            self.tensors.setdefault(before, after)
        return [*fillers, node]

    def relink(self) -> None:
        """Point the copies of derivative code at the copies of their forward nodes."""
        for old, node in self._nodes.items():
            links = {
                field: self._nodes.get(getattr(old, field))
                for field in ("differentiates", "repeats")
            }
            set_fields(node, **links)

    def _inner(self, inner: Inner | None) -> Inner | None:
        if isinstance(inner, Branch):
            return Branch(tuple(map(self.body, inner.bodies)))
        if isinstance(inner, Loop) and inner.test:
            inner = dataclasses.replace(inner, test=self.body(inner.test))
        return inner and dataclasses.replace(inner, body=self.body(inner.body))

    def body(self, body: Body) -> Body:
        nodes = tuple(self.copy(node)[0] for node in body.nodes)
        results = tuple(self.tensors[tensor] for tensor in body.results)
        return Body(nodes[: len(body.parameters)], nodes, results)
