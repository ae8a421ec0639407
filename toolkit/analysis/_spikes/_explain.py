"""Trying each kind of cause on a spike, the most specific first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ._cause import SpikeCause, names
from ._curve import FEWEST_STEPS, Spike, find_spikes
from ._gradual import GROWN, Trends, drifting_data, forgetful_optimizer, wrong_steps
from ._inquiry import Inquiry
from ._settings import Settings
from ._sizes import Gauge
from ._steps import TrainingSteps
from ._sudden import earlier_batch, other_code, own_batch

_FAR = 2.5  # Times anything that a tensor held in the steps just before.
_FEWEST_USUAL = 3  # Of those steps.


class Unusual(NamedTuple):
    """A tensor that is far from its own past."""

    gauge: Gauge
    usual: float
    value: float
    since: int | None = None  # For one that grew slowly.


class Study(NamedTuple):
    inquiry: Inquiry
    explanation: SpikeCause
    unusual: list[Unusual]
    doubt: str | None


def spikes_of(steps: TrainingSteps, replay: bool = True) -> list[Spike]:
    """The spikes of a run, but for those that are only the noise of a short batch."""
    numbers, losses = steps.curve(replay)
    spikes = find_spikes(losses, numbers, is_loss=steps.is_loss)
    return [spike for spike in spikes if not _is_short_batch(steps, spike)]


def _is_short_batch(steps: TrainingSteps, spike: Spike) -> bool:
    if spike.last > spike.step or not (share := steps.share_fed(spike.step)) < 1:
        return False
    return spike.kind == "dip" or spike.usual + (spike.value - spike.usual) * share < spike.limit


def study(steps: TrainingSteps, spike: Spike, others: Sequence[Spike] = ()) -> Study:
    """The first cause that an edit confirms or, with none, what is known of a spike."""
    inquiry = Inquiry(steps, spike, others)
    trends = functools.cache(lambda: Trends(inquiry))
    logged, doubt = inquiry.logged(inquiry.step.number), None
    if np.isfinite(logged) and not abs(inquiry.loss - logged) <= abs(logged - spike.usual) / 2:
        doubt = f"a replay gives {inquiry.loss:.6g} at that step, where the run gave {logged:.6g}"
    found = None if doubt else next(_explanations(inquiry, trends), None)
    unusual = [] if inquiry.is_slow else _far_from_past(inquiry)
    if inquiry.is_slow or (found.kind == "growth" if found else not unusual):
        grown = trends().all
        unusual = [Unusual(x.gauge, x.early, x.values[-1], x.since) for x in grown] or unusual
    if found is None:
        found = trends().known() if unusual and unusual[0].since else _unexplained(inquiry, unusual)
    return Study(inquiry, found, unusual, doubt or steps.doubt)


def _explanations(inquiry: Inquiry, trends: Callable[[], Trends]) -> Iterator[SpikeCause]:
    if is_brief := inquiry.spike.peak == inquiry.spike.last == inquiry.spike.step:
        yield from own_batch(inquiry)
    settings = Settings(inquiry)
    yield from settings.jumps()
    yield from other_code(inquiry)
    if not (is_brief or inquiry.is_slow):
        yield from own_batch(inquiry)
    if not inquiry.code.state:
        return
    yield from earlier_batch(inquiry)
    yield from settings.drifts()
    if inquiry.is_slow:
        yield from drifting_data(inquiry)
    # Much grows a little in any run. What grew a lot before the loss did comes first.
    if leads := trends().lead > GROWN**2:
        yield from trends().explanations()
    yield from forgetful_optimizer(inquiry)
    yield from wrong_steps(inquiry)
    if not leads:
        yield from trends().explanations()


def _far_from_past(inquiry: Inquiry) -> list[Unusual]:
    """The tensors of the forward pass that are unlike the steps just before, in order."""
    number, found = inquiry.step.number, []
    if len(before := inquiry.usual_steps(number, FEWEST_STEPS)) < _FEWEST_USUAL:
        return []
    for gauge, values in inquiry.readings([*before, number]).items():
        past, now = values[:-1][np.isfinite(values[:-1])], values[-1]
        if len(past) < _FEWEST_USUAL:
            continue
        far = max(_FAR, past.max() / past.min()) if past.min() else _FAR
        if now < past.min() / far or (now > past.max() * far and not gauge.is_divisor):
            found.append(Unusual(gauge, float(np.median(past)), float(now)))
    # Every bias is far from its past after one large update, so one weight stands for them all.
    weights = [x for x in found if x.gauge.tensor in inquiry.code.state]
    most = max(weights, key=lambda x: abs(x.value - x.usual), default=None)
    return [x for x in found if x is most or x not in weights]


def _unexplained(inquiry: Inquiry, unusual: Sequence[Unusual]) -> SpikeCause:
    tensor, reason = inquiry.code.loss, "No tensor of the forward pass is far from its own past."
    if len(inquiry.usual_steps(inquiry.spike.step, _FEWEST_USUAL)) < _FEWEST_USUAL:
        reason = "Too few usual steps before it can be opened to say which tensors are unusual."
    if unusual:
        (tensor, is_divisor), usual, value, _ = unusual[0]
        reason = (
            f"{names([tensor])} is the first tensor that is far from its own past: its "
            f"{'smallest' if is_divisor else 'largest'} value is {value:.3g}, and is usually "
            f"about {usual:.3g}."
        )
    return SpikeCause(None, inquiry.spike.step, inquiry.code, tensor, reason)


def study_usual_step(steps: TrainingSteps, spike: Spike) -> Study | None:
    """What is unusual in a step whose loss is not, if anything is."""
    inquiry = Inquiry(steps, spike)
    if not (unusual := _far_from_past(inquiry)):
        return None
    return Study(inquiry, _unexplained(inquiry, unusual), unusual, steps.doubt)
