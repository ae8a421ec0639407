"""Running a watched function, so that any one call can be opened in a debugger afterwards."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from ... import runtime
from ..._compat import Function, Params, PyTree, Value, jaxprs, tracing
from ..._values import Checksums, checksums, is_deleted, snapshot
from ...graph import CONSTANT, Missing, is_array, set_fields, trace, walk
from ...replay import Recording

_OVERWRITTEN = Missing(
    "it is a ref that the function captured, and the call may have written to it. "
    "Pass the ref as an argument."
)


class Outcome(NamedTuple):
    """One call: what it returned, the arrays to test, and a function that builds its recording."""

    result: PyTree
    leaves: list[Value]
    recording: Callable[[], Recording]
    sums: Checksums  # Of the leaves.
    # It makes the recording safe from what the user does next, and gives False if it cannot.
    detach: Callable[[], bool] = lambda: True


def recorded(fn: Function, args: PyTree, kwargs: PyTree) -> Outcome:
    """Run the function's Python code in lazy mode, which records the call.

    Arrays that it puts into its arguments, as Flax's nnx does, are tested with its results. So is
    what it leaves in the refs among them.
    """
    result, returned = None, list[Value]()

    @functools.wraps(fn, updated=())
    def call(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, list[Value]]:
        nonlocal result, returned
        before = {id(x): x for x in jax.tree.leaves((args, kwargs))}
        result = fn(*args, **kwargs)
        returned, tree = jax.tree.flatten(result)
        after = jax.tree.leaves((args, kwargs))
        written = [x for x in after if id(x) not in before and isinstance(x, jax.Array)]
        return jax.tree.unflatten(tree, map(_as_output, returned)), written + _read_refs(after)

    both, error, recording = runtime.record_later(call, *args, **kwargs)
    if error is not None:
        raise error
    leaves = jax.tree.leaves(both)
    plain = {id(x): array for x, array in zip(returned, leaves) if runtime.is_lazy(x)}
    outputs = [x for x in leaves if is_array(x) or isinstance(x, float)]
    return Outcome(_replaced(result, plain), outputs, recording, Checksums.launch(outputs))


def _as_output(leaf: object) -> object:
    """A recording has an output for each of NumPy's arrays, but not for its scalars."""
    return np.asarray(leaf) if isinstance(leaf, np.generic) else leaf


def _replaced(tree: PyTree, new: Mapping[int, Value]) -> PyTree:
    """`tree` with `new` leaves, given by the `id` of the old.

    `jax.tree.map` would sort a dict's keys, and return a copy of a mutable model. Here only
    immutable containers are rebuilt.
    """
    if id(tree) in new:
        return new[id(tree)]
    if isinstance(tree, dict | list):
        for key, old in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
            if (value := _replaced(old, new)) is not old:
                tree[key] = value
        return tree
    if type(tree).__hash__ in (None, object.__hash__):  # Only what is immutable hashes by value.
        return tree
    children, node = jax.tree.flatten(tree, is_leaf=lambda x: x is not tree)
    values = [x if x is tree else _replaced(x, new) for x in children]
    return (
        tree if all(x is y for x, y in zip(values, children)) else jax.tree.unflatten(node, values)
    )


class JitCaller:
    """Calls a jitted function, and keeps copies of what it donates and of the refs that it uses.

    One program makes the copies, the call and its test, unless the function has options that only
    an outermost `jit` can have.
    """

    def __init__(self, fn: Function, options: Params) -> None:
        self._fn, self._options = fn, options

        @functools.wraps(fn, updated=())
        def checked(*args: PyTree, **kwargs: PyTree) -> PyTree:
            copies = runtime.Copies.of(*self._donated(args, kwargs))
            given = _read_refs((args, kwargs))
            constants = jaxprs.open_jaxpr(fn.trace(*args, **kwargs).jaxpr)[1]  # type: ignore[attr-defined]
            captured = {id(x): x[...] for x in _refs(list(constants))}
            result = fn(*args, **kwargs)
            sums = checksums(jax.tree.leaves(result) + _read_refs((args, kwargs)))
            return result, sums, copies, given, captured

        self._checked = jax.jit(checked, **options) if tracing.can_nest(fn) else None

    def _donated(self, args: PyTree, kwargs: PyTree) -> list[Value]:
        by_position = [x for i, x in enumerate(args) if i in self._options["donate_argnums"]]
        by_name = {k: x for k, x in kwargs.items() if k in self._options["donate_argnames"]}
        return jax.tree.leaves((by_position, by_name))

    def _reading_refs(self) -> Function:
        """The function, with what it leaves in its ref arguments as more results."""
        fn = self._fn if self._checked else self._fn.__wrapped__  # type: ignore[attr-defined]

        @functools.wraps(fn, updated=())
        def reading(*args: PyTree, **kwargs: PyTree) -> PyTree:
            return fn(*args, **kwargs), _read_refs((args, kwargs))

        return jax.jit(reading, **self._options)

    def __call__(self, args: PyTree, kwargs: PyTree) -> Outcome:
        if self._checked:
            result, sums, copies, in_refs, in_captured = self._checked(*args, **kwargs)
        else:
            donated = runtime.materialize(self._donated(args, kwargs))
            apart = runtime.copy_arrays([x for x in donated if isinstance(x, jax.Array)])
            in_refs, in_captured = _read_refs((args, kwargs)), {}
            result = self._fn(*args, **kwargs)

        given, tree = jax.tree.flatten((args, kwargs))
        results = jax.tree.leaves(result) + (_read_refs(given) if in_refs else [])

        def detach() -> bool:
            given[:] = [snapshot(x) if isinstance(x, np.ndarray) else x for x in given]
            return not (in_refs or in_captured)

        def recording() -> Recording:
            """The graph comes from tracing, so that no effect happens twice."""
            if self._checked:
                arrays = copies.arrays
            else:
                arrays = [runtime.whole(apart.get(id(x))) for x in donated]
            kept = dict(zip(map(id, self._donated(*jax.tree.unflatten(tree, given))), arrays))
            before = dict(zip(map(id, _refs(given)), map(jax.new_ref, in_refs)))
            leaves = [kept.get(id(x), x) if is_deleted(x) else before.get(id(x), x) for x in given]
            leaves = runtime.materialize(leaves)
            old_args, old_kwargs = jax.tree.unflatten(tree, leaves)
            graph = trace(self._reading_refs() if in_refs else self._fn, *old_args, **old_kwargs)
            for node in walk(graph.body):
                if node.op == CONSTANT and node.stored and _refs(node.stored):
                    old = in_captured.get(id(node.stored[0]))
                    set_fields(node, stored=(_OVERWRITTEN if old is None else jax.new_ref(old),))
            dynamic = (x for i, x in enumerate(leaves) if i not in graph.fixed_arguments)
            graph = dataclasses.replace(graph, arguments=tuple(map(snapshot, dynamic)))
            return Recording(graph, tuple(results))

        if not self._checked:
            return Outcome(result, results, recording, Checksums.launch(results), detach)
        return Outcome(result, results, recording, Checksums([(range(len(results)), sums)]), detach)


def _read_refs(tree: PyTree) -> list[Value]:
    return [ref[...] for ref in _refs(tree)]


def _refs(tree: PyTree) -> list[Value]:
    """By their types, since a traced ref is no `jax.Ref` on jax 0.7."""
    return [
        x for x in jax.tree.leaves(tree) if isinstance(getattr(x, "aval", x), jaxprs.AbstractRef)
    ]
