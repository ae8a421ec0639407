"""Which spike to explain: a run's first, or the one at a step that the user names."""

from __future__ import annotations

import contextlib

import numpy as np

from ... import runtime
from ...analysis import (
    ScanSteps,
    Spike,
    TrainingSteps,
    spike_at,
    spikes_of,
    study,
    study_usual_step,
)
from ...errors import NoHistoryError, ToolkitError, UsageError
from .._diagnosis import Diagnosis
from .._why import looking, why_run
from ._report import Opener, described, diagnose_spike
from ._training import training_steps

_NEAR = 64  # A spike so many steps after the one that was asked about may have begun there.
_MOST_LISTED = 3


def first_spike(steps: TrainingSteps | None, opener: Opener) -> Diagnosis | None:
    steps = _required(steps)
    spikes = spikes_of(steps)
    return _explained(steps, spikes[0], spikes, opener) if spikes else None


def why_step(timeline: runtime.RunSteps, step: int, opener: Opener) -> Diagnosis | None:
    """The NaN of one step, or else the spike that it has or causes, or whatever is unusual."""
    with looking():
        steps = training_steps(timeline, since=timeline.number(step))
        if isinstance(steps, ScanSteps) and len(timeline) == 1:
            span, step = steps.numbers(steps.number(step)), 0
        else:
            timeline.require(step := timeline.number(step))
            span = steps.numbers(step) if steps else range(0)
        is_finite = False
        if isinstance(steps, ScanSteps):  # Its graph holds later iterations too.
            is_finite = bool(np.isfinite(steps.curve()[1][span.start : span.stop]).all())
        found = None if is_finite else why_run(opener(timeline.recording(step)))
        if found and found.is_fault:
            return found
        steps = _required(steps)
        if (found := _why_there(steps, span, opener)) or isinstance(steps, ScanSteps):
            return found
        asked = training_steps(timeline, any_number=True)  # Such as the norm of the gradient.
        return _why_there(asked, span, opener) if asked and asked.name != steps.name else None


def _required(steps: TrainingSteps | None) -> TrainingSteps:
    if steps is None:
        raise UsageError(
            "There is no NaN or inf, and no curve in which to look for a spike. That takes a loop "
            "whose steps differentiate a loss, or give some other number."
        )
    return steps


def _explained(
    steps: TrainingSteps, spike: Spike, spikes: list[Spike], opener: Opener
) -> Diagnosis:
    try:
        return diagnose_spike(steps, study(steps, spike, spikes), spikes, opener)
    except NoHistoryError as error:
        raise NoHistoryError(f"{described(steps, spike)} {error}") from None


def _why_there(steps: TrainingSteps, span: range, opener: Opener) -> Diagnosis | None:
    spikes = spikes_of(steps)
    if within := [x for x in spikes if x.step < span.stop and span.start <= x.last]:
        return _explained(steps, min(within, key=lambda x: x.kind == "growth"), spikes, opener)
    for spike in [x for x in spikes if span.start < x.step <= span.stop + _NEAR][:1]:
        with contextlib.suppress(NoHistoryError):
            if (found := study(steps, spike, spikes)).explanation.step in span:
                return diagnose_spike(steps, found, spikes, opener)
    if len(span) > 1:
        return None
    numbers, losses = steps.curve()
    if (bump := spike_at(losses, numbers, span.start)) is None:
        raise UsageError(
            f"Too few steps come before {steps.when(span.start)} to say what is usual. "
            "Look at it with `debug`, or ask about a later one."
        )
    # The user has pointed at it, so a bump will do that is too small to report unasked.
    if bump.share(bump.value, bump.limit) > 0.6:
        return _explained(steps, bump, spikes, opener)
    odd = study_usual_step(steps, bump)
    return diagnose_spike(steps, odd, spikes, opener, is_spike=False) if odd else None


def spikes_of_run(timeline: object) -> list[tuple[int, str]]:
    """A run's first spikes, if it takes no long replay to find them: each step, and a sentence."""
    with looking(), contextlib.suppress(ToolkitError):
        steps = training_steps(timeline) if isinstance(timeline, runtime.RunSteps) else None
        if steps and steps.is_loss:
            spikes = spikes_of(steps, replay=False)[:_MOST_LISTED]
            return [(steps.user_number(spike.step), described(steps, spike)) for spike in spikes]
    return []
