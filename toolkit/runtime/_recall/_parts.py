"""Reading many steps of a run, with one graph for all those that are alike.

A step falls into parts. One is the update, with all that feeds it. Each other line of the loop,
such as a validation or a logged norm, is a part of its own. So the update has the same graph, and
its tensors have the same names, whatever else a step did.
"""

from __future__ import annotations

import bisect
import collections
import copy
import dataclasses
import itertools
import linecache
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..._cache import Cache
from ..._compat import Value
from ...graph import Graph, Tensor
from .._call_sites import CallSite, block_depth
from .._instructions import index_of, is_scalar
from .._log import LET_GO, Code
from .._runs import LoggedRun, Place, around, heavy_positions, turn
from .._segment import SHIFT, SLOT
from .._state import RUNTIME
from . import _from_log
from ._to_graph import Assembly, Replayed, resolve

_LOG, _FLOW = RUNTIME.log, RUNTIME.runs.flow

Pieces = list[tuple[int, range]]  # Entries by their numbers, and some instructions of each.


class StepPart(NamedTuple):
    step: int
    line: str  # The text of its line in the loop, or "" for the update.
    structure: Hashable  # Equal only for parts that have one graph.
    pieces: Pieces


class _Template(NamedTuple):
    graph: Graph
    inputs: list[tuple[int, int]]  # For each, a piece and an operand of its entry.
    results: dict[Tensor, tuple[int, int]]  # A piece, and a slot of its entry.


class StepReader:
    """It is quickest when steps are read in order, since each is then replayed only once."""

    def __init__(self, run: LoggedRun) -> None:
        self.run = run  # It may be replaced by a longer one.
        self._replayer = RUNTIME.replayer()
        self._templates = Cache[Hashable, _Template](64)
        self._feeding: set[str] = {""}  # The lines that are known to feed an update.
        self._studied: set[Hashable] = set()
        self._scopes: dict[str, str] = {}

    def fork(self) -> StepReader:
        """A reader with the same graphs, and a replay of its own."""
        other = copy.copy(self)
        other._replayer = RUNTIME.replayer()
        return other

    @property
    def doubt(self) -> str | None:
        """How the replay behind the latest values differed from the run, if it did."""
        return self._replayer.doubt

    def parts(self, step: int, spans: _from_log.Spans | None = None) -> list[StepPart]:
        """A step's parts, the update first. There are none if it was let go.

        `spans` gives other entries in place of the step's own, such as a later evaluation.
        """
        with RUNTIME.lock:
            if step < self.run.forgotten or not _LOG.has(self.run.start(step)):
                return []
            is_own, spans = spans is None, spans or _from_log.whole_step(_FLOW, self.run, step)
            if any(_LOG.stretch_of(number).fed is None for number in spans):
                return []
            runs = self._by_line(step, spans)
            if is_own and len(runs) > 1:
                self._study(step, runs)
            update = [piece for line, pieces in runs if line in self._feeding for piece in pieces]
            others = [pair for pair in runs if pair[0] not in self._feeding or not is_own]
            found = [("", _joined(update))] * bool(update and is_own) + others
            return [StepPart(step, line, _structure(pieces), pieces) for line, pieces in found]

    def _by_line(self, step: int, spans: _from_log.Spans) -> list[tuple[str, Pieces]]:
        """The instructions of each line of the loop. Each turn of a line's own loop is apart."""
        position = self.run.anchor(step)
        anchor, loops = _FLOW.site(position), _FLOW.event(position).loops
        depths = [loop.depth for loop in loops if loop in self.run.loops and loop.is_shown]
        depth = depths[-1] if depths else block_depth(_FLOW.code(position).entry, anchor)
        runs: list[tuple[str, Pieces]] = []
        before = None
        for number, span in sorted(spans.items()):
            code = _FLOW.code(number << SHIFT)
            for line, whole in _lines(code, anchor, depth):
                if part := range(max(whole.start, span.start), min(whole.stop, span.stop)):
                    site = code.sites[part.start]
                    if not (before and runs[-1][0] == line) or _begins_turn(before, site, anchor):
                        runs.append((line, []))
                    runs[-1][1].append((number, part))
                    before = code.sites[part[-1]]
        return runs

    def _study(self, step: int, runs: list[tuple[str, Pieces]]) -> None:
        """Find which lines feed the update of this step or of the next."""
        lines = frozenset(line for line, _ in runs)
        if lines in self._studied:
            return
        if step + 1 < len(self.run):
            self._studied.add(lines)
        elif len(self.run) == 1:  # With no next step to tell by, all of it is the update.
            return self._feeding.update(lines)
        anchors = [self.run.anchor(n) for n in (step, step + 1) if n < len(self.run)]
        feeding = _FLOW.feeding(anchors, self.run.start(step))
        for line, pieces in runs:
            if any((number << SHIFT) + at in feeding for number, part in pieces for at in part):
                self._feeding.add(line)

    def scope_of(self, line: str) -> str:
        """A word for a line, such as the variable that it assigns. No other line gets the same."""
        if line not in self._scopes:
            word = re.match(r"\W*([\w.]*)", line)[1] or "other"  # type: ignore[index]
            words = itertools.chain([word], (f"{word}_{n}" for n in itertools.count(1)))
            self._scopes[line] = next(x for x in words if x not in self._scopes.values())
        return self._scopes[line]

    def graph(self, part: StepPart) -> Graph:
        """Python's numbers are inputs of it, since they may change from step to step."""
        return self._template(part).graph

    def _template(self, part: StepPart) -> _Template:
        if (template := self._templates.get(part.structure)) is None:
            with RUNTIME.lock:
                assembly, order = Assembly(scalars_as_inputs=True), _order(part.pieces)
                segments = dict(_from_log.segments_of(_LOG, dict(part.pieces)))
                by_number = {segment.base >> SHIFT: segment for segment in segments}
                assembly.add([(by_number[number], span) for number, span in part.pieces])
                graph = assembly.recorder.finish((), jax.tree.structure(()))
            sources = (assembly.sources[tensor] for tensor in graph.inputs)
            inputs = [(order[segment.base >> SHIFT], operand) for segment, operand in sources]
            made = assembly.addresses().items()
            results = {t: (order[at >> SHIFT], at & SLOT) for t, at in made}
            graph = dataclasses.replace(graph, arguments=None)
            template = self._templates.put(part.structure, _Template(graph, inputs, results))
        return template

    def arguments(self, part: StepPart, positions: Sequence[int]) -> list[Value]:
        """Some inputs of a part's graph. One may be `Missing`."""
        return resolve(self._sources(part, positions), self._replayer, verify=False)

    def _sources(self, part: StepPart, positions: Sequence[int]) -> list[object]:
        template, items = self._template(part), list[object]()
        with RUNTIME.lock:
            entries = [_LOG.entry(number) for number, _ in part.pieces]
            inputs = list(map(_from_log.inputs_of, entries))
        for position in positions:
            piece, operand = template.inputs[position]
            entry, dtype = entries[piece], template.graph.inputs[position].dtype
            if operand >= 0 or entry.fed is None:
                items.append(
                    Replayed(entry.base + max(operand, 0)) if entry.fed is not None else LET_GO
                )
            elif is_scalar(operand):
                items.append(np.array(entry.fed[entry.wiring.scalars][index_of(operand)], dtype))
            else:
                items.append(inputs[piece][index_of(operand)])
        return items

    def reads(self, part: StepPart) -> set[int]:
        """The addresses of the earlier results that a part takes."""
        items = self._sources(part, range(len(self._template(part).inputs)))
        return {item.address for item in items if type(item) is Replayed}

    def results(self, part: StepPart) -> dict[Tensor, int]:
        """The address of each tensor that an instruction of a part gave."""
        places = self._template(part).results.items()
        return {t: (part.pieces[piece][0] << SHIFT) + slot for t, (piece, slot) in places}

    def repeats(self, part: StepPart) -> dict[Tensor, list[Tensor]]:
        """Where a part has one jitted call or gradient several times, as for micro-batches.

        For each tensor of the first time, it gives that tensor of the later times.
        """
        with RUNTIME.lock:
            codes = [_LOG.entry(number).code for number, _ in part.pieces]
        starts = [
            (piece, at)
            for piece, code in enumerate(codes)
            for at in heavy_positions(code)
            if at in part.pieces[piece][1]
            and (at in code.roots or not code.sites[at].stack.differentiations)
        ]
        template, call, alike = self._template(part), 0, dict[Hashable, list[Tensor]]()
        counts = collections.Counter[Hashable]()
        for node in template.graph.nodes if len(starts) > 1 else ():
            outermost = node
            while outermost.parent:
                outermost = outermost.parent
            for piece, slot in filter(None, map(template.results.get, outermost.outputs[:1])):
                call = bisect.bisect(starts, (piece, codes[piece].pattern.producers[slot]))
            for slot, tensor in enumerate(node.outputs if node.stack else ()):
                counts[call, key := (node.stack, node.op, node.phase, slot)] += 1
                alike.setdefault((key, counts[call, key]), []).append(tensor)
        return {first: later for first, *later in alike.values() if later}

    def held(self, part: StepPart) -> list[Tensor]:
        """The results that outlived their segments. No later segment can have read another."""
        with RUNTIME.lock:
            slots = [set(_LOG.entry(number).code.held) for number, _ in part.pieces]
        places = self._template(part).results.items()
        return [tensor for tensor, (piece, slot) in places if slot in slots[piece]]

    def adopt(self, part: StepPart, values: Mapping[Tensor, Value]) -> bool:
        """Take the `held` results of a part as computed. False if a checkpoint shows them wrong."""
        return self._replayer.adopt({self._address(part, t) or 0: x for t, x in values.items()})

    def _address(self, part: StepPart, tensor: Tensor) -> int | None:
        place = self._template(part).results.get(tensor)
        return place and (part.pieces[place[0]][0] << SHIFT) + place[1]

    def tensor_at(self, part: StepPart, address: int | None) -> Tensor | None:
        """The tensor of a part's graph that has an address, if one does."""
        found = (t for t in self._template(part).results if self._address(part, t) == address)
        return next(found, None)

    def carried(self, part: StepPart, before: StepPart) -> dict[Tensor, Tensor]:
        """Each input that an earlier part made, with its tensor in the graph of that one."""
        made = {self._address(before, t): t for t in self._template(before).results}
        template = self._template(part)
        with RUNTIME.lock:
            entries = [_LOG.entry(number) for number, _ in part.pieces]
            sources = [entries[piece].made_by(operand) for piece, operand in template.inputs]
        return {t: made[at] for t, at in zip(template.graph.inputs, sources) if at in made}

    def logged(self, part: StepPart, tensor: Tensor) -> float | None:
        """A scalar as the run itself gave it, if the log has that. It takes no replay."""
        with RUNTIME.lock:
            address = self._address(part, tensor)
            return _LOG.scalars.get(address) if address else None

    def logged_curve(self, part: StepPart, tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The steps in which the log has that scalar, let go or not, and its values there.

        A step whose function gave other results is left out, since their order may have shifted.
        """
        with RUNTIME.lock:
            if not (address := self._address(part, tensor)):
                return np.zeros(0, int), np.zeros(0)
            return logged_curve(self.run, Place(_FLOW, self.run, part.step, address))


def logged_curve(run: LoggedRun, place: Place) -> tuple[np.ndarray, np.ndarray]:
    steps = range(run.forgotten, len(run))
    found, values = _LOG.scalars.at([place.address_in(step, by_path=False) or 0 for step in steps])
    return run.forgotten + np.flatnonzero(found), values


def _lines(code: Code, anchor: CallSite, depth: int) -> list[tuple[str, range]]:
    """The runs of a code's instructions that one line of the loop at `depth` called."""

    def line(site: CallSite) -> str:
        shared = site.stack.shared_depth(anchor.stack)
        frames = [frame for frame in site.stack.frames[shared:] if frame.is_shown]
        if shared > depth or not frames:
            return ""
        file, number, _ = frames[0].location
        return linecache.getline(file, number).strip() or f"line {number}"

    if (found := code.derived.get(key := (_lines, anchor, depth))) is None:
        sites, texts = code.sites, list(map(line, code.sites))
        edges = [
            at
            for at in range(len(sites))
            if not at
            or texts[at - 1] != texts[at]
            or _begins_turn(sites[at - 1], sites[at], anchor)
        ]
        spans = itertools.pairwise([*edges, len(sites)])
        found = code.derived[key] = [(texts[start], range(start, end)) for start, end in spans]
    return found


def _begins_turn(before: CallSite, site: CallSite, anchor: CallSite) -> bool:
    """Whether the outermost of the user's loops that is not around the update has turned."""
    own = (loop for loop in around(site) if loop.is_shown and loop not in around(anchor))
    return (loop := turn(before, site)) is not None and loop == next(own, None)


def _joined(pieces: Pieces) -> Pieces:
    joined: Pieces = []
    for number, part in pieces:
        if joined and joined[-1][0] == number and joined[-1][1].stop == part.start:
            part = range(joined.pop()[1].start, part.stop)
        joined.append((number, part))
    return joined


def _order(pieces: Pieces) -> dict[int, int]:
    return {number: i for i, (number, _) in enumerate(pieces)}


def _structure(pieces: Pieces) -> Hashable:
    """The codes, which of their inputs come from the same part, and which are one array."""
    order, first, key = _order(pieces), dict[object, int](), list[object]()
    for number, part in pieces:
        entry = _LOG.entry(number)
        key += entry.code, part, number * entry.wiring.has_stored_results
        for item in _from_log.inputs_of(entry):
            if type(item) is Replayed and item.address >> SHIFT in order:
                key.append((order[item.address >> SHIFT], item.address & SLOT))
            else:
                key.append(first.setdefault(item if type(item) is Replayed else id(item), len(key)))
    return tuple(key)
