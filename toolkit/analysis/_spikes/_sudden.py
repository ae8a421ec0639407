"""Causes that lie in one step: its batch, a setting that jumped, or other code."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..._display import Curve
from ..._values import to_numpy
from ...graph import CONSTANT, Tensor, is_float, variable_of
from ._batch import Arrays, Batch, BatchSearch, Cure, batches
from ._code import Values, is_number
from ._curve import FEWEST_STEPS
from ._inquiry import LONGEST_RERUN, Inquiry, SpikeCause, names, times
from ._steps import OpenStep

_MOST_TRIES = 3  # Of each kind of suspect.
_OUTSIZED = 3.0  # An update that is so many times any of those before it.


def own_batch(inquiry: Inquiry) -> Iterator[SpikeCause]:
    """The weights are sound, and the loss is high on this batch alone."""
    step, sign = inquiry.step, -1 if inquiry.spike.kind == "dip" else 1

    def loss(batch: Batch, arrays: Arrays) -> float:
        return step.loss(step.given(batch.changes(arrays)))

    def test(batch: Batch, arrays: Arrays) -> Cure | None:
        if not inquiry.is_cured(found := loss(batch, arrays), inquiry.loss):
            return None
        return Cure(f"`{inquiry.steps.name}` is {found:.3g}, not {inquiry.loss:.3g}")

    for batch in batches(inquiry, step):
        yield from _repeated(inquiry, batch)
        # Weights that were harmed do well on some batches too. A bad batch is bad for sound ones.
        sound = inquiry.state_at(min(batch.others))
        if inquiry.spike.share(step.loss(sound), inquiry.loss) < 0.75:
            return
        search = BatchSearch(
            inquiry,
            batch,
            functools.partial(test, batch),
            functools.partial(lambda batch, x: sign * loss(batch, x), batch),
        )
        if found := search.explanation():
            yield found


def _repeated(inquiry: Inquiry, batch: Batch) -> Iterator[SpikeCause]:
    """The same batch was fed again and again, and the model learned it by heart."""
    steps, step, when = inquiry.steps, inquiry.step, inquiry.when
    last = step.number - (inquiry.spike.kind != "dip")
    if not steps.has(last):
        return
    stuck, first = batch.of(inquiry.fed(last)), last
    while first > max(last - LONGEST_RERUN, 0) and steps.has(first - 1):
        if not batch.equals(batch.of(inquiry.fed(first - 1)), stuck):
            break
        first -= 1
    if first == last or first <= FEWEST_STEPS or not steps.has(first - 1):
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
    changes, suspects = inquiry.changes, []
    for number in list(changes)[4:]:
        past = [changes[n] for n in range(max(number - 16, inquiry.first), number)]
        most = {t: max(moves.get(t, np.inf) for moves in past) for t in changes[number]}
        ratios = {t: changes[number][t] / size for t, size in most.items() if size > 0}
        if ratios and ratios[leaf := max(ratios, key=ratios.__getitem__)] > _OUTSIZED:
            suspects.append((ratios[leaf], number, leaf))
    largest = sorted(suspects, key=lambda suspect: -suspect[0])[:_MOST_TRIES]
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
    def harm(batch: Batch, arrays: Arrays) -> float:
        return inquiry.moves(step, step.given(batch.changes(arrays)))[leaf]

    def test(batch: Batch, arrays: Arrays) -> Cure | None:
        if not harm(batch, arrays) < inquiry.changes[step.number][leaf] / 2:
            return None
        given = step.given(batch.changes(arrays))
        rerun = inquiry.cures(step.number, lambda x, _: given if x.number == step.number else {})
        return rerun and Cure(inquiry.outcome(rerun), rerun.curve)

    for batch in batches(inquiry, step):
        tests = functools.partial(test, batch), functools.partial(harm, batch)
        if found := BatchSearch(inquiry, batch, *tests).explanation():
            yield found


class Settings:
    """The single numbers that the steps up to a spike were given."""

    def __init__(self, inquiry: Inquiry) -> None:
        self.inquiry, code = inquiry, inquiry.code
        later = inquiry.spread(inquiry.spike.step, inquiry.step.number, 16)
        self.numbers = np.array(sorted({*range(inquiry.first, inquiry.spike.step + 1), *later}))
        rows = []
        for number in self.numbers.tolist():
            step = inquiry.fed(number)
            rows.append([step.like(tensor, code) for tensor in code.settings])
        table = np.array(
            [[np.nan if x is None or x.ndim else x for x in row] for row in rows], float
        )
        # Un-jitted code is given one Python number many times over.
        self.groups: dict[bytes, tuple[np.ndarray, list[Tensor]]] = {}
        for tensor, values in zip(code.settings, table.T):
            if np.isfinite(values).all() and np.ptp(values):
                self.groups.setdefault(np.abs(values).tobytes(), (values, []))[1].append(tensor)

    def jumps(self) -> Iterator[SpikeCause]:
        """One that changed in a single step far more than it had been changing."""
        suspects = []
        for values, tensors in self.groups.values():
            moves = np.abs(np.diff(values))
            is_large = moves > 0.3 * np.maximum(np.abs(values[1:]), np.abs(values[:-1]))
            is_new = moves > 5 * np.append(np.inf, np.maximum.accumulate(moves)[:-1])
            found = np.flatnonzero(is_large & is_new & (np.diff(self.numbers) == 1))
            suspects += [(at, values, tensors) for at in found.tolist()]
        for at, values, tensors in sorted(suspects, key=lambda x: -x[0])[:_MOST_TRIES]:
            verb = "jumps" if abs(values[at + 1]) > abs(values[at]) else "drops"
            when = self.inquiry.when(self.numbers[at + 1])
            change = f"{verb} from {values[at]:.3g} to {values[at + 1]:.3g} at {when}"
            yield from self._held(tensors, values, at, at + 1, change)

    def drifts(self) -> Iterator[SpikeCause]:
        """One that kept changing, as a learning rate does in a warm-up that goes too far."""
        when, numbers = self.inquiry.when, self.numbers
        for values, tensors in itertools.islice(self.groups.values(), 2 * _MOST_TRIES):
            at = int(np.argmax(np.abs(values) >= np.abs(values[-1]) / 4))
            first, last = np.abs(values[[at, -1]])
            is_forward = tensors[0] in self.inquiry.code.forward
            if not is_float(tensors[0]) or max(first, last) < 1.15 * min(first, last):
                continue
            if is_forward or (last > first and self._is_rate(tensors, at, len(values) - 1)):
                change = (
                    f"{'rises' if last > first else 'falls'} from {values[at]:.3g} at "
                    f"{when(numbers[at])} to {values[-1]:.3g} at {when(numbers[-1])}"
                )
                onset = int(np.searchsorted(numbers, self.inquiry.spike.step))
                yield from self._held(tensors, values, at, onset, change)

    def _fixed(self, step: OpenStep, tensors: Sequence[Tensor], at: int) -> Values:
        """What a step would be given, had these stayed as they were."""
        code, then = self.inquiry.code, self.inquiry.fed(int(self.numbers[at]))
        twins = ((code.twin(t, step.code), then.like(t, code)) for t in tensors)
        return step.given({t: x for t, x in twins if t and t in step.code.fed and x is not None})

    def _is_rate(self, tensors: Sequence[Tensor], at: int, later: int) -> bool:
        """Whether the update to the weights is in proportion to these numbers."""
        inquiry, number = self.inquiry, int(self.numbers[later])
        number -= not inquiry.steps.has(number + 1)
        if tensors[0] in inquiry.code.forward or number == self.numbers[at]:
            return False
        step = inquiry.steps.open(number)
        now, then = (
            x.like(tensors[0], inquiry.code) for x in (step, inquiry.fed(self.numbers[at]))
        )
        own, held = (inquiry.stride(step, x) for x in ({}, self._fixed(step, tensors, at)))
        return bool(
            now is not None
            and then is not None
            and abs(own * then - held * now) < abs(own * then) / 20
        )

    def _held(
        self, tensors: list[Tensor], values: np.ndarray, at: int, step: int, change: str
    ) -> Iterator[SpikeCause]:
        inquiry, tensor, start = self.inquiry, tensors[0], int(self.numbers[at])
        if not (rerun := inquiry.cures(start, lambda x, _: self._fixed(x, tensors, at))):
            return
        what = "A number from Python" if _is_unnamed(tensor) else names([tensor])
        repair = "Look at the schedule that gives it."
        if is_rate := self._is_rate(tensors, at, step):
            is_named = variable_of(tensor.node) and not _is_unnamed(tensor)
            what = f"The learning rate, {what}," if is_named else "The learning rate"
            repair = "Look at the schedule, and at the count of steps that it is given."
        test = f"With it held at {values[at]:.3g}, {inquiry.outcome(rerun)}."
        title = "the learning rate" if is_rate else tensor.node.name
        if _is_unnamed(tensor):
            tensor = inquiry.code.readers[tensor][0].outputs[0]
        yield SpikeCause(
            "setting",
            int(self.numbers[step]),
            inquiry.code,
            tensor,
            f"{what} {change}.",
            test,
            repair,
            evidence=(title, Curve("", self.numbers, values)),
            edited=rerun.curve,
        )


def _is_unnamed(tensor: Tensor) -> bool:
    return not tensor.node.inputs and tensor.node.name.rstrip("_0123456789") == "scalar"


def other_code(inquiry: Inquiry) -> Iterator[SpikeCause]:
    """A step that ran other code than the one before, or did not get the state from it."""
    suspects = []
    for number in range(inquiry.first + 1, inquiry.spike.step + 1):
        before, step = inquiry.fed(number - 1), inquiry.fed(number)
        is_steady = all(source in before.code.learned for source in before.links.values())
        is_new = step.code is not before.code and is_steady and before.links
        if is_new and (difference := _difference(before, step)):
            suspects.append((before, step, difference))
    for before, step, (tensor, words) in suspects[::-1][:_MOST_TRIES]:
        if rerun := inquiry.cures(before.number, None, like=before):
            reason = f"At {inquiry.when(step.number)}, {words}."
            test = f"With every step run as {inquiry.when(before.number)} was"
            test += f", {inquiry.outcome(rerun)}."
            repair = "If the run was resumed here, restore the optimizer's state with the weights."
            repair *= "is not carried" in words or "are not carried" in words
            yield SpikeCause(
                "code", step.number, step.code, tensor, reason, test, repair, edited=rerun.curve
            )


def _difference(before: OpenStep, step: OpenStep) -> tuple[Tensor, str] | None:
    """The first way in which a step treats the state unlike the step before."""
    old, new = before.code, step.code
    if any((twin := old.twin(t, new)) and twin.shape != t.shape for t in old.given):
        return None
    twins = {tensor: old.twin(tensor, new) for tensor in old.state}
    if lost := {t: twin for t, twin in twins.items() if twin and twin not in new.learned}:
        verb = "is" if len(lost) == 1 else "are"
        words = f"{names(lost)} {verb} not carried over from the step before, but made anew"
        return next(iter(lost.values())), words
    for tensor in new.learned:
        if not tensor.node.inputs:
            continue
        if (maker := new.counterparts(old.body).node(tensor.node)) is None:
            return tensor, f"{names([tensor])} is computed, which the step before did not do"
        for ours, theirs in zip(tensor.node.inputs, maker.inputs):
            if all(t.node.op == CONSTANT and not t.shape and is_number(t) for t in (ours, theirs)):
                now, then = (
                    float(to_numpy(x.values([t])[0])) for x, t in ((step, ours), (before, theirs))
                )
                if now != then:
                    return (
                        tensor,
                        f"a constant in {names([tensor])} is {now:.3g}, and not {then:.3g}",
                    )
    kept = old.counterparts(new.body).made
    if dropped := [t for t in old.learned if t.node.inputs and not kept(t)]:
        return new.loss, f"{names(dropped[:1])} is no longer computed"
    return None
