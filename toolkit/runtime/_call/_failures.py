"""Recording as much as can be had of a call that raised, such as one whose shapes clash."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType, TracebackType

import jax

from ..._compat import Value, frames, jaxprs
from ..._source import expression_at, is_user_file
from ...graph import Missing
from .._array import force, link_to
from .._record import dispatch, repeat_call
from .._state import RUNTIME

_ONLY_UNDER_JIT = jax.errors.JAXTypeError, jax.errors.JAXIndexError, jax.errors.JaxRuntimeError


def failed_operands(error: Exception) -> dict[str, jax.Array]:
    """The arrays that the expression which raised names, by their source text.

    A jitted function that raised as it was traced has left no operation behind. So it is first
    run without its `jit`, as far as it goes.
    """
    while (last := _last_of_users(error)) and not isinstance(error, _ONLY_UNDER_JIT):
        call = frames.jit_call_around(last.tb_frame, within=sys._getframe(1))
        if not call or any(isinstance(x, jaxprs.Tracer) for x in jax.tree.leaves(call[1:])):
            frame = last.tb_frame
            expression = expression_at(frame.f_code, last.tb_lasti)
            return dict(_arrays_in(expression, {**frame.f_globals, **frame.f_locals}))
        try:
            call.function(*call.args, **call.kwargs)
        except Exception as again:
            error = again
        else:
            break
    return {}


def dispatched_call(frame: FrameType) -> frames.JitCall | None:
    """The call that a frame of lazy mode's own was running as it is, out of JAX's sight."""
    names = frame.f_locals
    if frame.f_code is repeat_call.__code__:
        return frames.JitCall(names["fun"], names["args"], names["kwargs"])
    if frame.f_code is dispatch.__code__:
        primitive, params = names["primitive"], names["params"]
        return frames.JitCall(lambda *x: jaxprs.bind(primitive, x, params), (*names["args"],), {})
    return None


def as_given(x: Value) -> Value:
    """An argument of a call that failed. If it was donated, history may make it again."""
    if not isinstance(x, jax.Array) or not force(x).is_deleted():
        return x
    with RUNTIME.lock:
        if not isinstance(at := link_to(x), int) or not RUNTIME.log.has(at):
            return Missing("it was donated to the call that failed.")
    (value,) = RUNTIME.replayer().values([at], verify=False)
    if isinstance(value, jax.Array):
        value._made = at  # type: ignore[attr-defined]
    return value


def _last_of_users(error: Exception) -> TracebackType | None:
    found, entry = None, error.__traceback__
    while entry:
        found = entry if is_user_file(entry.tb_frame.f_code.co_filename) else found
        entry = entry.tb_next
    return found


def _arrays_in(
    node: ast.AST | None, space: Mapping[str, object]
) -> Iterator[tuple[str, jax.Array]]:
    if node is None:
        return
    value = _looked_up(node, space)
    if isinstance(value, jax.Array) and not isinstance(value, jaxprs.Tracer):
        yield from [] if value.is_deleted() else [(ast.unparse(node), value)]
        return
    for child in ast.iter_child_nodes(node):
        yield from _arrays_in(child, space)


def _looked_up(node: ast.AST, space: Mapping[str, object]) -> object:
    """The value of a path such as `self.params["w"]`, found without running any code, or None."""
    if isinstance(node, ast.Name):
        return space.get(node.id)
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Attribute):
        owner = _looked_up(node.value, space)
        if node.attr in getattr(type(owner), "_fields", ()):
            return getattr(owner, node.attr, None)
        return inspect.getattr_static(owner, node.attr, None)
    if isinstance(node, ast.Subscript):
        items, key = _looked_up(node.value, space), _looked_up(node.slice, space)
        items = dict(enumerate(items)) if isinstance(items, list | tuple) else items
        return items.get(key) if isinstance(items, dict) and isinstance(key, int | str) else None
    return None
