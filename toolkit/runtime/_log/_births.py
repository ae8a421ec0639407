"""When and how an array came about that no entry of the step log made.

An array that was there before a step cannot be computed from that step's tensors. One that is made
in the middle of it may be, with no edge to show that.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Collection
from typing import NamedTuple

from ..._compat import Value, frames, jaxprs

_THREAD_FRAMES = 4  # Python's three, and the function that the thread runs.


class Birth(NamedTuple):
    position: float = 0  # It was made no later than at this position of the log.
    sources: Collection[int] = ()  # The `address` of each array that is known to have gone into it.
    thread: tuple[
        object, ...
    ] = ()  # If a thread computed it from arrays unknown, `thread_of` that.


def birth_of(array: Value) -> Birth:
    """Lazy mode notes it as `_birth`. For what other threads make, JAX's traceback must do."""
    return getattr(array, "_birth", None) or _from_traceback(getattr(array, "traceback", None))


def thread_of(traceback: jaxprs.Traceback) -> tuple[object, ...]:
    """What tells the thread of a traceback from others. The main thread has nothing."""
    codes = tuple(code for code, _ in jaxprs.raw_frames(traceback)[:_THREAD_FRAMES])
    return codes if codes and codes[0].co_filename == threading.__file__ else ()


@functools.lru_cache(maxsize=256)
def _from_traceback(traceback: jaxprs.Traceback | None) -> Birth:
    if not (traceback and (thread := thread_of(traceback))):
        return Birth()
    is_upload = any(frames.uploads(code) for code, _ in jaxprs.raw_frames(traceback))
    return Birth(math.inf, (), () if is_upload else thread)
