"""Which call of a jitted function JAX has just traced, lowered or compiled for."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

import jax

from .. import jaxprs, private, tracing
from ..aliases import Function, Jaxpr, PyTree

_EVENTS = {f"/jax/core/compile/{x}_duration" for x in ("jaxpr_to_mlir_module", "backend_compile")}
_PATCHES = os.path.dirname(os.path.dirname(__file__))


class CacheMiss(NamedTuple):
    """A call that missed one of `jit`'s caches."""

    fun: Function
    name: str
    file: str  # Where the function is defined, or "" when JAX does not know.
    source: str  # Its name, file and line.
    static: dict[str, object]  # The arguments, by their parameters' names.
    dynamic: dict[str, PyTree]


class JitLog(Protocol):
    """It hears nothing of JAX's own functions, or of those that become part of another jaxpr."""

    def note_trace(self, call: CacheMiss, jaxpr: Jaxpr, seconds: float) -> None: ...

    def note_reuse(self, jaxpr: Jaxpr) -> None:
        """A call that took `jit`'s Python path has found its jaxpr in the cache."""

    def note_compile(self, name: str, call: CacheMiss | None, seconds: float) -> None:
        """JAX has lowered or compiled a program. That of a backward pass has no `call`."""


def timing_traces(infer: Function, listener: Callable[[], JitLog | None]) -> Function:
    """JAX's `_infer_params`. JAX reports the time of tracing only outside any other trace."""
    cache = private.infer_params_cached

    def infer_params(fun: Function, info: object, args: PyTree, kwargs: PyTree) -> PyTree:
        is_own = (getattr(fun, "__module__", None) or "").startswith("jax.")
        if is_own or not (cache and (log := listener())):
            return infer(fun, info, args, kwargs)
        misses, start = cache.cache_info().misses, time.perf_counter()
        found = infer(fun, info, args, kwargs)
        seconds, jaxpr = time.perf_counter() - start, found[0].params["jaxpr"]
        if cache.cache_info().misses == misses:
            log.note_reuse(jaxpr)
        elif _is_to_be_run(sys._getframe(1)) and (call := _call(fun, info, args, kwargs)):
            log.note_trace(call, jaxpr, seconds)
        return found

    return infer_params


def timing_compiles(record: Function, listener: Callable[[], JitLog | None]) -> Function:
    """The function to which JAX reports durations. The call is still on the stack then."""

    def record_duration(event: str, seconds: float, **details: Any) -> None:
        record(event, seconds, **details)
        if event not in _EVENTS or not (log := listener()):
            return
        name = str(details.get("fun_name")).removeprefix("jit(").removesuffix(")")
        frame: FrameType | None = sys._getframe(1)
        while frame and not _is_jit(frame):
            frame = frame.f_back
        if frame is None:
            log.note_compile(name, None, seconds)
        elif call := _call(*(frame.f_locals[x] for x in ("fun", "jit_info", "args", "kwargs"))):
            log.note_compile(name, call, seconds)

    return record_duration


def _is_jit(frame: FrameType) -> bool:
    return frame.f_code.co_name == "cache_miss" and "jit_info" in frame.f_code.co_freevars


def _is_to_be_run(frame: FrameType | None) -> bool:
    """Whether a call is traced for itself, and not for `lower`, `eval_shape` or another jaxpr."""
    while frame and frame.f_code.co_filename.startswith(_PATCHES):
        frame = frame.f_back
    trace = tracing.state.trace
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is None and frame is not None and _is_jit(frame)


def _call(fun: Function, info: Any, args: PyTree, kwargs: PyTree) -> CacheMiss | None:
    name, _, place = info.fun_sourceinfo.partition(" at ")
    file = place.rpartition(":")[0]
    is_inlined = jaxprs.is_inlined({"inline": info.inline})
    if is_inlined or file.startswith(jaxprs.JAX_DIR) or type(fun).__name__ == "_Traced":
        return None
    names = _positional_names(info.fun_signature, len(args))
    static = {names[i] for i in info.static_argnums if -len(args) <= i < len(args)}
    static.update(info.static_argnames)
    given = dict(zip(names, args)) | kwargs
    return CacheMiss(
        fun,
        name,
        file,
        info.fun_sourceinfo,
        {key: x for key, x in given.items() if key in static},
        {key: x for key, x in given.items() if key not in static},
    )


def _positional_names(signature: Any, count: int) -> Sequence[str]:
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}[{i}]" for i in range(count - len(names)))][:count]


def unbatched(leaf: object) -> object:
    """What is compiled for, of an argument that `vmap` maps over."""
    while isinstance(leaf, jax.core.Tracer) and hasattr(leaf, "batch_dim"):
        leaf = leaf.val  # type: ignore[attr-defined]
    return leaf
