"""`edited`: a graph with a change after each of some tensors, and its VJP in the backward pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from ..._compat import Value
from ...errors import UnavailableError, UsageError
from .._edges import inputs_across
from .._graph import Graph
from .._interpret import PureBody, evaluate
from .._ir import (
    CONSTANT,
    IDENTITY,
    INPUT,
    PARAMETER,
    Body,
    Loop,
    Missing,
    Node,
    Shards,
    Tensor,
    new_node,
    set_fields,
)
from .._lookup import kept_trees
from ._change import Change, as_function
from ._cotangent_uses import Onward, onward_uses
from ._derivatives import Derivatives, Unclear, is_code_of, is_recomputed
from ._draft import HOLDS_NAME, Draft, Use, traced_body
from ._inlined_rules import through_rule
from ._loose_calls import open_loose_calls
from ._stale import affected, forget_recorded, reconnect_captured
from ._zeros import skip_stopped

EDIT = "edit"  # The `op` of the call that applies a change.


class Edited(NamedTuple):
    graph: Graph
    without_rule: Sequence[Node]  # Calls whose custom derivative no longer fits their body.
    # The tensors that Python had and that the edits may change, each with its unedited one.
    read_by_python: Mapping[Tensor, Tensor]


def edited(graph: Graph, edits: Mapping[Tensor, Change]) -> Edited:
    """A copy of a graph, in which all that read one of these tensors read its changed value.

    That value takes over the tensor's names. An edit of an input changes `arguments` instead.
    """
    draft, arguments = Draft(graph), list(graph.arguments or ())
    has_derivatives = any(node.phase == "backward" for node in draft.nodes())
    open_loose_calls(draft)
    reconnect_captured(draft)
    changed = set()
    for given, change in edits.items():
        if (tensor := draft.copies.get(given)) is None:
            raise _edit_outside(given)
        _check(tensor)
        if tensor.node.op == INPUT:
            position = draft.graph.inputs.index(tensor)
            arguments[position] = _new_argument(tensor, arguments[position], change)
            changed.add(tensor)
            continue
        try:
            changed.add(_edit(draft, tensor, change, has_derivatives))
        except Unclear as reason:
            raise UnavailableError(
                f"{given.name} cannot be edited in this backward pass, as {reason}. Edit the loss "
                "function itself, and differentiate that: `jax.grad` of `intervene(loss, edits)`, "
                "or `debug(loss, *args).edit(name, change).gradient(name)`."
            ) from None
    varying = affected(draft, changed)
    forget_recorded(draft, varying, arguments)
    had = {t for t in varying if t.traced_until or t.read_after}
    read = {new: old for old, new in draft.copies.items() if new in had}
    trees = kept_trees(graph.trees, draft.copies.get)
    result = dataclasses.replace(
        draft.graph, arguments=tuple(arguments), aliases=draft.aliases, trees=trees
    )
    return Edited(result, draft.without_rule, read)


def _new_argument(tensor: Tensor, old: Value, change: Change) -> Value:
    if isinstance(old, Missing) and callable(change):
        raise UnavailableError(f"{tensor.name} is unavailable: {old.reason}")
    old = jax.numpy.asarray(old) if callable(change) else None
    return as_function(tensor, change)[0](old)


def _check(tensor: Tensor) -> None:
    if tensor.is_ref or tensor.dtype in (None, jax.dtypes.float0):
        raise UsageError(
            f"{tensor.name} is {'a ref' if tensor.is_ref else 'not an array'}, so it cannot be "
            "edited. Edit an array that is read from it, or written to it."
        )
    for outer in tensor.node.enclosing():
        if isinstance(outer.inner, Shards):
            raise UsageError(
                f"{tensor.name} is inside the shard_map {outer.name}, where it has a value for "
                f"each shard. Edit an input or an output of {outer.name}."
            )


def _edit(draft: Draft, tensor: Tensor, change: Change, has_derivatives: bool) -> Tensor:
    """Put the change after a tensor, and return the changed tensor."""
    if is_recomputed(tensor.node):
        raise UsageError(
            f"{tensor.name} only repeats forward code for the backward pass. Edit the forward "
            f"tensor{f', {tensor.node.repeats.name}' if tensor.node.repeats else ''}."
        )
    fn, loops = as_function(tensor, change)
    numbers = [_iteration(draft, loop, tensor) for loop in loops]
    inner = traced_body(fn, [t.aval for t in (tensor, *numbers)])
    named, tensor = tensor, through_rule(draft, tensor)
    if tensor.node.params == HOLDS_NAME:
        tensor = tensor.node.inputs[tensor.slot]
    elif len(tensor.node.outputs) > 1:
        _hand_over_name(draft, tensor.node)
    plan = _plan(draft, tensor) if has_derivatives else _Rewiring(draft.uses(tensor))
    if _is_held(draft, tensor):
        name = draft.free_name(f"{tensor.node.name}/{EDIT}")
    else:
        name = named.node.name
        set_fields(named.node, name=draft.free_name(f"{name}_before_edit"))
    node = draft.call(EDIT, name, inner, [tensor, *numbers], tensor.node)
    (new,) = node.outputs
    set_fields(new, aval=tensor.aval, phase=tensor.phase)
    draft.insert_after(node, tensor.node)
    for use in plan.new:
        use.read(_at(draft, new, use))
    for use in plan.old:
        use.read(_at(draft, tensor, use))
    if named.node.params != HOLDS_NAME and len(named.node.outputs) == 1 and named is not tensor:
        _rename(draft, named, new)
    _rename(draft, tensor, new)
    pulled = _pull_back(draft, node, plan.onward)
    if not PureBody.of(inner).pruned(inner.results).parameters.keys() & inner.parameters[0].outputs:
        skip_stopped(draft, pulled)
    return new


def _iteration(draft: Draft, loop: Node, tensor: Tensor) -> Tensor:
    assert isinstance(loop.inner, Loop)
    path = [*tensor.node.enclosing(), tensor.node]
    in_test = draft.body(path[path.index(loop) + 1]) is loop.inner.test
    number = draft.in_test(loop) if in_test else draft.iteration(loop)
    found = draft.route(number, draft.body(tensor.node))
    assert found
    return found


def _hand_over_name(draft: Draft, node: Node) -> None:
    """Give the name of a node with several outputs to an identity, in front of which edits go."""
    avals = [tensor.aval for tensor in node.outputs]
    fields = {field: getattr(node, field) for field in ("name", "stack", "phase", "device")}
    holder = new_node(IDENTITY, node.outputs, avals, params=HOLDS_NAME, **fields)
    set_fields(node, name=draft.free_name(f"{node.name}_before_edit"))
    for old, new in zip(node.outputs, holder.outputs):
        set_fields(new, phase=old.phase, loss=old.loss, cotangent=old.cotangent)
        for use in draft.uses(old):
            if not is_code_of(use.reader, node) and old.phase == node.phase:
                use.read(new)
        if old.phase == node.phase:
            _rename(draft, old, new)
    draft.insert_after(holder, node)


def _is_held(draft: Draft, tensor: Tensor) -> bool:
    return any(getattr(use.reader, "params", None) == HOLDS_NAME for use in draft.uses(tensor))


def _rename(draft: Draft, old: Tensor, new: Tensor) -> None:
    """Make all that names a tensor, or differentiates it as a loss, mean another."""
    draft.aliases.update({name: new for name, t in draft.aliases.items() if t is old})
    draft.copies.update({first: new for first, t in draft.copies.items() if t is old})
    set_fields(new, loss=old.loss, cotangent=old.cotangent, traced_until=old.traced_until)
    set_fields(new, label=old.label, read_after=old.read_after)
    set_fields(old, traced_until=None, read_after=None, label=None)
    if old.loss is old:
        for tensor in (new, *(t for node in draft.nodes() for t in node.outputs)):
            if tensor.loss is old:
                set_fields(tensor, loss=new)


class _Rewiring(NamedTuple):
    new: Sequence[Use]  # These are to read the changed value,
    old: Sequence[Use] = ()  # and these the value as it was.
    onward: Onward = Onward()


def _plan(draft: Draft, tensor: Tensor) -> _Rewiring:
    facts, node = Derivatives(draft), tensor.node
    if tensor.phase == "backward":
        if any(map(facts.is_differentiated, facts.forward_readers(tensor))):
            raise Unclear("it is a derivative that is differentiated again")
        # What `grad` returned may be the very array that the backward pass goes on with.
        returned = facts.forward_uses(tensor) if not node.parent else []
        return _Rewiring(returned or facts.uses(tensor))
    if node.op == PARAMETER:
        _check_parameter(facts, tensor)
    copies, unsure = facts.recomputations(tensor)
    if any(not is_code_of(use.reader, node) for t in unsure for use in facts.uses(t)):
        raise Unclear("the graph does not show where the backward pass computes it again")
    onward, same = onward_uses(facts, tensor), (tensor, *copies)
    own = [use for t in same for use in facts.own_reads(t, node)]
    if node.from_rule or node.has_custom_rule:
        own += _reads_of_own_rule(facts, same, onward)
    return _Rewiring([use for t in same for use in facts.uses(t) if use not in own], own, onward)


def _reads_of_own_rule(facts: Derivatives, same: Sequence[Tensor], onward: Onward) -> list[Use]:
    """A tensor's own rule runs once its cotangent is there, and the rules of its readers before."""
    start = min((facts.position[use.tensor.node] for use in onward.uses), default=math.inf)
    reads = (use for tensor in same for use in facts.stray_reads(tensor))
    late = [u for u in reads if isinstance(u.reader, Node) and facts.position[u.reader] > start]
    if late and any(reader.from_rule for reader in facts.forward_readers(same[0])):
        raise Unclear("two custom rules may read it, and the graph does not tell their code apart")
    return late


def _check_parameter(facts: Derivatives, tensor: Tensor) -> None:
    """Derivative code reads a body's operands from outside, and only a carry through the body."""
    holder, body = tensor.node.parent, facts.draft.body(tensor.node)
    assert holder
    position, loop = body.parameters.index(tensor.node), holder.inner
    is_carry = isinstance(loop, Loop) and 0 <= position - loop.consts < loop.carries
    if not is_carry and facts.is_differentiated(holder):
        raise _edit_outside(tensor)


def _edit_outside(parameter: Tensor) -> UsageError:
    holder = parameter.node.parent
    assert holder
    return UsageError(
        f"{parameter.name} is an operand of {holder.name}, whose derivative code reads it from "
        f"outside. Edit it there, as {inputs_across(parameter.node)[0].name}."
    )


def _body_at(draft: Draft, use: Use) -> Body:
    return draft.body(use.reader) if isinstance(use.reader, Node) else use.reader


def _at(draft: Draft, tensor: Tensor, use: Use) -> Tensor:
    """A tensor's value in the body of a use."""
    found = draft.route(tensor, _body_at(draft, use), matched=True)
    if found is None:
        raise Unclear("its derivative code is in other loops than it is")
    return found


def _pull_back(draft: Draft, edit: Node, onward: Onward) -> list[Tensor]:
    """Make the backward pass go on from the VJP of an edit, and return what that gives."""

    def pull(cotangent: Value, old: Value, *numbers: Value) -> Value:
        def change(old: Value) -> Value:
            return evaluate(edit.bodies[0], [old, *numbers])[0][0]

        return jax.vjp(change, old)[1](cotangent)[0]

    old, like = edit.inputs[0], dataclasses.replace(edit, phase="backward", differentiates=edit)
    pulled: dict[Tensor, Tensor] = {}
    for use in onward.uses:
        cotangent, body = use.tensor, _body_at(draft, use)
        if cotangent not in pulled:
            if cotangent.type != old.type:
                raise Unclear(f"its cotangent is {cotangent.type}, as under `jacrev`")
            inputs = [cotangent, *(_at(draft, tensor, use) for tensor in edit.inputs)]
            name = draft.free_name(f"gradients/{edit.name}/{EDIT}")
            node = draft.call(EDIT, name, traced_body(pull, [t.aval for t in inputs]), inputs, like)
            readers = [u.reader for u in onward.uses if u.tensor is cotangent]
            first = next((i for i, n in enumerate(body.nodes) if n in readers), len(body.nodes))
            draft.insert(node, body, first)
            pulled[cotangent] = node.outputs[0]
    for use in onward.uses:
        use.read(pulled[use.tensor])
    for tensor in onward.sharing:
        if tensor.cotangent in pulled:
            set_fields(tensor, cotangent=pulled[tensor.cotangent])
        elif tensor.cotangent and tensor.cotangent.node.op == CONSTANT:
            set_fields(tensor, cotangent=next(iter(pulled.values())))
    return list(pulled.values())
