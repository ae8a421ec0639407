"""Compiling programs once for each structure, and running them inside `shard_map`s."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np

from .._compat import Function, PyTree, Value, jaxprs
from .._compat.meshes import Manual
from .._progress import awaited
from .._values import is_key, take
from ..graph import (
    Loop,
    Missing,
    Node,
    PureNode,
    Shards,
    Tensor,
    advance,
    evaluate_node,
    missing_outputs,
)
from ._memory import Memory
from ._settings import RunSettings

MOST_ITERATIONS = 2**31 - 1  # A loop's iterations are counted in 32 bits.

_calling = threading.local()


@dataclasses.dataclass(frozen=True)
class ShardContext:
    """The `shard_map`s around a body, and the shard of each that is looked at.

    All shards are computed together, since collectives need them all. So a value has one more
    leading axis for each `shard_map`.
    """

    memory: Memory
    settings: RunSettings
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

    def pick(self, value: Value) -> Value:
        """This shard's own value."""
        if not self.shard:
            return value
        own = jax.device_put(take(value, self.shard))
        if is_key(value):
            return jax.random.wrap_key_data(own, impl=jax.random.key_impl(value))
        return own

    def launch(
        self,
        key: Hashable,
        fn: Function,
        args: Sequence[Value],
        *numbers: int,
        node: Node | None = None,
        is_short: bool = False,
    ) -> PyTree:
        """`fn(args, *numbers)`, compiled. It is given None for an argument that is missing.

        Functions with equal keys must compute the same, since they share one program. Unless it
        `is_short`, a program for a loop is awaited here, where the wait can be cancelled.
        """
        self.memory.computed += 1
        known = [None if isinstance(x, Missing) else x for x in args]
        with self._jitted(key, fn, node) as program:
            results = program(known, *map(np.int32, numbers))
        if node and isinstance(node.inner, Loop | Shards) and not is_short:
            return awaited(f"Running {node.name}", results)
        return results

    def run(self, pure: PureNode, args: Sequence[Value]) -> Sequence[Value]:
        """A node's outputs, from one compiled program. One that cannot be had is None."""
        if self.advances(pure, args):
            stop = pure.loop.length or MOST_ITERATIONS
            return self.advance(pure, self.typed(pure, args), 0, stop)[1]
        return self.launch(*_code_of(pure, False), args, node=pure.node)

    def advance(
        self, pure: PureNode, args: Sequence[Value], start: int, stop: int, is_short: bool = False
    ) -> tuple[Value, list[Value]]:
        """Run part of a loop. It gives the iteration that was reached, and the state there."""
        code = _code_of(pure, True)
        return self.launch(*code, args, start, stop, node=pure.node, is_short=is_short)

    def typed(self, pure: PureNode, args: Sequence[Value]) -> list[Value]:
        """A node's inputs, weakly typed where the graph has them so, or it would compile again."""
        return list(args if self.shard else map(_typed, pure.inputs, args))

    def advances(self, pure: PureNode, args: Sequence[Value]) -> bool:
        """Whether `advance` can give a node's outputs, and so save compiling another program."""
        loop = pure.node.inner
        if not isinstance(loop, Loop) or self.shard or len(pure.outputs) != loop.carries:
            return False
        has_length = loop.length is None or (isinstance(loop.length, int) and loop.length > 0)
        return has_length and not any(missing_outputs(pure, args))

    def compile(self, pure: PureNode, for_advance: bool) -> None:
        """Compile the program that `run` or `advance` will use."""
        specs = jaxprs.specs_of([tensor.aval for tensor in pure.inputs])
        numbers = [np.int32(0)] * 2 if for_advance else []
        with self._jitted(*_code_of(pure, for_advance), pure.node) as program:
            program.lower(specs, *numbers).compile()

    @contextlib.contextmanager
    def _jitted(
        self, key: Hashable, fn: Function, node: Node | None
    ) -> Iterator[jax.stages.Wrapped]:
        _calling.fn = fn
        for manual in reversed(self.spread):
            _calling.fn = functools.partial(_on_each_shard, manual, _calling.fn)
        try:
            with self.settings.placed((*self.maps, node)[0]):
                yield _program(key, self.spread)
        finally:
            _calling.fn = None


@functools.lru_cache(maxsize=1024)
def _program(key: Hashable, spread: tuple[Manual, ...]) -> jax.stages.Wrapped:
    def replay(*args: PyTree) -> PyTree:
        return _calling.fn(*args)  # Not a closure, or the cache would keep whole graphs alive.

    return jit_as_written(replay)


def is_opaque(pure: PureNode) -> bool:
    """Whether it is a library's call, which runs as one program."""
    return pure.node.is_library_call and not pure.node.effectful


def jit_as_written(fn: Function) -> jax.stages.Wrapped:
    """`jax.jit`, with each result rounded to its dtype as when operations run one by one."""
    return jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})


def _code_of(pure: PureNode, for_advance: bool) -> tuple[Hashable, Function]:
    """The key and the function of a node's program."""
    if for_advance:
        return ("advance", pure.structure_key), functools.partial(_advanced, pure)
    return pure.structure_key, functools.partial(_outputs, pure)


def _outputs(pure: PureNode, args: Sequence[Value]) -> Sequence[Value]:
    return evaluate_node(pure, args)[0]


def _advanced(
    pure: PureNode, args: Sequence[Value], start: Value, stop: Value
) -> tuple[Value, list[Value]]:
    reached, state, _ = advance(pure, args, start, stop)
    return reached, [_typed(pure.inputs[i], x) for i, x in zip(pure.state, state)]


def _typed(tensor: Tensor, value: Value) -> Value:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    return jaxprs.with_weak_type(value, tensor.aval) if is_array else value


def _on_each_shard(manual: Manual, fn: Function, args: PyTree, *numbers: Value) -> PyTree:
    def local(args: PyTree, *numbers: Value) -> PyTree:
        return jax.tree.map(_lead, fn(jax.tree.map(lambda x: x[0], args), *numbers))

    stacked = jax.P(manual.axes)
    return manual.map(local, (stacked, *[jax.P()] * len(numbers)), stacked)(args, *numbers)


def split_among_shards(node: Node, position: int, args: Sequence[Value]) -> Value:
    """What each shard gets of one input of a `shard_map`, stacked."""
    manual = Manual.of(node.params)
    return manual.map(_lead, node.params["in_specs"][position], jax.P(manual.axes))(*args)


def _lead(x: Value) -> Value:
    return jax.lax.expand_dims(x, [0])
