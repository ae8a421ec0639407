"""The origin of each equation in a jaxpr."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType

from ..._compat import Eqn, jaxprs
from ._origins import Origin, OriginFactory


def origins_of(
    eqns: Sequence[Eqn], call: Origin, factory: OriginFactory, own_frames: bool
) -> Iterator[Origin]:
    """An origin for each equation. Those that one call made share it, as they share a traceback."""
    callers = _from_checkpoints(eqns, factory) | _from_loops(eqns, factory) if own_frames else {}
    made: dict[Hashable, Origin] = {}
    for index, eqn in enumerate(eqns):
        info, outer = eqn.source_info, call
        caller = callers[index].source_info if index in callers else None
        own = info.traceback if own_frames else None
        if (key := (id(own), info.name_stack, id(caller))) not in made:
            scopes, transforms = jaxprs.name_stack(info.name_stack)
            if caller:
                lost = ((), ()) if transforms else jaxprs.name_stack(caller.name_stack)
                outer = factory.within(call, factory.stack_of(caller.traceback), *lost)
                outer = dataclasses.replace(outer, hoisted=callers[index].primitive.name == "scan")
            made[key] = factory.within(outer, factory.stack_of(own), scopes, transforms)
        yield made[key]


# Differentiation lifts equations out of bodies, and their tracebacks then lack the call. These two
# functions give the equation of the call for each lifted one, by its position.


def _from_loops(eqns: Sequence[Eqn], factory: OriginFactory) -> dict[int, Eqn]:
    """What does not vary in a loop lies just before it, and was traced in another function."""

    def root(eqn: Eqn) -> CodeType | None:
        frames = factory.stack_of(eqn.source_info.traceback).frames
        return next((frame.code for frame in frames if frame.is_shown), None)

    callers = {}
    for end, loop in enumerate(eqns):
        if loop.primitive.name == "scan" and "jvp" in _transforms(loop):
            for index in reversed(range(end)):
                lifted = not factory.stack_of(eqns[index].source_info.traceback).differentiations
                if not lifted or root(eqns[index]) is root(loop) or index in callers:
                    break
                callers[index] = loop
    return callers


def _from_checkpoints(eqns: Sequence[Eqn], factory: OriginFactory) -> dict[int, Eqn]:
    """The forward code of a `checkpoint` is found again in that checkpoint's backward pass."""
    remats = [eqn for eqn in eqns if jaxprs.is_backward_checkpoint(eqn)]
    bodies = (jaxprs.open_jaxpr(body)[0] for e in remats for body in jaxprs.jaxprs_in(e.params))
    members = [{id(eqn.source_info.traceback) for eqn in body.eqns} for body in bodies]
    callers: dict[int, Eqn] = {}
    seen: dict[int, None] = {}  # The tracebacks so far in one call of a checkpoint.
    for index, eqn in enumerate(eqns if remats else ()):
        traceback, key = eqn.source_info.traceback, id(eqn.source_info.traceback)
        if factory.stack_of(traceback).differentiations or "jvp" not in _transforms(eqn):
            continue
        ended = key not in members[-1] or (key in seen and key != next(reversed(seen)))
        if seen and ended and len(members) > 1 and key in members[-2]:
            del remats[-1], members[-1]
            seen.clear()
        seen[key] = None
        callers[index] = remats[-1]
    return callers


def _transforms(eqn: Eqn) -> tuple[str, ...]:
    return jaxprs.name_stack(eqn.source_info.name_stack)[1]
