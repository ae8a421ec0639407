"""Compiling operations side by side, before they are run one at a time."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..._compat import tracing

_FEWEST = 8  # New operations that are worth the threads.
_LARGEST = 1 << 22  # Elements. With more, running an operation in vain costs more than it saves.
_MOST_THREADS, _MOST_REMEMBERED = 8, 20_000

# An operation, with the types of its operands and of its results.
Trial = tuple[Callable[[list[Any]], Any], Sequence[Any], Sequence[Any]]

_tried: set[int] = set()


def compile_ahead(trials: Mapping[Hashable, Trial]) -> None:
    """Run each operation that is new once on zeros, which fills JAX's caches. None may loop."""
    new = [key for key in trials if hash(key) not in _tried]
    if len(new) < _FEWEST:
        return
    if len(_tried) > _MOST_REMEMBERED:
        _tried.clear()
    _tried.update(map(hash, new))
    settings = tracing.settings()
    pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        list(pool.map(lambda key: _try(settings, *trials[key]), new))
    finally:
        pool.shutdown(cancel_futures=True)


def _try(settings: Any, run: Callable[[list[Any]], Any], ins: Any, outs: Any) -> None:
    if all(tracing.is_array_type(x) and x.size <= _LARGEST for x in (*ins, *outs)):
        # What fails here is reported when it runs in earnest.
        with contextlib.suppress(Exception), tracing.configured(settings):
            zeros = [tracing.to_device(np.zeros(x.shape, x.dtype), x) for x in ins]
            jax.block_until_ready(run(zeros))
