"""Call stacks, studied once each however many operations share them."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from ..._compat import jaxprs
from ..._compat.frames import RECOMPUTED_SCOPE
from ..._compat.frames import Role
from ..._compat.frames import role_of
from ..._source import Fate
from ..._source import listing
from ..._source import OWN_DIR
from ..._source import Frame
from ..._source import Origin
from ..._source import is_user_file

_RUNTIME = os.path.join(OWN_DIR, "runtime", "")
_LINEN = os.path.join("", "flax", "linen", "")
_LAYER_LIBRARIES = os.path.join("equinox", "nn", ""), os.path.join("flax", "nnx", "nn", "")


class Point:
    """One running instruction."""

    def __init__(self, code: CodeType, offset: int) -> None:
        file = code.co_filename
        self.code, self.offset = code, offset
        self.user = is_user_file(file)
        self.shown = not file.startswith((OWN_DIR, jaxprs.JAX_DIR))
        self.role = role_of(code) if file.startswith(jaxprs.JAX_DIR) else None
        self.frame = Frame(file, jaxprs.line_of((code, offset)), code.co_qualname)
        self.linen = _LINEN in file
        layer = self.user or any(folder in file for folder in _LAYER_LIBRARIES)
        owner, _, method = code.co_qualname.rpartition(".")
        self.module = owner.rpartition(".")[2] if layer and method == "__call__" else ""
        self.opens_scope = (self.linen and code.co_name == "_call_wrapped_method") or (
            self.shown and "named_scope" in code.co_names and listing(code).in_with(offset)
        )

    @functools.cached_property
    def fate(self) -> Fate:
        return listing(self.code).fate(self.offset)

    @functools.cached_property
    def in_loop(self) -> bool:
        return listing(self.code).in_loop(self.offset)


class Stack:
    """Points, outermost first. Equal stacks are one object."""

    def __init__(self, points: tuple[Point, ...]) -> None:
        self.points = points
        shown = [depth for depth, point in enumerate(points) if point.shown]
        self.frames = tuple(points[depth].frame for depth in shown)
        self.users = [depth for depth in shown if points[depth].user]
        self.tail = shown[-1] + 1 if shown else 0  # From here on, there is only JAX.
        self._roles = [(depth, point.role) for depth, point in enumerate(points) if point.role]

    def depths(self, role: Role) -> list[int]:
        return [depth for depth, found in self._roles if found & role]

    @functools.cached_property
    def program(self) -> tuple[Point, ...]:
        """The points before the machinery that binds the primitive."""
        binds = (depth for depth in self.depths(Role.BIND) if depth >= self.tail)
        return self.points[: next(binds, None)]

    @functools.cached_property
    def entries(self) -> list[int]:
        """Where each differentiation began."""
        found, covered = [], False  # `grad` and lazy mode's tape go on to enter by JAX's door.
        for depth, point in enumerate(self.points):
            if point.role is Role.GRAD or (point.role is Role.ENTER and not covered):
                found.append(depth)
            if point.role is Role.GRAD or point.code.co_filename.startswith(_RUNTIME):
                covered = True
            elif point.shown or point.role is Role.ENTER:
                covered = False
        return found

    @functools.cached_property
    def inactive(self) -> bool:
        """Whether JAX is known to have found no tangent among the operands."""
        after = [self.points[d + 1 : d + 2] for d in self.depths(Role.DIFFERENTIATE)]
        passed = all(point and point[0].role is Role.PASS_ON for point in after)
        return bool(after) and passed and not self.depths(Role.SHARDED)

    @functools.cached_property
    def active(self) -> bool:
        """Whether it is known to have found one. In a jaxpr that is differentiated, neither is."""
        depths = self.depths(Role.DIFFERENTIATE)
        return bool(depths) and depths[0] >= self.tail and not self.inactive

    @functools.cached_property
    def is_users(self) -> bool:
        """Whether user code is running, other than as the caller of a custom rule."""
        return bool(self.users) and not any(d > self.users[-1] for d in self.depths(Role.CUSTOM))

    @functools.cached_property
    def forward_mode(self) -> bool:
        return bool(self.depths(Role.FORWARD_MODE))

    @functools.cached_property
    def custom(self) -> bool:
        return bool(self.depths(Role.CUSTOM))


class Scope(NamedTuple):
    """A part of a name. It applies to the points from `depth` on."""

    depth: int
    name: str
    call: Any = None  # Scopes with different calls get different names. A module has its Point.


@dataclasses.dataclass(eq=False, slots=True)
class Place:
    """The origin of the operations that one call of a primitive, or of a `jnp` function, made."""

    stack: Stack
    site: Stack  # The same for a forward operation, its factors and its transpose.
    scopes: tuple[Scope, ...] = ()
    transforms: tuple[str, ...] = ()
    recomputed: bool = False
    base: int = 0  # The depth at which the body that holds the operations begins.
    custom: bool = False  # They are a call with a custom derivative, or the code of its rule.
    library: bool = False  # They are in a library's cached body, whose lines are not the user's.

    @property
    def transposed(self) -> bool:
        return "transpose" in self.transforms and not self.recomputed

    def scoped(self, name: str) -> Place:
        """This place, as the call of a function that gives a scope."""
        scope = Scope(len(self.stack.points), name, object())
        return dataclasses.replace(self, scopes=(*self.scopes, scope))

    def opened(self, library: bool) -> Place:
        """This place, as the call of a body."""
        base = len(self.stack.points)
        library = library or self.library
        return dataclasses.replace(self, scopes=(), base=base, custom=False, library=library)


class Places:
    """Makes the places of one graph. It compares code by identity, as hashing code is slow."""

    def __init__(self) -> None:
        self._points: dict[tuple[int, int], Point] = {}
        self._stacks: dict[tuple[Point, ...], Stack] = {}
        self._tracebacks: dict[Any, Stack] = {}
        self._layouts: dict[Any, tuple[Stack, Stack, tuple[Scope, ...]]] = {}
        self._origins: dict[Origin, tuple[Place, Stack]] = {}
        self._has_user_code: dict[Any, bool] = {}
        self.root = Place(self._stack(()), self._stack(()))
        self._latest: tuple[Any, Place] = None, self.root

    def of(self, origin: Origin) -> Place:
        if origin not in self._origins:
            call, own = self.root, self._intern(origin.frames)
            if origin.traced:
                call, own = self.within(call, own, (), ()), self._intern(origin.traced)
            self._origins[origin] = call, own
        parts = *self._origins[origin], origin.scopes, origin.transforms
        # Equations that are run one by one share a place just as they did in their jaxpr.
        if not origin.traced or (parts[0].stack, *parts[1:]) != self._latest[0]:
            self._latest = (parts[0].stack, *parts[1:]), self.within(*parts)
        return self._latest[1]

    def stack_of(self, traceback: Any) -> Stack:
        """The part of a traceback that lies in the function that was traced."""
        if (stack := self._tracebacks.get(traceback)) is None:
            stack = self._tracebacks[traceback] = self._intern(jaxprs.raw_frames(traceback))
        return stack

    def within(
        self, call: Place, own: Stack, scopes: tuple[str, ...], transforms: tuple[str, ...]
    ) -> Place:
        """The place of an operation in a function, as seen through one call of that function."""
        if not (own.points or scopes or transforms):
            return call
        key = call.stack, own, scopes, call.library
        if (layout := self._layouts.get(key)) is None:
            layout = self._layouts[key] = self._layout(call, own, scopes)
        stack, site, inner = layout
        return Place(
            stack,
            site if own.points else call.site,
            call.scopes + inner,
            call.transforms + transforms,
            call.recomputed or RECOMPUTED_SCOPE in scopes,
            call.base,
            call.custom or (own.custom and stack is not call.stack),
            call.library,
        )

    def is_users(self, called: Any, op: str, place: Place) -> bool:
        """Whether the user wrote a function, or code that it calls, or asked to see it alone."""
        file = jaxprs.defined_in(called)
        if is_user_file(file) or self._reaches_user(called):
            return True
        return op == "jit" and not place.stack.frames and not file.startswith(jaxprs.JAX_DIR)

    def _reaches_user(self, closed: Any) -> bool:
        jaxpr = jaxprs.open_jaxpr(closed)[0]
        if jaxpr not in self._has_user_code:
            self._has_user_code[jaxpr] = any(
                self.stack_of(eqn.source_info.traceback).is_users
                or any(map(self._reaches_user, jaxprs.jaxprs_in(eqn.params)))
                for eqn in jaxpr.eqns
            )
        return self._has_user_code[jaxpr]

    def droppable(self) -> dict[str, str]:
        """The names in the bodies that were differentiated, each with the function that has it."""
        found: dict[str, str] = {}
        points = set[Point]()
        for stack in self._stacks.values():
            if (calls := stack.depths(Role.DIFFERENTIATE)) and not stack.custom:
                points.update(stack.points[depth] for depth in stack.users if depth > calls[0])
        for code in sorted({point.code for point in points}, key=lambda code: code.co_qualname):
            words = [text for text in code.co_consts if isinstance(text, str) and len(text) < 80]
            names = (*code.co_varnames[code.co_argcount :], *(words * ("name" in code.co_names)))
            found |= dict.fromkeys(names, f"`{code.co_name}`")
        return found

    def _layout(
        self, call: Place, own: Stack, names: Sequence[str]
    ) -> tuple[Stack, Stack, tuple[Scope, ...]]:
        outer, start = call.stack, len(call.stack.points)
        # JAX gives the body of a custom rule's call the traceback of the call itself.
        repeats = outer.points[start - len(own.points) :] == own.points
        stack = (
            outer
            if repeats or (call.library and own.frames)
            else self._stack(outer.points + own.points)
        )
        end = next(iter(own.depths(Role.DIFFERENTIATE | Role.CAPTURE)), None)
        return stack, self._stack(own.points[:end]), _scopes(stack, start, names)

    def _intern(self, frames: Iterable[jaxprs.RawFrame]) -> Stack:
        points = self._points
        found = [points.get((id(code), at)) or self._point(code, at) for code, at in frames]
        return self._stack(tuple(found))

    def _point(self, code: CodeType, offset: int) -> Point:
        # Before 3.13, Python reports other offsets for the same call once a function is warm.
        same = listing(code).start_of(offset) if sys.version_info < (3, 13) else offset
        point = self._points.get((id(code), same)) or Point(code, same)
        self._points[id(code), same] = self._points[id(code), offset] = point
        return point

    def _stack(self, points: tuple[Point, ...]) -> Stack:
        if (stack := self._stacks.get(points)) is None:
            stack = self._stacks[points] = Stack(points)
        return stack


def _scopes(stack: Stack, start: int, names: Sequence[str]) -> tuple[Scope, ...]:
    """The named scopes and the modules from depth `start` on, in the order they were entered."""
    points = stack.points
    # Equinox's layers are found by their frames, and `einsum` names a scope after its subscripts.
    names = [n for n in names if n != RECOMPUTED_SCOPE and "->" not in n and n[:4] != "eqx."]
    openers = [depth for depth in range(start, stack.tail) if points[depth].opens_scope]
    openers = [openers[0] if openers else start] * (len(names) - len(openers)) + openers
    scopes = [
        Scope(depth, name) for depth, name in zip(openers[len(openers) - len(names) :], names)
    ]
    called = False  # The function that was traced adds no scope, even when it is a module.
    for depth, point in enumerate(points[: stack.tail]):
        if point.module and called and depth >= start and not points[depth - 1].linen:
            scopes.append(Scope(depth, point.module, point))
        called = called or point.user or bool(point.module)
    return tuple(sorted(scopes, key=lambda scope: (scope.depth, scope.call is None)))
