"""Marking where the values of a lazy run left the record, for edits and gradients.

Once Python has read a tensor, it may choose the later operations by it: that is `read_after`. In
`x / float(x.max())` it also hands the value back, as a plain number: that is `traced_until`. So
does a function compiled ahead of time, or another thread. What they computed cannot be seen, so any
value that comes from outside may depend on a tensor, unless it was there before that tensor left.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax

from ..._source import Activity, CallStack
from ..._values import is_inexact
from ...graph import CONSTANT, Graph, Node, Tensor, is_float, set_fields
from .._array import link_to
from .._instructions import index_of, is_scalar
from .._log import Birth, Kept, NumpyKind, birth_of, thread_of
from .._runs import DataFlow
from .._segment import SHIFT, SLOT
from ._from_log import Spans, segments_of
from ._host_values import ANY_TIME, birth_of_fed, computed_numbers, float_inputs, numpy_gaps
from ._to_graph import Assembly, end_trace, input_key

_ENTRIES_SEARCHED = 256  # Before a graph's first, for the values that were there already.


class _Arrival(NamedTuple):
    """An instruction takes a value that no entry made."""

    position: int
    birth: Birth
    is_input: bool  # The graph has it as an input, and not as a constant.


def mark_reads(flow: DataFlow, spans: Spans, floor: int, assembly: Assembly, graph: Graph) -> None:
    """Set `read_after` and `traced_until` in the graph of a step that starts at `floor`."""
    if spans:
        _Marker(flow, spans, assembly, graph).mark(floor)


class _Marker:
    def __init__(self, flow: DataFlow, spans: Spans, assembly: Assembly, graph: Graph) -> None:
        self._flow, self._spans, self._assembly, self._graph = flow, spans, assembly, graph
        first, last = min(spans), max(spans)
        self._start = (first << SHIFT) + spans[first].start
        self._end = (last << SHIFT) + spans[last].stop

    def mark(self, floor: int) -> None:
        log, start = self._flow.log, self._start
        floor = min(max(floor, log.block_around(start)[0]), start)
        reads = sorted([*log.reads_between(floor, self._end), *self._unseen_reads()])
        seen: set[object] = set()  # The earliest read of a tensor is the one that counts.
        for position, address in (read for read in reads if read[0] > start):
            if until := self._before(position):
                for tensor in self._behind([address], start, seen, floats_only=False):
                    set_fields(tensor, read_after=until)
        for tensor, position in numpy_gaps(log, self._spans, self._assembly, self._made[0], start):
            self._end_at(position, [tensor])
        if not (reads or any(birth.sources or birth.thread for birth in self._births())):
            return
        seen, arrivals = set(), list(self._arrivals())
        for position, address in reads:
            # An input that was there at the first operation is held fixed, whatever it came from.
            later = (x for x in arrivals if x.birth.position >= position)
            if arrival := next((x for x in later if position > start or not x.is_input), None):
                self._end_at(
                    arrival.position, self._behind([address], floor, seen, floats_only=True)
                )
        seen, marked = set(), 0
        for arrival in arrivals:
            if arrival.birth.position >= floor:  # What earlier steps made is held fixed.
                self._end_at(
                    arrival.position, self._behind(arrival.birth.sources, floor, seen, True)
                )
            thread = arrival.birth.thread
            if thread and thread != thread_of(self._flow.site(arrival.position).traceback):
                until = self._before(arrival.position)
                count = self._order[until.node] + 1 if until else 0
                earlier = (t for node in self._graph.body.nodes[marked:count] for t in node.outputs)
                self._end_at(arrival.position, itertools.filterfalse(self._is_from_thread, earlier))
                marked = count

    def _unseen_reads(self) -> Iterator[tuple[int, int]]:
        """NumPy's reads of jitted calls' results, which only the code shows in Python 3.11."""
        if sys.version_info >= (3, 12) or jax.default_backend() != "cpu":
            return
        spans = list(self._flow.spans(self._start, self._end))
        jitted = [
            (i, base, code)
            for i, (base, code, _) in enumerate(spans[:-1])
            if code.unfused and code.pattern.instructions[0].op.users_jit
        ]
        stacks = {site.stack for _, code, _ in spans if jitted for site in code.sites}
        activity = Activity(stack.frames for stack in stacks)
        for i, base, code in jitted:
            stack, slots = code.sites[0].stack, code.pattern.instructions[0].slots
            calls = (
                (d, x) for d in stack.user_depths for x in activity.host_calls(stack.frames[d])
            )
            for depth, end in calls:
                later = ((b + at, c.sites[at]) for b, c, span in spans[i + 1 :] for at in span)
                past = (at for at, site in later if not _is_between(site.stack, stack, depth, end))
                if position := next(past, None):
                    yield from ((position, base + slot) for slot in slots)

    def _end_at(self, position: int, tensors: Iterable[Tensor]) -> None:
        if until := self._before(position):
            for tensor in tensors:
                end_trace(tensor, until, self._order)

    @functools.cached_property
    def _order(self) -> dict[Node, int]:
        return {node: i for i, node in enumerate(self._graph.body.nodes)}

    @functools.cached_property
    def _made(self) -> tuple[list[int], list[int]]:
        """The position of each result in the graph, and the last node up to each of those."""
        results = (
            pair for pair in self._assembly.addresses().items() if pair[0].node in self._order
        )
        made = sorted((self._flow.maker(at), self._order[t.node]) for t, at in results)
        latest = [len(self._graph.inputs) - 1, *(index for _, index in made)]
        return [position for position, _ in made], list(itertools.accumulate(latest, max))

    def _before(self, position: int) -> Tensor | None:
        """The graph's last tensor before an instruction."""
        positions, latest = self._made
        index = latest[bisect.bisect_left(positions, position)]
        return self._graph.body.nodes[index].outputs[0] if index >= 0 else None

    def _births(self) -> Iterator[Birth]:
        for number in self._spans:
            fed = self._flow.log.entry(number).fed or ()
            yield from (birth_of_fed(x) for x in fed if type(x) is Kept)
        yield from (birth for _, birth in self._captured)

    @functools.cached_property
    def _captured(self) -> list[tuple[int, Birth]]:
        """For each JAX array that a traced function captured, its node's index and its birth."""
        found = []
        for index, outer in enumerate(self._graph.body.nodes):
            for node in outer.parts():
                array = node.stored[0] if node.op == CONSTANT and node.stored else None
                if isinstance(array, jax.Array) and is_float(node.outputs[0]):
                    made = link_to(array)
                    birth = Birth(math.inf, [made]) if isinstance(made, int) else birth_of(array)
                    found.append((index, birth))
        return found

    def _is_from_thread(self, tensor: Tensor) -> bool:
        """What threads prepare for a step, such as inputs and labels, is not from each other."""
        segment, operand = self._assembly.sources.get(tensor, (None, 0))
        fed = segment and operand < 0 and segment.inputs[index_of(operand)]
        return (
            type(fed) is Kept
            and type(fed.kind) is not NumpyKind
            and birth_of_fed(fed).position == math.inf
        )

    def _arrivals(self) -> Iterator[_Arrival]:
        """In order. No value is taken to be younger than its first use."""
        log, first = self._flow.log, self._start >> SHIFT
        earlier = list(map(log.entry, range(max(first - _ENTRIES_SEARCHED, log.first), first)))
        # The log keeps equal NumPy data once, and equal fused operations too.
        kept = (x for entry in earlier for x in entry.fed or ())
        first_use = {id(x): 0 for x in kept if type(getattr(x, "kind", None)) is not NumpyKind}
        unfused = (entry.code.pattern for entry in earlier if entry.code.unfused)
        first_use |= {id(pattern.instructions[0].op): 0 for pattern in unfused}
        positions, latest = self._made
        captured = collections.defaultdict[int, list[Birth]](list)
        for index, birth in self._captured:
            after = bisect.bisect_left(latest, index)
            captured[positions[after - 1] if after else 0].append(birth)
        shown = set(positions)
        for segment, span in segments_of(log, self._spans):
            for at in span:
                position, instruction = segment.base + at, segment.instructions[at]
                fed = (x for x in float_inputs(segment, instruction) if type(x) is Kept)
                given: list[tuple[object, Birth, bool]] = [(x, birth_of_fed(x), True) for x in fed]
                given += [(x, ANY_TIME, False) for x in computed_numbers(segment, instruction, at)]
                op = instruction.op  # Tracing writes values into its jaxpr.
                given += [(op, ANY_TIME, False)] * (op.users_jit or op.contents.users_code)
                given += [(op, birth, False) for birth in captured.get(position, ())]
                for x, birth, is_input in given:
                    used = first_use.setdefault(id(x), position)
                    if used and position in shown:
                        birth = birth._replace(position=min(birth.position, used))
                        yield _Arrival(position, birth, is_input)

    def _behind(
        self, keys: Iterable[object], floor: int, seen: set[object], floats_only: bool
    ) -> Iterator[Tensor]:
        """The tensors at some addresses or, for one not in the graph, the nearest behind it."""
        flow, todo = self._flow, list(keys)
        while todo:
            if (key := todo.pop()) in seen:
                continue
            seen.add(key)
            if isinstance(key, Tensor):
                if key.node in self._order:
                    yield key
                elif is_float(key) or not floats_only:
                    todo += key.node.inputs
            elif tensor := self._assembly.at(key):
                todo.append(tensor)
            elif type(key) is int and flow.log.has(key) and (position := flow.maker(key)) >= floor:
                op, _, slots = flow.instruction(position)
                aval = op.outs[(key & SLOT) - slots.start]
                if is_inexact(getattr(aval, "dtype", None)) or not floats_only:
                    todo += _operands(flow, position)


def _is_between(stack: CallStack, start: CallStack, depth: int, end: int) -> bool:
    """Whether the function at `depth` has gone on from `start`, but not as far as offset `end`."""
    if stack.shared_depth(start) < depth or len(stack.frames) <= depth:
        return False
    first, now = start.frames[depth], stack.frames[depth]
    return now.code is first.code and first.offset <= now.offset < end


def _operands(flow: DataFlow, position: int) -> Sequence[object]:
    entry, operands = flow.entry(position), flow.instruction(position).operands
    fed = [o for o in operands if not is_scalar(o) and not entry.made_by(o)]
    segments = segments_of(flow.log, {entry.number: range(0)}) if fed else ()
    keys = [input_key(segment, index_of(o)) for segment, _ in segments for o in fed]
    return [*filter(None, map(entry.made_by, operands)), *keys]
