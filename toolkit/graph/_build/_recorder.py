"""The one recorder. Lazy mode and `trace` both build their graphs through it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._compat import jaxprs, private
from ..._source import Origin
from .._graph import Graph
from .._ir import (
    CONSTANT,
    IDENTITY,
    INPUT,
    PARAMETER,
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
)
from .._lookup import parse_name
from .._walk import pruned
from ._cotangents import link_cotangents
from ._equations import places_of
from ._names import Mark, Namer
from ._origins import Place, Places
from ._phases import mark_phases
from ._rule_lines import restore_lines

_DISSOLVED = {"remat2", "closed_call", "call", "eval_jaxpr"}


class Recorder:
    """Turns primitives and jaxprs into nodes, and then into a `Graph`.

    `find` gives the tensor, if there is one, for an array that a jitted function has captured.
    """

    def __init__(self, find: Callable[[Any], Tensor | None] = lambda value: None) -> None:
        private.require("graphs")
        self._find, self._depth = find, 0
        self._nodes: list[Node] = []  # Of the body that is being recorded.
        self._inputs: dict[Node, Any] = {}
        self._stacks = Places()
        self._places: dict[Node, Place] = {}
        self._namer = Namer(self._places)
        self._derivatives: dict[Node, Node] = {}
        self._fields: Mapping[str, Any] = {}
        self._folded: set[Node] = set()
        self._tuple: Node | None = None  # The latest node of a `name` with slots.

    def input(self, name: str, aval: Any, value: Any = None, **fields: Any) -> Tensor:
        """An argument of the graph, with its recorded value if it has one."""
        node = new_node(INPUT, (), [aval], phase="input", **fields)
        self._inputs[node] = value
        self.suggest(node.outputs[0], name)
        return node.outputs[0]

    def constant(self, value: Any, aval: Any, origin: Origin) -> Tensor:
        return self._constant(value, aval, self._stacks.of(origin))

    def suggest(self, tensor: Tensor, name: str) -> None:
        """Say that the user holds `tensor` under this variable and tree path."""
        self._namer.suggest(tensor, name)

    def suggest_constants(self, names: Mapping[int, str]) -> None:
        """Say which variables hold captured values, given by their `id`."""
        for node in self._nodes:
            if node.op == CONSTANT and node.stored and id(node.stored[0]) in names:
                self.suggest(node.outputs[0], names[id(node.stored[0])])

    def link(self, tensor: Tensor, loss: Tensor, cotangent: Tensor) -> None:
        """Say that `cotangent` is the derivative of `loss` with respect to `tensor`."""
        set_fields(tensor, loss=loss, cotangent=cotangent)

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
        results = self._inline(jaxpr, inputs, self._stacks.of(origin), own_frames, starts)
        self._fields = {}
        if differentiates is not None:
            for position, (start, end) in enumerate(zip(starts, [*starts[1:], len(self._nodes)])):
                for node in self._nodes[start:end]:
                    if position in recomputed:
                        place = self._places[node]
                        self._places[node] = dataclasses.replace(place, recomputed=True)
                    else:
                        self._derivatives[node] = differentiates
        if stored is not None:
            _keep(self._nodes[first:], dict(zip(results, stored)))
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
        body = self._close(tuple(self._inputs), [*self._inputs, *self._nodes], results)
        sites = mark_phases(body, self._places, self._derivatives)
        link_cotangents(body, sites)
        restore_lines(itertools.chain(*sites.values()), self._places, self._stacks)
        self._namer.study(body)
        if prune:
            body = pruned(body, backward)
        aliases, dropped = self._namer.name(body), self._stacks.droppable()
        if in_tree is not None:
            return Graph(body, in_tree, out_tree, aliases, dropped=dropped)
        arguments = tuple(self._inputs[node] for node in body.parameters)
        in_tree = jax.tree.structure(((0,) * len(arguments), {}))
        return Graph(body, in_tree, out_tree, aliases, arguments, dropped=dropped)

    def _add(
        self, op: str, inputs: Sequence[Tensor], avals: Sequence[Any], place: Place, **fields: Any
    ) -> list[Tensor]:
        node = new_node(op, inputs, avals, **self._fields, **fields)
        self._nodes.append(node)
        self._places[node] = place
        return list(node.outputs)

    def _constant(self, value: Any, aval: Any, place: Place) -> Tensor:
        return self._add(CONSTANT, (), [aval], place, stored=(value,))[0]

    def _captured(self, value: Any, aval: Any, place: Place) -> Tensor:
        known = self._find(value)
        if known and not self._depth:
            return known
        tensor = self._constant(value, aval, place)  # A body reads only its own nodes.
        set_fields(tensor.node, repeats=known and known.node)
        return tensor

    def _inline(
        self,
        closed: Any,
        inputs: Sequence[Tensor],
        call: Place,
        own_frames: bool,
        starts: list[int] | None = None,
    ) -> list[Tensor]:
        jaxpr, consts = jaxprs.open_jaxpr(closed)
        tensors = dict(zip(jaxpr.invars, inputs))
        for var, value in zip(jaxpr.constvars, consts):
            tensors[var] = self._captured(value, var.aval, call)

        def read(atom: Any, place: Place) -> Tensor:
            if isinstance(atom, jaxprs.Literal):
                return self._constant(atom.val, atom.aval, place)
            return tensors[atom]

        for eqn, place in zip(jaxpr.eqns, places_of(jaxpr.eqns, call, self._stacks, own_frames)):
            if starts is not None:
                starts.append(len(self._nodes))
            operands = [read(atom, place) for atom in eqn.invars]
            tensors.update(zip(eqn.outvars, self._equation(eqn, operands, place)))
        return [read(atom, call) for atom in jaxpr.outvars]

    def _equation(self, eqn: Any, inputs: list[Tensor], place: Place) -> list[Tensor]:
        op, params = eqn.primitive.name, jaxprs.without_compiler_options(eqn.params)
        inner: Inner | None = None
        title = None
        if op == "name":
            return [self._named(inputs[0], params["name"], place)]
        if op in ("convert_element_type", "copy") and (folded := self._fold(inputs[0], eqn, place)):
            return [folded]
        if (called := jaxprs.call_body(op, params)) is not None:
            title = params["name"] if op == "jit" else jaxprs.function_name(called)
            title = title.strip("_<>") or op
            library = op != "shard_map" and not self._stacks.is_users(called, op, place)
            if op == "jit" and not library and place.stack.users and params["name"] != "__call__":
                place = place.scoped(title)
            if op in _DISSOLVED or (op == "jit" and not library):
                return self._inline(called, inputs, place, True)
            if op == "jit" and jaxprs.is_inlined(params):
                return self._inline(called, inputs, place, False)
            body = self._body(called, place, library)
            inner = Shards(body) if op == "shard_map" else Call(body, library)
            op = title if library else op
        elif loop := jaxprs.loop_form(op, params):
            test = loop.test and self._body(loop.test, place)
            inner = Loop(self._body(loop.body, place), test, *loop[2:])
        elif op == "cond":
            inner = Branch(tuple(self._body(branch, place) for branch in params["branches"]))
        if inner:
            effectful = any(node.effectful for body in inner.bodies for node in body.nodes)
        else:
            effectful = jaxprs.has_effects(eqn)
        avals = [var.aval for var in eqn.outvars]
        fields = {"params": params, "primitive": eqn.primitive, "context": eqn.ctx}
        outputs = self._add(op, inputs, avals, place, inner=inner, effectful=effectful, **fields)
        if title:
            self._namer.titles[self._nodes[-1]] = title
        return outputs

    def _body(self, closed: Any, call: Place, library: bool = False) -> Body:
        call = call.opened(library)
        outer, self._nodes = self._nodes, []
        jaxpr = jaxprs.open_jaxpr(closed)[0]
        inputs = [self._add(PARAMETER, (), [var.aval], call)[0] for var in jaxpr.invars]
        for tensor, name in zip(inputs, jaxprs.parameter_names(jaxpr)):
            self._namer.titles[tensor.node] = name
        self._depth += 1
        results = self._inline(closed, inputs, call, True)
        self._depth -= 1
        nodes, self._nodes = self._nodes, outer
        return self._close(tuple(nodes[: len(inputs)]), nodes, results)

    def _close(
        self, parameters: tuple[Node, ...], nodes: Sequence[Node], results: Sequence[Tensor]
    ) -> Body:
        unread = self._folded.intersection(nodes) if self._folded else None
        if unread:
            unread.difference_update(t.node for node in nodes for t in node.inputs)
            unread.difference_update(t.node for t in results)
            nodes = [n for n in nodes if n not in unread or n in self._namer.marks]
        return Body(parameters, tuple(nodes), tuple(results))

    def _fold(self, operand: Tensor, eqn: Any, place: Place) -> Tensor | None:
        """A Python number in the dtype that it is converted to, as tracing would have it."""
        source, aval = operand.aval, eqn.outvars[0].aval
        if operand.node.op != CONSTANT or source.shape or not operand.node.stored:
            return None
        value = operand.node.stored[0]
        exact = source.dtype == aval.dtype
        widens = jnp.issubdtype(aval.dtype, jnp.floating) and source.dtype.kind in "biuf"
        if isinstance(value, jax.Array) or not (exact or widens):
            return None
        self._folded.add(operand.node)
        with np.errstate(over="ignore"):
            return self._constant(np.asarray(value, source.dtype).astype(aval.dtype), aval, place)

    def _named(self, tensor: Tensor, label: str, place: Place) -> Tensor:
        """What `name` gave back. Its label is `x` for one value, and `x:1` for one of several."""
        name, digits = parse_name(label)
        producer, chosen = tensor.node, self._namer.chosen
        if place.recomputed or (producer.op == INPUT and self._namer.holds(tensor, label)):
            return tensor
        if digits is None or len(digits) > 6:
            if len(producer.outputs) > 1 or not producer.primitive or producer in chosen:
                (tensor,) = self._add(IDENTITY, [tensor], [tensor.aval], place)
            else:
                self._namer.marks[self._nodes[-1]].append(Mark(place, tensor))
            chosen[tensor.node] = label
            return tensor
        # Each slot comes on its own, and joins the node of the slots just before it.
        slot, at = (
            int(digits),
            -2 if producer.op == CONSTANT and producer in self._nodes[-1:] else -1,
        )
        node = self._tuple
        open_ = node and chosen[node] == name and len(node.inputs) <= slot and node is not producer
        if node and open_ and node in self._nodes[at:][:1]:
            del self._nodes[at]
        else:
            node = self._tuple = new_node(IDENTITY, (), (), **self._fields)
            self._places[node], chosen[node] = place, name
        dropped = [filler() for _ in range(slot - len(node.inputs))]
        inputs = [*(constant.outputs[0] for constant in dropped), tensor]
        added = [Tensor(node, i, t.aval) for i, t in enumerate(inputs, len(node.inputs))]
        set_fields(node, inputs=(*node.inputs, *inputs), outputs=(*node.outputs, *added))
        self._nodes += [*dropped, node]
        return node.outputs[slot]


def _keep(nodes: Sequence[Node], values: Mapping[Tensor, Any]) -> None:
    """Store the results that a replay could not give, as it never runs a callback again."""
    lost: set[Tensor] = set()
    for node in nodes:
        calls_back = node.primitive is not None and node.effectful and not node.inner
        if calls_back or not lost.isdisjoint(node.inputs):
            lost.update(node.outputs)
        elif not node.effectful:
            continue
        if all(tensor in values for tensor in node.outputs):
            set_fields(node, stored=tuple(values[tensor] for tensor in node.outputs))
