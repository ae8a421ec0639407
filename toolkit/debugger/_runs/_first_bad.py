"""`why` for lazy arrays: the first step of their run that went bad in this way."""

from __future__ import annotations

import contextlib
import dataclasses

import jax
import numpy as np

from ... import runtime
from ..._compat import PyTree
from ..._progress import shown
from ..._values import NON_FINITE, count_bad, has_inf_or_nan
from ...analysis import Finding, Search
from ...errors import NoHistoryError
from ...replay import Recording, Versions, first_bad_step
from .._debugger import Debugger
from .._diagnosis import Diagnosis, diagnose
from .._finite import first_spike, training_steps
from .._why import looking


def why_arrays(tree: PyTree, message: str | None = None) -> Diagnosis | None:
    """With a `message`, a check has failed on these arrays, and says so."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | np.ndarray)]
    pairs = zip(leaves, runtime.materialize(leaves))
    bad = (x for x, value in pairs if has_inf_or_nan(None, value))
    if (first := next(bad, None)) is None and leaves:
        return None  # This needs no history.
    if runtime.are_of_several_steps(leaves):  # As a list of losses is. The first bad one will do.
        found = [first, *bad]
        tree = (
            runtime.earliest([x for x in found if count_bad(runtime.materialize(x)).nan] or found)
            or tree
        )
    with shown(), looking():
        return _why_recording(runtime.recall(tree, whole_if_short=False), message)


def why_history(timeline: runtime.RunSteps) -> Diagnosis | None:
    """The first NaN of a run or, with none, its first spike."""
    with looking():
        steps, bad = training_steps(timeline), []
        if steps:
            numbers, losses = steps.curve()
            bad = [steps.moment(int(n)).step for n in numbers[~np.isfinite(losses)][:1]]
        last = [] if steps and steps.is_all_that_was_asked else timeline.steps()[-1:]
        for number in dict.fromkeys([*bad, *last]):
            found = _why_recording(timeline.recording(number))
            if found and (found.is_fault or number in bad):
                return found
        return first_spike(steps, Debugger)


def _why_recording(recording: Recording, message: str | None = None) -> Diagnosis | None:
    debugger = Debugger(recording)
    finding = Search(recording, debugger.replay).of_run()
    finding = finding and _first_like(finding)
    if finding and message:
        finding = dataclasses.replace(finding, is_check=True, message=message)
    return diagnose(finding, debugger) if finding else None


def _first_like(finding: Finding) -> Finding:
    """The same fault in the first step that had it, when it is made anew in each.

    That is so when the loss is NaN and the weights are not. An earlier step counts if the result
    has been bad ever since or, when the run's last step was asked about, if it was bad at all.
    """
    recording, timeline = finding.recording, finding.recording.timeline
    *_, result = finding.cause.hop.path()
    if finding.later or not recording.step or not isinstance(timeline, runtime.RunSteps):
        return finding
    if result.tensor in recording.graph.inputs or not (
        versions := timeline.versions(recording, result.tensor)
    ):
        return finding
    logged, numbers = versions.logged()
    is_bad = np.isnan(numbers) if np.isnan(result.value) else ~np.isfinite(numbers)
    earlier: Recording | None
    try:
        if not is_bad.any() or len(logged) < versions.size:
            earlier = first_bad_step(recording, result.tensor, NON_FINITE)
        elif recording.step == len(timeline) - 1:
            earlier = _made_by(versions, int(logged[is_bad][0]), recording)
        else:
            earlier = _made_by(versions, int(logged[~is_bad].max(initial=-1)) + 1, recording)
    except NoHistoryError as error:
        return dataclasses.replace(
            finding, doubt=f"an earlier step went bad too. {error}".rstrip(".")
        )
    if earlier is None or earlier.step == recording.step:
        return finding
    with contextlib.suppress(NoHistoryError):
        if other := Search(earlier).of_run():
            frames = (x.cause.node.frame for x in (finding, other))
            if len({frame and frame[1:] for frame in frames}) == 1 or other.doubt:
                return other
    return finding


def _made_by(versions: Versions, i: int, recording: Recording) -> Recording:
    return recording if i == versions.size - 1 else versions.made_by(i)
