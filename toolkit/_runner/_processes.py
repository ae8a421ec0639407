"""Ending a run that spans processes, any of which may have died, without waiting for ever."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator

import jax

from .._compat import meshes

_ANSWER_SECONDS = 5


def all_agree(state: str, seconds: float) -> bool:
    """Whether every process gets here in time and in the same state, so collectives are safe."""
    states = meshes.exchange("toolkit/state", state, seconds)
    agreed = str(states is not None and set(states) == {state})
    return set(meshes.exchange("toolkit/agreed", agreed, _ANSWER_SECONDS) or ()) == {"True"}


def own_part(path: str) -> str:
    """`run.zip` becomes `run.1.zip` on process 1, unless the last number in it says so already."""
    stem, suffix = os.path.splitext(path)
    numbers = re.findall(r"\d+", os.path.basename(path))
    is_own = bool(numbers) and int(numbers[-1]) == jax.process_index()
    return path if is_own else f"{stem}.{jax.process_index()}{suffix}"


@contextlib.contextmanager
def deadline(seconds: float, status: int) -> Iterator[None]:
    """End the process with `status` if the block takes longer. A collective cannot be cancelled."""

    def give_up() -> None:
        with contextlib.suppress(Exception):
            print("toolkit: gave up waiting for the other processes.", file=sys.stderr, flush=True)
        os._exit(status)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
