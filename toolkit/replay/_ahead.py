"""Compiling programs side by side, before they are run one at a time."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from .._cache import Cache
from .._compat import config, jaxprs, patches
from .._progress import report, wait
from ..graph import Call, Loop, PureNode, is_complete
from ._launch import ShardContext, is_opaque

_MOST_THREADS = 8

_ENDED = threading.Event()
_ENDED.set()
_begun = Cache[int, threading.Event](20_000)  # By the hash of a job's key. It is set at the end.
_lock = threading.Lock()


class Precompiler:
    """Compiles for the replays of one run, at any depth outside its `shard_map`s."""

    def __init__(self, context: ShardContext) -> None:
        self._context = context
        self._seen: set[PureNode] = set()

    def for_outputs(self, nodes: Sequence[PureNode]) -> None:
        """Compile the programs that computing these nodes will run."""
        if new := [pure for pure in nodes if pure not in self._seen]:
            slow_first = sorted(_programs(new), key=lambda pure: not pure.node.inner)
            self._compile((pure, self._context.advances(pure, pure.inputs)) for pure in slow_first)
            self._seen.update(new)

    def for_iterations(self, loops: Sequence[PureNode]) -> None:
        self._compile((pure, True) for pure in loops if is_complete(pure))

    def _compile(self, programs: Iterable[tuple[PureNode, bool]]) -> None:
        if not self._context.settings.is_uncommitted:
            return
        jobs: dict[Hashable, Callable[[], object]] = {}
        for pure, for_advance in programs:
            key = pure.structure_key, for_advance, pure.node.device, *[t.aval for t in pure.inputs]
            jobs[key] = functools.partial(self._job, pure, for_advance)
        compile_ahead(jobs)

    def _job(self, pure: PureNode, for_advance: bool) -> None:
        if (node := pure.node).inner:
            self._context.compile(pure, for_advance)
        else:
            with self._context.settings.placed(node), node.context.manager:
                jaxprs.compile_eager(node.primitive, [t.aval for t in node.inputs], node.params)


def _programs(nodes: Iterable[PureNode]) -> Iterator[PureNode]:
    """The nodes, among these and in their calls, that are each sure to run as one program."""
    for pure in nodes:
        node, inner = pure.node, pure.node.inner
        if is_opaque(pure) or (isinstance(inner, Loop) and is_complete(pure)):
            yield pure
        elif isinstance(inner, Call):
            yield from _programs(pure.bodies[0].needed(pure.bodies[0].outputs))
        elif node.primitive and not inner and not node.effectful:
            yield pure


def compile_ahead(jobs: Mapping[Hashable, Callable[[], object]]) -> None:
    """Do each job that is new. A job fills JAX's caches by compiling, and runs nothing.

    If this is cancelled, those that have begun go on, and the next call waits for them.
    """
    settings = config.settings()

    def attempt(key: Hashable) -> None:
        with _lock:
            has_ended = _begun.put(hash(key), threading.Event())
        # What fails here is reported when the operation runs.
        with contextlib.suppress(Exception), config.configured(settings):
            jobs[key]()
        with _lock:
            _begun.put(hash(key), _ENDED)
        has_ended.set()

    if len(new := [key for key in jobs if hash(key) not in _begun]) > 1:
        pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            for done, job in enumerate([pool.submit(attempt, key) for key in new]):
                report("Compiling operations", done, len(new))
                wait("Compiling", functools.partial(patches.has_ended, job))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    for key in jobs:
        wait("Compiling", _begun.get(hash(key), _ENDED).wait)
