"""Source lines for the operations of a `custom_vjp`'s backward rule."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jax._src import source_info_util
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
