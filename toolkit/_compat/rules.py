"""Mending two of JAX's transposition rules, in its older versions, for the time of one call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import core, source_info_util
from jax._src.interpreters import ad

from .jaxprs import VERSION


@contextlib.contextmanager
def own_lines(is_wanted: Callable[[str], bool]) -> Iterator[None]:
    """Let the backward rules that are defined in the wanted files keep their own lines.

    Before jax 0.12, all of a rule's operations took the line of the forward call.
    """
    table: Any = getattr(ad, "primitive_transposes", {})
    if VERSION >= (0, 12) or (original := table.get(ad.custom_lin_p)) is None:
        yield
        return

    def transpose(*args: Any, bwd: Any, **params: Any) -> Any:
        with source_info_util.user_context(None):  # It puts the context back afterwards.
            if (file := bwd.debug_info.func_filename) and is_wanted(file):
                fresh = source_info_util.SourceInfo(None, source_info_util.current_name_stack())
                source_info_util._source_info_context.context = fresh
            return original(*args, bwd=bwd, **params)

    table[ad.custom_lin_p] = transpose
    try:
        yield
    finally:
        table[ad.custom_lin_p] = original


@contextlib.contextmanager
def zeros_through_scan() -> Iterator[None]:
    """Before jax 0.11, `scan` hands its body a symbolic zero with the stacked result's shape."""
    table: Any = getattr(ad, "fancy_transposes", {})
    if VERSION >= (0, 11) or (original := table.get(jax.lax.scan_p)) is None:
        yield
        return

    def transpose(cotangents: Any, *args: Any, **params: Any) -> Any:
        for_body = [
            ad.Zero(core.mapped_aval(params["length"], 0, ct.aval))
            if type(ct) is ad.Zero and getattr(ct.aval, "ndim", 0) > getattr(aval, "ndim", 0)
            else ct
            for ct, aval in zip(cotangents, params["jaxpr"].out_avals)
        ]
        return original(for_body, *args, **params)

    table[jax.lax.scan_p] = transpose
    try:
        yield
    finally:
        table[jax.lax.scan_p] = original
