"""Updates that do not do what they are for: they round away, or they climb the loss."""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from ...._compat import Value
from ....graph import PARAMETER, Tensor
from .._extract import Extract
from .._flow import PRODUCTS, SAME, Flow, is_loop_constant, is_real, scope
from .._patterns import StateUpdate
from .._probes import Probe, Sighting, holds
from .._subject import Subject
from .._table import Breach, Results, rule


def _is_mostly_lost(xp: ModuleType, base: Value, change: Value, new: Value) -> Value:
    return 2 * _lost(base, change, new).sum() > xp.broadcast_to(change != 0, new.shape).sum()


def _lost(base: Value, change: Value, new: Value) -> Value:
    return (change != 0) & (new == base.astype(new.dtype)) & (new - new == 0)


@rule("update-rounds-away")
def update_rounds_away(subject: Subject) -> Results:
    """An update so small, beside the state that it is added to, that the state does not change."""
    flow = subject.flow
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
    steps = {
        update: gradient
        for update in subject.updates
        if update.kept and (gradient := _own_gradient(flow, update))
    }
    probes = {u: Probe([gradient, u.old, u.new], _climbs) for u, gradient in steps.items()}
    yield list(probes.values())
    climbing = {
        update: at
        for update, probe in probes.items()
        for at in probe.sightings[:1]
        if _follows_upwards(flow, update, steps[update], at)
    }
    descending = [u for u in steps if u not in climbing and not u.decayed]
    for update, at in climbing.items():
        gradient, name = steps[update], flow.name(update.old)
        loss = _loss_of(flow, update.old, gradient)
        others = [u for u in descending if _loss_of(flow, u.old, steps[u]) is loss]
        unscaled = flow.behind(update.change) is flow.behind(gradient) and bool(others)
        errors = list(_errors(flow, loss, update.old)) if loss else []
        if others:  # An adversary or a Lagrange multiplier climbs what the others descend.
            errors = [t for t in errors if t.node.op != "log"]
        if not unscaled and (not errors or _is_attack(flow, update, errors[0])):
            continue
        rise = float(_slope(*at.values(gradient, update.old, update.new)))
        cause = "Its raw gradient is added to it, while other parameters descend. " * unscaled
        yield Breach(
            update.old,
            update.node,
            f"The update of {name} goes uphill",
            f"{cause}`{name}` moves along its gradient and not against it, which raises the loss "
            "by "
            f"{rise:.3g}, to first order.",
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


def _follows_upwards(flow: Flow, update: StateUpdate, gradient: Tensor, at: Sighting) -> bool:
    """Whether the gradient itself points the step uphill, and not momentum or weight decay.

    Those stay the same when the gradient changes sign, so the optimizer is run on that too.
    """
    after = flow.downstream([gradient])
    part = Extract(flow, [update.new], lambda t: t in after and t is not gradient)
    values = dict(zip(part.operands, at.fetch(*part.operands)))
    if gradient not in values:
        return False
    (flipped,) = part(*{**values, gradient: -values[gradient]}.values())
    return holds(_climbs, [values[gradient], flipped, *at.fetch(update.new)])


def _loss_of(flow: Flow, parameter: Tensor, gradient: Tensor) -> Tensor | None:
    if parameter.loss:
        return flow.source(parameter.loss)
    earlier = (t for t in flow.losses if flow.position[t.node] < flow.position[gradient.node])
    return max(earlier, key=lambda t: flow.position[t.node], default=None)


def _errors(flow: Flow, loss: Tensor, parameter: Tensor) -> Iterator[Tensor]:
    """The squared errors and cross-entropies that `loss` adds up, and that depend on `parameter`.

    An objective with these is meant to fall. One that subtracts them, as a likelihood does, is not.
    """
    depends, pending, seen = flow.downstream([parameter]), [(loss, 1.0)], set[Tensor]()
    while pending:
        tensor, sign = pending.pop()
        if tensor in seen or tensor not in depends:
            continue
        seen.add(tensor)
        node, operands = tensor.node, flow.inputs(tensor.node)
        varying = [t for t in operands if t in depends and is_real(t)]
        is_square = node.op in ("square", "abs") or node.params.get("y") == 2
        if is_square or (node.op == "mul" and operands[0] is operands[1]):
            if sign > 0 and flow.behind(operands[0]).node.op == "sub":
                yield tensor
        elif node.op in ("log", "log1p"):
            normalises = flow.behind(operands[0], SAME | {"abs"}).node.op in ("reduce_sum", "exp")
            if (sign > 0) == normalises:
                yield tensor
        elif node.op in ("add", "sub"):
            pending += [(operands[0], sign), (operands[1], -sign if node.op == "sub" else sign)]
        elif (
            node.op in ("mul", "div")
            and len(varying) == 1
            and (node.op == "mul" or varying[0] is operands[0])
        ):
            factor = flow.number(operands[operands[0] is varying[0]])
            pending.append((varying[0], sign * math.copysign(1, factor or 1)))
        elif node.op in SAME | {"reduce_sum", "gather", "sqrt", "select_n", "neg"}:
            pending += [(t, -sign if node.op == "neg" else sign) for t in varying]


def _is_attack(flow: Flow, update: StateUpdate, error: Tensor) -> bool:
    """Whether it is the examples that climb, as in an adversarial attack, and not the weights."""
    shape = update.old.shape
    steps = flow.upstream([update.change], lambda t: t.shape == shape and t not in update.gradients)
    batched = len(shape) > 1 and shape[:1] == error.shape[:1]
    moved = flow.downstream([update.old], lambda t: t.shape == shape and t.node.op not in PRODUCTS)
    products = [n for t in moved for n in flow.readers(t) if n.op in PRODUCTS]
    is_data = batched and any(flow.inputs(n)[0] in moved for n in products)
    return is_data or any(t.node.op == "sign" for t in steps)
