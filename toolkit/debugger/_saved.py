"""`Debugger.save`, `Graph.save` and `load`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence

import jax

from .._values import has_inf_or_nan
from ..analysis import excerpts
from ..errors import ExecutionError, ToolkitError
from ..graph import (
    Graph,
    Missing,
    Run,
    Saved,
    Sources,
    Tensor,
    is_ref,
    read,
    statements,
    unstorable,
    write,
)
from ..replay import Recording, Replay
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

    def noted(recording: Recording) -> Recording:
        graph, error, links = recording.graph, recording.error, dict[int, int]()
        text = None if error is None else f"{type(error).__name__}: {error}"
        runs.append(Run(graph, recording.results, recording.step, text, links))

        @functools.cache
        def gone_bad(tensor: Tensor, index: tuple[int, ...] | None) -> Recording | None:
            if (earlier := recording.gone_bad(tensor, index)) is None:
                return None
            links[graph.inputs.index(tensor)] = len(runs)  # `why` uses the last that it asks for.
            return noted(earlier)

        return dataclasses.replace(recording, gone_bad=gone_bad)

    recording = debugger.recording
    watched, graph = noted(recording), recording.graph
    given = zip(graph.inputs, graph.arguments or ())
    arrays = {t: x for t, x in given if isinstance(x, jax.Array) and not is_ref(t)}
    # Reading an array that spans processes would need all of them to be saving.
    local = all(x.is_fully_addressable for x in arrays.values())
    if local and any(
        has_inf_or_nan(t, x) and recording.gone_bad(t, None) for t, x in arrays.items()
    ):
        with contextlib.suppress(ToolkitError):
            why_run(type(debugger)(watched))
    return runs


def read_run(paths: Sequence[Path]) -> Graph | tuple[Recording, Sources]:
    """What `save_graph` or `save` wrote."""
    saved = read(paths)
    if saved.runs[0].results is None:
        return saved.runs[0].graph
    recordings: dict[int, Recording] = {}
    for position, run in reversed(list(enumerate(saved.runs))):
        earlier = {
            t: recordings[run.gone_bad[i]]
            for i, t in enumerate(run.graph.inputs)
            if i in run.gone_bad
        }
        error = None if run.error is None else ExecutionError(run.error)
        recordings[position] = Recording(
            run.graph, run.results or (), run.step, error, functools.partial(_linked, earlier)
        )
    return recordings[0], Sources(recordings[0].graph, labels=saved.labels)


def _linked(earlier: dict[Tensor, Recording], tensor: Tensor, _: object) -> Recording | None:
    return earlier.get(tensor)
