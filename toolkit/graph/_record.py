"""The one recorder. Lazy mode and `trace` both build their graphs through it."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax

from .._compat import jaxprs
from ._graph import Graph
from ._ir import (
    CONSTANT,
    INPUT,
    PARAMETER,
    Body,
    Branch,
    Call,
    Loop,
    Node,
    Tensor,
    new_node,
    settle,
)
from ._names import Namer
from ._phases import mark_phases
from ._source import Origin, is_user_file
from ._walk import ancestors

_DISSOLVED = {"jit", "remat2", "closed_call", "call", "eval_jaxpr"}
_CALLBACKS = {"pure_callback"}  # JAX calls it pure, but users can see it run.


class Recorder:
    """Turns primitives and jaxprs into nodes, and then into a `Graph`."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []  # Of the body that is being recorded.
        self._inputs: dict[Node, Any] = {}
        self._origins: dict[Node, Origin] = {}
        self._namer = Namer(self._origins)
        self._derivatives: dict[Node, Node] = {}
        self._fields: Mapping[str, Any] = {}

    def input(self, name: str, aval: Any, value: Any = None, **fields: Any) -> Tensor:
        """An argument of the graph, with its recorded value if it has one."""
        node = new_node(INPUT, (), [aval], phase="input", **fields)
        self._inputs[node] = value
        self.suggest(node.outputs[0], name)
        return node.outputs[0]

    def constant(self, value: Any, aval: Any, origin: Origin) -> Tensor:
        return self._add(CONSTANT, (), [aval], origin, stored=(value,))[0]

    def suggest(self, tensor: Tensor, name: str) -> None:
        """Say that the user holds `tensor` under this variable and tree path."""
        self._namer.suggest(tensor, name)

    def link(self, tensor: Tensor, loss: Tensor, cotangent: Tensor) -> None:
        """Say that `cotangent` is the derivative of `loss` with respect to `tensor`."""
        settle(tensor, loss=loss, cotangent=cotangent)

    def operation(
        self,
        jaxpr: Any,
        inputs: Sequence[Tensor],
        origin: Origin,
        *,
        own_frames: bool = False,
        differentiates: Node | None = None,
        recomputed: Container[int] = (),
        stored: Sequence[Any] | None = None,
        **fields: Any,
    ) -> list[Tensor]:
        """Record a jaxpr that was applied to `inputs` at `origin`.

        With `own_frames` its equations keep their own lines, and otherwise take that of the call.
        A pullback gives the node that it `differentiates`, and the positions of the equations
        that are `recomputed` forward code. `stored` holds results that a callback produced.
        `fields` are set on every node.
        """
        self._fields, first, starts = fields, len(self._nodes), list[int]()
        results = self._inline(jaxpr, inputs, origin, own_frames, starts)
        self._fields = {}
        if differentiates is not None:
            for position, (start, end) in enumerate(zip(starts, [*starts[1:], len(self._nodes)])):
                if position not in recomputed:
                    self._derivatives.update(dict.fromkeys(self._nodes[start:end], differentiates))
        if stored is not None:
            values = dict(zip(results, stored))
            for node in self._nodes[first:]:
                if node.effectful and all(tensor in values for tensor in node.outputs):
                    settle(node, stored=tuple(values[tensor] for tensor in node.outputs))
        return results

    def finish(
        self,
        results: Sequence[Tensor],
        out_tree: Any,
        *,
        in_tree: Any = None,
        prune: bool = False,
        backward: bool = False,
    ) -> Graph:
        """The graph of `results`. Without an `in_tree`, it takes its inputs one by one.

        `prune` leaves out what the results do not need, apart from their `backward` pass.
        """
        body = Body(tuple(self._inputs), (*self._inputs, *self._nodes), tuple(results))
        mark_phases(body, self._origins, self._derivatives)
        if prune:
            body = _pruned(body, backward)
        aliases = self._namer.name(body)
        if in_tree is not None:
            return Graph(body, in_tree, out_tree, aliases)
        arguments = tuple(self._inputs[node] for node in body.parameters)
        in_tree = jax.tree.structure(((0,) * len(arguments), {}))
        return Graph(body, in_tree, out_tree, aliases, arguments)

    def _add(
        self, op: str, inputs: Sequence[Tensor], avals: Sequence[Any], origin: Origin, **fields: Any
    ) -> list[Tensor]:
        node = new_node(op, inputs, avals, **self._fields, **fields)
        self._nodes.append(node)
        self._origins[node] = origin
        return list(node.outputs)

    def _inline(
        self,
        closed: Any,
        inputs: Sequence[Tensor],
        call: Origin,
        own_frames: bool,
        starts: list[int] | None = None,
    ) -> list[Tensor]:
        jaxpr, consts = jaxprs.open_jaxpr(closed)
        tensors = dict(zip(jaxpr.invars, inputs))
        for var, value in zip(jaxpr.constvars, consts):
            tensors[var] = self.constant(value, var.aval, call)

        def read(atom: Any, origin: Origin) -> Tensor:
            if isinstance(atom, jaxprs.Literal):
                return self.constant(atom.val, atom.aval, origin)
            return tensors[atom]

        for eqn in jaxpr.eqns:
            if starts is not None:
                starts.append(len(self._nodes))
            traceback = eqn.source_info.traceback if own_frames else None
            origin = Origin.of(traceback, eqn.source_info.name_stack).within(call)
            operands = [read(atom, origin) for atom in eqn.invars]
            tensors.update(zip(eqn.outvars, self._equation(eqn, operands, origin)))
        return [read(atom, call) for atom in jaxpr.outvars]

    def _equation(self, eqn: Any, inputs: list[Tensor], origin: Origin) -> list[Tensor]:
        op, params = eqn.primitive.name, eqn.params
        inner: Call | Loop | Branch | None = None
        if (called := jaxprs.call_body(op, params)) is not None:
            library = op != "shard_map" and not is_user_file(jaxprs.defined_in(called))
            if op == "jit" and not library:
                origin = dataclasses.replace(origin, scopes=(*origin.scopes, params["name"]))
            if op in _DISSOLVED and (op != "jit" or not library or jaxprs.is_inlined(params)):
                return self._inline(called, inputs, origin, op != "jit" or not library)
            inner = Call(self._body(called, origin, not library), library)
            op = params["name"] if op == "jit" else op
        elif loop := jaxprs.loop_form(op, params):
            test = loop.test and self._body(loop.test, origin)
            inner = Loop(self._body(loop.body, origin), test, *loop[2:])
        elif op == "cond":
            inner = Branch(tuple(self._body(branch, origin) for branch in params["branches"]))
        within = (node.effectful for body in (inner.bodies if inner else ()) for node in body.nodes)
        return self._add(
            op,
            inputs,
            [var.aval for var in eqn.outvars],
            origin,
            params=params,
            primitive=eqn.primitive,
            context=eqn.ctx,
            inner=inner,
            effectful=any(within) if inner else bool(eqn.effects) or op in _CALLBACKS,
        )

    def _body(self, closed: Any, call: Origin, own_frames: bool = True) -> Body:
        call = dataclasses.replace(call, scopes=())
        outer, self._nodes = self._nodes, []
        variables = jaxprs.open_jaxpr(closed)[0].invars
        inputs = [self._add(PARAMETER, (), [var.aval], call)[0] for var in variables]
        results = self._inline(closed, inputs, call, own_frames)
        nodes, self._nodes = tuple(self._nodes), outer
        return Body(nodes[: len(inputs)], nodes, tuple(results))


def _pruned(body: Body, backward: bool) -> Body:
    nodes = ancestors(body.nodes, body.results)
    if backward:
        kept = set(nodes)
        roots = [t for node in body.nodes if node.differentiates in kept for t in node.outputs]
        roots += [t.cotangent for node in nodes for t in node.outputs if t.cotangent]
        nodes = ancestors(body.nodes, [*body.results, *roots])
    kept = set(nodes)
    for tensor in (tensor for node in nodes for tensor in node.outputs):
        if tensor.cotangent and not (
            tensor.loss and {tensor.cotangent.node, tensor.loss.node} <= kept
        ):
            settle(tensor, cotangent=None, loss=None)
    return Body(tuple(node for node in nodes if node.op == INPUT), tuple(nodes), body.results)
