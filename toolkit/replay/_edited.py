"""The recording of a run as it would have gone, had one tensor been different."""

from __future__ import annotations

from .._compat import jaxprs
from ..errors import UsageError
from ..graph import Change, Missing, Tensor, edited
from ._recording import Recording
from ._replay import Replay

_NEVER_RAN = Missing("the edited run is only ever replayed.")


def edited_run(
    recording: Recording, replay: Replay, name: str | Tensor, change: Change
) -> Recording:
    """It has no recorded results and no earlier steps, so all that it shows is computed anew."""
    graph = recording.graph
    tensor = name if isinstance(name, Tensor) else graph.tensor(name)
    if graph.directory.find(f"^{tensor.name}")[0] is not tensor.node:
        raise UsageError(f"{tensor.name} is a tensor of another run. Give its name instead.")
    with jaxprs.eagerly(), replay.replaying():
        graph = edited(graph, {tensor: change}).graph
    return Recording(
        graph, (_NEVER_RAN,) * len(graph.outputs), recording.step, doubt=recording.doubt
    )
