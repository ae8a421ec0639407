"""The place of each equation in a jaxpr."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .._compat import jaxprs
from ._places import Place, Places


def places_of(
    eqns: Sequence[Any], call: Place, places: Places, own_frames: bool
) -> Iterator[Place]:
    """A place for each equation. Those that one call made share it, as they share a traceback."""
    callers: dict[int, Any] | None = None
    place, traceback, names = call, None, None
    for index, eqn in enumerate(eqns):
        info = eqn.source_info
        own = info.traceback if own_frames else None
        if place is call or own is not traceback or info.name_stack.stack != names:
            traceback, names = own, info.name_stack.stack
            scopes, transforms = jaxprs.name_stack(info.name_stack) if names else ((), ())
            stack, outer = places.stack_of(own), call
            if own and "jvp" in transforms and not stack.entries:
                callers = _lost_callers(eqns, places) if callers is None else callers
                outer = places.within(call, places.stack_of(callers.get(index)), (), ())
            place = places.within(outer, stack, scopes, transforms)
        yield place


def _lost_callers(eqns: Sequence[Any], places: Places) -> dict[int, Any]:
    """The traceback of the call, for each equation that differentiation lifted out of a body.

    One from a `checkpoint` is found again in that checkpoint's backward pass. One that does not
    vary in a loop lies just before the loop.
    """
    callers: dict[int, Any] = {}
    remats = [
        eqn for eqn in eqns if eqn.primitive.name == "remat2" and eqn.params["differentiated"]
    ]
    bodies = (jaxprs.open_jaxpr(eqn.params["jaxpr"])[0] for eqn in remats)
    members = [{id(eqn.source_info.traceback) for eqn in body.eqns} for body in bodies]
    lifted: list[int] = []
    seen: dict[int, None] = {}  # The tracebacks in this call of a checkpoint so far.
    for index, eqn in enumerate(eqns):
        traceback = eqn.source_info.traceback
        if places.stack_of(traceback).entries:
            callers.update(dict.fromkeys(lifted, traceback))
            lifted.clear()
        elif "jvp" in jaxprs.name_stack(eqn.source_info.name_stack)[1]:
            key = id(traceback)
            again = key in seen and key != next(reversed(seen))
            if (
                seen
                and len(members) > 1
                and key in members[-2]
                and (again or key not in members[-1])
            ):
                del remats[-1], members[-1]
                seen.clear()
            if members and (key in members[-1] or index - 1 in callers):
                seen[key] = None
                lifted.append(index)
                callers.update(dict.fromkeys(lifted, remats[-1].source_info.traceback))
                lifted.clear()
            else:
                lifted.append(index)
    return callers
