"""`shard_map` without the devices, for a run that was saved on a larger machine."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .aliases import Function, PyTree, Value


@dataclasses.dataclass(frozen=True)
class PretendMesh:
    """A mesh whose shards are the rows of a `vmap`, which gives collectives the same meaning."""

    axis_names: tuple[Any, ...]
    sizes: tuple[int, ...]

    @property
    def shape(self) -> dict[Any, int]:
        return dict(zip(self.axis_names, self.sizes))

    def map(self, fn: Function, axes: Sequence[Any], in_specs: Any, out_specs: Any) -> Function:
        sizes = {axis: self.shape[axis] for axis in axes}
        for axis in reversed(axes):
            fn = jax.vmap(fn, axis_name=axis, axis_size=sizes[axis])

        def mapped(*args: Any) -> Any:
            return _each(_join, sizes, out_specs, fn(*_each(_split, sizes, in_specs, args)))

        return mapped


def _each(move: Function, sizes: dict[Any, int], specs: Any, tree: PyTree) -> Any:
    def under(spec: Any, part: Any) -> Any:
        return jax.tree.map(functools.partial(move, sizes, spec), part)

    return jax.tree.map(under, specs, tree, is_leaf=lambda x: isinstance(x, jax.P))


def _groups(sizes: dict[Any, int], spec: Any, rank: int) -> list[list[Any]]:
    """For each dimension, the mesh axes that split it, and then its own position in a list."""
    parts = [part if isinstance(part, tuple) else (part,) for part in spec]
    parts += [()] * (rank - len(parts))
    return [[*(axis for axis in part if axis in sizes), [i]] for i, part in enumerate(parts)]


def _split(sizes: dict[Any, int], spec: Any, x: Value) -> Any:
    """An array as its shards, with one leading dimension for each mesh axis."""
    groups, local = _groups(sizes, spec, jnp.ndim(x)), list(jnp.shape(x))
    labels = [label for group in groups for label in group]
    labels += [axis for axis in sizes if axis not in labels]
    shape = []
    for i, group in enumerate(groups):
        for axis in group[:-1]:
            local[i] //= sizes[axis]
        shape += [*(sizes[axis] for axis in group[:-1]), local[i]]
    x = jnp.reshape(x, shape + [1] * (len(labels) - len(shape)))
    x = x.transpose([labels.index(label) for label in (*sizes, *(group[-1] for group in groups))])
    return jnp.broadcast_to(x, (*sizes.values(), *local))


def _join(sizes: dict[Any, int], spec: Any, x: Value) -> Any:
    groups, shape = _groups(sizes, spec, x.ndim - len(sizes)), list(x.shape[len(sizes) :])
    wanted = [label for group in groups for label in group]
    x = x[tuple(slice(None) if axis in wanted else 0 for axis in sizes)]
    labels = [*(axis for axis in sizes if axis in wanted), *(group[-1] for group in groups)]
    for i, group in enumerate(groups):
        for axis in group[:-1]:
            shape[i] *= sizes[axis]
    return x.transpose([labels.index(label) for label in wanted]).reshape(shape)
