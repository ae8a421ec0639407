"""Finding the runs of a tensor that lies inside loops, branches, calls and `shard_map`s."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from .._compat import Value
from .._display import counted
from .._progress import report
from .._values import is_key, take
from ..errors import ArgumentTypeError, UnavailableError, UsageError
from ..graph import Branch, Loop, Node, Shards, Tensor, counts_backwards
from ._memory import DEFAULT_BUDGET
from ._replay import Replay, available

Iteration = int | Sequence[int] | None
Choice = Mapping[Node, int]  # An iteration of each of some loops, and a shard of some `shard_map`s.

_FEW_ITERATIONS = 16  # Stacking this many one by one is quicker than compiling the loop.


class IterationError(UsageError, IndexError):
    """A loop lacks the iteration, or a `shard_map` the shard, that was asked for."""


class StackError(UnavailableError):
    """A tensor's values do not make one array, though `runs` may give them one by one."""


def loops_around(node: Node) -> list[Node]:
    return [outer for outer in node.enclosing() if isinstance(outer.inner, Loop)]


def repeats(node: Node) -> bool:
    """Whether a node's body has many runs: one for each iteration, or for each shard."""
    return isinstance(node.inner, Loop | Shards)


def renumber(node: Node, number: int) -> int:
    """Convert between the user's number for an iteration and its place in the order of running.

    They differ in a backward loop, whose iterations are numbered as in the forward loop.
    """
    loop = node.inner
    if not isinstance(loop, Loop) or loop.test:
        return number
    return loop.length - 1 - number if loop.reverse != counts_backwards(node) else number


def choose(tensor: Tensor, iteration: Iteration = None, shard: Iteration = None) -> Choice:
    """Give the numbers to the loops and the `shard_map`s around a tensor, outermost first."""
    maps = [node for node in tensor.node.enclosing() if isinstance(node.inner, Shards)]
    choice: dict[Node, int] = {}
    for given, nodes, kind in (
        (iteration, loops_around(tensor.node), "loop"),
        (shard, maps, "shard_map"),
    ):
        parts = () if given is None else given if isinstance(given, tuple | list) else (given,)
        try:
            numbers = list(map(operator.index, parts))
        except TypeError:
            raise ArgumentTypeError(
                f"Give a whole number, or a tuple of them for nested {kind}s, not {given!r:.80}."
            ) from None
        if len(numbers) > len(nodes) and numbers != [0]:
            around = counted(len(nodes), kind) if nodes else f"no {kind}"
            raise UsageError(
                f"{tensor.name} is inside {around}, so "
                f"{','.join(map(str, numbers)):.80} picks none of its values."
            )
        choice.update(zip(nodes, numbers))
    return choice


def runs(replay: Replay, tensor: Tensor, choice: Choice) -> Iterator[tuple[Choice, Replay]]:
    """Each run of the tensor's body that agrees with `choice`. Untaken branches have none."""
    _prepare(replay, tensor, choice)
    return _runs(replay, [*tensor.node.enclosing(), tensor.node], choice, {})


def _prepare(replay: Replay, tensor: Tensor, choice: Choice) -> None:
    replay.prepare([node for node in loops_around(tensor.node) if choice.get(node) != 0])


def _runs(
    replay: Replay, path: list[Node], choice: Choice, made: Choice
) -> Iterator[tuple[Choice, Replay]]:
    node, *rest = path
    if not rest:
        yield made, replay
        return
    numbers = _numbers(replay, node, rest[0], choice)
    for number in numbers:
        if len(numbers) > 1:
            report(f"Going through {node.name}", number, len(numbers))
        if inner := _enter(replay, node, rest[0], number):
            yield from _runs(inner, rest, choice, {**made, node: number} if repeats(node) else made)


def was_run(replay: Replay, tensor: Tensor) -> bool:
    """False for a tensor in a branch that was never taken."""
    in_branch = any(isinstance(outer.inner, Branch) for outer in tensor.node.enclosing())
    return not in_branch or any(True for _ in runs(replay, tensor, {}))


def count_runs(replay: Replay, tensor: Tensor, node: Node, choice: Choice) -> int:
    """How many iterations or shards of `node` have the tensor, given those of all around it."""
    path = [*tensor.node.enclosing(), tensor.node]
    inner = path.index(node) + 1
    around = _runs(replay, path[:inner], choice, {})
    return next((len(_numbers(outer, node, path[inner], {})) for _, outer in around), 0)


def value_at(replay: Replay, tensor: Tensor, choice: Choice) -> Value:
    """A tensor's value, with a leading axis for each loop and `shard_map` that is not chosen."""
    with replay.replaying(), replay.settings.on_device_of(tensor.node):
        _prepare(replay, tensor, choice)
        return _value(replay, tensor.node.enclosing(), tensor, choice)


def collect_together(replay: Replay, tensors: Iterable[Tensor]) -> None:
    """Get `value_at` ready for many tensors, with one program for a loop and not one for each."""
    by_loop: dict[Node, list[Tensor]] = {}
    for tensor in tensors:
        *around, node = tensor.node.enclosing() or [tensor.node]
        is_own = isinstance(node.inner, Loop) and tensor.node in node.inner.body.nodes
        if is_own and not tensor.is_ref and not any(map(repeats, around)):
            by_loop.setdefault(node, []).append(tensor)
    for node, own in by_loop.items():
        with contextlib.suppress(UnavailableError):  # `value_at` gives each tensor's own reason.
            for _, outer in _runs(replay, [*node.enclosing(), node], {}, {}):
                if (count := outer.iterations(node)) > _FEW_ITERATIONS:
                    sizes = itertools.accumulate(count * tensor.nbytes for tensor in own)
                    room = replay.memory.room // 2
                    outer.collect(node, [t for t, size in zip(own, sizes) if size <= room])


def _value(replay: Replay, path: list[Node], tensor: Tensor, choice: Choice) -> Value:
    if not path:
        return replay.value(tensor)
    node, *rest = path
    child = rest[0] if rest else tensor.node
    numbers = _numbers(replay, node, child, choice)

    def value(number: int) -> Value:
        if inner := _enter(replay, node, child, number):
            return _value(inner, rest, tensor, choice)
        some = any(map(repeats, node.enclosing()))
        raise StackError(
            f"{tensor.name} has no value: it is in a branch of {node.name} that was not taken"
            + (f" at least once. `pt {tensor.name}` lists the values it has." if some else ".")
        )

    if node in choice or not repeats(node):
        return value(numbers[0])
    values = [value(0)] if numbers else []
    if len(numbers) * sum(x.nbytes for x in values) > max(replay.memory.budget, DEFAULT_BUDGET):
        raise StackError(_too_many(tensor, "they would not fit the memory budget"))
    direct = isinstance(node.inner, Loop) and not rest and not _tests(node, child)
    if direct and len(numbers) > _FEW_ITERATIONS:
        stacked = available(tensor.name, replay.collect(node, [tensor])[0])
        return stacked[::-1] if renumber(node, 0) else stacked
    for number in numbers[1:]:
        report(f"Collecting {tensor.name}", number, len(numbers))
        values.append(value(number))
    return _stacked(tensor, values, sum(repeats(outer) and outer not in choice for outer in rest))


def _tests(node: Node, child: Node) -> bool:
    loop = node.inner
    return isinstance(loop, Loop) and loop.test is not None and child in loop.test.nodes


def _numbers(replay: Replay, node: Node, child: Node, choice: Choice) -> Sequence[int]:
    if not repeats(node):
        return [0]
    numbers = range(replay.iterations(node) + _tests(node, child))
    if node not in choice:
        return numbers
    if not -len(numbers) <= choice[node] < len(numbers):
        kind = "iteration" if isinstance(node.inner, Loop) else "shard"
        raise IterationError(
            f"There is no {kind} {choice[node]}: {node.name} has {len(numbers):,}, counted from 0."
        )
    return [numbers[choice[node]]]


def _enter(replay: Replay, node: Node, child: Node, number: int) -> Replay | None:
    inner = replay.enter(node, renumber(node, number), test=_tests(node, child))
    return inner if len(node.bodies) == 1 or child in inner.body.nodes else None


def _stacked(tensor: Tensor, values: list[Value], inner_axes: int) -> Value:
    if not values:
        return jax.numpy.zeros((0,) * (1 + inner_axes) + tensor.shape, tensor.dtype)
    if len({value.shape for value in values}) > 1:
        raise StackError(_too_many(tensor, "an inner loop's length varies"))
    stacked = jax.device_put(np.stack(list(map(take, values))))
    if is_key(values[0]):
        return jax.random.wrap_key_data(stacked, impl=jax.random.key_impl(values[0]))
    return stacked


def _too_many(tensor: Tensor, reason: str) -> str:
    return (
        f"The values of {tensor.name} cannot be stacked, as {reason}. "
        f"Pick one, with `iteration=K` or `pt {tensor.name} -n K`."
    )
