"""New state that is computed, and then dropped while the old is handed on."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

from ...._compat import Value
from ...._values import is_numeric
from ....graph import Missing, Tensor, Trait, ops_with, traits
from .._flow import (
    SAME,
    Flow,
    carried_to,
    is_forward,
    is_loop_constant,
    is_state,
    is_users,
    is_users_loop,
)
from .._patterns import unscaled
from .._probes import Probe, Sighting, holds
from .._subject import Subject
from .._table import Breach, Results, rule, without_update

_WRITES = Trait.UPDATES | Trait.SCATTERS


@rule("state-dropped")
def state_dropped(subject: Subject) -> Results:
    """A new value of some state that is computed and dropped, while the old one is handed on."""
    flow = subject.flow
    yield from without_update(subject)
    found = {old: new for old, new in _candidates(subject).items() if _is_reused(subject, old, new)}
    found = dict(_discarded_writes(flow)) | found
    probes = {old: Probe([old, new], _differ) for old, new in found.items()}
    yield list(probes.values())
    for old, probe in probes.items():
        for at in probe.sightings[:1]:
            new, name = found[old], flow.name(old)
            before, after = at.values(old, new)
            where = (before != after).argmax()
            yield Breach(
                old,
                new.node,
                f"The new value of {name} is dropped",
                f"`{flow.name(new)}` is a new value for `{name}`, in which "
                f"{before.flat[where]:.6g} becomes {after.flat[where]:.6g}. But the program goes "
                "on with the old one.",
                "Return the new value and keep it. JAX's arrays are immutable: `x.at[i].set(v)` "
                "and a model's `apply` change nothing in place.",
                choice=at.choice,
            )


def _differ(xp: ModuleType, old: Value, new: Value) -> Value:
    return old != new


def _candidates(subject: Subject) -> dict[Tensor, Tensor]:
    """Each state with a new value that may not be kept."""
    flow = subject.flow
    found = dict(_dead_ends(flow))
    # An optimizer's moments are read, even if they are not kept. And in an open-ended step, only
    # the next step shows whether anything is.
    for update in {update.old: update for update in subject.updates}.values():
        is_moment = update.decayed and update.gradients and not update.kept
        is_end = flow.open_ended and (update.new in flow.results or update.gradients)
        if is_moment or (is_end and (update.decayed or update.gradients)):
            found.setdefault(update.old, update.new)
    return found


def _dead_ends(flow: Flow) -> Iterator[tuple[Tensor, Tensor]]:
    """Each state with a new value of it that nothing needs."""
    for node in flow.every("add", "sub", *ops_with(_WRITES)):
        new = node.outputs[0]
        if new in flow.live or not is_forward(node) or _is_only_unreported(flow, new):
            continue
        for operand in flow.inputs(node)[: 1 + (node.op == "add")]:
            old = unscaled(flow, operand)[0]
            while old not in flow.live and traits(old.node) & _WRITES:  # One write after another.
                old = flow.source(old.node.inputs[0])
            if is_state(old) and old.type == new.type and is_numeric(old.dtype):
                yield old, new


def _discarded_writes(flow: Flow) -> Iterator[tuple[Tensor, Tensor]]:
    """Each array that is used after `x.at[i].set(v)` as if that had changed it."""
    for node in filter(is_users, flow.every(*ops_with(_WRITES))):
        old, new = flow.source(node.inputs[0]), node.outputs[0]
        if (
            new in flow.live
            or flow.readers(new)
            or not is_forward(node)
            or not is_numeric(old.dtype)
        ):
            continue
        readers = (n for n in flow.readers(old) if flow.position[n] > flow.position[node])
        if old in flow.results or any(t in flow.live for n in readers for t in n.outputs):
            yield old, new


def _is_only_unreported(flow: Flow, new: Tensor) -> bool:
    """Whether it is a step towards something else that is unused, such as a metric."""
    return any(not (n.op in SAME or traits(n) & Trait.SELECTS) for n in flow.readers(new))


def _is_reused(subject: Subject, old: Tensor, new: Tensor) -> bool:
    """Whether the next iteration or step starts from this very value."""
    flow = subject.flow
    if loop := old.node.parent:
        after = carried_to(old)
        unchanged = is_loop_constant(old) or (after and flow.source(after) is old)
        return bool(unchanged) and is_users_loop(loop, new.node)
    if old in flow.results:
        return True
    # One step may be rejected, or have a learning rate of 0. So the state must be the same far from
    # here too, and the earlier of two steps must have had another value to hand on.
    if not (near := subject.neighbour):
        return False
    (value,) = subject.replay.fetch([old])
    if not (twin := _input_with(near, value, old)):
        return False
    if (far := subject.farthest) and not _input_with(far, value, old):  # It may take a long replay.
        return False
    earlier, later, offered = subject, near, new
    if (near.recording.step or 0) < (subject.recording.step or 0):
        earlier, later, offered = near, subject, _candidates(near).get(twin, twin)
    (dropped,) = Sighting(earlier.replay, {}).fetch(offered)
    return not _input_with(later, dropped, old, anywhere=True)


def _input_with(step: Subject, value: Value, like: Tensor, anywhere: bool = False) -> Tensor | None:
    """The input of a step that has this value. If one is named `like`, only that is tried."""
    alike = [t for t in step.flow.graph.inputs if t.type == like.type]
    named = [] if anywhere else [t for t in alike if t.name == like.name]
    for tensor in named or alike:
        pair = value, *step.replay.fetch([tensor])
        if not any(isinstance(x, Missing) for x in pair) and not holds(_differ, pair):
            return tensor
    return None
