"""Compiling programs once for each form, and running them inside `shard_map`s."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._compat import jaxprs
from .._compat.meshes import Manual
from .._values import is_key, take
from ..graph import Node
from ._memory import Memory
from ._programs import known
from ._settings import Settings

_calling = threading.local()


@dataclasses.dataclass(frozen=True)
class ShardContext:
    """The `shard_map`s around a body, and the shard of each that is looked at.

    All shards are computed together, since collectives need them all. So a value has one more
    leading axis for each `shard_map`.
    """

    memory: Memory
    settings: Settings
    maps: tuple[Node, ...] = ()
    shard: tuple[int, ...] = ()

    @functools.cached_property
    def spread(self) -> tuple[Manual, ...]:
        return tuple(Manual.of(node.params) for node in self.maps)

    @functools.cached_property
    def copies(self) -> int:
        return math.prod(manual.size for manual in self.spread)

    def within(self, node: Node, shard: int) -> ShardContext:
        return ShardContext(self.memory, self.settings, (*self.maps, node), (*self.shard, shard))

    def pick(self, value: Any) -> Any:
        """This shard's own value."""
        if not self.shard:
            return value
        own = jax.device_put(take(value, self.shard))
        if is_key(value):
            return jax.random.wrap_key_data(own, impl=jax.random.key_impl(value))
        return own

    def launch(
        self,
        form: Hashable,
        fn: Callable[..., Any],
        args: Sequence[Any],
        *numbers: int,
        node: Node | None = None,
    ) -> Any:
        """`fn(args, *numbers)`, compiled. It is given None for an argument that is missing."""
        self.memory.computed += 1
        with self._jitted(form, fn, node) as program:
            return program(known(args), *map(np.int32, numbers))

    def compile(self, form: Hashable, fn: Callable[..., Any], node: Node) -> None:
        """Compile what `launch` will run on a node's inputs."""
        with self._jitted(form, fn, node) as program:
            program.lower(jaxprs.specs_of([tensor.aval for tensor in node.inputs])).compile()

    @contextlib.contextmanager
    def _jitted(
        self, form: Hashable, fn: Callable[..., Any], node: Node | None
    ) -> Iterator[jax.stages.Wrapped]:
        _calling.fn = fn
        for manual in reversed(self.spread):
            _calling.fn = functools.partial(_on_each_shard, manual, _calling.fn)
        try:
            with self.settings.placed((*self.maps, node)[0]):
                yield _program(form, self.spread)
        finally:
            _calling.fn = None


@functools.lru_cache(maxsize=1024)
def _program(form: Hashable, spread: tuple[Manual, ...]) -> jax.stages.Wrapped:
    def replay(*args: Any) -> Any:
        return _calling.fn(*args)  # Not a closure, or the cache would keep whole graphs alive.

    return jax.jit(replay, compiler_options={"xla_allow_excess_precision": False})


def _on_each_shard(manual: Manual, fn: Callable[..., Any], args: Any, *numbers: Any) -> Any:
    def local(args: Any, *numbers: Any) -> Any:
        return jax.tree.map(_lead, fn(jax.tree.map(lambda x: x[0], args), *numbers))

    stacked = jax.P(manual.axes)
    return manual.map(local, (stacked, *[jax.P()] * len(numbers)), stacked)(args, *numbers)


def split_among_shards(node: Node, position: int, args: Sequence[Any]) -> Any:
    """What each shard gets of one input of a `shard_map`, stacked."""
    manual = Manual.of(node.params)
    return manual.map(_lead, node.params["in_specs"][position], jax.P(manual.axes))(*args)


def _lead(x: Any) -> Any:
    return jax.lax.expand_dims(x, [0])
