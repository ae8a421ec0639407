"""One compiled program that computes chosen tensors of a step again, without its effects."""

from __future__ import annotations

from collections.abc import Container, Iterable

from .._compat import Value
from ..graph import Body, Branch, Loop, PureBody, Tap, Tensor, evaluate, missing_tensors
from ._launch import jit_as_written


class Fetcher:
    """`program` gives the values of `tensors`, from the body's arguments at `positions`.

    A tensor inside a `scan` or a `shard_map` comes stacked, over the iterations or the shards.
    """

    def __init__(self, body: Body, tensors: Iterable[Tensor]) -> None:
        whole = PureBody.of(body)
        missing = missing_tensors(whole)
        reasons = {tensor: _obstacle(tensor, missing) for tensor in tensors}
        self.refused = {tensor: reason for tensor, reason in reasons.items() if reason}
        self.tensors = [tensor for tensor, reason in reasons.items() if not reason]
        part = whole.pruned([root for tensor in self.tensors for root in _outermost(tensor)])
        self.positions = [whole.parameters[tensor] for tensor in part.parameters]

        def summaries(*args: Value) -> list[Value]:
            values = [x[...] if tensor.is_ref else x for tensor, x in zip(part.parameters, args)]
            _, found = evaluate(part, values, tap=Tap(self.tensors), effects=False)
            return [found[tensor] for tensor in self.tensors]

        self.program = jit_as_written(summaries)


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
