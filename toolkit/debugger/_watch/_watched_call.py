"""Running a watched function at full speed, so that any one call can be recorded afterwards."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ... import runtime
from ...capture import trace
from ...graph import Missing, is_array
from ._captured import Captured, updates_a_parameter
from ._results import totals_of

_DYNAMIC = (jax.Array, np.ndarray, np.generic, int, float, complex)
_FIXED = (bool, str, bytes, enum.Enum, np.dtype)
_DONATED = Missing("it was donated, though no earlier call had donated this argument.")
_MOST_SIGNATURES = 64


class Outcome(NamedTuple):
    """One call: what it returned, and the ways to the arrays to test and to its recording."""

    result: Any
    leaves: Callable[[], list[Any]]
    recording: Callable[[], runtime.Recording]
    totals: Any = None  # `totals_of` those arrays, if the call's own program computed that.


def recorded(fn: Callable[..., Any], args: Any, kwargs: Any) -> Outcome:
    """Record the call as it runs."""
    both, error, recording = runtime.record_later(_with_changes(fn), *args, **kwargs)
    if error is not None:
        raise error
    numbers = [x for x in jax.tree.leaves(both) if is_array(x) or isinstance(x, float)]
    return Outcome(both[0], lambda: numbers, recording)


class JitCaller:
    """Calls a jitted function in one program with its test, and with copies of what it donates."""

    def __init__(self, fn: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._fn, self._options = fn, options

        @functools.wraps(fn, updated=())
        def checked(*args: Any, **kwargs: Any) -> Any:
            copies = runtime.Copies.of(*self._donated(args, kwargs))
            result = fn(*args, **kwargs)
            return result, totals_of(jax.tree.leaves(result)), copies

        self._checked = jax.jit(checked, **options)

    def _donated(self, args: Any, kwargs: Any) -> list[Any]:
        by_position = [x for i, x in enumerate(args) if i in self._options["donate_argnums"]]
        by_name = {k: x for k, x in kwargs.items() if k in self._options["donate_argnames"]}
        return jax.tree.leaves((by_position, by_name))

    def __call__(self, args: Any, kwargs: Any) -> Outcome:
        result, totals, copies = self._checked(*args, **kwargs)
        results = functools.partial(jax.tree.leaves, result)

        def recording() -> runtime.Recording:
            kept = dict(zip(map(id, self._donated(args, kwargs)), copies.arrays))
            leaves, tree = jax.tree.flatten((args, kwargs))
            given = [kept[id(x)] if _is_deleted(x) and id(x) in kept else x for x in leaves]
            return _traced(_with_changes(self._fn), tree, runtime.materialize(given), results())

        return Outcome(result, results, recording, totals)


class Caller:
    """Calls any other function, compiled if it can be."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._ways: dict[Hashable, _Way] = {}

    def __call__(self, args: Any, kwargs: Any) -> Outcome:
        leaves, tree = jax.tree.flatten((args, kwargs))
        leaves = runtime.materialize(leaves)
        if (key := _signature(tree, leaves)) not in self._ways:
            if len(self._ways) >= _MOST_SIGNATURES:
                del self._ways[next(iter(self._ways))]
            self._ways[key] = _Way(self._fn, tree, leaves)
        return self._ways[key](args, kwargs, leaves)


class _Way:
    """How to call a function with arguments of one structure."""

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
        copies, totals = {}, None
        if self._jitted:
            both, totals = self._jitted([x for x in leaves if _is_dynamic(x)])
        else:
            at_risk = (leaves[i] for i in sorted(self._donated))
            copies = runtime.copy_arrays([x for x in at_risk if isinstance(x, jax.Array)])
            both = self._fn(*args, **kwargs)
            self._note_donations(leaves)

        def results() -> list[Any]:
            return list(filter(is_array, jax.tree.leaves(both)))

        def recording() -> runtime.Recording:
            kept = [runtime.whole(copies.get(id(x), x)) for x in leaves]
            fn = _giving_arrays(self._fn) if self._jitted else self._fn
            return _traced(fn, self._tree, kept, results())

        return Outcome(both[0], results, recording, totals)

    def _note_donations(self, leaves: Sequence[Any]) -> None:
        self._seen_donated.update(i for i, x in enumerate(leaves) if _is_deleted(x))
        self._calls += 1
        if self._calls > 1:  # The first arguments may be NumPy's, or be held by NumPy.
            self._donated = self._seen_donated


def _traced(fn: Any, tree: Any, kept: list[Any], results: list[Any]) -> runtime.Recording:
    """The graph comes from tracing, so that no effect happens twice."""
    like = [jax.ShapeDtypeStruct(x.shape, x.dtype) if _is_deleted(x) else x for x in kept]
    args, kwargs = jax.tree.unflatten(tree, like)
    graph = trace(fn, *args, **kwargs)
    given = [x for i, x in enumerate(kept) if i not in graph.fixed_arguments]
    given = [_DONATED if _is_deleted(x) else x for x in given]
    given = [x.copy() if isinstance(x, np.ndarray) else x for x in given]
    return runtime.Recording(dataclasses.replace(graph, arguments=tuple(given)), tuple(results))


def _signature(tree: Any, leaves: Sequence[Any]) -> Hashable:
    """What tells apart the calls that need their own `_Way`."""
    return tree, *[
        None if _is_dynamic(x) else (x if isinstance(x, Hashable) else id(x),) for x in leaves
    ]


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


def _giving_arrays(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with any Python numbers among its results made into arrays, as `jit` makes them."""

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return jax.tree.map(lambda x: x if is_array(x) else jnp.asarray(x), fn(*args, **kwargs))

    return call


def _jit(fn: Callable[..., Any], tree: Any, leaves: Sequence[Any]) -> Callable[..., Any] | None:
    """`fn` of its dynamic leaves and its test, jitted.

    None if it cannot be traced, or changes its arguments or arrays that it captured.
    """
    static = {i: x for i, x in enumerate(leaves) if not _is_dynamic(x)}
    if not all(callable(x) or isinstance(x, _FIXED) for x in static.values()):
        return None  # Any other object may hold something else on the next call.
    if any(isinstance(x, np.ndarray) for x in leaves) and updates_a_parameter(fn):
        return None
    if (before := Captured((fn, *static.values()))).is_stateful:
        return None
    count, changed = len(leaves), []

    @jax.jit
    def watched(dynamic: list[Any]) -> Any:
        rest = iter(dynamic)
        given = [static[i] if i in static else next(rest) for i in range(count)]
        args, kwargs = tree.unflatten(given)
        both = fn(*args, **kwargs)
        after, structure = jax.tree.flatten((args, kwargs))
        changed.append(structure != tree or any(x is not y for x, y in zip(after, given)))
        return both, totals_of(jax.tree.leaves(both))

    try:
        watched.lower([x for x in leaves if _is_dynamic(x)])
    except Exception:  # If the function itself is at fault, calling it as it is will say so.
        changed.append(True)
    after = Captured((fn, *static.values()))
    if any(changed) or after.has_tracers or after.is_stateful:
        before.restore()
        return None
    return watched


def _is_dynamic(leaf: Any) -> bool:
    return isinstance(leaf, _DYNAMIC) and not isinstance(leaf, bool)


def _is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()
