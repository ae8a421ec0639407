"""Computing any result in the step log again, from the checkpoint before it.

The programs that ran are run again, so on a CPU they give the same bits. On an accelerator they may
not. So each replay is compared with the logged scalars and, once for each stretch, with the next
checkpoint. What differs is noted as the stretch's `doubt`.
"""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np

from ..._cache import Cache
from ..._compat import Value, config, jaxprs, tracing
from ..._progress import report
from ..._values import is_deleted, reading
from ...graph import Missing, Recorder
from ...replay import Fetcher
from .._compile import Failure, WrongGuess, run_each
from .._instructions import input_operand
from .._metrics import Totals
from .._op import Op
from .._segment import SHIFT, SLOT
from . import _bytes, _waypoints
from ._entries import Code, Entry
from ._log import Log
from ._store import LET_GO, Kept
from ._stretch import Stretch

UNNEEDED = Missing("no result that was held depended on it, so history let it go.")
_MOST_CODES = 16  # Whose latest results are remembered, since the next step will need them.


class Replayer:
    """It remembers where it got to, so asking for step after step runs each of them once."""

    def __init__(self, log: Log, lock: threading.RLock, totals: Totals) -> None:
        self._log, self._lock, self._totals = log, lock, totals
        self.known: dict[int, Value] = {}  # Results, by address.
        self._latest = Cache[Code, int](_MOST_CODES)  # The entries whose results those are.
        self.doubt: str | None = None  # Of the stretches behind the latest answer.

    def value(self, kept: Kept) -> Value:
        with self._lock:
            return self._log.store.value(kept)

    def values(self, addresses: Sequence[int], verify: bool = True) -> list[Value]:
        """The results at `addresses`. One may be `Missing`.

        Without `verify`, a stretch is not run to its end just to compare the next checkpoint.
        """
        with self._lock:
            self.known = {at: x for at, x in self.known.items() if not is_deleted(x)}
            plan, stretches, saved = self._plan(addresses)
            unverified = [s for s in stretches if verify and not s.verified]
            expected = {at: kept for s in unverified for at, kept in self._next_checkpoint(s)}
            if expected:
                plan, _, saved = self._plan([*addresses, *expected], recompute=expected)
            shared = set(map(id, self.known.values()))  # These must not be donated.
            values = self.known | {at: self.value(kept) for at, kept in saved.items()}
        reads = collections.Counter(link for entry, _ in plan for link in entry.links() if link)
        wanted, self.known, last = {*addresses}, {}, max(addresses, default=0) >> SHIFT
        stops = _waypoints.stops(sum(entry.number <= last for entry, _ in plan))
        since, running = time.perf_counter(), list[Value]()
        for entry, _ in plan:
            self._latest.put(entry.code, entry.number)
        latest, scalars = set(self._latest.values()), list[tuple[int, Value]]()
        for done, (entry, slots) in enumerate(plan):
            report("Replaying steps", done, len(plan))
            if done in stops and self._leave_waypoint(values, reads, since):
                since = time.perf_counter()
            links, before, running = entry.links(), running, []
            reads.subtract(filter(None, links))
            inputs = self._inputs(entry, links, values)
            later = [not at or reads[at] > 0 or at in wanted or at not in values for at in links]
            keep = [wait or id(x) in shared for wait, x in zip(later, inputs)]
            for slot, value in self._run(entry, slots, inputs, keep).items():
                if (at := entry.base + slot) in expected:
                    self._compare_array(at, value, expected[at])
                if slot in entry.code.scalars:
                    scalars.append((at, value))
                    running.append(value)
                if reads[at] or at in wanted or entry.number in latest:
                    values[at] = value
            for at in filter(None, links):
                if not reads[at] and at not in wanted and at >> SHIFT not in latest:
                    values.pop(at, None)
            _wait_for(before)  # Any further ahead of the device, and the progress would be untrue.
            if len(scalars) > 64 or done == len(plan) - 1:
                self._compare_scalars(scalars)
        found = [values[at] if at in values else self._stored(at) for at in addresses]
        self.known = {at: x for at, x in values.items() if at in wanted or at >> SHIFT in latest}
        for stretch in unverified:
            stretch.verified = True
        self.doubt = next(
            filter(None, (s.doubt for s in stretches)), self.doubt if not plan else None
        )
        return found

    def _leave_waypoint(
        self, values: Mapping[int, Value], reads: Mapping[int, int], since: float
    ) -> bool:
        """Offer what the rest of a replay still reads."""
        log = self._log
        live = {at: x for at, x in values.items() if reads[at] > 0 and isinstance(x, jax.Array)}
        _wait_for(live.values())
        with self._lock:
            arrays = {at: x for at, x in live.items() if not self._is_stored(at)}
            room = log.store.budgets.host - log.nbytes
            return log.waypoints.offer(arrays, time.perf_counter() - since, room)

    def adopt(self, results: Mapping[int, Value]) -> bool:
        """Go on from results that another program computed, in place of replaying their entries.

        If a checkpoint holds other bits, it forgets all that it knew, and gives False.
        """
        with self._lock:
            stored = (at for at in results if self._is_stored(at))
            if any(self._differing(results[at], self._log.checkpoints[at]) for at in stored):
                self.known = {}
                return False
            for number in {at >> SHIFT for at in results}:
                if self._log.has(number << SHIFT):
                    self._latest.put(self._log.entry(number).code, number)
        latest = set(self._latest.values())
        self.known = {at: x for at, x in self.known.items() if at >> SHIFT in latest} | {**results}
        return True

    def _plan(
        self, addresses: Iterable[int], recompute: Iterable[int] = ()
    ) -> tuple[list[tuple[Entry, set[int]]], list[Stretch], dict[int, Kept]]:
        """The entries to run, in order and with the slots that are needed.

        With them come the stretches that the results rest on, and what to take from waypoints.
        """
        log, recompute = self._log, set(recompute)
        plan: dict[int, tuple[Entry, set[int]]] = {}
        todo, saved = list(addresses), dict[int, Kept]()
        while todo:
            at = todo.pop()
            if (planned := plan.get(at >> SHIFT)) is not None:
                planned[1].add(at & SLOT)
            elif at not in recompute and (at in self.known or self._is_stored(at)):
                continue
            elif at not in recompute and (kept := log.waypoints.find(at)):
                saved[at] = kept
            elif log.has(at) and (entry := log.entry(at >> SHIFT)).fed is not None:
                plan[entry.number] = entry, {at & SLOT}
                todo += () if entry.wiring.has_stored_results else filter(None, entry.links())
        stretches = dict.fromkeys(map(log.stretch_of, [*plan, *(at >> SHIFT for at in saved)]))
        return [plan[number] for number in sorted(plan)], list(stretches), saved

    def _is_stored(self, address: int) -> bool:
        kept = self._log.checkpoints.get(address)
        return kept is not None and not kept.lost and not is_deleted(kept.array)

    def _stored(self, address: int) -> Value:
        kept = self._log.checkpoints.get(address)
        return self.value(kept) if kept else LET_GO

    def _next_checkpoint(self, stretch: Stretch) -> list[tuple[int, Kept]]:
        if stretch is self._log.open:
            return []
        checkpoint = self._log.stretch_of(stretch.end).checkpoint.items()
        return [
            (at, kept)
            for at, kept in checkpoint
            if at >> SHIFT >= stretch.first and self._is_stored(at)
        ]

    def _inputs(
        self, entry: Entry, links: Sequence[int | None], values: dict[int, Value]
    ) -> list[Value]:
        if entry.wiring.has_stored_results:
            return []
        fed, inputs = entry.fed_inputs(), []
        for i, at in enumerate(links):
            if at is None:
                kept = fed.get(input_operand(i))
                inputs.append(self.value(kept) if kept else UNNEEDED)
            elif at in values:
                inputs.append(values[at])
            else:  # It is read from the host once, however many entries need it.
                inputs.append(self._stored(at))
                if (kept := self._log.checkpoints.get(at)) and kept.array is None:
                    values[at] = inputs[-1]
        return inputs

    def _run(
        self, entry: Entry, slots: set[int], inputs: list[Value], keep: Sequence[bool]
    ) -> dict[int, Value]:
        """An entry's results: those in `slots`, and any that come with them."""
        assert entry.fed is not None
        code, scalars = entry.code, entry.fed[entry.wiring.scalars]
        if stored := entry.fed[entry.wiring.stored]:
            return dict(enumerate(map(self.value, stored)))
        missing = (x for x in inputs if isinstance(x, Missing) and x is not UNNEEDED)
        with config.configured(code.settings), reading(), self._lock:
            if code.unfused:
                if reason := next(missing, None):
                    return dict.fromkeys(slots, reason)
                return dict(enumerate(_run_unfused(entry, inputs, scalars, keep)))
            program = code.program and (code.program() or code.pattern.program)
            reads = code.pattern.inputs_behind(tuple(program.outputs)) if program else ()
            is_fed = not any(isinstance(inputs[i], Missing) for i in reads)
            if program and is_fed and (compiled := slots & program.outputs):
                with contextlib.suppress(WrongGuess):
                    results = program(inputs, scalars)
                    return results | self._run_each(entry, slots - compiled, inputs, scalars)
            return self._run_each(entry, slots, inputs, scalars)

    def _run_each(
        self, entry: Entry, slots: set[int], inputs: list[Value], scalars: Sequence[Value]
    ) -> dict[int, Value]:
        if not slots:
            return {}
        code = entry.code
        results = run_each(
            code.pattern.instructions, slots, inputs, scalars, bool(code.places), self._totals
        )
        for slot in slots:
            if type(failure := results[slot]) is Failure:
                read = (inputs[i] for i in code.pattern.inputs_behind((slot,)))
                reasons = (x for x in read if isinstance(x, Missing))
                results[slot] = next(reasons, Missing(str(failure.error)))
        return {slot: results[slot] for slot in slots}

    def _compare_scalars(self, scalars: list[tuple[int, Value]]) -> None:
        pairs = [(at, x) for at, x in scalars if not isinstance(x, Missing)]
        scalars.clear()
        with reading():
            numbers = _bytes.read_numbers([x for _, x in pairs])
        with self._lock:
            for (at, _), number in zip(pairs, numbers):
                logged = None if number is None else self._log.scalars.get(at)
                if logged is None or number is None or logged == number:
                    continue
                if not (math.isnan(logged) and math.isnan(number)):
                    self._note(at, f"{number:.9g} where the run gave {logged:.9g}")

    def _compare_array(self, address: int, value: Value, kept: Kept) -> None:
        if not isinstance(value, Missing) and (count := self._differing(value, kept)):
            with self._lock:
                self._note(address, f"{count:,} other elements than the next checkpoint holds")

    def _differing(self, value: Value, kept: Kept) -> int:
        """How many elements differ."""
        with self._lock, reading():
            data = self._log.store.data(kept)
            if data is None and kept.array is not None:
                data = b"".join(_bytes.to_bytes(kept.array)[1])
            kind, chunks = _bytes.to_bytes(value)
            if data is not None and data != (replayed := b"".join(chunks)):
                ours, theirs = (np.frombuffer(x, kind.dtype) for x in (replayed, data))
                return int(((ours != theirs) & ((ours == ours) | (theirs == theirs))).sum())
        return 0

    def _note(self, address: int, difference: str) -> None:
        if self._log.has(address):
            stretch = self._log.stretch_of(address >> SHIFT)
            stretch.doubt = stretch.doubt or (
                f"the replay that led to this step gave {difference}, so its values may not be the "
                "run's. On a GPU, XLA_FLAGS=--xla_gpu_deterministic_ops=true makes runs repeatable"
            )


def _wait_for(values: Iterable[Value]) -> None:
    for value in values:
        if isinstance(value, jax.Array) and not value.is_deleted():
            with contextlib.suppress(RuntimeError):  # Whoever reads it meets the failure.
                value.block_until_ready()


def _run_unfused(
    entry: Entry, inputs: Sequence[Value], scalars: Sequence[Value], keep: Sequence[bool]
) -> list[Value]:
    """Make a call again. It donates as it did, so an input that others need is copied first."""
    ((op, operands, _),) = entry.code.pattern.instructions
    args = [(scalars if operand & 1 else inputs)[~operand >> 1] for operand in operands]
    if op.contents.effectful and jaxprs.has_effects(op.jaxpr.eqns[0]):
        return _without_effects(op, args)
    assert entry.code.unfused
    primitive, params = entry.code.unfused
    for i, (operand, donated) in enumerate(zip(operands, jaxprs.donated(primitive, params))):
        if donated and isinstance(args[i], jax.Array) and keep[~operand >> 1]:
            args[i] = jax.device_put(args[i], may_alias=False)
    return tracing.run_now(primitive, args, params)


def _without_effects(op: Op, args: Sequence[Value]) -> list[Value]:
    if (known := op.derived.get("without effects")) is None:
        recorder = Recorder()
        results = recorder.operation(op.jaxpr, [recorder.input("input", x) for x in op.ins])
        graph = recorder.finish(results, jax.tree.structure(results))
        known = op.derived["without effects"] = Fetcher(graph.body, results), results
    fetcher, results = known
    values = dict(zip(fetcher.tensors, fetcher.program(*(args[i] for i in fetcher.positions))))
    return [values[t] if t in values else Missing(f"{fetcher.refused[t]}.") for t in results]
