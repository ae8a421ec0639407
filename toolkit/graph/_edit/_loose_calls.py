"""Opening the calls whose derivative code lies outside them.

A library's function that JAX has not wrapped, such as `jax.nn.softmax`, becomes a call only in our
graph. Its derivative code is still that of its single operations, so an edit must work with those.
"""

from __future__ import annotations

from .._ir import Node, Tensor, set_fields, walk
from ._draft import Draft


def open_loose_calls(draft: Draft) -> None:
    """Put each such call's operations in its place. The last of them takes over its name."""
    owners = {node.differentiates or node.repeats for node in draft.nodes()}
    moved: dict[Tensor, Tensor | None] = {}
    for call in list(draft.nodes()):  # Inner calls come first.
        if _is_loose(call, owners):
            moved |= _open(draft, call)

    def now(tensor: Tensor | None) -> Tensor | None:
        while tensor in moved:
            tensor = moved[tensor]
        return tensor

    draft.copies = {given: new for given, old in draft.copies.items() if (new := now(old))}
    draft.aliases = {name: new for name, old in draft.aliases.items() if (new := now(old))}


def _is_loose(call: Node, owners: set[Node | None]) -> bool:
    if not call.is_library_call or call.has_custom_rule or call.params or call in owners:
        return False
    (body,) = call.bodies
    computed = {tensor for tensor in body.results if tensor.node.inputs or tensor.node.params}
    return len(computed) == len(body.results) and not owners.isdisjoint(walk(body))


def _open(draft: Draft, call: Node) -> dict[Tensor, Tensor | None]:
    """What became of the body's results, and of its parameters, which are gone."""
    (inner,), outer = call.bodies, draft.body(call)
    parameters = [node.outputs[0] for node in inner.parameters]
    results = dict(zip(inner.results, call.outputs))
    outside = dict(zip(parameters, call.inputs)) | results
    nodes, last = inner.nodes[len(parameters) :], inner.results[0].node
    for old, new in results.items():
        links = {"phase": old.phase, "loss": old.loss, "cotangent": old.cotangent}
        set_fields(new, node=old.node, slot=old.slot, **links)
    for node in nodes:
        inputs, outputs = ([outside.get(t, t) for t in ts] for ts in (node.inputs, node.outputs))
        set_fields(node, inputs=tuple(inputs), outputs=tuple(outputs), parent=call.parent)
    scope, slash, _ = call.name.rpartition("/")
    draft.aliases[last.name] = call.outputs[0]
    if draft.free_name(function := scope + slash + call.op) == function:
        draft.aliases[function] = call.outputs[0]
    set_fields(last, name=call.name)
    at = outer.nodes.index(call)
    set_fields(outer, nodes=(*outer.nodes[:at], *nodes, *outer.nodes[at + 1 :]))
    return dict.fromkeys(parameters) | results
