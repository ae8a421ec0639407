"""Compiling operations side by side, before they are run one at a time."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Mapping

from .._cache import Cache
from .._compat import config
from .._progress import report, wait

_FEWEST = 2  # New operations that are worth the threads.
_MOST_THREADS = 8

_tried = Cache[int, None](20_000)  # The hashes of the jobs' keys.
_lock = threading.Lock()


def compile_ahead(jobs: Mapping[Hashable, Callable[[], object]]) -> None:
    """Do each job that is new. A job fills JAX's caches by compiling, and runs nothing."""
    new = [key for key in jobs if hash(key) not in _tried]
    if len(new) < _FEWEST:
        return
    settings = config.settings()

    def attempt(key: Hashable) -> None:
        with _lock:
            _tried.put(hash(key), None)
        # What fails here is reported when the operation runs.
        with contextlib.suppress(Exception), config.configured(settings):
            jobs[key]()

    pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        for done, job in enumerate([pool.submit(attempt, key) for key in new]):
            report("Compiling operations", done, len(new))
            wait("Compiling", functools.partial(_has_ended, job))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _has_ended(job: concurrent.futures.Future[None], timeout: float) -> bool:
    return bool(concurrent.futures.wait([job], timeout).done)
