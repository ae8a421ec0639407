"""From lazy arrays to the graph of how they were computed, and to the steps before that one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

import jax
from jax.tree_util import PyTreeDef

from ..._compat import PyTree, Value
from ..._source import Variables
from ...errors import NoHistoryError
from ...graph import Graph, Missing, Tensor
from ...replay import Recording, Timeline, Version
from .._array import LazyArray, force
from .._history import LEFT_BUDGET, MOST_REPEATS
from .._instructions import index_of, is_scalar, producers_of
from .._segment import Address, Owner, Segment, Step
from .._state import RUNTIME
from ._to_graph import Assembly, note_sharding, positions, value_of

MOST_OPERATIONS = 200_000  # In one graph. What lies further back becomes an input.


class _Finder:
    """Finds the steps behind some results."""

    def __init__(self) -> None:
        self._open: dict[Owner, Step] = {}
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


def _lazy_leaves(tree: PyTree) -> tuple[list[Value], PyTreeDef]:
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


def _roots(leaves: Sequence[Value]) -> list[Address]:
    return [(x._segment, x._slot) for x in leaves if type(x) is LazyArray and x._segment.kept]


def _assemble(
    leaves: Sequence[Value], structure: PyTreeDef, backward: bool
) -> tuple[Graph, Assembly, Step]:
    steps, assembly, variables = _Finder().behind(_roots(leaves)), Assembly(), Variables()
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
    graph = assembly.history(results, structure, backward)
    return graph, assembly, steps[-1]


def graph_of(tree: PyTree) -> Graph:
    """The `Graph` that computed, or will compute, the lazy arrays in `tree`. It forces nothing."""
    with RUNTIME.lock:
        return _assemble(*_lazy_leaves(tree), backward=False)[0]


def recall(tree: PyTree, step: int | None = None) -> Recording:
    """The run that made the lazy arrays in `tree`, or the same in an earlier `step`."""
    leaves, structure = _lazy_leaves(tree)
    results = tuple(map(_result, leaves))
    with RUNTIME.lock:
        graph, assembly, last = _assemble(leaves, structure, backward=True)
        found = _recording(graph, assembly, results, last, _roots(leaves))
        if step is None or step == last.number:
            return found
        assert found.timeline
        return found.timeline.recording(step)


def _result(x: Value) -> Value:
    try:
        value = force(x)
    except RuntimeError as error:
        return Missing(str(error))
    return Missing("it was donated or deleted.") if value.is_deleted() else value


@dataclasses.dataclass(frozen=True, eq=False)
class _KeptSteps(Timeline):
    """The steps that history still has of the session behind one recording."""

    _session: Owner
    _like: Sequence[Address]  # That recording's results. Another step gives their counterparts.
    _sources: Mapping[Tensor, Address | None]  # Where its inputs came from.

    def _numbered(self) -> dict[int, Step]:
        with RUNTIME.lock:
            return {step.number: step for s in _kept(self._session) for step in s.steps}

    def steps(self) -> list[int]:
        return sorted(self._numbered())

    def recording(self, step: int) -> Recording:
        with RUNTIME.lock:
            self.require(step)
            found = self._numbered()[step]
            roots = [root for address in self._like if (root := _counterpart(address, found))]
            if not roots:
                raise NoHistoryError(f"Step {found.number} did not compute these arrays.")
            return _record_roots(found, roots)

    def versions(self, recording: Recording, input: Tensor) -> list[Version]:
        with RUNTIME.lock:
            source = self._sources.get(input)
            if source is None or not source[0].kept or is_scalar(source[1]):
                return []
            stored = source[1] < 0  # It is an input of its segment, and not made in it.
            found = _across_segments(*source) if stored else _within_segment(*source)
        return [
            Version(functools.partial(_value, at), functools.partial(_made_in, root), stored)
            for at, root in found
        ]


def _recording(
    graph: Graph, assembly: Assembly, results: Sequence[Value], step: Step, roots: Sequence[Address]
) -> Recording:
    sources = {tensor: assembly.sources.get(tensor) for tensor in graph.inputs}
    timeline = _KeptSteps(step.segments[0].session, roots, sources)
    return Recording(graph, tuple(results), step.number, timeline=timeline)


def _record_roots(step: Step, roots: Sequence[Address]) -> Recording:
    assembly = Assembly()
    assembly.add(_Finder().behind(roots))
    tensors = [assembly.tensor(root) for root in roots]
    structure = jax.tree.structure(tensors[0] if len(tensors) == 1 else tuple(tensors))
    graph = assembly.history(tensors, structure, backward=True)
    return _recording(graph, assembly, [_known_value(root) for root in roots], step, roots)


def _made_in(root: Address | None) -> Recording | None:
    with RUNTIME.lock:
        return _record_roots(_Finder().step_of(*root), [root]) if root and root[0].kept else None


def _value(address: Address) -> Value:
    with RUNTIME.lock:
        return value_of(*address)


def _kept(session: Owner) -> list[Segment]:
    segments = {*RUNTIME.history.segments, *RUNTIME.history.flight.segments()}
    return sorted((s for s in segments if s.session is session), key=lambda s: s.start)


def _known_value(root: Address) -> Value:
    """A result as the run gave it, if a later segment in history read it."""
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


def _within_segment(segment: Segment, slot: int) -> list[tuple[Address, Address | None]]:
    """Among small steps that ran together, where the same line left each version, and made it."""
    roots = [(segment, slot)]
    for step in reversed(segment.steps):
        if step.end <= segment.start + _producers(segment)[slot]:
            if (root := _counterpart((segment, slot), step)) is None or root[0] is not segment:
                break
            roots.append(root)
    return [(root, root) for root in reversed(roots)]


def _across_segments(segment: Segment, operand: int) -> list[tuple[Address, Address | None]]:
    """In each segment of the same structure so far, where this input lies, and what made it."""
    index = index_of(operand)
    if segment.links[index] is None:
        return []
    kept = _kept(segment.session)
    repeats = [s for s in kept if s.pattern is segment.pattern and s.start <= segment.start]
    pinned = sorted({*RUNTIME.history.flight.segments()} & {*kept}, key=lambda s: s.start)
    found: list[tuple[Address, Address | None]] = []
    since = -1
    for reader in repeats or [segment]:
        link = reader.links[index]
        if link and not link[0].kept:
            # Its maker has left history, but the flight recorder may have pinned one like it.
            between = (s for s in pinned if since <= s.start < reader.start)
            alike = [s for s in between if getattr(s.pattern, "token", None) is link[0].pattern]
            link = (alike[0], link[1]) if alike else None
        found.append(((reader, operand), link))
        since = reader.start
    return found


def by_step(leaves: Sequence[Value]) -> list[list[Value]]:
    """Lazy arrays that have history, by the step of a loop that made them, earliest first."""
    finder, groups = _Finder(), dict[Step, list[Value]]()
    with RUNTIME.lock:
        for x in leaves:
            if type(x) is LazyArray and x._segment.kept:
                groups.setdefault(finder.step_of(x._segment, x._slot), []).append(x)
    steps = sorted((step for step in groups if step.looped), key=_when)
    return [groups[step] for step in steps]
