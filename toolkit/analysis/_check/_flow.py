"""The flow of data through a graph, with every call opened."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Container, Iterable, Sequence

import jax
import numpy as np

from ..._source import Frame, is_user_file
from ..._values import is_numeric, to_numpy
from ...graph import (
    CONSTANT,
    IDENTITY,
    INPUT,
    PARAMETER,
    Call,
    Excerpt,
    Graph,
    Loop,
    Missing,
    Node,
    Tensor,
    Trait,
    body_of,
    flows,
    ops_with,
    traits,
    upstream,
    walk,
)

SAME = ops_with(Trait.SHAPES | Trait.CASTS) | {"stop_gradient"}  # The same numbers, all of them.
CAST = ops_with(Trait.CASTS)
PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# What a library does to an argument before it uses it. `max` is how `bincount` clips.
_PASSES = SAME | ops_with(Trait.INDEXES) | {"random_wrap", "random_unwrap", "max"}

Test = Callable[[Tensor], object]


class Flow:
    """Edges between operations, whatever calls they lie in.

    A call's output, its parameter and a copy are all the same value as some operation's output,
    their `source`. Every method gives sources.

    In a step of a loop, the graph's outputs are only those that someone asked about. It is then
    `open_ended`: whatever nothing reads may have been handed on, and counts as a result.
    """

    def __init__(self, graph: Graph, open_ended: bool = False) -> None:
        self.graph, self.open_ended = graph, open_ended
        self.position = {node: i for i, node in enumerate(walk(graph.body))}
        self._alias: dict[Tensor, Tensor] = {}
        for node in self.position:
            if isinstance(node.inner, Call):
                body = node.inner.body
                self._alias.update(zip((p.outputs[0] for p in body.parameters), node.inputs))
                self._alias.update(zip(node.outputs, body.results))
            elif traits(node) & (Trait.COPIES | Trait.PLACES):
                self._alias.update(zip(node.outputs, node.inputs))
        self._before = collections.defaultdict[Tensor, list[Tensor]](list)
        self._after = collections.defaultdict[Tensor, list[Tensor]](list)
        self._readers = collections.defaultdict[Tensor, list[Node]](list)
        self._by_op = collections.defaultdict[str, list[Node]](list)
        for node in self.position:
            if not (node.outputs and node.outputs[0] in self._alias):
                self._add(node)

    def _add(self, node: Node) -> None:
        if not node.inner:
            self._by_op[node.op].append(node)
        if is_forward(node):
            for tensor in dict.fromkeys(self.inputs(node)):
                self._readers[tensor].append(node)
        own = ((a, b) for a in node.inputs for b in node.outputs)
        for start, end in flows(node) if node.inner else own:
            self._before[self.source(end)].append(self.source(start))
            self._after[self.source(start)].append(self.source(end))

    def source(self, tensor: Tensor) -> Tensor:
        while tensor in self._alias:
            tensor = self._alias[tensor]
        return tensor

    def inputs(self, node: Node) -> list[Tensor]:
        return list(map(self.source, node.inputs))

    def readers(self, tensor: Tensor) -> Sequence[Node]:
        """The forward operations, loops and branches that read a tensor."""
        return self._readers.get(self.source(tensor), ())

    def every(self, *ops: str) -> list[Node]:
        """These operations, in order, even in derivative code and in dead code."""
        found = (node for op in ops for node in self._by_op.get(op, ()))
        return sorted(found, key=self.position.__getitem__)

    def forward(self, *ops: str) -> list[Node]:
        """These operations, where they are forward code that some result or loss needs."""
        return [n for n in self.every(*ops) if is_forward(n) and n.outputs[0] in self.live]

    def upstream(self, roots: Iterable[Tensor], through: Test = bool) -> dict[Tensor, None]:
        """The roots and what they come from. It goes on only from tensors that pass `through`."""
        before = self._before
        return upstream(map(self.source, roots), lambda t: before.get(t, ()) if through(t) else ())

    def downstream(self, roots: Iterable[Tensor], into: Test = bool) -> dict[Tensor, None]:
        """The roots and what forward code makes of them, as far as the tensors pass `into`."""

        def onward(tensor: Tensor) -> list[Tensor]:
            return [t for t in self._after.get(tensor, ()) if is_forward(t.node) and into(t)]

        return upstream(map(self.source, roots), onward)

    def same_shape_behind(self, tensor: Tensor) -> list[Tensor]:
        """A tensor, and those of its shape from which it is computed element by element."""
        found = self.upstream([tensor], lambda t: t.shape == tensor.shape and is_elementwise(t))
        return [t for t in found if t.shape == tensor.shape]

    def behind(self, tensor: Tensor, ops: Container[str] = SAME) -> Tensor:
        """The tensor before a chain of these operations, each of which has one array operand."""
        while (node := (tensor := self.source(tensor)).node).op in ops and not node.inner:
            tensor = next((t for t in node.inputs if self.number(t) is None), node.inputs[0])
        return tensor

    def outside(self, tensor: Tensor) -> Tensor:
        """For a parameter of a loop or a branch, what it starts from, outside all of them."""
        while (tensor := self.source(tensor)).node.op == PARAMETER:
            tensor = self._operand_for(tensor)
        return tensor

    def _operand_for(self, parameter: Tensor) -> Tensor:
        node, body = parameter.node, body_of(parameter.node)
        assert node.parent and body
        return node.parent.operands_for(body)[body.parameters.index(node)]

    def number(self, tensor: Tensor) -> float | None:
        """The value of a real literal, or of an array that is filled with one."""
        while (node := (tensor := self.source(tensor)).node).op in SAME | {"neg"}:
            if node.op == "neg":
                return None if (value := self.number(node.inputs[0])) is None else -value
            tensor = node.inputs[0]
        if node.op != CONSTANT or tensor.shape or not node.stored or not is_numeric(tensor.dtype):
            return None
        stored = node.stored[0]
        if isinstance(stored, Missing | Excerpt) or tensor.dtype.kind == "c":
            return None
        return float(to_numpy(stored) if isinstance(stored, jax.Array) else np.asarray(stored))

    @functools.cached_property
    def outputs(self) -> list[Tensor]:
        """The results, as tensors of the graph's own body."""
        nodes = (n for n in self.graph.body.nodes if self.open_ended and n.inputs and is_forward(n))
        made = (t for node in nodes for t in node.outputs if t.phase == "forward" and not t.is_ref)
        return [*self.graph.outputs, *(t for t in made if t not in self.graph.readers)]

    @functools.cached_property
    def results(self) -> set[Tensor]:
        return set(map(self.source, self.outputs))

    @functools.cached_property
    def losses(self) -> list[Tensor]:
        """What the step differentiated."""
        found = (t.loss for node in self.position for t in node.outputs if t.loss)
        return list(dict.fromkeys(map(self.source, found)))

    @functools.cached_property
    def live(self) -> dict[Tensor, None]:
        """What a result, a gradient or an effect depends on."""
        effects = (
            t for node in self.position if node.effectful and not node.inner for t in node.inputs
        )
        forward = (n.differentiates for n in self.position if "transpose" in n.transforms)
        differentiated = (t for node in forward if node for t in node.outputs)
        return self.upstream([*self.results, *self.losses, *effects, *differentiated])

    def is_passed_in(self, tensor: Tensor, node: Node) -> bool:
        """Whether the user made an operand, and not the library whose code reads it."""
        if is_users(node):
            return True
        made = self.behind(tensor, _PASSES)
        while made.node.op == PARAMETER and (loop := made.node.parent):
            if carried_to(made) and not is_users_loop(loop, node):
                return False
            made = self.behind(self._operand_for(made), _PASSES)
        maker = made.node
        return maker.op == INPUT or is_users(maker) or user_stack(maker) != user_stack(node)

    def name(self, tensor: Tensor) -> str:
        """A name to show. A loop's state is called by the input that it starts from."""
        tensor = self.source(tensor)
        call = visible(tensor.node)
        tensor = next((t for t in call.outputs if self.source(t) is tensor), tensor)
        outer = self.outside(tensor)
        named = (
            outer if outer.node.op in (INPUT, IDENTITY) and outer.shape == tensor.shape else tensor
        )
        return named.node.name if len(named.node.outputs) == 1 else named.name


def is_forward(node: Node) -> bool:
    return node.phase != "backward" and not node.repeats


def is_at_users_line(node: Node) -> bool:
    """Whether no library but JAX lies between the user's code and this operation."""
    return not node.stack or is_user_file(node.stack[-1].file)


def is_users(node: Node) -> bool:
    """Whether the user asked for this very operation, and not for a function that has it."""
    return is_at_users_line(node) and not any(outer.is_library_call for outer in node.enclosing())


def is_users_loop(loop: Node, inside: Node) -> bool:
    """Whether the user wrote a loop, or the part of its body that has a node."""
    return is_users(loop) or len(user_stack(inside)) > len(user_stack(loop))


def is_elementwise(tensor: Tensor) -> bool:
    return Trait.ELEMENTWISE in traits(tensor.node)


def is_integer(tensor: Tensor) -> bool:
    return is_numeric(tensor.dtype) and jax.dtypes.issubdtype(tensor.dtype, np.integer)


def is_real(tensor: Tensor) -> bool:
    return is_numeric(tensor.dtype) and jax.dtypes.issubdtype(tensor.dtype, np.floating)


def is_rescaled(tensor: Tensor) -> bool:
    """Whether it is an array that is multiplied or divided by one number."""
    return tensor.node.op in ("mul", "div") and any(not t.shape for t in tensor.node.inputs)


def user_stack(node: Node) -> tuple[Frame, ...]:
    return tuple(frame for frame in node.stack if is_user_file(frame.file))


def scope(node: Node) -> Node | None:
    """The innermost loop, branch or `shard_map` around a node."""
    outer = node.parent
    while outer and isinstance(outer.inner, Call):
        outer = outer.parent
    return outer


def carried_to(tensor: Tensor) -> Tensor | None:
    """For a loop's carry, the result of the body that takes its place in the next iteration."""
    node = tensor.node
    loop = node.parent.inner if node.op == PARAMETER and node.parent else None
    if not isinstance(loop, Loop) or node not in loop.body.parameters:
        return None
    slot = loop.body.parameters.index(node) - loop.consts
    return loop.body.results[slot] if 0 <= slot < loop.carries else None


def is_loop_constant(tensor: Tensor) -> bool:
    node = tensor.node
    loop = node.parent.inner if node.op == PARAMETER and node.parent else None
    return isinstance(loop, Loop) and node in loop.body.parameters[: loop.consts]


def is_state(tensor: Tensor) -> bool:
    """Whether a step or an iteration begins with this array, and so may hand it on."""
    is_given = tensor.node.op == INPUT or carried_to(tensor) or is_loop_constant(tensor)
    return bool(is_given) and not tensor.is_ref


def visible(node: Node) -> Node:
    """The node that views show for this one: the outermost library call around it, or itself."""
    return next((outer for outer in node.enclosing() if outer.is_library_call), node)
