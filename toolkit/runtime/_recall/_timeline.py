"""From lazy arrays to the graph of how they were computed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..._source import Variables
from ...errors import NoHistoryError
from ...graph import Graph, Missing
from ...replay import Recording
from .._array import LazyArray, force
from .._history import LEFT_BUDGET, MOST_REPEATS, Counts, bad_counts
from .._instructions import index_of, is_scalar, producers_of
from .._segment import Address, Segment, Step
from .._state import RUNTIME
from ._to_graph import Assembly, note_sharding, positions, value_of

MOST_OPERATIONS = 200_000  # In one graph. What lies further back becomes an input.

Counter = Callable[[Segment, int], Counts]  # Of the bad elements at an address.


class _Finder:
    """Finds the steps behind some results."""

    def __init__(self) -> None:
        self._open: dict[Any, Step] = {}
        self._producers = functools.cache(_producers)

    def step_of(self, segment: Segment, slot: int) -> Step:
        position = segment.start + self._producers(segment)[slot]
        for step in segment.steps:
            if step.start <= position < step.end:
                return step
        session = segment.session
        if session not in self._open:
            self._open[session] = session.current_step()
        return self._open[session]

    def behind(self, roots: Iterable[Address]) -> list[Step]:
        """The steps that made `roots`, in order. In a loop it stops at the start of the step."""
        steps: dict[Step, None] = {}
        seen, todo, size = set(roots), list(roots), 0
        instructions = functools.cache(lambda segment: segment.instructions)
        while todo:
            segment, slot = todo.pop()
            step = self.step_of(segment, slot)
            if step not in steps:
                steps[step], size = None, size + step.end - step.start
            for operand in instructions(segment)[self._producers(segment)[slot]].operands:
                source = _made_by(segment, operand)
                if source is None or source in seen or not source[0].kept:
                    continue
                earlier = self.step_of(*source)
                again = earlier.site is not None and earlier.site is step.site
                if earlier in steps or not (step.looped or again or size > MOST_OPERATIONS):
                    seen.add(source)
                    todo.append(source)
        return sorted(steps, key=_when)


def _when(step: Step) -> tuple[float, int]:
    return step.segments[0].began, step.start


def _producers(segment: Segment) -> Mapping[int, int]:
    return segment.pattern.producers if segment.pattern else producers_of(segment.instructions)


def _made_by(segment: Segment, operand: int) -> Address | None:
    if operand >= 0:
        return segment, operand
    return None if is_scalar(operand) else segment.links[index_of(operand)]


def _lazy_leaves(tree: Any) -> tuple[list[Any], Any]:
    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else None, tree)
    leaves, structure = jax.tree.flatten(arrays)
    lazy = [x for x in leaves if type(x) is LazyArray]
    if not lazy:
        what = "was computed outside lazy mode" if leaves else "holds no JAX array"
        raise NoHistoryError(
            f"This {type(tree).__name__.replace('ArrayImpl', 'array')} has no history: it {what}. "
            "Run `%lazy on` (or use `with toolkit.lazy():`) and compute it again, "
            "or pass a function and its arguments to `toolkit.trace` or `toolkit.debug`."
        )
    if not any(x._segment.kept for x in lazy):
        if not lazy[0]._segment.session.budget:
            raise NoHistoryError("This array has no history, since `history=0` turned that off.")
        raise NoHistoryError(
            f"The step that made this array has left history, which keeps up to "
            f"{MOST_REPEATS} steps of a loop within its budget. Look at a later one. {LEFT_BUDGET}"
        )
    return leaves, structure


def _assemble(
    leaves: Sequence[Any], structure: Any, backward: bool
) -> tuple[Graph, Assembly, Step]:
    roots = [(x._segment, x._slot) for x in leaves if type(x) is LazyArray and x._segment.kept]
    steps, assembly, variables = _Finder().behind(roots), Assembly(), Variables()
    assembly.add(steps)
    results = []
    for x in leaves:
        name = variables.name_of(x)
        if (tensor := assembly.find(x)) is None:
            tensor = assembly.recorder.input(name or "input", x.aval, force(x))
        elif name:
            assembly.recorder.suggest(tensor, name)
        note_sharding(tensor, getattr(x, "_real", x))
        results.append(tensor)
    graph = assembly.recorder.finish(results, structure, prune=True, backward=backward)
    return graph, assembly, steps[-1]


def graph_of(tree: Any) -> Graph:
    """The `Graph` that computed, or will compute, the lazy arrays in `tree`. It forces nothing."""
    with RUNTIME.lock:
        return _assemble(*_lazy_leaves(tree), backward=False)[0]


def recall(tree: Any, step: int | None = None) -> Recording:
    """The run that made the lazy arrays in `tree`, or the same in an earlier `step`."""
    leaves, structure = _lazy_leaves(tree)
    results = tuple(map(_result, leaves))
    with RUNTIME.lock:
        graph, assembly, last = _assemble(leaves, structure, backward=True)
        if step is None or step == last.number:
            return _recording(graph, assembly, results, last)
        lazy = [(x._segment, x._slot) for x in leaves if type(x) is LazyArray and x._segment.kept]
        return _recall_step(_numbered(last, step), lazy)


def _result(x: Any) -> Any:
    try:
        value = force(x)
    except RuntimeError as error:
        return Missing(str(error))
    return Missing("it was donated or deleted.") if value.is_deleted() else value


def _recording(graph: Graph, assembly: Assembly, results: Sequence[Any], step: Step) -> Recording:
    sources = {tensor: assembly.sources.get(tensor) for tensor in graph.inputs}
    return Recording(
        graph, tuple(results), step.number, None, lambda t, at: _gone_bad(sources.get(t), at)
    )


def _kept(session: Any) -> list[Segment]:
    segments = {*RUNTIME.history.segments, *RUNTIME.history.flight.segments()}
    return sorted((s for s in segments if s.session is session), key=lambda s: s.start)


def _numbered(last: Step, number: int) -> Step:
    steps = {step.number: step for s in _kept(last.segments[0].session) for step in s.steps}
    if number not in steps:
        runs: list[list[int]] = []
        for kept in sorted(steps):
            if runs and runs[-1][1] == kept - 1:
                runs[-1][1] = kept
            else:
                runs.append([kept, kept])
        listed = ", ".join(f"{a} to {b}" if a != b else str(a) for a, b in runs) or "none"
        raise NoHistoryError(f"Step {number!r} is not in history. The steps kept are {listed}.")
    return steps[number]


def _recall_step(step: Step, like: Sequence[Address]) -> Recording:
    """The recording of one step, for the results in it that correspond to those in `like`."""
    roots = [root for address in like if (root := _counterpart(address, step))]
    if not roots:
        raise NoHistoryError(f"Step {step.number} did not compute these arrays.")
    return _record_roots(step, roots)


def _record_roots(step: Step, roots: Sequence[Address]) -> Recording:
    assembly = Assembly()
    assembly.add(_Finder().behind(roots))
    tensors = [assembly.tensor(root) for root in roots]
    structure = jax.tree.structure(tensors[0] if len(tensors) == 1 else tuple(tensors))
    graph = assembly.recorder.finish(tensors, structure, prune=True, backward=True)
    return _recording(graph, assembly, [_known_value(root) for root in roots], step)


def _known_value(root: Address) -> Any:
    """A result as the run gave it, if a later trace in history read it."""
    for segment in _kept(root[0].session):
        if root in segment.links:
            return value_of(segment, -2 * segment.links.index(root) - 2)
    return Missing("no later step read it.")


def _counterpart(address: Address, step: Step) -> Address | None:
    """The result in `step` that the same line made, on the same one of its visits from the end."""
    segment, slot = address
    at = _producers(segment)[slot]
    made, site = segment.instructions[at], segment.trail[2 * at]

    def visits(of: Step) -> list[tuple[Segment, int]]:
        pairs = ((s, i) for s, span in positions(of) for i in span)
        return [
            (s, i)
            for s, i in pairs
            if s.trail[2 * i].line == site.line and s.instructions[i].op.label == made.op.label
        ]

    theirs, ours = visits(step), visits(_Finder().step_of(segment, slot))
    from_end = len(ours) - ours.index((segment, at))
    if from_end > len(theirs):
        return None
    other, position = theirs[-from_end]
    slots = other.instructions[position].slots
    return (other, slots[slot - made.slots.start]) if len(slots) == len(made.slots) else None


def _gone_bad(source: Address | None, element: tuple[int, ...] | None) -> Recording | None:
    """The step in which an input of a later step, or one element of it, went bad."""

    def counts(segment: Segment, operand: int) -> Counts:
        value = value_of(segment, operand)
        if element is not None and getattr(value, "is_fully_addressable", False):
            value = np.asarray(np.asarray(value)[element])
        return bad_counts(value)

    with RUNTIME.lock:
        if source is None or not source[0].kept or is_scalar(source[1]):
            return None
        root = (_first_bad_in if source[1] >= 0 else _first_bad_before)(*source, counts)
        if root is None or not root[0].kept:
            return None
        return _record_roots(_Finder().step_of(*root), [root])


def _first_bad_in(segment: Segment, slot: int, counts: Counter) -> Address:
    """Among small steps that ran together, bisect the results of the same line."""
    versions = [(segment, slot)]
    for step in reversed(segment.steps):
        if step.end <= segment.start + _producers(segment)[slot]:
            if (root := _counterpart((segment, slot), step)) is None or root[0] is not segment:
                break
            versions.insert(0, root)
    kind = 0 if counts(segment, slot)[0] else 1
    count = functools.cache(lambda i: counts(*versions[i])[kind])
    low, high = 0, len(versions) - 1
    if count(low) >= count(high):
        return versions[low]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if count(middle) <= count(0) else (low, middle)
    return versions[high]


def _first_bad_before(segment: Segment, operand: int, counts: Counter) -> Address | None:
    """Follow one input back through the traces that have the same structure."""
    index = index_of(operand)
    if segment.links[index] is None:
        return None
    kept = _kept(segment.session)
    repeats = [s for s in kept if s.pattern is segment.pattern and s.start <= segment.start] or [
        segment
    ]
    found = [counts(repeat, operand) for repeat in repeats]
    series = [count[0 if found[-1][0] else 1] for count in found]
    if min(series) < series[-1]:
        last_good: int | None = max(i for i, count in enumerate(series) if count == min(series))
    else:
        last_good = _last_bad_write(repeats, operand)
    first_bad = repeats[0 if last_good is None else last_good + 1]
    link = first_bad.links[index]
    if link is None or link[0].kept:
        return link
    # The trace that read it has left history, but the flight recorder pinned the one that made it.
    since = -1 if last_good is None else repeats[last_good].start
    pinned = [
        s for s in kept if since <= s.start < first_bad.start and RUNTIME.history.flight.holds(s)
    ]
    return next(
        ((s, link[1]) for s in pinned if getattr(s.pattern, "token", None) is link[0].pattern), None
    )


def _last_bad_write(repeats: Sequence[Segment], operand: int) -> int | None:
    """In a buffer of NaN that each step fills further, the last step that failed to."""
    left = np.diff([bad_counts(value_of(repeat, operand))[1] for repeat in repeats])
    usual = np.median(left) if left.size else 0
    return int(np.flatnonzero(left > usual)[-1]) if usual < 0 and (left > usual).any() else None


def by_step(leaves: Sequence[Any]) -> list[list[Any]]:
    """Lazy arrays that have history, by the step of a loop that made them, earliest first."""
    finder, groups = _Finder(), dict[Step, list[Any]]()
    with RUNTIME.lock:
        for x in leaves:
            if type(x) is LazyArray and x._segment.kept:
                groups.setdefault(finder.step_of(x._segment, x._slot), []).append(x)
    steps = sorted((step for step in groups if step.looped), key=_when)
    return [groups[step] for step in steps]
