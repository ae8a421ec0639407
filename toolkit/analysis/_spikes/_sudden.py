"""Causes that lie in one step: its batch, or other code than the step before ran."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from ..._display import Curve
from ..._values import to_numpy
from ...graph import CONSTANT, Tensor
from ._batch import Batch, batches
from ._cause import SpikeCause, names, times
from ._code import Values, is_number
from ._curve import FEWEST_STEPS
from ._inquiry import LONGEST_RERUN, MOST_TRIES, Inquiry
from ._rows import Cure, search_batch
from ._steps import OpenStep

_OUTSIZED = 3.0  # An update that is so many times any of those before it.


def own_batch(inquiry: Inquiry) -> Iterator[SpikeCause]:
    """The weights are sound, and the loss is high on this batch alone."""
    step, sign = inquiry.step, -1 if inquiry.spike.kind == "dip" else 1

    def test(given: Values) -> Cure | None:
        if not inquiry.is_cured(found := step.loss(given), inquiry.loss):
            return None
        return Cure(f"`{inquiry.steps.name}` is {found:.3g}, not {inquiry.loss:.3g}")

    for batch in batches(inquiry, step):
        yield from _repeated(inquiry, batch)
        # Weights that were harmed do well on some batches too. A bad batch is bad for sound ones.
        sound = inquiry.state_at(min(batch.others))
        if inquiry.spike.share(step.loss(sound), inquiry.loss) < 0.75:
            return
        yield from search_batch(inquiry, batch, test, lambda given: sign * step.loss(given))


def _repeated(inquiry: Inquiry, batch: Batch) -> Iterator[SpikeCause]:
    """The same batch was fed again and again, and the model learned it by heart."""
    steps, step, when = inquiry.steps, inquiry.step, inquiry.when
    last = step.number - (inquiry.spike.kind != "dip")
    if not steps.has(last):
        return

    def repeats(number: int) -> bool:
        pair = (batch.of(inquiry.without_state(n)) for n in (number, number - 1))
        return number > 0 and steps.has(number - 1) and batch.equals(*pair)

    first = next((n for n in range(last, last - LONGEST_RERUN, -1) if not repeats(n)), last)
    # A loop that uses each batch several times, as PPO does, is not stuck.
    if first == last or first <= FEWEST_STEPS or not steps.has(first - 1) or repeats(first - 1):
        return
    before = inquiry.losses[(inquiry.numbers < first) & (inquiry.numbers >= first - 24)]
    loss = step.loss(inquiry.state_at(first))
    if before.min() / 1.5 <= loss <= before.max() * 1.5 or inquiry.is_cured(loss, inquiry.loss):
        reason = (
            f"From {when(first + 1)} to {when(last)}, the batch is that of {when(first)} over "
            f"again: {names([batch.data])} has the same numbers. `{steps.name}` on it went from "
            f"{inquiry.logged(first):.3g} to {inquiry.logged(last):.3g}."
        )
        test = (
            f"With the weights from before the repeats, `{steps.name}` at {when(step.number)} is "
            f"{loss:.3g}, not {inquiry.loss:.3g}. It was about {np.median(before):.3g} then."
        )
        repair = "Look for an iterator or a PRNG key that did not move on."
        rows = tuple(range(batch.size))
        yield SpikeCause("repeat", first + 1, step.code, batch.data, reason, test, repair, rows)


def earlier_batch(inquiry: Inquiry) -> Iterator[SpikeCause]:
    """A batch whose own loss was usual, but whose update harmed the state."""
    changes, suspects = inquiry.past_update_norms, []
    for number in list(changes)[4:]:
        past = [changes[n] for n in range(max(number - 16, inquiry.first), number)]
        most = {t: max(moves.get(t, np.inf) for moves in past) for t in changes[number]}
        ratios = {t: changes[number][t] / size for t, size in most.items() if size > 0}
        if ratios and ratios[leaf := max(ratios, key=ratios.__getitem__)] > _OUTSIZED:
            suspects.append((ratios[leaf], number, leaf))
    largest = sorted(suspects, key=lambda suspect: -suspect[0])[:MOST_TRIES]
    for ratio, number, leaf in sorted(largest, key=lambda suspect: suspect[1]):
        for found in _harmful_batch(inquiry, inquiry.steps.open(number), leaf):
            sizes = np.array([moves.get(leaf, np.nan) for moves in changes.values()])
            reason = (
                f"{found.reason} That step's own `{inquiry.steps.name}` was "
                f"{inquiry.logged(number):.3g}, but it moved {names([leaf])} {times(ratio)} as far "
                "as any step just before it."
            )
            repair = f"{found.repair} Clipping the gradient limits the harm.".strip()
            evidence = f"the update to {leaf.node.name}", Curve("", np.array([*changes]), sizes)
            yield dataclasses.replace(found, reason=reason, repair=repair, evidence=evidence)


def _harmful_batch(inquiry: Inquiry, step: OpenStep, leaf: Tensor) -> Iterator[SpikeCause]:
    def harm(given: Values) -> float:
        return inquiry.update_norms(step, given)[leaf]

    def test(given: Values) -> Cure | None:
        if not harm(given) < inquiry.past_update_norms[step.number][leaf] / 2:
            return None
        rerun = inquiry.cures(step.number, lambda x, _: given if x.number == step.number else {})
        return rerun and Cure(inquiry.outcome(rerun), rerun.curve)

    for batch in batches(inquiry, step):
        yield from search_batch(inquiry, batch, test, harm)


def other_code(inquiry: Inquiry) -> Iterator[SpikeCause]:
    """A step that ran other code than the one before, or did not get the state from it."""
    suspects = []
    for number in range(inquiry.first + 1, inquiry.spike.step + 1):
        before, step = inquiry.without_state(number - 1), inquiry.without_state(number)
        is_steady = all(source in before.code.learned for source in before.links.values())
        is_new = step.code is not before.code and is_steady and before.links
        if is_new and (difference := _difference(before, step)):
            suspects.append((before, step, difference))
    for before, step, (tensor, words, repair) in suspects[::-1][:MOST_TRIES]:
        if rerun := inquiry.cures(before.number, None, like=before):
            reason = f"At {inquiry.when(step.number)}, {words}."
            test = f"With every step run as {inquiry.when(before.number)} was"
            test += f", {inquiry.outcome(rerun)}."
            yield SpikeCause(
                "code", step.number, step.code, tensor, reason, test, repair, edited=rerun.curve
            )


def _difference(before: OpenStep, step: OpenStep) -> tuple[Tensor, str, str] | None:
    """The first way in which a step treats the state unlike the step before, and the repair."""
    old, new = before.code, step.code
    if any((twin := old.twin(t, new)) and twin.shape != t.shape for t in old.given):
        return None
    twins = {tensor: old.twin(tensor, new) for tensor in old.state}
    if lost := {t: twin for t, twin in twins.items() if twin and twin not in new.learned}:
        verb = "is" if len(lost) == 1 else "are"
        words = f"{names(lost)} {verb} not carried over from the step before, but made anew"
        repair = "If the run was resumed here, restore the optimizer's state with the weights."
        return next(iter(lost.values())), words, repair
    for tensor in new.learned:
        if not tensor.node.inputs:
            continue
        if (maker := new.counterparts(old.body).node(tensor.node)) is None:
            return tensor, f"{names([tensor])} is computed, which the step before did not do", ""
        for ours, theirs in zip(tensor.node.inputs, maker.inputs):
            if all(t.node.op == CONSTANT and not t.shape and is_number(t) for t in (ours, theirs)):
                now, then = (
                    float(to_numpy(x.values([t])[0])) for x, t in ((step, ours), (before, theirs))
                )
                if now != then:
                    words = f"a constant in {names([tensor])} is {now:.3g}, and not {then:.3g}"
                    return tensor, words, ""
    kept = old.counterparts(new.body).made
    if dropped := [t for t in old.learned if t.node.inputs and not kept(t)]:
        return new.loss, f"{names(dropped[:1])} is no longer computed", ""
    return None
