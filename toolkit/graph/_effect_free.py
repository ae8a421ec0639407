"""A body as steps without effects, and what such steps cannot give.

Here a ref is a plain value. A node that may write to one has a further output, the ref's next
value, which later nodes read in its place.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ._arguments import is_ref
from ._ir import IDENTITY, Body, Branch, Loop, Missing, Node, Tensor

Loss = Missing | None

_UNKNOWN = Missing("it depends on a value that is unavailable.")
_LARGEST_LITERAL = 256  # In bytes. Larger constants are compared by identity.


@dataclasses.dataclass(eq=False)
class PureNode:
    """A node, or one slot of a `name`, since those are independent."""

    node: Node
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # The node's, and then the refs at the positions in `writes`.
    position: int
    writes: tuple[int, ...] = ()

    @functools.cached_property
    def plans(self) -> tuple[PureBody, ...]:
        return tuple(map(PureBody, self.node.bodies))

    @functools.cached_property
    def form(self) -> object:
        """The same object for steps that compute the same function of their inputs."""
        node, inner = self.node, self.node.inner
        details: Hashable
        if node.stored is not None and not inner:
            details = tuple(map(_literal, node.stored))
        elif is_callback(node):
            details = None
        elif inner and node.op != "shard_map":
            counts = (inner.consts, inner.carries, inner.length) if isinstance(inner, Loop) else ()
            platforms = node.params.get("branches_platforms")
            details = counts, getattr(inner, "reverse", None), is_error_if(node), platforms
        else:
            details = tuple(p for p in node.params.items() if not (inner and p[0] == "jaxpr"))
        avals = tuple([tensor.aval for tensor in self.outputs])
        bodies = tuple([plan.form for plan in self.plans]) if inner else ()
        return interned((node.op, node.primitive, node.context, details, avals, bodies))

    @functools.cached_property
    def has_gaps(self) -> bool:
        """Whether some value in it may be missing, even when all its inputs are known."""
        own = self.node.effectful or any(isinstance(x, Missing) for x in self.node.stored or ())
        return own or any(step.has_gaps for plan in self.plans for step in plan.steps)


class PureBody:
    """The steps of a body. Its `results` end with the last value of each ref that it was given."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.parameters = {node.outputs[0]: i for i, node in enumerate(body.parameters)}
        self.steps: list[PureNode] = []
        self.of_node: dict[Node, PureNode] = {}
        latest = {tensor: tensor for tensor in self.parameters if is_ref(tensor)}
        for node in body.nodes[len(body.parameters) :]:
            step = PureNode(node, node.inputs, node.outputs, len(self.steps))
            if node.op == IDENTITY:
                for source, tensor in zip(node.inputs, node.outputs):
                    self.steps.append(PureNode(node, (source,), (tensor,), len(self.steps)))
                continue
            if node.effectful and uses_refs(node):
                step.inputs = tuple(latest.get(tensor, tensor) for tensor in node.inputs)
                first = node.inner.test_consts if isinstance(node.inner, Loop) else 0
                refs = [i for i, t in enumerate(node.inputs) if i >= first and is_ref(t)]
                step.writes = () if node.op == "get" else tuple(refs)
                for ref in (node.inputs[i] for i in step.writes):
                    latest[ref] = Tensor(node, len(step.outputs), ref.aval)
                    step.outputs += (latest[ref],)
            self.steps.append(step)
            self.of_node[node] = step
        self.maker = {tensor: step for step in self.steps for tensor in step.outputs}
        self.results = (*body.results, *(latest[t] for t in self.parameters if t in latest))

    @functools.cached_property
    def form(self) -> object:
        return structure_key_of(self.parameters, self.steps, self.results)


def structure_key_of(
    inputs: Iterable[Tensor], steps: Sequence[PureNode], results: Iterable[Tensor]
) -> object:
    """The same object for the same steps, joined in the same way."""
    tensors = [*inputs, *(tensor for step in steps for tensor in step.outputs)]
    number = {tensor: i for i, tensor in enumerate(tensors)}.__getitem__
    joints = tuple([(step.form, *map(number, step.inputs)) for step in steps])
    return interned((len(tensors), joints, *map(number, results)))


@functools.lru_cache(maxsize=16384)
def interned(description: Hashable) -> object:
    """A stand-in that is quick to hash and compare."""
    return object()


def _literal(value: Any) -> Hashable:
    if isinstance(value, Missing) or getattr(value, "nbytes", 0) > _LARGEST_LITERAL:
        return object()
    try:
        return np.asarray(value).tobytes()
    except TypeError:  # A PRNG key.
        return object()


def uses_refs(node: Node) -> bool:
    return any(map(is_ref, (*node.inputs, *node.outputs)))


def is_callback(node: Node) -> bool:
    """Whether running this very operation again would repeat an effect."""
    return node.effectful and not node.inner and not uses_refs(node)


def is_error_if(node: Node) -> bool:
    """Whether this is the branch of `equinox.error_if`, whose first body gives the value back."""
    if not (node.effectful and isinstance(node.inner, Branch)):
        return False
    outer = node.parent
    while outer and outer.op != "branched_error_if_impl":
        outer = outer.parent
    return outer is not None


def not_rerun(node: Node) -> Missing:
    return Missing(
        f"it comes from the callback {node.name}, which is never run a second time. A callback's "
        "result is kept only when it is called outside jit and loops: debug the step that way, "
        "or pass the result in as an argument."
    )


def failure(node: Node, error: Exception) -> Missing:
    cause = str(error).strip().partition("\n")[0]
    return Missing(f"{node.name} failed: {cause}")


def missing_outputs(step: PureNode, args: Sequence[Any]) -> list[Loss]:
    """Why each output of a compiled step cannot be had. A missing input is `Missing` or None."""
    return _losses(step, list(map(_loss, args)), [])


def is_complete(step: PureNode) -> bool:
    """Whether every value in a step can be recomputed from its inputs."""
    if not step.node.inner:
        return not any(_losses(step, [None] * len(step.inputs), []))
    plans = step.plans[: 1 if is_error_if(step.node) else None]
    return not step.has_gaps or all(is_complete(inner) for plan in plans for inner in plan.steps)


def lost_test(step: PureNode, args: Sequence[Any]) -> Loss:
    """Why nobody can tell when a `while_loop` ends, or None."""
    loop = step.node.inner
    assert isinstance(loop, Loop)
    return _test_loss(step, loop, _settled(step, loop, list(map(_loss, args)), [])[0], [])


def reached_by(step: PureNode, positions: Container[int]) -> list[Node]:
    """The operations in a step that these inputs reach, and the loops and branches they steer."""
    reached: list[Node] = []
    _losses(step, [_UNKNOWN if i in positions else None for i in range(len(step.inputs))], reached)
    return reached


def _loss(value: Any) -> Loss:
    return _UNKNOWN if value is None else value if isinstance(value, Missing) else None


def _losses(step: PureNode, lost: Sequence[Loss], skipped: list[Node]) -> list[Loss]:
    """The nodes that cannot run for want of an input are added to `skipped`."""
    node, count = step.node, len(step.outputs)
    if node.stored is not None and not node.inner:
        return [x if isinstance(x, Missing) else None for x in node.stored]
    if is_callback(node):
        return [not_rerun(node)] * count
    if not (step.has_gaps or any(lost)):
        return [None] * count
    results: list[Loss] = [None] * count
    if not node.inner:
        reason = _first(lost)
    elif isinstance(loop := node.inner, Loop):
        lost, body = _settled(step, loop, lost, skipped)
        results = [*loop.split(lost)[2], *body[loop.carries :]]
        reason = _test_loss(step, loop, lost, skipped)
    elif is_error_if(node):
        return _plan_losses(step.plans[0], lost[1:], skipped)
    elif isinstance(node.inner, Branch):
        each = [_plan_losses(plan, lost[1:], skipped) for plan in step.plans]
        reason, results = lost[0], list(map(_first, zip(*each)))
    else:
        return _plan_losses(step.plans[0], lost, skipped)
    if reason:
        skipped.append(node)
    return [reason or own for own in results]


def _plan_losses(plan: PureBody, lost: Sequence[Loss], skipped: list[Node]) -> list[Loss]:
    found = dict(zip(plan.parameters, lost))
    for step in plan.steps:
        found.update(zip(step.outputs, _losses(step, [found[t] for t in step.inputs], skipped)))
    return [found[tensor] for tensor in plan.results]


def _settled(
    step: PureNode, loop: Loop, lost: Sequence[Loss], skipped: list[Node]
) -> tuple[list[Loss], list[Loss]]:
    """The losses of a loop's inputs and of its body's results, once they have spread."""
    while True:
        results = _plan_losses(step.plans[-1], lost[loop.test_consts :], skipped)
        state = [_first((lost[i], results[j])) for i, j in moving(step).items()]
        before, lost = list(lost), with_state(step, lost, state)
        if lost == before:
            return before, results


def _test_loss(step: PureNode, loop: Loop, lost: Sequence[Loss], skipped: list[Node]) -> Loss:
    test_consts, _, carry, _ = loop.split(lost)
    return _plan_losses(step.plans[0], [*test_consts, *carry], skipped)[0] if loop.test else None


def _first(lost: Iterable[Loss]) -> Loss:
    return next(filter(None, lost), None)


def moving(step: PureNode) -> dict[int, int]:
    """A loop's state, which is its carry and refs: for each such input, the output that ends it."""
    loop = step.node.inner
    assert isinstance(loop, Loop)
    first = loop.test_consts + loop.consts
    refs = {i: j for j, i in enumerate(step.writes, len(step.node.outputs)) if i < first}
    return {first + j: j for j in range(loop.carries)} | refs


def with_state(step: PureNode, args: Sequence[Any], state: Sequence[Any]) -> list[Any]:
    """A loop's inputs, were it to start from `state`. Its test may read the refs too."""
    new = dict(zip(moving(step), state))
    refs = {step.inputs[i]: new[i] for i in step.writes if i in new}
    return [new.get(i, refs.get(tensor, x)) for i, (tensor, x) in enumerate(zip(step.inputs, args))]
