"""`Debugger` and `debug`."""

from __future__ import annotations

from typing import Any

from .. import runtime
from ..graph import Graph
from ._replay import Replay


class Debugger:
    """One run of a graph, open for questions."""

    def __init__(self, recording: runtime.Recording) -> None:
        self.recording = recording
        self.replay = Replay(recording.graph.body, recording.graph.arguments or ())

    @property
    def graph(self) -> Graph:
        return self.recording.graph

    def value(self, name: str, iteration: int | None = None) -> Any:
        return self.replay.value(self.graph.tensor(name))


def debug(target: Any, /, *args: Any, **kwargs: Any) -> Debugger:
    return Debugger(runtime.record(target, *args, **kwargs)[1])
