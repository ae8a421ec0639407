"""A private copy of a graph, which can be changed in place."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._compat import Aval, Function, jaxprs
from .._capture import trace
from .._edges import body_of, counts_backwards
from .._graph import Graph
from .._ir import PARAMETER, Body, Branch, Call, Loop, Node, Tensor, new_node, set_fields, walk
from .._subgraph import copy_of

# The parameters of an identity that has taken over the name of a node with several outputs.
HOLDS_NAME = {"holds_name": True}


class Use(NamedTuple):
    """One place at which a tensor is read: an input of a node, or a result of a body."""

    reader: Node | Body
    position: int

    @property
    def tensor(self) -> Tensor:
        return self._all[self.position]

    @property
    def _all(self) -> tuple[Tensor, ...]:
        return self.reader.inputs if isinstance(self.reader, Node) else self.reader.results

    def read(self, tensor: Tensor) -> None:
        """Make it read another tensor."""
        tensors = (*self._all[: self.position], tensor, *self._all[self.position + 1 :])
        field = "inputs" if isinstance(self.reader, Node) else "results"
        set_fields(self.reader, **{field: tensors})


def loops_of(nodes: Sequence[Node]) -> list[Loop]:
    return [node.inner for node in nodes if isinstance(node.inner, Loop)]


def traced_body(fn: Function, avals: Sequence[Aval]) -> Body:
    """`fn`, which gives one array, as the body of a call."""
    body = trace(fn, *jaxprs.specs_of(avals)).body
    for node in body.parameters:
        set_fields(node, op=PARAMETER)
    return body


class Draft:
    """`graph` is the copy, and `copies` has its tensor for each of the original's.

    Parameters, operands and outputs are added after those that are there, so each `Use` and each
    slot stays valid. A constant of a loop is the exception, and only a `route` that need not
    be `matched` adds one.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.copies = copy_of(graph)
        self.aliases = dict(self.graph.aliases)
        self.without_rule: list[Node] = []  # Calls that an edit inside them has cost their rule.
        self._names = {*(node.name for node in self.nodes()), *self.aliases}
        self._counters: dict[Node, Tensor] = {}

    def nodes(self) -> Iterator[Node]:
        return walk(self.graph.body)

    def body(self, node: Node) -> Body:
        return body_of(node) or self.graph.body

    def uses(self, tensor: Tensor) -> list[Use]:
        body = self.body(tensor.node)
        readers: list[tuple[Node | Body, Sequence[Tensor]]] = [(n, n.inputs) for n in body.nodes]
        return [
            Use(reader, position)
            for reader, tensors in [*readers, (body, body.results)]
            for position, read in enumerate(tensors)
            if read is tensor
        ]

    def free_name(self, name: str) -> str:
        options = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(1)))
        self._names.add(free := next(option for option in options if option not in self._names))
        return free

    def call(self, op: str, name: str, inner: Body, inputs: Sequence[Tensor], like: Node) -> Node:
        """A call that has the line, phase and device of `like`. It is in no body yet."""
        for part in walk(inner):
            set_fields(part, name=self.free_name(f"{name}/{op}/{part.name}"))
            if part.op == PARAMETER or like.phase == "backward":
                set_fields(part, phase=like.phase, differentiates=like.differentiates)
                for tensor in part.outputs:
                    set_fields(tensor, phase=like.phase)
        return new_node(
            op,
            inputs,
            [tensor.aval for tensor in inner.results],
            inner=Call(inner, library=True),
            effectful=any(part.effectful for part in inner.nodes),
            name=name,
            **_placed_as(like),
        )

    def insert(self, node: Node, body: Body, position: int) -> None:
        """Put a node into a body, no sooner than after its parameters."""
        position = max(position, len(body.parameters))
        holder = self.holder(body)
        set_fields(body, nodes=(*body.nodes[:position], node, *body.nodes[position:]))
        set_fields(node, parent=holder)
        for outer in node.enclosing():
            set_fields(outer, effectful=outer.effectful or node.effectful)
            self.open(outer)

    def insert_after(self, node: Node, earlier: Node) -> None:
        body = self.body(earlier)
        self.insert(node, body, body.nodes.index(earlier) + 1)

    def holder(self, body: Body) -> Node | None:
        if body.nodes:
            return body.nodes[0].parent
        return next((node for node in self.nodes() if body in node.bodies), None)

    def iteration(self, node: Node) -> Tensor:
        """The number of a loop's iteration, as users count it, in that loop's body."""
        if node not in self._counters:
            loop = node.inner
            assert isinstance(loop, Loop)
            count = self._count_turns if loop.test else self._number_rows
            self._counters[node] = count(node, loop)
        return self._counters[node]

    def _number_rows(self, node: Node, loop: Loop) -> Tensor:
        step = -1 if counts_backwards(node) else 1
        numbers = self._made_before(node, lambda: jnp.arange(loop.length, dtype=np.int32)[::step])
        return self._pass(numbers, node, loop.body)

    def _count_turns(self, node: Node, loop: Loop) -> Tensor:
        assert loop.test
        shape = loop.test.results[0].shape  # Under `vmap`, each example has a count of its own.
        start = self._made_before(node, lambda: jnp.zeros(shape, np.int32))
        set_fields(node, inputs=(*node.inputs, start))
        self._parameter(node, loop.test, start.aval)
        counts = self._parameter(node, loop.body, start.aval)
        after = self.made_in(node, loop.body, lambda counts: counts + 1, [counts])
        self._give(node, loop.body, after, start.aval)
        set_fields(node, inner=dataclasses.replace(loop, carries=loop.carries + 1))
        return counts

    def in_test(self, node: Node) -> Tensor:
        """`iteration`, in the test of a `while_loop`."""
        counts, loop = self.iteration(node), node.inner
        assert isinstance(loop, Loop) and loop.test
        position = loop.body.parameters.index(counts.node) - loop.consts + loop.test_consts
        return loop.test.parameters[position].outputs[0]

    def route(self, tensor: Tensor, body: Body, *, matched: bool = False) -> Tensor | None:
        """A tensor's value in another body: one inside its own, or that of its derivative code.

        It is stacked on the way out of a loop, and scanned over on the way into the matching one.
        None if the loops do not match. From outside all loops it is taken in as a constant, unless
        they must be `matched`.
        """
        source, target = self._path(self.body(tensor.node)), self._path(body)
        shared = sum(itertools.takewhile(bool, (a == b for a, b in zip(source, target))))
        source, target = source[shared:], target[shared:]
        left, entered = (loops_of([node for node, _ in path]) for path in (source, target))
        lengths = [loop.length for loop in left]
        if (left or matched) and (None in lengths or lengths != [x.length for x in entered]):
            return None
        for node, inner in reversed(source):
            aval = tensor.aval
            if isinstance(node.inner, Loop):
                aval = jaxprs.stacked_type(aval, node.inner.length)
            tensor = self._give(node, inner, tensor, aval)
        for node, inner in target:
            is_constant = isinstance(node.inner, Loop) and not left
            tensor = (self._take_in if is_constant else self._pass)(tensor, node, inner)
        return tensor

    def _path(self, body: Body) -> list[tuple[Node, Body]]:
        """The nodes around a body, outermost first, each with its body that leads there."""
        if not (holder := self.holder(body)):
            return []
        return [*self._path(self.body(holder)), (holder, body)]

    def _give(self, node: Node, body: Body, tensor: Tensor, aval: Aval) -> Tensor:
        """A further output of a node. The other bodies of a branch give zeros for it."""
        self.open(node)
        for each in node.bodies if isinstance(node.inner, Branch) else [body]:
            result = tensor
            if each is not body:
                result = self.made_in(node, each, lambda: jnp.zeros(aval.shape, aval.dtype), [])
            set_fields(each, results=(*each.results, result))
        output = Tensor(
            node, len(node.outputs), aval, "backward" if node.phase == "forward" else node.phase
        )
        set_fields(node, outputs=(*node.outputs, output), stored=None)
        return output

    def _pass(self, tensor: Tensor, node: Node, body: Body) -> Tensor:
        """A further operand of a node, as a parameter of one of its bodies. A loop scans it."""
        self.open(node)
        set_fields(node, inputs=(*node.inputs, tensor))
        aval = jaxprs.row_type(tensor.aval) if isinstance(node.inner, Loop) else tensor.aval
        return {each: self._parameter(node, each, aval) for each in node.bodies}[body]

    def _take_in(self, tensor: Tensor, node: Node, body: Body) -> Tensor:
        """A further constant of a loop's body or test."""
        loop = node.inner
        assert isinstance(loop, Loop)
        field = "test_consts" if body is loop.test else "consts"
        count = getattr(loop, field)
        at = count + loop.test_consts * (body is loop.body)
        inner = dataclasses.replace(loop, **{field: count + 1})
        set_fields(node, inputs=(*node.inputs[:at], tensor, *node.inputs[at:]), inner=inner)
        return self._parameter(node, body, tensor.aval, count)

    def _parameter(self, node: Node, body: Body, aval: Aval, at: int | None = None) -> Tensor:
        name = self.free_name(f"{node.name}/edit_operand")
        new = new_node(PARAMETER, (), [aval], name=name, parent=node, **_placed_as(node))
        at = len(body.parameters) if at is None else at
        for field in "parameters", "nodes":
            old = getattr(body, field)
            set_fields(body, **{field: (*old[:at], new, *old[at:])})
        return new.outputs[0]

    def _made_before(self, node: Node, fn: Function) -> Tensor:
        body = self.body(node)
        return self.made_in(node, body, fn, [], body.nodes.index(node))

    def made_in(
        self, like: Node, body: Body, fn: Function, inputs: Sequence[Tensor], position: int = 0
    ) -> Tensor:
        """`fn(*inputs)`, computed at a position in a body."""
        name = self.free_name(f"{like.name}/edit_operand")
        inner = traced_body(fn, [tensor.aval for tensor in inputs])
        self.insert(new := self.call("edit_operand", name, inner, inputs, like), body, position)
        return new.outputs[0]

    def open(self, node: Node) -> None:
        """A call whose body has changed can no longer be bound whole, with its old jaxpr."""
        if not isinstance(node.inner, Call):
            return
        if node.has_custom_rule:
            self.without_rule.append(node)
            for part in node.parts():
                set_fields(part, from_rule=True)
        set_fields(node, primitive=None, params={})


def _placed_as(node: Node) -> dict[str, object]:
    phase = "backward" if node.phase == "backward" else "forward"
    owner = node.differentiates
    return {"stack": node.stack, "device": node.device, "phase": phase, "differentiates": owner}
