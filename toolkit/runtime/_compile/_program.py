"""Running instructions: fused into XLA programs, or one at a time."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..._compat import Aval, Device, Value, config, jaxprs, meshes, tracing
from ...replay import compile_ahead
from .._executable import Executable, Resident
from .._instructions import Instruction, index_of, is_scalar, needed
from .._metrics import Totals
from .._op import Op
from . import _fusion, _numerics
from ._scalars import Pack, packs_of

_ZERO = np.zeros((), np.uint32)  # For seals.


class Target(NamedTuple):
    """Where instructions run, and what counts their programs."""

    places: Mapping[int, tracing.Devices]  # Of the committed operands.
    home: Device  # Where the rest goes.
    totals: Totals


class Program:
    """Instructions compiled for one set of results: one XLA program for each placement."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        outputs: Collection[int],
        target: Target,
        scalars: Sequence[Value],
        guess: bool,
        unoptimized: bool = False,
    ) -> None:
        self.outputs, (places, home, _) = frozenset(outputs), target
        groups: dict[tracing.Devices, list[Instruction]] = {
            None: []
        }  # Uncommitted work reads no other.
        for instruction in instructions:
            groups.setdefault(places.get(instruction.slots[0]), []).append(instruction)
        handed_back = (
            aval
            for op, _, slots in groups[None]
            for slot, aval in zip(slots, op.outs)
            if slot in self.outputs
        )
        if len(groups) == 2 and _can_host(place := list(groups)[1], home, handed_back):
            groups = {place: list(instructions)}
        wanted = set(outputs)
        self._parts: list[_PlacedProgram] = []
        for place, group in reversed(groups.items()):
            if group:
                loose = {slot for slot in wanted if place is not None and slot not in places}
                packs = packs_of(group, scalars, guess)
                part = _PlacedProgram(group, wanted, place, loose, target, packs, unoptimized)
                self._parts.insert(0, part)
                wanted.update(part.operands)

    def __call__(self, inputs: Sequence[Value], scalars: Sequence[Value]) -> dict[int, Value]:
        values: dict[int, Value] = {}
        for part in self._parts:
            args = [values[o] if o >= 0 else inputs[(-o - 1) >> 1] for o in part.operands]
            values.update(zip(part.outputs, part(args, scalars)))
        return values


def _can_host(place: tracing.Devices, home: Device, handed_back: Iterable[Aval]) -> bool:
    """Whether uncommitted work can join the program of committed work, and be handed back.

    XLA may shard any result but a scalar, and then `home` would hold only a part of it.
    """
    if isinstance(place, tuple):
        return home in place and not any(aval.shape for aval in handed_back)
    return place is home


class _PlacedProgram:
    """The instructions of one placement, as one XLA program."""

    def __init__(
        self,
        group: list[Instruction],
        wanted: set[int],
        place: tracing.Devices,
        loose: set[int],
        target: Target,
        packs: list[Pack],
        unoptimized: bool,
    ) -> None:
        made = {slot: aval for op, _, slots in group for slot, aval in zip(slots, op.outs)}
        types = {o: aval for op, operands, _ in group for o, aval in zip(operands, op.ins)}
        self.operands = [o for o in types if o not in made and not is_scalar(o)]
        self.outputs = [slot for slot in made if slot in wanted]
        self._loose = [(i, made[slot]) for i, slot in enumerate(self.outputs) if slot in loose]
        self._home, self._packs, self._placed = target.home, packs, place is not None
        device = place[0] if isinstance(place, tuple) else place or target.home
        fenced = _fusion.fenced_slots(group, device.platform)
        spread = isinstance(place, tuple) and len(place) > 1
        sealed = _numerics.sealed_slots(group)
        self._zero = Resident() if sealed else None
        fused = functools.partial(
            _fused, group, self.operands, packs, fenced, sealed, spread, self.outputs
        )
        vars(fused).update(__name__="lazy", __module__=__name__)
        self._executable = Executable(fused, target.totals, self._placed, unoptimized)

    def __call__(self, args: list[Value], scalars: Sequence[Value]) -> list[Value]:
        for pack in self._packs:
            args.append(pack.fill(scalars, self._placed))
        if self._zero:
            args.append(_ZERO if self._placed else self._zero.get(_ZERO, 0))
        results = self._executable(*args)
        for i, aval in self._loose:
            results[i] = tracing.uncommitted(results[i], aval, self._home)
        return results


def _fused(
    group: list[Instruction],
    operands: list[int],
    packs: list[Pack],
    fenced: set[int],
    sealed: set[int],
    spread: bool,
    outputs: list[int],
    *args: Value,
) -> list[Value]:
    values = dict(zip(operands, args))
    for pack, packed in zip(packs, args[len(operands) :]):
        values |= pack.unpack(packed)
    for op, ins, slots in group:
        given = [values[o] for o in ins]
        if spread:  # Eagerly, a result's sharding follows from its operands alone.
            given = [meshes.forward_only(x) if x.shape else x for x in given]
        for slot, value in zip(slots, _numerics.apply(op, given)):
            value = _numerics.seal(value, args[-1]) if slot in sealed else value
            values[slot] = jax.lax.optimization_barrier(value) if slot in fenced else value
    return [values[slot] for slot in outputs]


def _executable_of(op: Op, placed: bool, totals: Totals) -> Executable:
    return Executable(lambda *xs: _numerics.apply(op, xs), totals, placed)


def _compile_new(
    instructions: Sequence[Instruction], scalars: Sequence[Value], totals: Totals
) -> None:
    """Compile side by side the operations that have no program. Eager JAX cannot look ahead.

    They are lowered on this thread, which holds the runtime's lock and has the user's settings.
    """
    new = {op: at for op, at, _ in instructions if not (op.programs or op.note_compile)}
    if len(new) < 2:
        return
    start, jobs = time.perf_counter(), dict[Hashable, Callable[[], object]]()
    for op, operands in new.items():
        specs = zip(operands, jaxprs.specs_of(op.ins))
        args = [scalars[index_of(o)] if is_scalar(o) else spec for o, spec in specs]
        executable = op.programs[()] = _executable_of(op, False, totals)
        with contextlib.suppress(Exception), config.tracing_allowed():  # Running it will tell.
            jobs[op] = executable.jitted.lower(*args).compile
    with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more threads.
        compile_ahead(jobs)
    totals.compiling_seconds += time.perf_counter() - start


def run_alone(op: Op, args: Sequence[Value], placed: bool, totals: Totals) -> list[Value]:
    """Run one operation as its own program."""
    key = tuple([x.sharding if getattr(x, "committed", 0) else 0 for x in args]) if placed else ()
    if (executable := op.programs.get(key)) is None:
        executable = op.programs[key] = _executable_of(op, placed, totals)
        if op.note_compile:
            start, results = time.perf_counter(), executable(*args)
            op.note_compile(time.perf_counter() - start)
            return results
    return executable(*args)


def run_each(
    instructions: Sequence[Instruction],
    outputs: Collection[int],
    inputs: Sequence[Value],
    scalars: Sequence[Value],
    placed: bool,
    totals: Totals,
) -> dict[int, Value]:
    """Run instructions one at a time. What fails, and what depends on it, is a `Failure`."""
    if len(instructions) > 1:
        instructions = needed(instructions, outputs)
        if not placed:
            _compile_new(instructions, scalars, totals)
    last_read = {o: made for made in instructions for o in made.operands}
    values: dict[int, Value] = {}
    failed = False
    for made in instructions:
        op, operands, slots = made
        args = [
            values[o] if o >= 0 else (scalars if o & 1 else inputs)[(-o - 1) >> 1] for o in operands
        ]
        failure = next((x for x in args if type(x) is Failure), None) if failed else None
        try:
            values.update(
                zip(
                    slots,
                    [failure] * len(slots) if failure else run_alone(op, args, placed, totals),
                )
            )
        except Exception as error:
            failed = True
            values.update(dict.fromkeys(slots, Failure(error, slots[0])))
        for o in operands:
            if last_read[o] is made and o not in outputs:
                values.pop(o, None)
    return values


class Failure:
    """Stands for the results of an operation that failed when it ran."""

    def __init__(self, error: Exception, slot: int) -> None:
        self.error, self.slot = error.with_traceback(None), slot
