"""The place of each equation in a jaxpr."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from ..._compat import jaxprs
from ._origins import Place
from ._origins import Places


def places_of(
    eqns: Sequence[Any], call: Place, places: Places, own_frames: bool
) -> Iterator[Place]:
    """A place for each equation. Those that one call made share it, as they share a traceback."""
    callers = _from_checkpoints(eqns, places) | _from_loops(eqns, places) if own_frames else {}
    made: dict[Any, Place] = {}
    for index, eqn in enumerate(eqns):
        info, caller, outer = eqn.source_info, callers.get(index), call
        own = info.traceback if own_frames else None
        if (key := (id(own), info.name_stack.stack, id(caller))) not in made:
            scopes, transforms = jaxprs.name_stack(info.name_stack)
            if caller:
                lost = ((), ()) if transforms else jaxprs.name_stack(caller.name_stack)
                outer = places.within(call, places.stack_of(caller.traceback), *lost)
            made[key] = places.within(outer, places.stack_of(own), scopes, transforms)
        yield made[key]


# Differentiation lifts equations out of bodies, and their tracebacks then lack the call. These two
# functions give the source of the call for each such equation, by its position.


def _from_loops(eqns: Sequence[Any], places: Places) -> dict[int, Any]:
    """What does not vary in a loop lies just before it, and was traced in another function."""

    def root(eqn: Any) -> CodeType | None:
        points = places.stack_of(eqn.source_info.traceback).points
        return next((point.code for point in points if point.shown), None)

    callers = {}
    for end, loop in enumerate(eqns):
        if loop.primitive.name == "scan" and "jvp" in _transforms(loop):
            for index in reversed(range(end)):
                lifted = not places.stack_of(eqns[index].source_info.traceback).entries
                if not lifted or root(eqns[index]) is root(loop) or index in callers:
                    break
                callers[index] = loop.source_info
    return callers


def _from_checkpoints(eqns: Sequence[Any], places: Places) -> dict[int, Any]:
    """The forward code of a `checkpoint` is found again in that checkpoint's backward pass."""
    remats = [e for e in eqns if e.primitive.name == "remat2" and e.params["differentiated"]]
    bodies = (jaxprs.open_jaxpr(eqn.params["jaxpr"])[0] for eqn in remats)
    members = [{id(eqn.source_info.traceback) for eqn in body.eqns} for body in bodies]
    callers: dict[int, Any] = {}
    seen: dict[int, None] = {}  # The tracebacks so far in one call of a checkpoint.
    for index, eqn in enumerate(eqns if remats else ()):
        traceback, key = eqn.source_info.traceback, id(eqn.source_info.traceback)
        if places.stack_of(traceback).entries or "jvp" not in _transforms(eqn):
            continue
        ended = key not in members[-1] or (key in seen and key != next(reversed(seen)))
        if seen and ended and len(members) > 1 and key in members[-2]:
            del remats[-1], members[-1]
            seen.clear()
        seen[key] = None
        callers[index] = remats[-1].source_info
    return callers


def _transforms(eqn: Any) -> tuple[str, ...]:
    return jaxprs.name_stack(eqn.source_info.name_stack)[1]
