"""One spike under study: the steps around it, and what becomes of it when they are run again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._display import Curve
from ..._progress import report
from ...graph import Tensor
from ._code import StepCode, Values
from ._curve import Spike
from ._sizes import Gauge, Gauges, distances, reading
from ._steps import OpenStep, TrainingSteps

LOOKBACK = 64  # How many steps before a spike are each searched for a sudden cause.
LONGEST_RERUN = 1000
MOST_TRIES = 3  # Of each kind of suspect.
_AFTERMATH = 12  # An edit must remove a spike, and not just put it off by so many steps.

Edit = Callable[[OpenStep, Values], Values]  # From a step and its state, to values in their place.


class Rerun(NamedTuple):
    steps: np.ndarray
    losses: np.ndarray
    outcome: float  # The loss at the time of the spike.

    @property
    def curve(self) -> Curve:
        return Curve("with the edit", self.steps, self.losses)


class Inquiry:
    """What the suspects share. It looks at the steps from `first` up to `stop`.

    `step` is the one that is studied: the first of a spike, or the last of a slow rise. Other
    steps may have other graphs, so their values are given under the tensors of its `code`.
    """

    def __init__(self, steps: TrainingSteps, spike: Spike, later: Sequence[Spike] = ()) -> None:
        self.steps, self.spike, self.when = steps, spike, steps.when
        self.numbers, self.losses = steps.curve()
        self.is_slow = spike.kind == "growth"
        if self.is_slow:
            stop = min(spike.last + 1, spike.step + LONGEST_RERUN // 2)
        else:
            stop = min(spike.peak, spike.step + LONGEST_RERUN // 4) + _AFTERMATH
            stop = min([stop, *(other.step for other in later if other.step > spike.last)])
        self.stop = next((n for n in range(spike.step, stop) if not steps.has(n)), stop)
        self.step = steps.open(self.stop - 1 if self.is_slow else spike.step)
        self.code = self.step.code
        self.loss = self.step.loss({})
        earlier = range(spike.step - 1, max(spike.step - LOOKBACK - 1, 0), -1)
        self.first = next((n for n in earlier if not steps.has(n - 1)), earlier.stop) + 1
        self.first = min(self.first, spike.step)  # From here on, each step can be opened.
        self.without_state = functools.lru_cache(16)(functools.partial(steps.open, state=False))
        self._gauges = functools.cache(Gauges)
        self._controls: dict[int, Rerun] = {}
        self._sizes: dict[int, dict[Gauge, np.ndarray]] = {}

    def logged(self, number: int) -> float:
        at = np.searchsorted(self.numbers, number)
        return float(self.losses[at]) if self.numbers[at : at + 1].tolist() == [number] else np.nan

    def usual_steps(self, before: int, count: int) -> list[int]:
        """The latest steps before one whose loss is nothing special, in order."""
        near = [n for n in range(max(before - LOOKBACK, 1), before) if self.steps.has(n)]
        sign = -1 if self.spike.kind == "dip" else 1
        return [n for n in near if sign * self.logged(n) <= sign * self.spike.limit][-count:]

    def is_cured(self, loss: float, was: float, most: float = 0.5) -> bool:
        """Whether an edit that takes the loss from `was` to `loss` removes the spike.

        It must take nearly all of it away, or leave only noise and at `most` this share of it.
        """
        left = self.spike.share(loss, was)
        is_noise = self.spike.share(loss, self.spike.limit) < 0.75
        return left <= 0.1 or (left <= most and is_noise)

    def rerun(self, start: int, edit: Edit | None = None, like: OpenStep | None = None) -> Rerun:
        """Run the steps from `start` to the spike's end again, each with an edit.

        With `like`, they all run that step's code, on what they were fed.
        """
        step, losses = self.steps.open(start), []
        state = step.state
        for number in range(start, self.stop):
            report("Testing an explanation", number - start, self.stop - start)
            values = {**state, **step.given(), **(edit(step, state) if edit else {})}
            if number + 1 == self.stop:
                losses += step.code.run([step.code.loss], values)
                break
            after = self.steps.open(number + 1, state=False)
            after = _as_if(after, like) if like else after
            loss, state = _advanced(step.code, values, after.links)
            losses.append(np.asarray(loss).item())
            step = after
        curve = np.array(losses, np.float64)
        curve[~np.isfinite(curve)] = np.inf
        during = curve[max(self.spike.step - start, 0) :]
        if self.is_slow:
            outcome = np.median(during[-9:])
        else:
            outcome = during.min() if self.spike.kind == "dip" else during.max()
        return Rerun(np.arange(start, self.stop), curve, float(outcome))

    def cures(self, start: int, edit: Edit | None, like: OpenStep | None = None) -> Rerun | None:
        """The rerun with an edit, if that has no spike and the same rerun without it has."""
        edited = self.rerun(start, edit, like)
        # The worst of many steps lies well above the usual one, even in a healthy run.
        is_cured = functools.partial(self.is_cured, most=0.5 if self.is_slow else 2 / 3)
        if not is_cured(edited.outcome, self.worst):
            return None
        if start not in self._controls:
            self._controls[start] = self.rerun(start)
        control = self._controls[start].outcome
        is_repeated = not is_cured(control, self.worst)
        return edited if is_repeated and is_cured(edited.outcome, control) else None

    @functools.cached_property
    def worst(self) -> float:
        """The run's own loss, as `Rerun.outcome` measures it."""
        during = self.losses[(self.numbers >= self.spike.step) & (self.numbers < self.stop)]
        if self.is_slow:
            return float(np.nanmedian(during[-9:]))
        return float(np.nanmin(during) if self.spike.kind == "dip" else np.nanmax(during))

    def outcome(self, rerun: Rerun) -> str:
        """What became of the loss, to end a sentence."""
        name, where = f"`{self.steps.name}`", f"{rerun.outcome:.3g}, not {self.worst:.3g}"
        if self.is_slow:
            return f"{name} at {self.when(self.stop - 1)} is about {where}"
        bound = "at least" if self.spike.kind == "dip" else "at most"
        span = f"from {self.when(self.spike.step)} to {self.when(self.stop - 1)}"
        return f"{name} {span} is {bound} {where}"

    def gauges(self, code: StepCode | None = None) -> Gauges:
        return self._gauges(code or self.code)

    def sizes(self, number: int) -> dict[Gauge, np.ndarray]:
        """The readings in a step, under the gauges of the step that is studied."""
        if number not in self._sizes:
            step = self.step if number == self.step.number else self.steps.open(number)
            read = self.gauges(step.code).read({**step.state, **step.given()})
            twins = {gauge: self._twin(gauge, step.code) for gauge in self.gauges().all}
            self._sizes[number] = {g: read[twin] for g, twin in twins.items() if twin in read}
        return self._sizes[number]

    def _twin(self, gauge: Gauge, other: StepCode) -> Gauge | None:
        tensor, code = gauge.tensor, self.code
        is_given = tensor in code.fed or tensor in code.state
        twin = code.twin(tensor, other) if is_given else code.counterparts(other.body).made(tensor)
        return Gauge(twin, gauge.is_divisor) if twin else None

    def readings(self, numbers: Sequence[int]) -> dict[Gauge, np.ndarray]:
        """Each gauge in some steps. It is NaN in a step that lacks its tensor."""
        each = []
        for done, number in enumerate(numbers):
            report("Measuring tensors", done, len(numbers))
            each.append(self.sizes(number))
        return {
            gauge: np.array([reading(gauge, x[gauge]) if gauge in x else np.nan for x in each])
            for gauge in self.gauges().all
        }

    def state_at(self, number: int) -> Values:
        """The state in another step, under the tensors of the step that is studied."""
        step = self.steps.open(number)
        return moved(step.state, step.code, self.code)

    @functools.cached_property
    def past_update_norms(self) -> dict[int, dict[Tensor, float]]:
        """How far each of the steps before the spike moved each array of the state."""
        found, before = {}, self.state_at(self.first)
        for number in range(self.first, self.spike.step):
            report("Measuring updates", number - self.first, self.spike.step - self.first)
            after = self.state_at(number + 1)
            found[number], before = _distances(after, before), after
        return found

    def update_norms(self, step: OpenStep, values: Values) -> dict[Tensor, float]:
        """How far a step moves each array of the state, with `values` in place of its own."""
        after = self.without_state(step.number + 1)
        state = _advanced(step.code, {**step.state, **step.given(), **values}, after.links)[1]
        before = moved(step.state, step.code, self.code)
        return _distances(moved(state, after.code, self.code), before)

    def update_norm(self, step: OpenStep, values: Values) -> float:
        """The same, for all the weights together."""
        moves = self.update_norms(step, values)
        return float(np.linalg.norm([moves.get(tensor, 0.0) for tensor in self.code.weights]))

    def spread(self, start: int, stop: int, count: int) -> list[int]:
        """Some steps that can be opened, evenly spaced, with both ends."""
        numbers = np.linspace(max(start, 1), max(stop, 1), count).round().astype(int).tolist()
        return [number for number in sorted(set(numbers)) if self.steps.has(number)]


def _advanced(
    code: StepCode, values: Values, links: Mapping[Tensor, Tensor]
) -> tuple[object, Values]:
    """A step's loss, and the state of the next step, whose `links` are given."""
    results = sorted(set(links.values()), key=lambda tensor: tensor.name)
    loss, *arrays = code.run([code.loss, *results], values)
    made = dict(zip(results, arrays))
    return loss, {tensor: made[source] for tensor, source in links.items()}


def moved(state: Values, code: StepCode, other: StepCode) -> Values:
    """A state of `code`, under the tensors of `other`. What has no counterpart is left out."""
    pairs = ((tensor, other.twin(tensor, code)) for tensor in other.state)
    return {t: state[twin] for t, twin in pairs if twin in state and twin.shape == t.shape}


def _distances(after: Values, before: Values) -> dict[Tensor, float]:
    shared = [tensor for tensor in after if tensor in before]
    norms = distances([after[t] for t in shared], [before[t] for t in shared])
    return dict(zip(shared, norms.tolist()))


def _as_if(step: OpenStep, like: OpenStep) -> OpenStep:
    """A step with the code of another, and what it was fed itself as far as that fits."""
    code = like.code
    inputs = dict(zip(code.given, like.values(code.given)))
    for tensor in code.given:
        twin = code.twin(tensor, step.code)
        if twin and twin not in step.code.learned and twin.type == tensor.type:
            (inputs[tensor],) = step.values([twin])
    return OpenStep(step.number, code, inputs, like.links)
