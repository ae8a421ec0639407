"""Where each node came from: its call stack, its scopes and the transformations around it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._compat import Jaxpr, jaxprs
from ..._compat.frames import RECOMPUTED_SCOPE, Role, is_decorator
from ..._source import CallStack, CodeFrame, is_user_file

_EMPTY = CallStack.of(())


class SourceInfo(NamedTuple):
    """What a `Recorder` is told about the call behind an operation."""

    stack: CallStack = _EMPTY
    scopes: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()
    # If that call was running a jaxpr, the stack of the operation within the traced function.
    traced: CallStack = _EMPTY


class NameScope(NamedTuple):
    """A part of a name, such as `Linear`. It applies to the frames from `depth` on."""

    depth: int
    name: str
    call: object = None  # Scopes with different calls get different names. A module has its frame.
    is_module: bool = False  # With no `call`, its library has named it.


@dataclasses.dataclass(eq=False, slots=True)
class Origin:
    """The origin of the nodes that one call of a primitive, or of a `jnp` function, made."""

    stack: CallStack
    # The stack as far as the operation's own call, which its residuals and its transpose share.
    op_stack: CallStack
    scopes: tuple[NameScope, ...] = ()
    transforms: tuple[str, ...] = ()
    recomputed: bool = False
    base: int = 0  # The depth at which the body that holds the nodes begins.
    custom: bool = False  # They are a call with a custom derivative, or the code of its rule.
    library: bool = False  # They are in a library's cached body, whose lines are not the user's.
    hoisted: bool = False  # Differentiation moved them out of a loop.

    @property
    def transposed(self) -> bool:
        return "transpose" in self.transforms and not self.recomputed

    @property
    def applied(self) -> tuple[str, ...]:
        """`transforms`, with the differentiation that a name stack leaves out.

        Lazy mode's tape differentiates without JAX. And what `grad` makes by itself, such as the
        zeros for an unused argument, is a cotangent although it was never transposed.
        """
        begun = self.stack.differentiations
        if not begun or "jvp" in self.transforms:
            return self.transforms
        return *self.transforms, "jvp" if begun[0] < self.stack.tail else "transpose"

    def scoped(self, name: str) -> Origin:
        """This origin, as the call of a function that gives a scope."""
        scope = NameScope(len(self.stack.frames), name, object())
        return dataclasses.replace(self, scopes=(*self.scopes, scope))

    def opened(self, library: bool) -> Origin:
        """This origin, as the call of a body."""
        base = len(self.stack.frames)
        library = library or self.library
        return dataclasses.replace(self, scopes=(), base=base, custom=False, library=library)


class _Joined(NamedTuple):
    """What comes of joining the stack of a call to one from within the function it called."""

    stack: CallStack
    op_stack: CallStack
    scopes: tuple[NameScope, ...]


class OriginFactory:
    """Makes the origins of one graph."""

    def __init__(self) -> None:
        self._root = Origin(_EMPTY, _EMPTY)
        self._stacks: set[CallStack] = set()  # All that were met.
        self._tracebacks: dict[jaxprs.Traceback, CallStack] = {}
        self._joined: dict[tuple[CallStack, CallStack, tuple[str, ...], bool], _Joined] = {}
        self._has_user_code: dict[Jaxpr, bool] = {}
        self._latest = SourceInfo(), self._root

    def of(self, source: SourceInfo) -> Origin:
        call, own = self._root, source.stack
        if source.traced.frames:
            # Equations that are run one by one share an origin, just as they did in their jaxpr.
            if source == self._latest[0]:
                return self._latest[1]
            call, own = self.within(call, own, (), ()), source.traced
        self._latest = source, self.within(call, own, source.scopes, source.transforms)
        return self._latest[1]

    def stack_of(self, traceback: jaxprs.Traceback | None) -> CallStack:
        """The part of a traceback that lies in the function that was traced."""
        if (stack := self._tracebacks.get(traceback)) is None:
            stack = self._tracebacks[traceback] = CallStack.traced(traceback)
            self._stacks.add(stack)
        return stack

    def within(
        self, call: Origin, own: CallStack, scopes: tuple[str, ...], transforms: tuple[str, ...]
    ) -> Origin:
        """The origin of an operation in a function, as seen through one call of that function."""
        if not (own.frames or scopes or transforms):
            return call
        key = call.stack, own, scopes, call.library
        if (joined := self._joined.get(key)) is None:
            joined = self._joined[key] = _join(call, own, scopes)
            self._stacks.update((own, joined.stack, joined.op_stack))
        return Origin(
            joined.stack,
            joined.op_stack if own.frames else call.op_stack,
            call.scopes + joined.scopes,
            call.transforms + transforms,
            call.recomputed or RECOMPUTED_SCOPE in scopes,
            call.base,
            call.custom or (own.custom and joined.stack is not call.stack),
            call.library,
            call.hoisted,
        )

    def is_users(self, called: Jaxpr, op: str, origin: Origin) -> bool:
        """Whether a function runs the user's code or layers, or the user asked to see it alone."""
        file = jaxprs.defined_in(called)
        if is_user_file(file) or self._reaches_user(called):
            return True
        return op == "jit" and not origin.stack.shown and not file.startswith(jaxprs.JAX_DIR)

    def _reaches_user(self, closed: Jaxpr) -> bool:
        jaxpr = jaxprs.open_jaxpr(closed)[0]
        if jaxpr not in self._has_user_code:
            self._has_user_code[jaxpr] = any(
                self.stack_of(eqn.source_info.traceback).runs_user_code
                or self.stack_of(eqn.source_info.traceback).depths(Role.NAMES_MODULE | Role.LAYER)
                or any(map(self._reaches_user, jaxprs.jaxprs_in(eqn.params)))
                for eqn in jaxpr.eqns
            )
        return self._has_user_code[jaxpr]

    def droppable(self) -> dict[str, str]:
        """The variables of differentiated bodies, each with its function. JAX may drop these."""
        found: dict[str, str] = {}
        frames = set[CodeFrame]()
        for stack in self._stacks:
            if (calls := stack.depths(Role.DIFFERENTIATE)) and not stack.custom:
                frames.update(
                    stack.frames[depth] for depth in stack.user_depths if depth > calls[0]
                )
        for code in sorted({frame.code for frame in frames}, key=lambda code: code.co_qualname):
            words = [text for text in code.co_consts if isinstance(text, str) and len(text) < 80]
            names = (*code.co_varnames[code.co_argcount :], *(words * ("name" in code.co_names)))
            found |= dict.fromkeys(names, f"`{code.co_name}`")
        return found


def _join(call: Origin, own: CallStack, names: Sequence[str]) -> _Joined:
    stack, start = call.stack, len(call.stack.frames)
    # JAX gives the body of a custom rule's call the traceback of the call itself.
    repeats = stack.frames[start - len(own.frames) :] == own.frames
    if not (repeats or (call.library and own.user_depths)):
        stack = CallStack.of(stack.frames + own.frames)
    end = next(iter(own.depths(Role.DIFFERENTIATE | Role.CAPTURE)), None)
    return _Joined(stack, CallStack.of(own.frames[:end]), _scopes(stack, start, names))


def _scopes(stack: CallStack, start: int, names: Sequence[str]) -> tuple[NameScope, ...]:
    """The named scopes and the modules from depth `start` on, in the order they were entered."""
    frames = stack.frames
    # Equinox's layers are found by their frames, and `einsum` names a scope after its subscripts.
    names = [n for n in names if n != RECOMPUTED_SCOPE and "->" not in n and n[:4] != "eqx."]
    openers = list(_openers(stack, start))
    if len(openers) < len(names):  # Then a decorator is `jax.named_call` or `@jax.named_scope`.
        decorated = (d for d in stack.user_depths if d > start and is_decorator(frames[d - 1].code))
        openers = sorted([*openers, *((depth, False) for depth in decorated)])
    openers = [(openers[0][0] if openers else start, False)] * (len(names) - len(openers)) + openers
    scopes = [
        NameScope(depth, name, None, is_module)
        for (depth, is_module), name in zip(openers[len(openers) - len(names) :], names)
    ]
    caller = None  # The function that was traced has none, and adds no scope even as a module.
    for depth in stack.shown_depths:
        if (frame := frames[depth]).is_model_code:
            if caller and depth >= start and _runs_module(frame, caller, frames[depth - 1]):
                scopes.append(NameScope(depth, frame.owner, frame, True))
            caller = frame
    return tuple(sorted(scopes, key=lambda scope: (scope.depth, scope.call is None)))


def _openers(stack: CallStack, start: int) -> Iterator[tuple[int, bool]]:
    """The depth of each frame that may have opened a named scope, and whether for a module."""
    for depth in stack.shown_depths:
        frame = stack.frames[depth]
        if depth >= start and frame.opens_scope:
            yield depth, bool(frame.role & Role.NAMES_MODULE)
        elif depth >= start and frame.role & Role.NAMES_MODULE:  # Haiku uses `jax.named_call`.
            inner = (later.code for later in stack.frames[depth + 1 :])
            yield from ((depth, True) for _ in itertools.takewhile(is_decorator, inner))


def _runs_module(frame: CodeFrame, caller: CodeFrame, before: CodeFrame) -> bool:
    """Whether a frame is that of `layer(x)` or `self.layer.forward(x)`, and has no named scope."""
    if not frame.owner or before.role & Role.SELF_NAMING:
        return False
    path = caller.callee.path if caller.callee else ()
    if frame.is_call:
        return path[:1] != ("super",)
    return len(path) > 2 and path[-1] == frame.code.co_name
