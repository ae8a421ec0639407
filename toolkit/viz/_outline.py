"""A graph's nodes as a tree of groups, each built when it is first opened."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from .._display import shared_start
from .._source import Frame, is_user_file
from ..graph import CONSTANT, Body, Branch, Graph, Loop, Node, Scope, Sources, variable_of
from ._levels import Levels
from ._repeats import find_repeats

Kind = Literal["scope", "statement", "range", "repeat", "copies", "body", "loop", "branch", "call"]
Kept = Mapping[Body, Sequence[Node]]  # The nodes in focus. A body that is absent is kept whole.


_MOST_PARTS = 16  # A scope with more parts than this is divided further.
_LEAST_STATEMENT = 2  # Fewer parts from one line are not grouped.
_LEAST_REPEAT = 6  # Fewer nodes in like layers are not folded.
_FEW_LAYERS = 3  # A small graph shows this many without folding them.


@dataclasses.dataclass(eq=False, repr=False)
class Group:
    """Nodes of one body that can be drawn as one box, or opened into `parts`."""

    outline: Outline
    kind: Kind
    label: str
    nodes: Sequence[Node]
    depth: int = 0  # How many of its nodes' levels are already accounted for.
    path: str = ""  # The name by which users ask for it, if it has one.
    count: int = 1  # How many like layers it stands for.
    given: Sequence[Part] | None = None  # Its parts, when they are known from the start.

    @property
    def owner(self) -> Node | None:
        """The loop, branch or call that this group opens."""
        return self.nodes[0] if self.kind in ("loop", "branch", "call") else None

    @property
    def scope(self) -> Scope | None:
        """The module, the jitted function or the named scope that this group is."""
        is_code = (
            self.kind == "scope" and self.path and not self.outline.levels.is_given(self.nodes[-1])
        )
        return self.outline.graph.scopes.get(self.path) if is_code else None

    @property
    def starts_closed(self) -> bool:
        """Whether it stays closed until someone asks: it is library code, or more of the same."""
        return self.kind == "copies" or bool(self.owner and self.owner.is_library_call)

    @functools.cached_property
    def parts(self) -> Sequence[Part]:
        return self.outline.divide(self) if self.given is None else self.given

    def __repr__(self) -> str:
        return f"<Group {self.label} of {len(self.nodes)}>"


Part = Group | Node


def nodes_of(part: Part) -> Sequence[Node]:
    return part.nodes if isinstance(part, Group) else (part,)


def node_of(part: Part) -> Node | None:
    return part.owner if isinstance(part, Group) else part


def label_of(part: Part) -> str:
    return part.label if isinstance(part, Group) else part.name.rpartition("/")[2]


class Outline:
    """Scopes first. A crowded one is then divided by statement, by repetition, and by position."""

    def __init__(self, graph: Graph, sources: Sources, kept: Kept | None, fold: bool) -> None:
        self.graph, self.sources = graph, sources
        self._kept, self._folds = kept or {}, fold
        self.levels = Levels(graph)
        self._position: dict[Node, int] = {}
        self.literals: dict[Node, list[Node]] = {}  # Scalar constants, by their first reader.
        self.root = Group(self, "scope", "", self._members(graph.body))

    def trail(self, node: Node, into: bool = False) -> list[Group]:
        """The groups to open to see `node`, or `into` it. There are none if it is out of focus."""
        if is_literal(node):
            node = next(iter(self.graph.readers.get(node.outputs[0], ())), node)
        wanted, trail = {*node.enclosing(), node}, [self.root]
        while part := next(
            (p for p in trail[-1].parts if not wanted.isdisjoint(nodes_of(p))), None
        ):
            if not isinstance(part, Group) or (part.owner is node and not into):
                return trail
            trail.append(part)
            if part.owner is not node:
                wanted -= {part.owner}
        return []

    def divide(self, group: Group) -> list[Part]:
        if group.owner:
            return [*self._bodies(group.owner), group.owner]
        parts = self._by_scope(group)
        has_layers = any(
            isinstance(p, Group) and p.scope and p.scope.module is not None for p in parts
        )
        if len(parts) > _MOST_PARTS or (
            self._crowded and (has_layers or len(parts) > _MOST_PARTS / 2)
        ):
            parts = self._by_statement(parts, group.depth)
        if self._folds and (len(parts) > _MOST_PARTS or not self._kept):
            parts = self._fold(parts)
        return self._in_ranges(parts)

    @functools.cached_property
    def _crowded(self) -> bool:
        return not self._kept and len(self.graph.nodes) > 4 * _MOST_PARTS

    def _members(self, body: Body) -> list[Node]:
        """The nodes of a body that get a box. Scalar constants are written on their readers."""
        nodes, folded = self._kept.get(body, body.nodes), set()
        for position, node in enumerate(nodes):
            self._position[node] = position
            for tensor in node.inputs:
                if is_literal(tensor.node) and tensor.node not in folded:
                    folded.add(tensor.node)
                    self.literals.setdefault(node, []).append(tensor.node)
        return [node for node in nodes if node not in folded]

    def _bodies(self, owner: Node) -> Iterator[Part]:
        for number, body in enumerate(owner.bodies):
            nodes = self._members(body)
            # A forward body can hold residuals for its derivative, which are named from elsewhere.
            split = [
                [n for n in nodes if n.name.startswith("gradients/") == b] for b in (False, True)
            ]
            if groups := [self._scope(some) for some in split if some]:
                first, *strays = groups
                for stray in strays:
                    stray.label = "gradients"
                parts = [*first.parts, *strays]
                label = body_label(owner, number)
                group = Group(self, "body", label, nodes, path=first.path, given=parts)
                yield from parts if len(owner.bodies) == 1 else [group]

    def _scope(self, nodes: list[Node], depth: int = 0) -> Group:
        """The innermost scope that holds all of these nodes."""
        shared = shared_start(list({self.levels.of(node) for node in nodes}))
        label, path = "/".join(shared[depth:]), "/".join(shared)
        return Group(self, "scope", label, nodes, len(shared), path)

    def _single(self, node: Node) -> Part:
        if node.inner is None:
            return node
        kinds: dict[type, Kind] = {Loop: "loop", Branch: "branch"}
        return Group(
            self, kinds.get(type(node.inner), "call"), label_of(node), [node], path=node.name
        )

    def _by_scope(self, group: Group) -> list[Part]:
        depth, parts = group.depth, list[Part]()
        scopes = collections.defaultdict(list)
        for node in group.nodes:
            if level := self.levels.of(node)[depth : depth + 1]:
                scopes[level, self.levels.is_given(node)].append(node)
            else:
                parts.append(self._single(node))
        for nodes in scopes.values():
            scope = self._scope(nodes, depth)
            is_layer = scope.scope and scope.scope.module is not None
            parts.append(scope if nodes[1:] or is_layer else self._single(nodes[0]))
        # By their ends, since JAX computes some of the backward pass early.
        return sorted(parts, key=lambda part: self._position[nodes_of(part)[-1]])

    def _by_statement(self, parts: list[Part], depth: int) -> list[Part]:
        """Gather neighbours from one line, in the outermost function where their lines differ.

        A line that calls most of the user's code is the model, and shows that code's lines instead.
        """
        stacks = {part: node.stack for part in parts if (node := node_of(part)) and node.stack}
        users = {stack: _users_depth(stack) for stack in set(stacks.values())}

        def gather(some: list[Part], level: int) -> Iterator[Part]:
            deeper = {part for part in some if part in stacks and users[stacks[part]] > level}
            for line, items in itertools.groupby(some, lambda p: stacks.get(p, ())[level:][:1]):
                run = list(items)
                if line and (
                    len(run) == len(parts) or 2 * len(deeper.intersection(run)) > len(deeper)
                ):
                    yield from gather(run, level + 1)
                elif line and len(run) >= _LEAST_STATEMENT:
                    members = _joined(run)
                    yield Group(
                        self,
                        "statement",
                        _statement(self.sources, self.levels, members, level),
                        members,
                        depth,
                    )
                else:
                    yield from run

        level = len(shared_start(list(users) or [()]))
        if len(stacks) < len(parts):  # Even if they all come from one line, they are not alone.
            level = max(min(level - 1, min(users.values(), default=0)), 0)
        return list(gather(parts, level))

    def _fold(self, parts: list[Part]) -> list[Part]:
        """Show a layer that repeats once, followed by one box for its copies."""
        found, done = list[Part](), 0
        for start, period, count in find_repeats(list(map(_signature, parts))):
            end = start + period * count
            nodes = _joined(parts[start:end])
            layered = len(nodes) > period * count > 2 and nodes[0].phase != "input"
            layered &= self._crowded or count > _FEW_LAYERS
            if len(nodes) < (_LEAST_REPEAT if layered else 2 * _MOST_PARTS):
                continue
            layers = [self._range(parts[i : i + period]) for i in range(start, end, period)]
            rest = self._range(layers[1:]) if count > 2 else layers[1]
            copies = Group(self, "copies", label_of(rest), nodes_of(rest), count=count - 1)
            copies.given = rest.parts if isinstance(rest, Group) and count > 2 else [rest]
            first = self._in_ranges(parts[start : start + period])
            repeat = Group(self, "repeat", _span(parts[start:end]), nodes, count=count)
            if line := self._calling_line(parts[start : start + period], nodes, parts):
                repeat.label = copies.label = line
            repeat.given = [*first, copies]
            found += [*parts[done:start], repeat]
            done = end
        return found + parts[done:]

    def _calling_line(
        self, layer: Sequence[Part], nodes: Sequence[Node], parts: Sequence[Part]
    ) -> str | None:
        """For layers with no scopes, the user's line that runs them and no other of `parts`."""
        if any(isinstance(part, Group) and part.kind == "scope" for part in layer):
            return None
        stack = shared_start([node.stack for node in nodes])
        frame = next((frame for frame in reversed(stack) if is_user_file(frame.file)), None)
        inside = set(nodes)
        if not frame or any(
            frame in n.stack for n in _joined(parts) if n not in inside and n.op != CONSTANT
        ):
            return None
        return self.sources.line(frame.file, frame.line).strip()

    def _range(self, parts: list[Part]) -> Part:
        if len(parts) == 1:
            return parts[0]
        return Group(self, "range", _span(parts), _joined(parts), given=self._in_ranges(parts))

    def _in_ranges(self, parts: list[Part]) -> list[Part]:
        while len(parts) > 2 * _MOST_PARTS:
            size = min(_MOST_PARTS, -(-len(parts) // 8))
            parts = [self._range(parts[i : i + size]) for i in range(0, len(parts), size)]
        return parts


def is_literal(node: Node) -> bool:
    return node.op == CONSTANT and not node.outputs[0].shape


def _joined(parts: Sequence[Part]) -> list[Node]:
    return [node for part in parts for node in nodes_of(part)]


def body_label(owner: Node, number: int) -> str:
    if isinstance(owner.inner, Loop):
        return ("test", "body")[number]
    return ("false", "true")[number] if len(owner.bodies) == 2 else f"branch {number}"


def _users_depth(stack: tuple[Frame, ...]) -> int:
    """The depth of the user's innermost function that is no `lambda`."""
    frames = reversed(list(enumerate(stack)))
    named = (i for i, f in frames if is_user_file(f.file) and not f.function.endswith("<lambda>"))
    return next(named, 0)


def _statement(sources: Sources, levels: Levels, nodes: Sequence[Node], level: int) -> str:
    """The user's own words for a line, or the function that a library's line calls."""
    stack = shared_start([node.stack for node in nodes if len(node.stack) > level])
    frame = next((f for f in reversed(stack[level:]) if is_user_file(f.file)), stack[level])
    if is_user_file(frame.file) and (text := sources.line(frame.file, frame.line).strip()):
        variable = None if levels.is_leaf(nodes[-1]) else variable_of(nodes[-1])
        returns = variable and text.startswith("return ") and nodes[-1].phase == "forward"
        return f"{variable} = {text.removeprefix('return ')}" if returns else text
    if called := stack[stack.index(frame) + 1 :]:
        return called[0].function.rpartition(".")[2]
    return f"{frame.function.split('.<locals>')[0]}:{frame.line}"


def _span(parts: Sequence[Part]) -> str:
    named = [p for p in parts if isinstance(p, Group) and p.kind != "statement" and not p.owner]
    labels = [group.label for group in named] or [label_of(nodes_of(part)[-1]) for part in parts]
    first, last = labels[0].split(" … ")[0], labels[-1].split(" … ")[-1]
    return first if first == last else f"{first} … {last}"


def _signature(part: Part) -> int:
    """Equal for like layers: those with the same operations, and one name but for its number."""
    stem = part.label.rstrip("_0123456789") if isinstance(part, Group) and not part.owner else ""
    return hash((stem, *((node.op, *(t.shape for t in node.outputs)) for node in nodes_of(part))))
