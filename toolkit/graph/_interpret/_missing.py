"""Which values cannot be computed again without repeating an effect, and why.

A callback's result is missing, and so is whatever reads a missing value. Among the arguments of
these functions, either a `Missing` or None stands for one.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from ..._compat import Value
from .._ir import Branch, Loop, Missing, Node, Tensor
from ._dataflow import propagate
from ._pure import PureBody, PureNode, is_error_if

_UNKNOWN = Missing("it depends on a value that is unavailable.")


def not_rerun(node: Node) -> Missing:
    return Missing(
        f"it comes from the callback {node.name}, which is never run a second time. A callback's "
        "result is kept only when it is called outside jit and loops: debug the step that way, "
        "or pass the result in as an argument."
    )


def failure(node: Node, error: Exception) -> Missing:
    cause = str(error).strip().partition("\n")[0]
    return Missing(f"{node.name} failed: {cause}")


def missing_tensors(body: PureBody) -> set[Tensor]:
    """The tensors of a body, at any depth, that are missing even when its arguments are known."""
    reasons = propagate(body, [None] * len(body.parameters), _rule, _either)
    return {tensor for tensor, reason in reasons.items() if reason}


def missing_outputs(pure: PureNode, args: Sequence[Value]) -> list[Missing | None]:
    """For each output of a node, why it cannot be had, or None if it can."""
    reasons = _reasons(pure, args)
    return [reasons[tensor] for tensor in pure.outputs]


def missing_predicate(pure: PureNode, args: Sequence[Value]) -> Missing | None:
    """Why nobody can tell when a `while_loop` ends or which branch is taken, or else None."""
    if (predicate := _predicate(pure)) is None:
        return None
    is_loop = isinstance(pure.node.inner, Loop)
    return _reasons(pure, args).get(predicate) if is_loop else _reason(args[0])


def is_complete(pure: PureNode) -> bool:
    """Whether every value in a node can be recomputed from its inputs."""
    return not any(propagate(pure, [None] * len(pure.inputs), _rule, _either).values())


def reached_by(pure: PureNode, positions: Container[int]) -> list[Node]:
    """The operations in a node that these inputs reach, and the loops and branches they steer."""
    inputs = [_UNKNOWN if i in positions else None for i in range(len(pure.inputs))]
    reasons = propagate(pure, inputs, _rule, _either)

    def is_reached(inner: PureNode) -> bool:
        decisive = [_predicate(inner)] if inner.node.inner else inner.inputs
        return any(reasons.get(tensor) for tensor in decisive if tensor)

    return [inner.node for inner in _inside(pure) if is_reached(inner)]


def _inside(pure: PureNode) -> Iterator[PureNode]:
    for inner in (inner for body in pure.bodies for inner in body.nodes):
        yield inner
        yield from _inside(inner)


def _predicate(pure: PureNode) -> Tensor | None:
    inner = pure.node.inner
    if isinstance(inner, Branch) and not is_error_if(pure.node):
        return pure.inputs[0]
    return inner.test.results[0] if isinstance(inner, Loop) and inner.test else None


def _reasons(pure: PureNode, args: Sequence[Value]) -> dict[Tensor, Missing | None]:
    return propagate(pure, list(map(_reason, args)), _rule, _either)


def _reason(value: Value) -> Missing | None:
    return _UNKNOWN if value is None else value if isinstance(value, Missing) else None


def _rule(pure: PureNode, inputs: Sequence[Missing | None]) -> Sequence[Missing | None] | None:
    if pure.stored is not None:
        return [x if isinstance(x, Missing) else None for x in pure.stored]
    if pure.node.is_callback:
        return [not_rerun(pure.node)] * len(pure.outputs)
    reason = next(filter(None, inputs), None)
    if pure.node.inner and (reason or pure.has_gaps):
        return None
    return [reason] * len(pure.outputs)


def _either(first: Missing | None, second: Missing | None) -> Missing | None:
    return first or second
