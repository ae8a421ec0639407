"""What goes into the file of a saved run, and what a debugger gets from one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence

import jax

from .._values import NON_FINITE, has_inf_or_nan
from ..analysis import excerpts
from ..errors import ExecutionError, ToolkitError
from ..graph import Graph, Missing, Run, Saved, Sources, Tensor, read, statements, unstorable, write
from ..replay import Recording, Replay, Timeline, Versions, first_bad_step
from ._base import BaseDebugger
from ._why import why_run

Path = str | os.PathLike[str]


def save(debugger: BaseDebugger, path: Path) -> None:
    runs, sources, stored = _runs(debugger), debugger.sources, {}
    for node in unstorable(debugger.graph):
        stored[node] = debugger.replay.fetch(node.outputs)
    parts = excerpts(debugger.graph, debugger.replay)
    for run in runs[1:]:
        parts |= excerpts(run.graph, _replay_of(run.graph))
    texts = statements((run.graph for run in runs), sources.lines)
    labels = {file: sources.label(file) for file in texts if sources.label(file) != file}
    write(path, Saved(runs, texts, labels), stored, parts)


def save_graph(graph: Graph, path: Path) -> None:
    saved = Saved([Run(graph)], statements([graph], Sources(graph).lines))
    write(path, saved, {}, excerpts(graph, _replay_of(graph)))


def _replay_of(graph: Graph) -> Replay:
    unknown = (Missing("this graph holds no values."),) * len(graph.inputs)
    return Replay(graph.body, graph.arguments or unknown)


def _runs(debugger: BaseDebugger) -> list[Run]:
    """The run, and the earlier steps that `why` goes back to. Only it knows which those are."""
    runs: list[Run] = []
    recording, graph = debugger.recording, debugger.graph
    noted = _noted(recording, runs)
    given = zip(graph.inputs, graph.arguments or ())
    arrays = {t: x for t, x in given if isinstance(x, jax.Array) and not t.is_ref}
    # Reading an array that spans processes would need all of them to be saving.
    local = all(x.is_fully_addressable for x in arrays.values())
    bad = (tensor for tensor, x in arrays.items() if has_inf_or_nan(tensor, x))
    with contextlib.suppress(ToolkitError):
        if local and any(first_bad_step(recording, tensor, NON_FINITE) for tensor in bad):
            why_run(type(debugger)(noted))
    return runs


def _noted(recording: Recording, runs: list[Run]) -> Recording:
    """Add a recording to `runs`. The result also adds each earlier step that is reached from it."""
    error, links = recording.error, dict[int, int]()
    text = None if error is None else f"{type(error).__name__}: {error}"
    runs.append(
        Run(recording.graph, recording.results, recording.step, text, links, recording.doubt)
    )
    timeline = recording.timeline and _Noting(recording.timeline, runs, links)
    return dataclasses.replace(recording, timeline=timeline)


class _Noting(Timeline):
    """One recording's timeline, which notes the steps that a search opens, and their `links`."""

    def __init__(self, timeline: Timeline, runs: list[Run], links: dict[int, int]) -> None:
        self._timeline, self._runs, self._links = timeline, runs, links
        self._opened: dict[tuple[int, int], tuple[int, Recording]] = {}

    def steps(self) -> Sequence[int]:
        return self._timeline.steps()

    def recording(self, step: int) -> Recording:
        return self._timeline.recording(step)

    def versions(self, recording: Recording, tensor: Tensor) -> Versions | None:
        versions = self._timeline.versions(recording, tensor)
        if versions is None or tensor not in recording.graph.inputs:
            return None
        position = recording.graph.inputs.index(tensor)

        def made_by(i: int) -> Recording:
            if (position, i) not in self._opened:
                earlier = versions.made_by(i)
                self._opened[position, i] = len(self._runs), _noted(earlier, self._runs)
            # A file has one link for each input, and `why` uses the last step that it asks for.
            self._links[position], found = self._opened[position, i]
            return found

        return versions._replace(made_by=made_by)


class _SavedSteps(Timeline):
    """A file's steps: the one that was saved, and those in which its inputs went bad."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs

    def steps(self) -> list[int]:
        return sorted({run.step for run in self._runs if run.step is not None})

    def recording(self, step: int) -> Recording:
        self.require(step)
        return self.open(next(run for run in self._runs if run.step == step))

    def versions(self, recording: Recording, tensor: Tensor) -> Versions | None:
        links = next(run.gone_bad for run in self._runs if run.graph is recording.graph)
        inputs = recording.graph.inputs
        if tensor not in inputs or (link := links.get(inputs.index(tensor))) is None:
            return None
        earlier = self.open(self._runs[link])
        return Versions(1, list, lambda _: earlier.results[0], lambda _: earlier)

    def open(self, run: Run) -> Recording:
        error = None if run.error is None else ExecutionError(run.error)
        return Recording(run.graph, run.results or (), run.step, error, self, run.doubt)


def read_run(paths: Sequence[Path]) -> Graph | tuple[Recording, Sources]:
    """What `save_graph` or `save` wrote."""
    saved = read(paths)
    if (run := saved.runs[0]).results is None:
        return run.graph
    return _SavedSteps(saved.runs).open(run), Sources(run.graph, labels=saved.labels)
