"""The one recorder. Lazy mode and `trace` both build their graphs through it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._compat import Aval, Eqn, Jaxpr, Value, jaxprs, primitives, private
from ..._source import named_leaves, visible_variables
from .._graph import Graph
from .._interpret import PureBody, PureNode, propagate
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
    walk,
)
from .._lookup import Leaves, parse_name
from .._op_traits import Trait, traits
from .._walk import pruned
from ._cotangents import link_cotangents
from ._equations import origins_of
from ._idle_calls import mark_idle_calls
from ._naming import Namer, Renaming, Returned, Survey
from ._origins import Origin, OriginFactory, SourceInfo
from ._phases import mark_phases
from ._rule_lines import restore_lines

_FOLDED = {"convert_element_type", "copy"}
_NO_SOURCE = SourceInfo()


class Recorder:
    """Turns primitives and jaxprs into nodes, and then into a `Graph`.

    `find` gives the tensor, if there is one, for an array that a jitted function has captured.
    """

    def __init__(self, find: Callable[[Value], Tensor | None] = lambda value: None) -> None:
        private.require("graphs")
        self._find, self._depth = find, 0
        self._nodes: list[Node] = []  # Of the body that is being recorded.
        self._inputs: dict[Node, Value] = {}
        self._factory = OriginFactory()
        self._origins: dict[Node, Origin] = {}
        self._survey = Survey(self._origins)
        self._namer = Namer(self._origins, self._survey)
        self._derivatives: dict[Node, Node] = {}
        self._fields: Mapping[str, object] = {}
        self._folded: set[Node] = set()
        self._tuple: Node | None = None  # The latest node of a `name` with slots.

    def input(self, name: str, aval: Aval, value: Value = None, **fields: object) -> Tensor:
        """An argument of the graph, with its recorded value if it has one."""
        node = new_node(INPUT, (), [aval], phase="input", **fields)
        self._inputs[node] = value
        self.suggest(node.outputs[0], name)
        return node.outputs[0]

    def constant(self, value: Value, aval: Aval, source: SourceInfo = _NO_SOURCE) -> Tensor:
        return self._constant(value, aval, self._factory.of(source))

    def suggest(self, tensor: Tensor, name: str) -> None:
        """Say that the user holds `tensor` under this variable and tree path."""
        self._survey.hold(tensor, name)

    def note_alive(self, tensors: Sequence[Tensor]) -> None:
        """Say that the program goes on to hold or read these, whether or not the graph does."""
        if self._nodes:
            self._survey.outlive[self._nodes[-1]] = tensors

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
        jaxpr: Jaxpr,
        inputs: Sequence[Tensor],
        source: SourceInfo = _NO_SOURCE,
        *,
        own_frames: bool = False,
        differentiates: Node | None = None,
        recomputed: Container[int] = (),
        stored: Sequence[Value] | None = None,
        **fields: object,
    ) -> list[Tensor]:
        """Record a jaxpr that was applied to `inputs` at `source`.

        With `own_frames` its equations keep their own lines, and otherwise take that of the call.
        A pullback gives the node that it `differentiates`, and the positions of the equations
        that are `recomputed` forward code. `stored` holds results that a callback produced.
        `fields` are set on every node.
        """
        self._fields, first, starts = fields, len(self._nodes), list[int]()
        results = self._inline(jaxpr, inputs, self._factory.of(source), own_frames, starts)
        self._fields = {}
        if differentiates is not None:
            for position, (start, end) in enumerate(zip(starts, [*starts[1:], len(self._nodes)])):
                for node in self._nodes[start:end]:
                    if position in recomputed:
                        origin = self._origins[node]
                        self._origins[node] = dataclasses.replace(origin, recomputed=True)
                    else:
                        self._derivatives[node] = differentiates
        if stored is not None:
            _store_callback_results(self._nodes[first:], dict(zip(results, stored)))
        return results

    def finish(
        self,
        results: Sequence[Tensor],
        out_tree: Any,
        *,
        in_tree: Any = None,
        prune: bool = False,
        backward: bool = False,
        paths: Sequence[str] = (),
    ) -> Graph:
        """The graph of `results`. Without an `in_tree`, it takes its inputs one by one.

        `prune` leaves out what the results do not need, apart from their `backward` pass. If the
        graph is that of a function, `paths` says where each result lies in what it returned.
        """
        body = self._close(tuple(self._inputs), [*self._inputs, *self._nodes], results)
        groups = mark_phases(body, self._origins, self._derivatives)
        link_cotangents(body, groups)
        mark_idle_calls(self._origins, (x.origin for xs in self._survey.marks.values() for x in xs))
        restore_lines(itertools.chain(*groups.values()), self._origins, self._factory)
        returned: Leaves = {
            tuple(filter(None, path.split("/"))): t for path, t in zip(paths, results)
        }
        self._survey.study(body, returned, functools.partial(self._visible_arrays, body))
        if prune:
            body = pruned(body, backward)
        aliases, scopes, trees = self._namer.name(body)
        arguments = None
        if in_tree is None:
            arguments = tuple(self._inputs[node] for node in body.parameters)
            in_tree = jax.tree.structure(((0,) * len(arguments), {}))
        dropped = self._factory.droppable()
        return Graph(
            body, in_tree, out_tree, aliases, arguments, dropped=dropped, scopes=scopes, trees=trees
        )

    def _visible_arrays(self, body: Body) -> Iterator[tuple[Tensor, str]]:
        """The tensors of the arrays that the user's variables hold now, with their names."""
        constants = collections.defaultdict[int, list[Tensor]](list)
        for node in walk(body):
            if node.op == CONSTANT and node.stored:
                constants[id(node.stored[0])] += node.outputs
        for name, x in named_leaves(visible_variables(), lambda x: isinstance(x, jax.Array)):
            yield from ((t, name) for t in (*constants.get(id(x), ()), self._find(x)) if t)

    def _add(
        self,
        op: str,
        inputs: Sequence[Tensor],
        avals: Sequence[Aval],
        origin: Origin,
        **fields: object,
    ) -> list[Tensor]:
        node = new_node(op, inputs, avals, transforms=origin.applied, **self._fields, **fields)
        self._nodes.append(node)
        self._origins[node] = origin
        return list(node.outputs)

    def _constant(self, value: Value, aval: Aval, origin: Origin) -> Tensor:
        return self._add(CONSTANT, (), [aval], origin, stored=(value,))[0]

    def _captured(self, value: Value, aval: Aval, origin: Origin) -> Tensor:
        known = self._find(value)
        if known and not self._depth:
            return known
        tensor = self._constant(value, aval, origin)  # A body reads only its own nodes.
        set_fields(tensor.node, repeats=known and known.node)
        return tensor

    def _inline(
        self,
        closed: Jaxpr,
        inputs: Sequence[Tensor],
        call: Origin,
        own_frames: bool,
        starts: list[int] | None = None,
    ) -> list[Tensor]:
        jaxpr, consts = jaxprs.open_jaxpr(closed)
        tensors = dict(zip(jaxpr.invars, inputs))
        for var, value in zip(jaxpr.constvars, consts):
            tensors[var] = self._captured(value, var.aval, call)

        def read(atom: Any, origin: Origin) -> Tensor:
            if isinstance(atom, jaxprs.Literal):
                return self._constant(atom.val, atom.aval, origin)
            return tensors[atom]

        for eqn, origin in zip(jaxpr.eqns, origins_of(jaxpr.eqns, call, self._factory, own_frames)):
            if starts is not None:
                starts.append(len(self._nodes))
            operands = [read(atom, origin) for atom in eqn.invars]
            tensors.update(zip(eqn.outvars, self._equation(eqn, operands, origin)))
        return [read(atom, call) for atom in jaxpr.outvars]

    def _equation(self, eqn: Eqn, inputs: list[Tensor], origin: Origin) -> list[Tensor]:
        op, params = eqn.primitive.name, jaxprs.without_compiler_options(eqn.params)
        inner: Inner | None = None
        title = None
        if op == "name":
            return [self._named(inputs[0], params["name"], origin)]
        if op in _FOLDED and (folded := self._fold(inputs[0], eqn, origin)):
            return [folded]
        if (called := jaxprs.call_body(op, params) or primitives.held_code(eqn)) is not None:
            title = params["name"] if op == "jit" else jaxprs.function_name(called)
            title = title.strip("_<>") or op
            library = op != "shard_map" and not self._factory.is_users(called, op, origin)
            users_jit = op == "jit" and not library
            if users_jit and origin.stack.user_depths and params["name"] != "__call__":
                origin = origin.scoped(title)
            if users_jit:
                return self._jitted(called, inputs, origin)
            if Trait.INLINED in traits(op):
                return self._inline(called, inputs, origin, True)
            if op == "jit" and jaxprs.is_inlined(params):
                return self._inline(called, inputs, origin, False)
            # JAX differentiates a solve as a whole, so no node in it is the transpose of another.
            whole = (
                dataclasses.replace(origin, transforms=()) if op in primitives.HOLD_CODE else origin
            )
            body = self._body(called, whole, library)
            inner = Shards(body) if op == "shard_map" else Call(body, library)
            op = title if library else op
        elif loop := jaxprs.loop_form(op, params):
            test = loop.test and self._body(loop.test, origin)
            inner = Loop(self._body(loop.body, origin), test, *loop[2:])
        elif op == "cond":
            inner = Branch(tuple(self._body(branch, origin) for branch in params["branches"]))
        # JAX sees no effect in a Lineax solve, whose only callback is the one that raises.
        if inner and eqn.primitive.name not in primitives.HOLD_CODE:
            effectful = any(node.effectful for body in inner.bodies for node in body.nodes)
        else:
            effectful = jaxprs.has_effects(eqn)
        avals = [var.aval for var in eqn.outvars]
        fields = {"params": params, "primitive": eqn.primitive, "context": eqn.ctx}
        outputs = self._add(op, inputs, avals, origin, inner=inner, effectful=effectful, **fields)
        if title:
            self._namer.titles[self._nodes[-1]] = title
        return outputs

    def _jitted(self, called: Jaxpr, inputs: Sequence[Tensor], origin: Origin) -> list[Tensor]:
        """Inline a user's jitted function, and note the paths of its arguments and its results."""
        first = len(self._nodes)
        results = self._inline(called, inputs, origin, True)
        if "jvp" not in origin.transforms:  # Differentiation adds to both.
            names = jaxprs.parameter_names(jaxprs.open_jaxpr(called)[0])
            self._survey.parameters += zip(inputs, names)
            last = next((n for n in reversed(self._nodes[first:]) if n.op != CONSTANT), None)
            leaves: Leaves = dict(zip(jaxprs.result_paths(called), results))
            if last and leaves:
                self._survey.returns[last].append(Returned(len(origin.stack.frames), leaves))
        return results

    def _body(self, closed: Jaxpr, call: Origin, library: bool = False) -> Body:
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
            nodes = [n for n in nodes if n not in unread or n in self._survey.marks]
        return Body(parameters, tuple(nodes), tuple(results))

    def _fold(self, operand: Tensor, eqn: Eqn, origin: Origin) -> Tensor | None:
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
            return self._constant(np.asarray(value, source.dtype).astype(aval.dtype), aval, origin)

    def _named(self, tensor: Tensor, label: str, origin: Origin) -> Tensor:
        """What `name` gave back. Its label is `x` for one value, and `x:1` for one of several."""
        name, digits = parse_name(label)
        producer, chosen = tensor.node, self._namer.chosen
        if origin.recomputed or (producer.op == INPUT and self._survey.holds(tensor, label)):
            return tensor
        if digits is None or len(digits) > 6:
            if len(producer.outputs) > 1 or not producer.primitive or producer in chosen:
                (tensor,) = self._add(IDENTITY, [tensor], [tensor.aval], origin)
            else:
                self._survey.marks[self._nodes[-1]].append(Renaming(origin, tensor))
            chosen[tensor.node] = label
            return tensor
        # Each slot comes on its own, and joins the node of the slots just before it.
        slot = int(digits)
        at = -2 if producer.op == CONSTANT and producer in self._nodes[-1:] else -1
        node = self._tuple
        is_open = (
            node and chosen[node] == name and len(node.inputs) <= slot and node is not producer
        )
        if node and is_open and node in self._nodes[at:][:1]:
            del self._nodes[at]
        else:
            node = self._tuple = new_node(IDENTITY, (), (), **self._fields)
            self._origins[node], chosen[node] = origin, name
        dropped = [filler() for _ in range(slot - len(node.inputs))]
        inputs = [*(constant.outputs[0] for constant in dropped), tensor]
        added = [Tensor(node, i, t.aval) for i, t in enumerate(inputs, len(node.inputs))]
        set_fields(node, inputs=(*node.inputs, *inputs), outputs=(*node.outputs, *added))
        self._nodes += [*dropped, node]
        return node.outputs[slot]


def _store_callback_results(nodes: Sequence[Node], values: Mapping[Tensor, Value]) -> None:
    """Store the results that a replay could not give, as it never runs a callback again."""

    def follows_effect(pure: PureNode, inputs: Sequence[bool]) -> list[bool]:
        return [any(inputs) or (pure.node.effectful and not pure.node.inner)] * len(pure.outputs)

    given = {t for node in nodes for t in node.inputs}.difference(*(n.outputs for n in nodes))
    lost = propagate(PureBody(given, nodes, ()), [False] * len(given), follows_effect, operator.or_)
    for node in nodes:
        wanted = node.effectful or any(lost[tensor] for tensor in node.outputs)
        if wanted and all(tensor in values for tensor in node.outputs):
            set_fields(node, stored=tuple(values[tensor] for tensor in node.outputs))
