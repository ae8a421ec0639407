"""What several rules look for: the update of a state, a softmax and a call of `one_hot`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ...graph import INPUT, Branch, Node, Tensor, body_of
from ._flow import CAST, SAME, Flow, carried_to, is_forward, is_real, is_state, scope


@dataclasses.dataclass(frozen=True, eq=False)
class StateUpdate:
    """`new = decay * old + change`, or `- change`, where `old` is an input or a loop's carry."""

    node: Node  # The addition.
    old: Tensor
    new: Tensor  # In the dtype of `old`.
    base: Tensor  # `decay * old`, as the addition reads it.
    change: Tensor
    decayed: bool
    kept: bool  # Whether `new` is returned, or carried to the next iteration.
    gradients: tuple[Tensor, ...]  # The cotangents of the same shape that `change` comes from.


def find_updates(flow: Flow) -> list[StateUpdate]:
    """In an open-ended step, a parameter's last update is kept even if the step reads it too."""
    found = list(_sums(flow))
    last = {u.old: u for u in found if flow.open_ended and u.old.node.op == INPUT and u.gradients}
    return [
        dataclasses.replace(u, kept=True) if last.get(u.old) is u and not u.decayed else u
        for u in found
    ]


def _sums(flow: Flow) -> Iterator[StateUpdate]:
    repeated: set[Tensor] = set()  # A Python loop updates these again, at the same line.
    for node in flow.every("add", "sub"):
        total = node.outputs[0]
        if not is_forward(node) or not is_real(total):
            continue
        operands = flow.inputs(node)
        for base, change in (operands, operands[::-1])[: 1 + (node.op == "add")]:
            old, decayed = unscaled(flow, base)
            is_old = is_state(old) or old in repeated
            if not is_old or old.shape != total.shape or not is_real(old):
                continue
            casts = flow.downstream([total], lambda t: t.node.op in CAST)
            if new := next((t for t in casts if t.dtype == old.dtype), None):
                found = gradients_behind(flow, change, old.shape)
                again = bool(found or not old.shape) and _is_updated_again(flow, new, node)
                repeated.update([new] * again)
                kept = again or is_handed_on(flow, new, old)
                yield StateUpdate(node, old, new, base, change, decayed, kept, found)


def unscaled(flow: Flow, tensor: Tensor) -> tuple[Tensor, bool]:
    """What is multiplied by a scalar to give this, and whether it is multiplied at all."""
    tensor = flow.behind(tensor, CAST)
    if tensor.node.op == "mul":
        first, second = flow.inputs(tensor.node)
        for factor, other in (first, second), (second, first):
            if flow.number(factor) is not None or (other.shape and not flow.behind(factor).shape):
                return flow.behind(other, CAST), True
    return tensor, False


def _is_updated_again(flow: Flow, new: Tensor, node: Node) -> bool:
    readers = (
        n for t in flow.downstream([new], lambda t: t.node.op in CAST) for n in flow.readers(t)
    )
    return any(n.op == node.op and n.stack == node.stack for n in readers)


def is_handed_on(flow: Flow, new: Tensor, old: Tensor) -> bool:
    """Whether `new` is a result, or the next value of the carry `old`, even if only at times."""

    def passes(tensor: Tensor) -> bool:
        node = tensor.node
        chosen = node.op == "select_n" or isinstance(node.inner, Branch)
        enters = node.parent and isinstance(node.parent.inner, Branch) and not node.inputs
        return bool(node.op in SAME or chosen or enters)

    ends = flow.results
    if (outer := scope(new.node)) and (after := carried_to(old)):
        ends = {flow.source(after)}
    elif outer and new.node.parent is outer and (body := body_of(new.node)):
        ends = set(map(flow.source, body.results))
    return not ends.isdisjoint(flow.downstream([new], passes))


def gradients_behind(flow: Flow, tensor: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """The nearest cotangents that an optimizer turned into `tensor`, element by element."""

    def is_optimizer(t: Tensor) -> bool:
        inside = "jvp" in t.node.transforms or carried_to(t) or t.node.op == "dot_general"
        return t.shape == shape and not (is_cotangent(t) or inside)

    found = flow.upstream([tensor], is_optimizer)
    return tuple(t for t in found if t.shape == shape and is_cotangent(t))


def is_cotangent(tensor: Tensor) -> bool:
    return "transpose" in tensor.node.transforms and not tensor.node.repeats


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax:
    """`exp(logits)` over its sum along some axes, or the logarithm of that sum."""

    logits: Tensor
    total: Node  # The sum.
    result: Tensor  # The probabilities or, if it is `logged`, the logarithm of the sum.
    logged: bool

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(self.total.params["axes"])


def find_softmaxes(flow: Flow) -> Iterator[Softmax]:
    for total in flow.forward("reduce_sum"):
        summed = flow.behind(total.inputs[0], CAST)
        choices = flow.inputs(summed.node) if summed.node.op == "select_n" else [summed]  # `where=`
        if not (powers := next((t for t in choices if t.node.op == "exp"), None)):
            continue
        logits = flow.source(powers.node.inputs[0])
        if logits.node.op == "sub" and _is_maximum(flow, logits.node.inputs[1]):
            logits = flow.source(logits.node.inputs[0])
        sums = flow.downstream(total.outputs, lambda t: t.node.op in SAME | {"abs"})
        for reader in (node for tensor in sums for node in flow.readers(tensor)):
            divides = reader.op == "div" and flow.behind(reader.inputs[0], CAST) is powers
            if divides or reader.op == "log":
                yield Softmax(logits, total, reader.outputs[0], not divides)


def _is_maximum(flow: Flow, tensor: Tensor) -> bool:
    steps = SAME | {"max", "select_n"}
    return any(
        t.node.op == "reduce_max" for t in flow.upstream([tensor], lambda t: t.node.op in steps)
    )


def one_hots(flow: Flow) -> Iterator[tuple[Node, int, Node]]:
    """Each call of `jax.nn.one_hot`, with its number of classes and its comparison."""
    for test in flow.forward("eq"):
        call, iota = test.parent, flow.behind(test.inputs[1]).node
        if call and call.is_library_call and call.op == "one_hot" and iota.op == "iota":
            yield call, iota.outputs[0].shape[iota.params["dimension"]], test
