"""Parameters that get no gradient."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from types import ModuleType

from ...._compat import Value
from ....graph import CONSTANT, Node, Tensor, Trait, is_float, ops_with
from .._flow import PRODUCTS, SAME, Flow, is_elementwise, is_users, user_stack, visible
from .._patterns import is_cotangent
from .._probes import Probe
from .._subject import Subject
from .._table import Breach, Results, rule

_FLAT = ops_with(Trait.FLAT) - {"stop_gradient"}  # Their derivative is zero, unasked.


@rule("no-gradient")
def no_gradient(subject: Subject) -> Results:
    """A parameter whose gradient is zero, with the operation or the missing link that stops it."""
    flow = subject.flow
    if not any({"jvp", "transpose"} & set(node.transforms) for node in flow.position):
        return
    transposed = (n.differentiates for n in flow.position if "transpose" in n.transforms)
    reached = {flow.source(t) for node in transposed if node for t in node.outputs}
    for parameter, zero in _unconnected(subject, reached).items():
        if evidence := _why_unconnected(flow, parameter, zero, reached):
            yield evidence
    yield from _constant_softmaxes(subject)
    gradients = {t: t.cotangent for t in flow.graph.inputs if t.cotangent}
    gradients |= {u.old: g for u in subject.updates if u.kept for g in u.gradients[:1]}
    # A gradient may be zero for one batch. Only these two causes keep it so.
    clipped = {
        (parameter, node): Probe([_operand(flow, node), node.outputs[0]], _all_differ)
        for parameter in gradients
        for node in _own_clips(flow, parameter)
    }
    empty = {p: Probe([p], _all_zero) for p in gradients if len(p.shape) > 1}
    yield [*clipped.values(), *empty.values()]
    clipped = {key: probe for key, probe in clipped.items() if probe.sightings}
    products = list(_products(flow, [p for p, probe in empty.items() if probe.sightings]))
    suspects = [*(p for p, _ in clipped), *(p for product in products for p in product[:2])]
    probes = {parameter: Probe([gradients[parameter]], _all_zero) for parameter in suspects}
    factors = {node: Probe(node.inputs, _both_zero) for _, _, node in products}
    yield [*probes.values(), *factors.values()]
    for (parameter, node), probe in clipped.items():
        if probes[parameter].sightings:
            before, after = (float(x.flat[0]) for x in probe.sightings[0].values(*probe.tensors))
            yield _no_gradient(
                flow,
                parameter,
                node,
                f"Every element is clipped, as {before:.3g} is to {after:.3g}, and cannot return.",
                "Start it inside the bounds, and bound it smoothly, as with `softplus` or `tanh`.",
            )
    for second, first, node in products:
        if probes[first].sightings and probes[second].sightings and factors[node].sightings:
            yield _no_gradient(
                flow,
                first,
                node,
                f"`{flow.name(first)}` and `{flow.name(second)}` are both all zeros, and they "
                "multiply each other, so neither will ever move.",
                "Start at least one of them from random values.",
            )


def _no_gradient(
    flow: Flow, parameter: Tensor, node: Node | None, reason: str, repair: str
) -> Breach:
    title = f"{flow.name(parameter)} gets no gradient"
    return Breach(parameter, node, title, f"Its gradient is exactly 0. {reason}", repair)


def _all_zero(xp: ModuleType, x: Value) -> Value:
    return ~x.any()


def _both_zero(xp: ModuleType, a: Value, b: Value) -> Value:
    return ~(a.any() | b.any())


def _all_differ(xp: ModuleType, a: Value, b: Value) -> Value:
    return (a != b).all()


def _unconnected(subject: Subject, reached: set[Tensor]) -> dict[Tensor, Tensor]:
    """The parameters for which JAX made up a gradient of zeros, each with those zeros."""
    flow, found = subject.flow, {}
    trained = {
        u.node.stack for u in subject.updates if any(flow.number(g) is None for g in u.gradients)
    }
    for update in (u for u in subject.updates if u.kept and not u.decayed):
        zeros = [g for g in update.gradients if flow.number(g) == 0]
        if not update.old.shape and not update.gradients and update.node.stack in trained:
            behind = flow.upstream([update.change], lambda t: not t.shape)  # It is a mere literal.
            zeros = [
                t for t in behind if t.node.op == CONSTANT and is_float(t) and flow.number(t) == 0
            ]
        if zeros and len(zeros) >= len(update.gradients):
            found[update.old] = zeros[0]
    inputs, results = flow.graph.inputs, [flow.source(t) for t in flow.graph.outputs]
    for slot, zero in enumerate(results):
        if is_float(zero) and flow.number(zero) == 0 and (is_cotangent(zero) or not zero.shape):
            candidates = [
                (_agreement(inputs, results, i, slot), -i)
                for i, tensor in enumerate(inputs)
                if tensor.type == zero.type
                and tensor not in found
                and not _has_gradient(flow, tensor, reached)
            ]
            if candidates:
                found[inputs[-max(candidates)[1]]] = zero
    return {p: zero for p, zero in found.items() if not _has_gradient(flow, p, reached)}


def _agreement(inputs: Sequence[Tensor], results: Sequence[Tensor], i: int, j: int) -> int:
    """For how long the types agree on both sides. A gradient's tree is that of its parameters."""
    count = 0
    for a, b in (inputs[i:], results[j:]), (inputs[i::-1], results[j::-1]):
        count += next(
            (k for k, (x, y) in enumerate(zip(a, b)) if x.type != y.type), min(len(a), len(b))
        )
    return count


def _differentiable_from(
    flow: Flow, parameter: Tensor, stops: Container[str]
) -> dict[Tensor, None]:
    def passes(tensor: Tensor) -> bool:
        node = tensor.node
        return is_float(tensor) and node.op not in stops and "jvp" in node.transforms

    return flow.downstream([parameter], passes)


def _has_gradient(flow: Flow, parameter: Tensor, reached: set[Tensor]) -> bool:
    after = _differentiable_from(flow, parameter, _FLAT | {"stop_gradient"})
    linked = parameter.cotangent and flow.number(parameter.cotangent) != 0
    return bool(linked) or not reached.isdisjoint(after)


def _why_unconnected(
    flow: Flow, parameter: Tensor, zero: Tensor, reached: set[Tensor]
) -> Breach | None:
    name, after = flow.name(parameter), _differentiable_from(flow, parameter, _FLAT)
    frozen = next(
        (t.node for t in after if t.node.op == "stop_gradient" and is_users(t.node)), None
    )
    readers = [n for t in after for n in flow.readers(t) if "jvp" in n.transforms and n.outputs]
    flat = [n for n in readers if n.outputs[0] not in after and not n.inner]
    # With no gradient at all, JAX shows no loss. It is then the last thing to be differentiated.
    used = flow.live if reached else flow.upstream(_last_scalar(flow))
    if frozen and (not reached.isdisjoint(after) or not flat or not reached):
        if reached or frozen.outputs[0] not in used:
            return None  # A frozen layer, or a target network.
        flat = [frozen]
    node: Node | None
    if node := max(
        (n for n in flat if n.outputs[0] in used), key=flow.position.__getitem__, default=None
    ):
        op = (
            f"The cast to {node.outputs[0].dtype}"
            if node.op in SAME - {"stop_gradient"}
            else f"`{node.op}`"
        )
        reason = f"{op} lies on every path from `{name}` to the loss, and its derivative is zero."
        repair = (
            "Use a smooth function in its place, or a straight-through estimator: "
            "`x + jax.lax.stop_gradient(f(x) - x)`."
        )
    elif node := max(readers, key=flow.position.__getitem__, default=None):
        reason = (
            f"`{name}` is used to compute `{flow.name(visible(node).outputs[0])}`, but the loss "
            "does not depend on that."
        )
        repair = "Compute the loss from that result."
    else:
        node = zero.node if user_stack(zero.node) else None
        reason = f"The function that is differentiated never reads its argument `{name}`."
        repair = "Use the argument, and not a copy that the function closes over, or leave it out."
    return _no_gradient(flow, parameter, node, reason, repair)


def _last_scalar(flow: Flow) -> list[Tensor]:
    inside = (n for n in reversed(flow.position) if "jvp" in n.transforms and n.inputs)
    return [
        next((t for n in inside for t in n.outputs if is_float(t) and not t.shape), None)
        or flow.graph.outputs[0]
    ]


def _operand(flow: Flow, node: Node) -> Tensor:
    return next(t for t in node.inputs if flow.number(t) is None)


def _own_clips(flow: Flow, parameter: Tensor) -> list[Node]:
    """The operations that hold the parameter alone to a fixed bound."""

    def is_own(tensor: Tensor) -> bool:
        node = tensor.node
        steps = "jvp" in node.transforms and (is_elementwise(tensor) or node.op in SAME)
        return steps and sum(flow.number(t) is None for t in node.inputs) == 1

    own = flow.downstream([parameter], is_own)
    return [t.node for t in own if t.node.op in ("max", "min", "clamp") and t in flow.live]


def _products(flow: Flow, zeros: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Node]]:
    """Each of these through which alone another reaches the loss, that other, and the product."""
    for parameter in zeros if len(zeros) > 1 else ():
        moved = flow.downstream([parameter], lambda t: t.node.op in SAME)
        products = [n for t in moved for n in flow.readers(t) if n.op in PRODUCTS]
        around = _reach_the_loss_without(flow, products)
        for node in products:
            behind = flow.upstream(node.inputs, lambda t: "jvp" in t.node.transforms)
            others = (t for t in zeros if t in behind and t not in around and t is not parameter)
            yield from ((parameter, t, node) for t in others)


def _reach_the_loss_without(flow: Flow, nodes: Sequence[Node]) -> dict[Tensor, None]:
    return flow.upstream(flow.losses, lambda t: t.node not in nodes)


def _constant_softmaxes(subject: Subject) -> Iterator[Breach]:
    flow = subject.flow
    for softmax in subject.softmaxes:
        logits, node = softmax.logits, softmax.total
        if not softmax.axes or any(logits.shape[axis] > 1 for axis in softmax.axes):
            continue
        later = flow.downstream([softmax.result], lambda t: t.node.op in SAME or is_elementwise(t))
        readers = [reader for tensor in later for reader in flow.readers(tensor)]
        # Attention may have one key, and `logsumexp` one term.
        attends = any(reader.op in PRODUCTS for reader in readers)
        divides = not softmax.logged or any(
            r.op == "sub" and r.frame == node.frame for r in readers
        )
        if divides and not attends and "jvp" in node.transforms and flow.is_passed_in(logits, node):
            yield Breach(
                visible(node).outputs[0],
                node,
                "A softmax over one class passes no gradient",
                f"The softmax of {logits.type} is along an axis of size 1, so it is 1 whatever the "
                "logits are.",
                "For one logit use a sigmoid, and `optax.sigmoid_binary_cross_entropy`.",
            )
