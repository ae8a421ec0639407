"""From lazy arrays to the graph of how they were computed, and to their run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax.tree_util import PyTreeDef

from ..._compat import PyTree, Value
from ..._source import Variables
from ...errors import NoHistoryError
from ...graph import Graph, Missing
from ...replay import Recording
from .._array import LazyArray, force, has_history, link_to
from .._log import LARGER_BUDGET
from .._runs import Located, Place, Runs
from .._segment import SHIFT
from .._state import RUNTIME
from . import _from_log
from ._reads import mark_reads
from ._timeline import Asked, Lineage, RunSteps
from ._to_graph import Assembly, note_sharding, resolve, with_arguments

_LOG = RUNTIME.log
_ROOTS_TRIED = 8


def _leaves(tree: PyTree) -> tuple[list[Value], PyTreeDef]:
    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else None, tree)
    leaves, structure = jax.tree.flatten(arrays)
    if not any(map(has_history, leaves)):
        what = (
            "was computed outside lazy mode, or with `history=0`"
            if leaves
            else "holds no JAX array"
        )
        raise NoHistoryError(
            f"This {type(tree).__name__.replace('ArrayImpl', 'array')} has no history: it {what}. "
            "Run `%lazy on` (or use `with toolkit.lazy():`) and compute it again, "
            "or pass a function and its arguments to `toolkit.trace` or `toolkit.debug`."
        )
    return leaves, structure


def _addresses(leaves: Sequence[Value]) -> list[int]:
    """Of those leaves that the log has, latest first."""
    links = [link for x in leaves if isinstance(link := link_to(x), int)]
    if not links:
        raise NoHistoryError("This array has no history, since `history=0` turned that off.")
    if not (known := [link for link in links if _LOG.has(link)]):
        raise NoHistoryError(
            f"The step that made this array has left history. Look at a later one. {LARGER_BUDGET}"
        )
    return sorted(known, key=RUNTIME.runs.flow.maker, reverse=True)


class _Assembled(NamedTuple):
    graph: Graph
    assembly: Assembly
    located: Located | None  # If the graph stops at the start of a step, that step.
    names: list[str | None]
    doubt: str | None


def _assemble(
    runs: Runs, leaves: Sequence[Value], structure: PyTreeDef, backward: bool, whole_if_short: bool
) -> _Assembled:
    flow, spans, latest = runs.flow, _from_log.Spans(), list[Located | None]()

    def is_step(located: Located, at: int, last: int) -> bool:
        has_last = at == last or last < (located.run.end(located.step) or last + 1)
        return has_last and located.is_evident and not (whole_if_short and located.is_short)

    roots, floor = _addresses(leaves), 0
    if not (roots := [at for at in roots if flow.entry(at).fed is not None]):
        if located := runs.locate(flow.maker(_addresses(leaves)[0])):
            RunSteps(located.run).require(located.step)
        raise NoHistoryError(f"The step that made this array was let go. {LARGER_BUDGET}")
    while roots:
        position = flow.maker(roots[0])
        # The latest result may not depend on the state, as a statistic of the batch does not.
        makers = dict.fromkeys(map(flow.maker, (*roots[:_ROOTS_TRIED], roots[-1])))
        tried = ((at, runs.locate(at)) for at in makers)
        located = next((x for at, x in tried if x and is_step(x, at, position)), None)
        floor = min(located.run.start(located.step), position) if located else 0
        end = located.run.end(located.step) if located else None
        if located and not whole_if_short and (start := runs.unfinished_step(located, position)):
            floor, located = start, located._replace(step=located.step + 1)
        group = [at for at in roots if flow.maker(at) >= floor]
        more = _from_log.behind(flow, group, floor, end if end and position < end else None)
        for number, span in more.items():
            old = spans.get(number, span)
            spans[number] = range(min(old.start, span.start), max(old.stop, span.stop))
        roots = roots[len(group) :]
        latest.append(located)
    assembly, variables, results = Assembly(), Variables(), []
    assembly.add(_from_log.segments_of(_LOG, spans))
    names = list(map(variables.name_of, leaves))
    for x, name in zip(leaves, names):
        if (tensor := assembly.find(x)) is None:
            tensor = assembly.recorder.input(name or "input", x.aval, force(x))
        elif name:
            assembly.recorder.suggest(tensor, name)
        note_sharding(tensor, getattr(x, "_real", x))
        results.append(tensor)
    graph, replayer = assembly.history(results, structure, backward), RUNTIME.replayer()
    mark_reads(flow, spans, floor, assembly, graph)
    graph = with_arguments(graph, resolve(graph.arguments or (), replayer))
    return _Assembled(graph, assembly, latest[0], names, replayer.doubt)


@contextlib.contextmanager
def _with_pending(leaves: Sequence[Value]) -> Iterator[Runs]:
    segments = {x._segment: None for x in leaves if type(x) is LazyArray and x._segment.pending}
    logged = [segment for segment in segments if getattr(segment.session, "logs", False)]
    with _LOG.with_pending(logged):
        yield RUNTIME.runs.copy() if logged else RUNTIME.runs


def graph_of(tree: PyTree) -> Graph:
    """The `Graph` that computed, or will compute, the lazy arrays in `tree`. It forces nothing."""
    leaves, structure = _leaves(tree)
    with RUNTIME.lock, _with_pending(leaves) as runs:
        return _assemble(runs, leaves, structure, backward=False, whole_if_short=True).graph


def recall(tree: PyTree, step: int | None = None, *, whole_if_short: bool = True) -> Recording:
    """The step that made the lazy arrays in `tree`, or the same arrays in another `step`.

    With `whole_if_short`, a short loop that may be one over layers is shown whole. Without
    it, a last turn that was cut short before its update is a step too.
    """
    if step is not None:
        return steps_of(tree, whole=False).recording(step)
    leaves, structure = _leaves(tree)
    results = tuple(map(_result, leaves))
    with RUNTIME.lock:
        graph, assembly, located, names, doubt = _assemble(
            RUNTIME.runs, leaves, structure, True, whole_if_short
        )
        timeline = Lineage()
        if located and located.step < len(located.run):
            timeline = _steps(located, leaves, structure, names, False)
        number = located.step if located else None if _has_turns(leaves) else 0
        recording = Recording(graph, results, number, doubt=doubt)
        return timeline.note(assembly, recording)


def _has_turns(leaves: Sequence[Value]) -> bool:
    """Whether a loop made them, whose turns may or may not be steps."""
    located = RUNTIME.runs.locate(RUNTIME.runs.flow.maker(_addresses(leaves)[0]))
    return located is not None and len(located.run) > 1


def _result(x: Value) -> Value:
    try:
        value = force(x)
    except RuntimeError as error:
        return Missing(str(error))
    return Missing("it was donated or deleted.") if value.is_deleted() else value


def steps_of(tree: PyTree, whole: bool = True) -> RunSteps:
    """The run that computed the lazy arrays in `tree`, or whose results they were computed from."""
    leaves, structure = _leaves(tree)
    for x in leaves:
        if type(x) is LazyArray and x._segment.pending:
            _result(x)
    with RUNTIME.lock:
        runs, latest = RUNTIME.runs, _addresses(leaves)[0]
        position = runs.flow.maker(latest)
        located = runs.locate(position) or Located(runs.chains.lone(position), 0)
        if not located.run.loops and len(located.run) == 1:
            # With no loop, the one step is all that its results need.
            located = Located(located.run.first_steps(1), 0)
            gone = (s.end for s in _LOG.stretches if s.end <= latest >> SHIFT and not s.is_whole)
            located.run.starts[0] = max(gone, default=_LOG.first) << SHIFT
        earliest = located.run.start(located.step)
        links = ((x, at) for x in leaves if isinstance(at := link_to(x), int) and _LOG.has(at))
        own = [x for x, at in links if runs.flow.maker(at) >= earliest]  # Of a list, the last.
        names = (
            list(map(Variables().name_of, own)) if len(own) == len(leaves) else [None] * len(own)
        )
        return _steps(located, own, structure if len(own) == len(leaves) else None, names, whole)


def _steps(
    located: Located,
    leaves: Sequence[Value],
    structure: PyTreeDef | None,
    names: Sequence[str | None],
    whole: bool,
) -> RunSteps:
    pairs = [(at, name) for x, name in zip(leaves, names) if isinstance(at := link_to(x), int)]
    pairs = [pair for pair in pairs if _LOG.has(pair[0])]
    places = [Place(RUNTIME.runs.flow, located.run, located.step, at) for at, _ in pairs]
    structure = structure if len(pairs) == len(leaves) else None
    return RunSteps(located.run, Asked(places, [name for _, name in pairs], structure), whole)


def _first_step(leaves: Sequence[Value]) -> tuple[list[tuple[Value, int]], int | None]:
    """The arrays that the log has, each with its position, and where the first one's step ends."""
    links = ((x, link_to(x)) for x in leaves)
    made = [
        (x, RUNTIME.runs.flow.maker(at)) for x, at in links if isinstance(at, int) and _LOG.has(at)
    ]
    first = min((position for _, position in made), default=None)
    located = RUNTIME.runs.locate(first) if first and len(made) > 1 else None
    end = located.run.end(located.step) if located and located.is_evident else None
    return made, end and first and max(end, first + 1)


def step_after(leaves: Sequence[Value], line: tuple[str, int]) -> int | None:
    """The step that a call at `line` takes, if it continues the run that made these arguments."""
    with RUNTIME.lock:
        links = [at for x in leaves if isinstance(at := link_to(x), int) and _LOG.has(at)]
        for position in sorted(set(map(RUNTIME.runs.flow.maker, links)))[: -_ROOTS_TRIED - 1 : -1]:
            if (located := RUNTIME.runs.locate(position)) and located.is_evident:
                anchor = located.run.anchor(located.step)
                if _LOG.has(anchor) and RUNTIME.runs.flow.site(anchor).line == line:
                    return located.step + 1
    return None


def are_of_several_steps(leaves: Sequence[Value]) -> bool:
    with RUNTIME.lock:
        made, end = _first_step(leaves)
        return end is not None and any(position >= end for _, position in made)


def earliest(leaves: Sequence[Value]) -> list[Value]:
    """Those of some lazy arrays that the earliest of their steps made."""
    with RUNTIME.lock:
        made, end = _first_step(leaves)
        return [x for x, position in made if end is None or position < end]
