"""Updates that do not do what they are for: they round away, or they climb the loss."""

from __future__ import annotations

import math
from collections.abc import Container
from types import ModuleType

import numpy as np

from ...._compat import Value
from ....graph import PARAMETER, Node, Tensor
from .._flow import PRODUCTS, SAME, Flow, is_loop_constant, is_real, scope
from .._patterns import StateUpdate
from .._probes import Probe
from .._subject import Subject
from .._table import Breach, Results, rule, without_update

_MONOTONIC = SAME | {"add", "sub", "neg", "max", "min", "clamp", "select_n", "sign", "tanh"}
_MONOTONIC |= {"integer_pow"}  # An odd one: Optax raises a gradient to the power 1.


def _is_mostly_lost(xp: ModuleType, base: Value, change: Value, new: Value) -> Value:
    return 2 * _lost(base, change, new).sum() > xp.broadcast_to(change != 0, new.shape).sum()


def _lost(base: Value, change: Value, new: Value) -> Value:
    return (change != 0) & (new == base.astype(new.dtype)) & (new - new == 0)


@rule("update-rounds-away")
def update_rounds_away(subject: Subject) -> Results:
    """An update so small, beside the state that it is added to, that the state does not change."""
    flow = subject.flow
    yield from without_update(subject)
    updates = [u for u in subject.updates if u.kept and _could_matter(flow, u)]
    probes = [Probe([u.base, u.change, u.new], _is_mostly_lost) for u in updates]
    yield probes
    for update, probe in zip(updates, probes):
        # Late in training, small updates are lost because there is little left to learn.
        early = (at for at in probe.sightings if not (update.gradients and any(at.choice.values())))
        if not (at := next(early, None)) or _is_compensated(flow, update):
            continue
        base, change, new = at.values(*probe.tensors)
        lost = _lost(base, change, new)
        size, step = (
            np.median(np.abs(np.broadcast_to(x, new.shape)[lost].astype(float)))
            for x in (base, change)
        )
        name, dtype = flow.name(update.old), update.old.dtype
        yield Breach(
            update.old,
            update.node,
            f"An update rounds away in {dtype}",
            f"{lost.sum():,} of {lost.size:,} elements of `{name}` stay as they are, though their "
            f"update is not zero. It is about {step:.3g}, which {dtype} cannot add to {size:.3g}.",
            "Keep weights, averages and totals in a wider dtype, and cast a copy to compute with. "
            "Count in integers.",
            choice=at.choice,
        )


def _could_matter(flow: Flow, update: StateUpdate) -> bool:
    """In float32 only a clock or a count can: other updates round away once they converge."""
    if not flow.is_passed_in(update.old, update.node):
        return False
    if update.old.dtype.itemsize < 4:
        return bool(update.gradients or update.decayed) or not _is_layer(flow, update)
    step = flow.behind(update.change)
    is_fixed = not step.node.inputs and (step.node.op != PARAMETER or is_loop_constant(step))
    return is_fixed and not update.old.shape and not update.decayed


def _is_layer(flow: Flow, update: StateUpdate) -> bool:
    """Whether it is a residual connection, `x + f(x)`."""
    behind = flow.upstream([update.change], lambda t: t.node.op not in PRODUCTS)
    return any(t.node.op in PRODUCTS for t in behind)


def _is_compensated(flow: Flow, update: StateUpdate) -> bool:
    """Whether the program works out what was lost, as Kahan's summation does."""
    new = flow.downstream([update.new], lambda t: t.node.op in SAME)
    differences = (n for t in new for n in flow.readers(t) if n.op == "sub")
    pairs = (n for n in differences if update.old in map(flow.behind, n.inputs))
    return any(reader.op in ("sub", "add") for n in pairs for reader in flow.readers(n.outputs[0]))


def _climbs(xp: ModuleType, gradient: Value, old: Value, new: Value) -> Value:
    return _slope(gradient, old, new) > 0


def _slope(gradient: Value, old: Value, new: Value) -> Value:
    """By how much the step changes the loss, to first order."""
    gradient, old, new = (x.astype(np.float32) for x in (gradient, old, new))
    return (gradient * (new - old)).sum()


@rule("update-uphill")
def update_uphill(subject: Subject) -> Results:
    """An update that follows the gradient of a loss upwards."""
    flow = subject.flow
    yield from without_update(subject)
    steps = {
        update: _Optimizer(flow, update, gradient)
        for update in subject.updates
        if update.kept and (gradient := _own_gradient(flow, update))
    }
    factors = {t for step in steps.values() for t in step.factors}
    signs = {t: Probe([t], lambda _, x: x < 0) for t in factors}
    yield list(signs.values())
    negative = {t for t, probe in signs.items() if probe.sightings}
    directions = {update: step.direction(negative) for update, step in steps.items()}
    probes = {
        update: Probe([steps[update].gradient, update.old, update.new], _climbs)
        for update, direction in directions.items()
        if direction == 1
    }
    yield list(probes.values())
    descending = (u for u, direction in directions.items() if direction == -1)
    descended = {_loss_of(flow, u.old, steps[u].gradient) for u in descending}
    for update, at in ((u, at) for u, probe in probes.items() for at in probe.sightings[:1]):
        gradient, name = steps[update].gradient, flow.name(update.old)
        loss = _loss_of(flow, update.old, gradient)
        unscaled = flow.behind(update.change) is flow.behind(gradient) and loss in descended
        errors = _errors(subject, loss, update.old) if loss else []
        # An adversary or a Lagrange multiplier climbs what other parameters descend.
        if loss in descended or update.old in flow.upstream(filter(None, descended)):
            errors = [t for t in errors if _is_even(flow, t.node)]
        if not unscaled and (not errors or _is_attack(flow, update, errors[0])):
            continue
        rise = float(_slope(*at.values(gradient, update.old, update.new)))
        cause = "Its raw gradient is added to it, while other parameters descend. " * unscaled
        yield Breach(
            update.old,
            update.node,
            f"The update of {name} goes uphill",
            f"{cause}`{name}` moves along its gradient and not against it, which raises the loss "
            f"by {rise:.3g}, to first order.",
            "`optax.masked` hands on the gradients that it leaves out. To freeze them, use "
            "`optax.selective_transform`, or `optax.set_to_zero`."
            if unscaled
            else "Subtract the gradient. Optax's optimizers negate it themselves, so their updates "
            "are added, but `scale_by_adam` and the like need `optax.scale(-rate)` after them.",
            certain=unscaled,
            choice=at.choice,
        )


def _own_gradient(flow: Flow, update: StateUpdate) -> Tensor | None:
    """The gradient that an update follows, if `old` is what was differentiated."""
    linked = update.old.cotangent and flow.source(update.old.cotangent)
    found = [linked] if linked in update.gradients else update.gradients
    if len(found) != 1 or not found[0] or scope(found[0].node) is not scope(update.node):
        return None
    same = flow.downstream([update.old], lambda t: t.node.op in SAME)
    read = any("jvp" in node.transforms for t in same for node in flow.readers(t))
    return found[0] if read else None


class _Optimizer:
    """The operations between a gradient and the new parameter.

    A step may go uphill by momentum or by weight decay. So what counts is the sign with which the
    gradient itself enters, and that follows from the signs of the `factors` on its way.
    """

    def __init__(self, flow: Flow, update: StateUpdate, gradient: Tensor) -> None:
        self._flow, self.gradient, self._new = flow, gradient, update.new
        shape = gradient.shape
        before = flow.upstream(
            [update.new],
            lambda t: (
                t.shape == shape
                and t is not gradient
                and "jvp" not in t.node.transforms
                and bool(t.node.inputs)
            ),
        )
        after = flow.downstream([gradient], before.__contains__)
        self._path = sorted(
            (t for t in after if t is not gradient), key=lambda t: flow.position[t.node]
        )
        self.factors: set[Tensor] = set()  # Those whose signs only their values can tell.
        self.direction(())

    def direction(self, negative: Container[Tensor]) -> float:
        """1 if the parameter follows its gradient, -1 if it goes against it, and otherwise NaN."""
        signs = {self.gradient: 1.0}  # 0 for what stays the same when the gradient is negated.
        for tensor in self._path:
            node, operands = tensor.node, self._flow.inputs(tensor.node)
            given = [signs.get(t, 0) for t in operands]
            if node.op in ("neg", "sub"):
                given[-1] = -given[-1]
            odd = [sign for sign in given if sign]
            if not odd or _is_even(self._flow, node) or not is_real(tensor):
                signs[tensor] = 0
            elif node.op in ("mul", "div") and len(odd) == 1:
                signs[tensor] = odd[0] * self._sign(operands[bool(given[0])], negative)
            else:
                signs[tensor] = odd[0] if node.op in _MONOTONIC and len(set(odd)) == 1 else math.nan
        return signs.get(self._new) or math.nan

    def _sign(self, factor: Tensor, negative: Container[Tensor]) -> float:
        if (value := self._flow.number(factor)) is not None:
            return math.copysign(1, value)
        if _is_positive(self._flow, factor):
            return 1
        self.factors.add(factor)
        return -1 if factor in negative else 1


def _is_positive(flow: Flow, tensor: Tensor) -> bool:
    """Whether it is made of roots, squares and positive numbers, as a norm is."""
    steps = SAME | {"add", "mul", "div", "max", "min", "select_n"}

    def is_step(t: Tensor) -> bool:
        return t.node.op in steps and is_real(t) and not _is_even(flow, t.node)

    for end in (t for t in flow.upstream([tensor], is_step) if is_real(t) and not is_step(t)):
        is_root = end.node.op in ("sqrt", "rsqrt", "exp") or _is_even(flow, end.node)
        if not is_root and ((value := flow.number(end)) is None or value < 0):
            return False
    return True


def _is_even(flow: Flow, node: Node) -> bool:
    """Whether it is a square, another even power or an absolute value."""
    is_product = node.op == "mul" and len(set(flow.inputs(node))) == 1
    return (
        is_product
        or node.op in ("square", "abs")
        or (node.op == "integer_pow" and node.params["y"] % 2 == 0)
    )


def _loss_of(flow: Flow, parameter: Tensor, gradient: Tensor) -> Tensor | None:
    if parameter.loss:
        return flow.source(parameter.loss)
    earlier = (t for t in flow.losses if flow.position[t.node] < flow.position[gradient.node])
    return max(earlier, key=lambda t: flow.position[t.node], default=None)


def _terms(flow: Flow, loss: Tensor, parameter: Tensor) -> set[tuple[Tensor, float]]:
    """What `loss` adds up that depends on `parameter`, each with the sign that it has there."""
    depends, pending = flow.downstream([parameter]), [(loss, 1.0)]
    found: set[tuple[Tensor, float]] = set()
    while pending:
        tensor, sign = term = pending.pop()
        if term in found or tensor not in depends:
            continue
        found.add(term)
        node, operands = tensor.node, flow.inputs(tensor.node)
        varying = [t for t in operands if t in depends and is_real(t)]
        scales = node.op == "mul" or (node.op == "div" and varying[:1] == operands[:1])
        if node.op in ("add", "sub"):
            pending += [(operands[0], sign), (operands[1], -sign if node.op == "sub" else sign)]
        elif scales and len(varying) == 1:
            factor = flow.number(operands[operands[0] is varying[0]])
            pending.append((varying[0], sign * math.copysign(1, factor or 1)))
        elif node.op in SAME | {"reduce_sum", "gather", "sqrt", "select_n", "neg"}:
            pending += [(t, -sign if node.op == "neg" else sign) for t in varying]
    return found


def _errors(subject: Subject, loss: Tensor, parameter: Tensor) -> list[Tensor]:
    """The squared errors and cross-entropies in an objective, which show that it is meant to fall.

    There are none if it subtracts one, as a likelihood does.
    """
    flow = subject.flow
    terms = _terms(flow, loss, parameter)
    logits = {s.result: s.logits for s in subject.softmaxes if s.logged}
    squashed = {s.result for s in subject.softmaxes if not s.logged}
    errors: list[tuple[Tensor, float]] = []
    for tensor, sign in sorted(terms, key=lambda term: flow.position[term[0].node]):
        node = tensor.node
        operand = flow.behind(node.inputs[0]) if node.inputs else tensor
        is_distance = _is_even(flow, node) and operand.node.op == "sub"
        is_categorical = (logits.get(tensor), -sign) in terms  # `logsumexp(x) - x[label]`
        is_softplus = node.op == "log1p" and operand.node.op == "exp"
        if is_distance or is_categorical or is_softplus:
            errors.append((tensor, sign))
        elif node.op == "log":
            made = flow.behind(operand, SAME | {"add", "max", "min", "gather"})
            errors += [(tensor, -sign)] * (made in squashed or made.node.op == "logistic")
    return [t for t, _ in errors] if all(sign > 0 for _, sign in errors) else []


def _is_attack(flow: Flow, update: StateUpdate, error: Tensor) -> bool:
    """Whether it is the examples that climb, as in an adversarial attack, and not the weights."""
    shape = update.old.shape
    steps = flow.upstream([update.change], lambda t: t.shape == shape and t not in update.gradients)
    batched = len(shape) > 1 and shape[:1] == error.shape[:1]
    moved = flow.downstream([update.old], lambda t: t.shape == shape and t.node.op not in PRODUCTS)
    products = [n for t in moved for n in flow.readers(t) if n.op in PRODUCTS]
    is_data = batched and any(flow.inputs(n)[0] in moved for n in products)
    return is_data or any(t.node.op == "sign" for t in steps)
