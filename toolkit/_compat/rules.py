"""Mending a few of JAX's rules, in its older versions, for the time of one call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import core, pjit, source_info_util
from jax._src.interpreters import ad, partial_eval

from .jaxprs import VERSION, without_compiler_options


@contextlib.contextmanager
def _wrapped(
    table_name: str,
    primitive: Any,
    fixed_in: tuple[int, ...],
    wrapper: Callable[..., Any],
    module: Any = ad,
) -> Iterator[None]:
    """Call `wrapper` with a primitive's rule and its arguments, on a JAX that lacks the fix."""
    table: Any = getattr(module, table_name, {})
    if fixed_in <= VERSION or (original := table.get(primitive)) is None:
        yield
        return
    table[primitive] = functools.partial(wrapper, original)
    try:
        yield
    finally:
        table[primitive] = original


def own_lines(is_wanted: Callable[[str], bool]) -> contextlib.AbstractContextManager[None]:
    """Let the backward rules that are defined in the wanted files keep their own lines.

    Before jax 0.12, all of a rule's operations took the line of the forward call.
    """

    def transpose(original: Any, /, *args: Any, bwd: Any, **params: Any) -> Any:
        with source_info_util.user_context(None):  # It puts the context back afterwards.
            if (file := bwd.debug_info.func_filename) and is_wanted(file):
                fresh = source_info_util.SourceInfo(None, source_info_util.current_name_stack())
                source_info_util._source_info_context.context = fresh
            return original(*args, bwd=bwd, **params)

    return _wrapped("primitive_transposes", getattr(ad, "custom_lin_p", None), (0, 12), transpose)


def zeros_through_scan() -> contextlib.AbstractContextManager[None]:
    """Before jax 0.11, `scan` hands its body a symbolic zero with the stacked result's shape."""

    def transpose(original: Any, cotangents: Any, /, *args: Any, **params: Any) -> Any:
        for_body = [
            ad.Zero(core.mapped_aval(params["length"], 0, ct.aval))
            if type(ct) is ad.Zero and getattr(ct.aval, "ndim", 0) > getattr(aval, "ndim", 0)
            else ct
            for ct, aval in zip(cotangents, params["jaxpr"].out_avals)
        ]
        return original(for_body, *args, **params)

    return _wrapped("fancy_transposes", jax.lax.scan_p, (0, 11), transpose)


def nested_compiler_options() -> contextlib.AbstractContextManager[None]:
    """Let a `jit` that has `compiler_options` be traced, which older releases refuse."""

    def stage(original: Any, /, *args: Any, **params: Any) -> Any:
        return original(*args, **without_compiler_options(params))

    return _wrapped("custom_staging_rules", pjit.jit_p, (0, 12, 2), stage, partial_eval)
