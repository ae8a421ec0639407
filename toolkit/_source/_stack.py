"""Call stacks, interned, so that each is studied once however many operations share it.

Equal frames are one object, and so are equal stacks, for as long as anything refers to them.
Compare them with `is`, and use them as keys.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Iterable
from types import CodeType

from .._compat import jaxprs
from .._compat.frames import Role, is_operation, library_function, role_of
from ._bytecode import Listing, LoopSpan, instruction_start, listing
from ._callees import Callee, callee_at
from ._expressions import Expressions, expressions
from ._files import PACKAGE_DIR, Frame, is_user_file

_lazy_mode_folders: list[str] = []


def set_lazy_mode_folder(folder: str) -> None:
    """Say where lazy mode's code lies. `CallStack.differentiations` must know its frames."""
    _lazy_mode_folders.append(os.path.join(folder, ""))


class CodeFrame:
    """One level of a `CallStack`: a code object, and the instruction that it was running."""

    def __init__(self, code: CodeType, offset: int) -> None:
        self.code, self.offset = code, offset
        self.is_users = is_user_file(code.co_filename)
        # The user sees the frames of other libraries, but not JAX's or ours.
        self.is_shown = not code.co_filename.startswith((PACKAGE_DIR, jaxprs.JAX_DIR))
        self.role = role_of(code)

    @functools.cached_property
    def location(self) -> Frame:
        line = jaxprs.line_of((self.code, self.offset))
        return Frame(self.code.co_filename, line, self.code.co_qualname)

    @functools.cached_property
    def listing(self) -> Listing:
        return listing(self.code)

    @functools.cached_property
    def loops(self) -> list[LoopSpan]:
        """The loops of this function that hold the instruction, outermost first."""
        return self.listing.loops_around(self.offset)

    @functools.cached_property
    def hides_loop(self) -> bool:
        """Whether the instruction can call Python many times, as a call of `sum` or `map` does."""
        return self.listing.hides_loop(self.offset)

    @functools.cached_property
    def expressions(self) -> Expressions:
        return expressions(self.code)

    @functools.cached_property
    def callee(self) -> Callee | None:
        """How the code spells what the instruction calls, such as `self.blocks[i]`."""
        return callee_at(self.expressions, self.offset)

    @functools.cached_property
    def opens_scope(self) -> bool:
        """Whether it may be in a `with jax.named_scope(...)`."""
        names = self.code.co_names
        is_module = bool(self.role & Role.NAMES_MODULE) and "named_call" not in names
        mentions = is_module or (self.is_shown and "named_scope" in names)
        return mentions and self.listing.in_with(self.offset)

    @functools.cached_property
    def owner(self) -> str:
        """The class of the method that is running, such as "Linear", or else ""."""
        is_method = self.code.co_varnames[:1] == ("self",)
        owner = self.code.co_qualname.rpartition(".")[0].rpartition(".")[2]
        return owner if owner != "<locals>" and (is_method or self.is_call) else ""

    @property
    def is_call(self) -> bool:
        return self.code.co_name == "__call__"

    @functools.cached_property
    def is_model_code(self) -> bool:
        """Whether it is the user's, or that of a layer which comes with Equinox or Flax NNX."""
        return self.is_users or bool(self.role & Role.LAYER)

    @functools.cached_property
    def is_framework(self) -> bool:
        """Whether it belongs to Flax, Equinox, Haiku or Keras."""
        return self.is_shown and self.role is not Role.NONE

    @functools.cached_property
    def is_operation(self) -> bool:
        """Whether it is JAX's code for arrays, such as `jnp`'s, and not a transformation's."""
        return is_operation(self.code)

    @functools.cached_property
    def library_function(self) -> str:
        """The name of the function, if it is one such as `jax.nn.gelu` or an Optax loss."""
        is_library = self.is_shown and not (self.is_users or self.is_framework)
        return library_function(self.code, is_library)


class CallStack:
    """Frames, outermost first, JAX's own included. A depth is an index into them."""

    def __init__(self, frames: tuple[CodeFrame, ...]) -> None:
        """Only for `of`, which interns it."""
        self.frames = frames
        self._depths: dict[int, list[int]] = {}

    @staticmethod
    def of(frames: tuple[CodeFrame, ...]) -> CallStack:
        if (stack := _stacks.get(frames)) is None:
            with _interning:
                stack = _stacks.setdefault(frames, CallStack(frames))
        return stack

    @staticmethod
    def from_raw(frames: Iterable[jaxprs.RawFrame]) -> CallStack:
        known = _frames.get
        return CallStack.of(tuple(known((id(c), at)) or _new_frame(c, at) for c, at in frames))

    @staticmethod
    def traced(traceback: jaxprs.Traceback | None) -> CallStack:
        """The part of a traceback that lies in the function that JAX was tracing, if any."""
        return CallStack.from_raw(jaxprs.traced_frames(traceback))

    def shared_depth(self, other: CallStack) -> int:
        """How many frames, from the outermost, two stacks have in common."""
        pairs = enumerate(zip(self.frames, other.frames))
        shorter = min(len(self.frames), len(other.frames))
        return next((depth for depth, (a, b) in pairs if a is not b), shorter)

    @functools.cached_property
    def shown(self) -> tuple[Frame, ...]:
        """The stack as a node keeps it."""
        return tuple(frame.location for frame in self.frames if frame.is_shown)

    @functools.cached_property
    def user_depths(self) -> list[int]:
        return [depth for depth, frame in enumerate(self.frames) if frame.is_users]

    @functools.cached_property
    def shown_depths(self) -> list[int]:
        return [depth for depth, frame in enumerate(self.frames) if frame.is_shown]

    @functools.cached_property
    def error_ends_loop(self) -> bool:
        """Whether it is in a loop of the user's, and no turn of that catches what it raises."""
        for frame in (self.frames[depth] for depth in reversed(self.user_depths)):
            if frame.listing.has_handler(
                frame.offset, frame.loops[-1].first if frame.loops else -1
            ):
                return False
            if frame.loops:
                return True
        return False

    @functools.cached_property
    def tail(self) -> int:
        """The depth from which no frame is shown."""
        return self.shown_depths[-1] + 1 if self.shown_depths else 0

    def depths(self, role: Role) -> list[int]:
        wanted = role._value_  # Flags are slow to hash and to combine.
        if (found := self._depths.get(wanted)) is None:
            found = self._depths[wanted] = [depth for depth, has in self._roles if has & wanted]
        return found

    @functools.cached_property
    def _roles(self) -> list[tuple[int, int]]:
        frames = enumerate(self.frames)
        return [
            (depth, frame.role._value_) for depth, frame in frames if frame.role is not Role.NONE
        ]

    @functools.cached_property
    def before_bind(self) -> tuple[CodeFrame, ...]:
        """The frames outside the machinery that binds the primitive."""
        binds = (depth for depth in self.depths(Role.BIND) if depth >= self.tail)
        return self.frames[: next(binds, None)]

    @functools.cached_property
    def differentiations(self) -> list[int]:
        """The depth at which each `grad`, `vjp` or `jvp` began."""
        found, folders = [], tuple(_lazy_mode_folders)
        counted = False  # `grad` and lazy mode's tape go on to call `vjp`, which is not another.
        for depth, frame in enumerate(self.frames):
            is_lazy = frame.code.co_filename.startswith(folders)
            enters = frame.role is Role.ENTER or (is_lazy and frame.code.co_name == "vjp")
            if frame.role is Role.GRAD or (enters and not counted):
                found.append(depth)
            if frame.role is Role.GRAD or is_lazy:
                counted = True
            elif frame.is_shown or frame.role is Role.ENTER:
                counted = False
        return found

    @functools.cached_property
    def lacks_tangent(self) -> bool:
        """Whether JAX is known to have found no tangent among the operands."""
        after = [self.frames[d + 1 : d + 2] for d in self.depths(Role.DIFFERENTIATE)]
        passed = all(frame and frame[0].role is Role.PASS_ON for frame in after)
        return bool(after) and passed and not self.depths(Role.SHARDED)

    @functools.cached_property
    def has_tangent(self) -> bool:
        """Whether it is known to have found one. In a jaxpr that is differentiated, neither is."""
        depths = self.depths(Role.DIFFERENTIATE)
        return bool(depths) and depths[0] >= self.tail and not self.lacks_tangent

    @functools.cached_property
    def runs_user_code(self) -> bool:
        """Whether user code is running, other than as the caller of a custom rule."""
        users = self.user_depths
        return bool(users) and not any(depth > users[-1] for depth in self.depths(Role.CUSTOM))

    @functools.cached_property
    def forward_mode(self) -> bool:
        return bool(self.depths(Role.FORWARD_MODE))

    @functools.cached_property
    def custom(self) -> bool:
        """Whether a function with a custom derivative is being called."""
        return bool(self.depths(Role.CUSTOM))


# Frames go by the `id` of their code, which they keep alive, as hashing code is slow.
_frames = weakref.WeakValueDictionary[tuple[int, int], CodeFrame]()
_stacks = weakref.WeakValueDictionary[tuple[CodeFrame, ...], CallStack]()
_interning = threading.RLock()


def _new_frame(code: CodeType, offset: int) -> CodeFrame:
    start = instruction_start(code, offset)
    with _interning:
        frame = _frames.setdefault((id(code), start), CodeFrame(code, start))
        _frames[id(code), offset] = frame
    return frame
