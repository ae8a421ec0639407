"""One compiled program that computes chosen tensors of a step again, without its effects."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from .._compat import Value
from ..graph import (
    Body,
    Branch,
    Loop,
    PureBody,
    Tap,
    Tensor,
    counts_backwards,
    evaluate,
    missing_tensors,
)
from ._launch import jit_as_written
from ._position import repeats

Reduce = Callable[[Tensor, Value], Value]


class _Reducing(Tap):
    def __init__(self, tensors: Iterable[Tensor], reduce: Reduce) -> None:
        super().__init__(tensors)
        self._reduce = reduce

    def __call__(
        self, tensor: Tensor, value: Value, iteration: tuple[Value, ...]
    ) -> tuple[Value, Value]:
        return value, self._reduce(tensor, value)


class Fetcher:
    """`program` gives the values of `tensors`, from the body's arguments at `positions`.

    A tensor inside a `scan` or a `shard_map` comes stacked, over the iterations or the shards.
    `reduce` is applied before that. The values of `results`, which are tensors of the body itself,
    follow as they are.
    """

    def __init__(
        self,
        body: Body,
        tensors: Iterable[Tensor],
        reduce: Reduce = lambda _, value: value,
        results: Sequence[Tensor] = (),
    ) -> None:
        whole = PureBody.of(body)
        missing = missing_tensors(whole)
        reasons = {tensor: _obstacle(tensor, missing) for tensor in tensors}
        self.refused = {tensor: reason for tensor, reason in reasons.items() if reason}
        self.tensors = [tensor for tensor, reason in reasons.items() if not reason]
        self.results = [] if any(_obstacle(t, missing) for t in results) else list(results)
        roots = [root for tensor in self.tensors for root in _outermost(tensor)]
        part = whole.pruned([*self.results, *roots])
        self.positions = [whole.parameters[tensor] for tensor in part.parameters]

        def summaries(*args: Value) -> list[Value]:
            values = [x[...] if tensor.is_ref else x for tensor, x in zip(part.parameters, args)]
            ends, found = evaluate(part, values, tap=_Reducing(self.tensors, reduce), effects=False)
            return [*(_by_iteration(t, found[t]) for t in self.tensors), *ends[: len(self.results)]]

        self.program = jit_as_written(summaries)


def _by_iteration(tensor: Tensor, stacked: Value) -> Value:
    """A reversed `scan` stacks by row, and its iteration 0 has the last one."""
    for axis, outer in enumerate(filter(repeats, tensor.node.enclosing())):
        if counts_backwards(outer):
            stacked = stacked[(slice(None),) * axis + (slice(None, None, -1),)]
    return stacked


def _outermost(tensor: Tensor) -> tuple[Tensor, ...]:
    """The tensor itself, or else the outputs of the outermost node around it."""
    around = tensor.node.enclosing()
    return around[0].outputs if around else (tensor,)


def _obstacle(tensor: Tensor, missing: Container[Tensor]) -> str | None:
    for outer in reversed(tensor.node.enclosing()):
        if isinstance(outer.inner, Branch) or (isinstance(outer.inner, Loop) and outer.inner.test):
            return f"it is inside {outer.name}, so it has no fixed number of values a step"
    if not _outermost(tensor) or tensor.is_ref:
        return "it is a ref, or in a loop that only writes to refs"
    if tensor in missing:
        return "it depends on a callback, which is never run twice"
    return None
