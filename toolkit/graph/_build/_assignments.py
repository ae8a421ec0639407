"""Rebuilding the user's calls from the stacks of consecutive operations.

That tells which result each variable was given, and which run of a layer an operation is in.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._compat.frames import Role
from ..._source import CallStack, CodeFrame, Target, TuplePath, target_at
from .._ir import IDENTITY, Loop, Node, Tensor
from ._origins import NameScope, Origin

_IN_ORDER = {IDENTITY, "split", "unstack", "sort", "top_k", "approx_top_k", "qr", "eigh", "lu"}
_IN_ORDER |= {"optimization_barrier", "pure_callback", "io_callback", "pallas_call", "device_put"}


class Event(NamedTuple):
    """An operation, or a call of `name`."""

    origin: Origin
    outputs: Sequence[Tensor]
    backward: bool = False


class Claim(NamedTuple):
    """A variable that was given a tensor."""

    variable: str
    scope: str  # Of the function that has the variable.
    tensor: Tensor
    whole: bool  # It stands for the tensor's node, and not for one slot among several.
    shared: bool = False  # It holds a tree, of which the tensor is only one leaf.


class Transition(NamedTuple):
    """What goes on running from the stack of one operation to that of the next."""

    calls: int  # How many of the outer frames are still in the same call.
    functions: int  # How many are still in the same run of their function.
    doubtful: bool


@dataclasses.dataclass(slots=True)
class _OpenCall:
    """A call in the user's code that has not yet returned."""

    depth: int
    frame: CodeFrame
    scope: str
    start: int
    returned: dict[TuplePath, Tensor] = dataclasses.field(default_factory=dict)


class CallFollower:
    """Follows the events of one body. `last_read` gives the last event that reads each tensor."""

    def __init__(
        self,
        events: Sequence[Event],
        last_read: Mapping[Tensor, int],
        claim: Callable[[Claim], None],
        transitions: dict[tuple[CallStack, CallStack], Transition],
    ) -> None:
        self._events, self._last_read = events, last_read
        self._claim, self._transitions = claim, transitions
        self._calls: list[_OpenCall] = []
        self._scopes: list[tuple[NameScope, str]] = []
        self._runs: collections.Counter[str] = collections.Counter()

    def scopes(self) -> Iterator[str]:
        """The scope of each event, such as `Block_1/Linear/`. Claims are made on the way."""
        previous = None
        for index, (origin, _, backward) in enumerate(self._events):
            if backward:  # It has the stack of its forward operation, but ran where `grad` did.
                outer = origin.transforms[: (*origin.transforms, "transpose").index("transpose")]
                entries = origin.stack.differentiations[outer.count("jvp") :]
                self._close(entries[0] if entries else origin.base, index)
            elif origin is not previous:
                calls, functions = self._kept(previous, origin) if previous else (0, 0)
                self._close(calls, index)
                self._enter(origin, functions, index)
                previous = origin
            yield self._scopes[-1][1] if self._scopes else ""
        self._close(0, len(self._events))

    def _kept(self, before: Origin, after: Origin) -> tuple[int, int]:
        """How many of the outer calls, and of the outer functions, are still the same ones."""
        pair = before.stack, after.stack
        if pair not in self._transitions:
            self._transitions[pair] = _transition(*pair)
        calls, functions, doubtful = self._transitions[pair]
        if doubtful and self._calls:
            first = self._events[self._calls[-1].start].origin
            if first.stack is not after.stack:
                return after.stack.tail, after.stack.tail
        return calls, functions

    def _enter(self, origin: Origin, functions: int, index: int) -> None:
        scopes, kept = self._scopes, 0
        for (old, _), new in zip(scopes, origin.scopes):
            if new.name != old.name or new.depth != old.depth:
                break
            if (
                new.depth >= functions
                if isinstance(new.call, CodeFrame)
                else new.call is not old.call
            ):
                break
            kept += 1
        del scopes[kept:]
        for scope in origin.scopes[kept:]:
            path = (scopes[-1][1] if scopes else "") + scope.name
            if scope.call is not None:
                self._runs[path] += 1
                path += f"_{self._runs[path] - 1}" if self._runs[path] > 1 else ""
            scopes.append((scope, path + "/"))
        start = self._calls[-1].depth + 1 if self._calls else origin.base
        for depth in origin.stack.user_depths:
            if depth >= start:
                path = next((path for s, path in reversed(scopes) if s.depth <= depth), "")
                self._calls.append(_OpenCall(depth, origin.stack.frames[depth], path, index))

    def _close(self, depth: int, end: int) -> None:
        while self._calls and self._calls[-1].depth >= depth:
            call = self._calls.pop()
            target, returned = call.frame.destination
            if target is None and (returned is None or not self._calls):
                continue
            caller = self._calls[-1].returned if self._calls else {}
            results = self._results(call.start, end)
            parts = self._parts(call, results, end)
            if not isinstance(target, tuple) and (result := _result(parts, results)):
                parts = {**parts, (): result}
                if target:
                    self._assign(target, call, result, results)
            for path, tensor in parts.items():
                variable = target_at(target, path)
                if path and isinstance(variable, str):
                    alone = [t for t in tensor.node.outputs if t.phase == tensor.phase] == [tensor]
                    self._claim(Claim(variable, call.scope, tensor, alone and not tensor.slot))
                if returned is not None:
                    caller[returned + path] = tensor
                for length in range(len(path) + 1) if target and self._calls else ():
                    holder = target_at(target, path[:length])
                    if (held := call.frame.listing.returned.get(holder)) is not None:
                        caller[held + path[length:]] = tensor

    def _results(self, start: int, end: int) -> dict[Tensor, CallStack]:
        """What a call made for later use or, if it made nothing of use, what it made last."""
        events, last_read = self._events[start:end], self._last_read
        used = {t: e.origin.stack for e in events for t in e.outputs if last_read.get(t, 0) >= end}
        last = next((event for event in reversed(events) if event.outputs), None)
        return used or (dict.fromkeys(last.outputs, last.origin.stack) if last else {})

    def _assign(
        self, variable: str, call: _OpenCall, result: Tensor, results: Mapping[Tensor, CallStack]
    ) -> None:
        leaves = [t for t, stack in results.items() if stack is results[result] and not t.slot]
        if len(leaves) > 1:
            for leaf in leaves:
                self._claim(Claim(variable, call.scope, leaf, True, shared=True))
        else:
            several = sum(tensor in results for tensor in result.node.outputs) > 1
            self._claim(Claim(variable, call.scope, result, several or not result.slot))

    def _parts(
        self, call: _OpenCall, results: Mapping[Tensor, CallStack], end: int
    ) -> dict[TuplePath, Tensor]:
        """The elements of the tuple that a call returned, as far as they are known."""
        first, last = self._events[call.start], self._events[end - 1]
        target, stack = call.frame.destination.target, first.origin.stack
        inner = next(
            (depth for depth in stack.user_depths if depth > call.depth), len(stack.frames)
        )
        if entries := [depth for depth in stack.differentiations if call.depth < depth < inner]:
            return self._parts_of_differentiation(call, results, end, entries[0], inner)
        if call.returned or not isinstance(target, tuple):
            last_read = self._last_read
            return {p: t for p, t in call.returned.items() if t in results or t not in last_read}
        paths, outputs = _paths(target), list(last.outputs)
        pairings = [(paths, outputs)]
        if outputs and isinstance(loop := outputs[0].node.inner, Loop):
            if _is_fori_loop(last.origin.stack):
                pairings = [(paths, outputs[1 + (loop.test is not None) :])]
            elif loop.test is None:
                halves = enumerate((outputs[: loop.carries], outputs[loop.carries :]))
                pairings = [([path for path in paths if path[0] == i], half) for i, half in halves]
        elif call.frame.listing.unpacks(call.frame.offset) and len(paths) != len(outputs):
            # The rows of an array, in order.
            made = (t for event in self._events[call.start : end] for t in event.outputs)
            pairings = [(paths, [t for t in made if t in results or t not in self._last_read])]
        elif outputs and not _keeps_order(outputs[0].node):
            return {}
        return {p: t for ps, ts in pairings if len(ps) == len(ts) for p, t in zip(ps, ts)}

    def _parts_of_differentiation(
        self, call: _OpenCall, results: Mapping[Tensor, CallStack], end: int, entry: int, inner: int
    ) -> dict[TuplePath, Tensor]:
        """The same for a call that differentiates at depth `entry`, down to the user's `inner`."""
        events = self._events[call.start : end]
        frames = events[0].origin.stack.frames
        callers = frames[call.depth + 1 : entry]
        wrappers = [frame for frame in callers if frame.is_shown]
        if any(frame.role is Role.DERIVATIVE_ONLY for frame in callers) or any(
            frame.role is not Role.WRAPPER for frame in wrappers
        ):
            return {}  # The order of the derivatives is not recorded, nor what a library returns.
        parts, slot = {(0, *path): tensor for path, tensor in call.returned.items()}, 1
        # `grad` itself goes on to make the first cotangent, from another of its lines.
        inside = (e for e in events if e.origin.stack.frames[entry : entry + 1] == (frames[entry],))
        values = [t for event in inside if not event.backward for t in event.outputs]
        if len(frames) == inner and values and not values[-1].shape:
            parts = {(0,): values[-1]}  # A library's function was differentiated.
        if any(frame.role is Role.GRAD_WITH_AUX for frame in callers):
            parts, slot = {p: t for p, t in call.returned.items() if p[:1] == (1,)}, 0
        derivatives = [tensor for tensor in results if tensor.phase == "backward"]
        is_grad = frames[entry].role is Role.GRAD and (slot or not wrappers)
        if len(derivatives) == 1 and (is_grad or events[0].origin.stack.forward_mode):
            parts[slot,] = derivatives[0]
        return parts


def _keeps_order(node: Node) -> bool:
    """Whether the function that binds this node returns its outputs in their order.

    `lax.linalg.svd` does not: its primitive gives `s, u, vt`.
    """
    return bool(node.inner) or node.op in _IN_ORDER


def _is_fori_loop(stack: CallStack) -> bool:
    """Whether this is a `fori_loop`, whose counter comes before what the user carries."""
    return any(depth >= stack.tail for depth in stack.depths(Role.FORI_LOOP))


def _result(parts: Mapping[TuplePath, Tensor], results: dict[Tensor, CallStack]) -> Tensor | None:
    """The tensor that best stands for all that a call returned."""
    if parts.get(()) in results:
        return parts[()]
    last = next(reversed(results), None)
    if last is None or (last.phase == "backward" and len(results) > 1):
        return None
    return next(tensor for tensor in last.node.outputs if tensor in results)


def _paths(target: Target) -> list[TuplePath]:
    if not isinstance(target, tuple):
        return [()]
    return [(i, *path) for i, part in enumerate(target) for path in _paths(part)]


def _transition(before: CallStack, after: CallStack) -> Transition:
    """A function that seems to run backwards has been called again, by the nearest loop around it.

    JAX repeats itself for reasons of its own, so a repeat that only its frames show is in doubt.
    """
    old, new = before.before_bind, after.before_bind
    depth = next((i for i, pair in enumerate(zip(old, new)) if pair[0] is not pair[1]), None)
    if depth is None:
        depth, doubtful = min(len(old), len(new)), True
    else:
        a, b = old[depth], new[depth]
        if a.code is b.code and (b.offset > a.offset or any(loop in a.loops for loop in b.loops)):
            return Transition(depth, depth + 1, False)
        doubtful = depth > max(before.tail, after.tail)
    loop = next((i for i in reversed(range(depth)) if new[i].loops), None)
    return Transition(depth, depth, False) if loop is None else Transition(loop, loop + 1, doubtful)
