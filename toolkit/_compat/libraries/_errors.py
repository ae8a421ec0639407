"""The errors of run-time checks, and the frames that only wrap a call."""

from __future__ import annotations

import os
import re
from types import FrameType

from ..frames import JitCall, jit_call_around

# Equinox's check, as `filter_jit` and as `jax.jit` report it, and then `checkify`'s.
_CHECK_MESSAGES = [
    re.compile(r"[._]EquinoxRuntimeError: (.*?)\n\n+-{19}", re.S),
    re.compile(r"(?:\w+Error: )?(.*) \(`check` failed\)", re.S),
]
# Files that transform, check or forward a call, and say nothing about what it computes.
_PLUMBING = re.compile(
    r"/(equinox/(_\w+\.py|_module/|internal/)|jaxtyping/|typeguard/|beartype/|flax/nnx/transforms/"
    r"|flax/(linen/module|linen/transforms|core/\w+)\.py|haiku/_src/(module|transform)\.py"
    r"|numpyro/(util|handlers|primitives|distributions/(util|distribution))\.py"
    r"|keras/src/(utils/|ops/operation\.py|layers/layer\.py)|(contextlib|functools)\.py)"
)


def is_plumbing(file: str) -> bool:
    """Whether a library's file only wraps the code that matters, as `equinox.filter_jit` does."""
    return bool(_PLUMBING.search(file.replace(os.sep, "/")))


def check_message(error: BaseException) -> str | None:
    """The message of the run-time check that raised this, without what JAX wraps it in."""
    found = (pattern.search(str(error)) for pattern in _CHECK_MESSAGES)
    return next((match[1].strip() for match in found if match), None)


def compiled_call(frame: FrameType) -> JitCall | None:
    """The call of a compiled function that a frame of a traceback was making, or ran under."""
    if frame.f_code.co_name == "_call" and frame.f_globals.get("__name__") == "equinox._jit":
        names = frame.f_locals
        if {"jit_wrapper", "args", "kwargs"}.issubset(names):
            return JitCall(names["jit_wrapper"], names["args"], names["kwargs"])
    return jit_call_around(frame, None)
