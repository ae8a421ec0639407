"""Running a watched function at full speed, so that any one call can be recorded afterwards."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ... import runtime
from ...capture import trace
from ...graph import Missing, is_array

_DYNAMIC = (jax.Array, np.ndarray, np.generic, int, float, complex)
_FIXED = (bool, str, bytes, enum.Enum, np.dtype)
_DONATED = Missing("it was donated, though no earlier call had donated this argument.")


class Outcome(NamedTuple):
    """One call: what it returned, the arrays to test, and the way to its recording."""

    result: Any
    leaves: list[Any]
    recording: Callable[[], runtime.Recording]


def recorded(fn: Callable[..., Any], args: Any, kwargs: Any) -> Outcome:
    """Record the call as it runs."""
    both, error, recording = runtime.record_later(_with_changes(fn), *args, **kwargs)
    if error is not None:
        raise error
    numbers = [x for x in jax.tree.leaves(both) if is_array(x) or isinstance(x, float)]
    return Outcome(both[0], numbers, recording)


class Caller:
    """Calls a function with arguments of one structure, compiled if it can be."""

    def __init__(self, fn: Callable[..., Any], tree: Any, leaves: Sequence[Any]) -> None:
        self._fn, self._tree = _with_changes(fn), tree
        self._donated: set[int] = set(range(len(leaves)))  # Until calls show which are.
        self._seen_donated: set[int] = set()
        self._calls = 0
        self._jitted = None if hasattr(fn, "lower") else _jit(self._fn, tree, leaves)
        self._plain = None if self._jitted or hasattr(fn, "lower") else fn

    def __call__(self, args: Any, kwargs: Any, leaves: list[Any]) -> Outcome:
        if self._plain:
            return recorded(self._plain, args, kwargs)
        kept = list(leaves)
        if self._jitted:
            both = self._jitted([x for x in leaves if _is_dynamic(x)])
        else:
            at = [i for i in sorted(self._donated) if isinstance(leaves[i], jax.Array)]
            for i, copy in zip(at, by_devices(_copies, [leaves[i] for i in at])):
                kept[i] = copy
            both = self._fn(*args, **kwargs)
            self._note_donations(leaves)
        results = list(filter(is_array, jax.tree.leaves(both)))
        return Outcome(both[0], results, functools.partial(self._recording, kept, results))

    def _note_donations(self, leaves: Sequence[Any]) -> None:
        self._seen_donated.update(i for i, x in enumerate(leaves) if _is_deleted(x))
        self._calls += 1
        if self._calls > 1:  # The first arguments may be NumPy's, or be held by NumPy.
            self._donated = self._seen_donated

    def _recording(self, kept: list[Any], results: list[Any]) -> runtime.Recording:
        """The graph comes from tracing, so that no effect happens twice."""
        like = [jax.ShapeDtypeStruct(x.shape, x.dtype) if _is_deleted(x) else x for x in kept]
        args, kwargs = jax.tree.unflatten(self._tree, like)
        graph = trace(self._fn, *args, **kwargs)
        given = [x for i, x in enumerate(kept) if i not in graph.fixed_arguments]
        given = [_DONATED if _is_deleted(x) else x for x in given]
        given = [x.copy() if isinstance(x, np.ndarray) else x for x in given]
        return runtime.Recording(dataclasses.replace(graph, arguments=tuple(given)), tuple(results))


def signature(tree: Any, leaves: Sequence[Any]) -> Hashable:
    """What tells apart the calls that need their own `Caller`."""
    return tree, *[
        None if _is_dynamic(x) else (x if isinstance(x, Hashable) else id(x),) for x in leaves
    ]


def by_devices(program: Callable[[list[Any]], Any], arrays: Sequence[Any]) -> list[Any]:
    """A jitted map over arrays, launched once for each set of devices that they lie on."""
    groups = defaultdict(list)
    for i, array in enumerate(arrays):
        groups[array.sharding].append(i)
    merged = defaultdict[Any, list[int]](list)
    for sharding, at in groups.items():
        merged[getattr(sharding, "mesh", sharding)] += at
    found = {i: x for at in merged.values() for i, x in zip(at, program([arrays[i] for i in at]))}
    return [found[i] for i in range(len(arrays))]


@jax.jit
def _copies(arrays: list[Any]) -> list[Any]:
    return list(map(jnp.copy, arrays))


def _with_changes(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, also giving the arrays that it put into its arguments, as Flax's nnx does."""

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
        before = jax.tree.leaves((args, kwargs))
        result = fn(*args, **kwargs)
        known = set(map(id, before))
        after = jax.tree.leaves((args, kwargs))
        return result, [x for x in after if id(x) not in known and isinstance(x, jax.Array)]

    return call


def _jit(fn: Callable[..., Any], tree: Any, leaves: Sequence[Any]) -> Callable[..., Any] | None:
    """`fn` of its dynamic leaves, jitted. None if it cannot be traced, or changes its arguments."""
    static = {i: x for i, x in enumerate(leaves) if not _is_dynamic(x)}
    if not all(callable(x) or isinstance(x, _FIXED) for x in static.values()):
        return None  # Any other object may hold something else on the next call.
    count = len(leaves)

    @jax.jit
    def watched(dynamic: list[Any]) -> Any:
        rest = iter(dynamic)
        args, kwargs = tree.unflatten(
            static[i] if i in static else next(rest) for i in range(count)
        )
        return fn(*args, **kwargs)

    try:
        changes = watched.lower([x for x in leaves if _is_dynamic(x)]).out_info[1]
    except Exception:  # If the function itself is at fault, calling it as it is will say so.
        return None
    return None if changes else watched


def _is_dynamic(leaf: Any) -> bool:
    return isinstance(leaf, _DYNAMIC) and not isinstance(leaf, bool)


def _is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()
