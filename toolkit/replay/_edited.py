"""The recording of a run as it would have gone, had one tensor been different."""

from __future__ import annotations

import numpy as np

from .._compat import PyTree, jaxprs
from .._values import to_numpy
from ..errors import UnavailableError, UsageError
from ..graph import Change, Missing, Tensor, changes_of, edited, forget_after, walk
from ._recording import Recording
from ._replay import Replay

_NEVER_RAN = Missing("the edited run is only ever replayed.")


def edited_run(
    recording: Recording, replay: Replay, name: str | Tensor, change: Change | PyTree
) -> Recording:
    """It has no recorded results and no earlier steps, so all that it shows is computed anew."""
    graph = recording.graph
    if isinstance(name, Tensor) and name.node not in walk(graph.body):
        raise UsageError(f"{name.name} is a tensor of another run. Give its name instead.")
    with jaxprs.eagerly(), replay.replaying():
        changes = {name: change} if isinstance(name, Tensor) else changes_of(graph, name, change)
        graph, _, read = edited(graph, changes)
        again = Replay(graph.body, graph.arguments or ())
        forget_after(graph, read, lambda t: _is_unchanged(again, t, replay, read[t]))
    results = (_NEVER_RAN,) * len(graph.outputs)
    return Recording(graph, results, recording.step, doubt=recording.doubt)


def _is_unchanged(after: Replay, new: Tensor, before: Replay, old: Tensor) -> bool:
    try:
        return np.array_equal(to_numpy(after.value(new)), to_numpy(before.value(old)))
    except UnavailableError:
        return False
