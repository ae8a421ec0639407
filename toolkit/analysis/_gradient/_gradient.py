"""The gradient with respect to any tensor.

It is the cotangent that the run computed, where the graph links one. Otherwise the code from the
tensor to the nearest such cotangents is differentiated again. Differentiating removes custom rules
from a program, so whenever one may have been lost on that stretch, the answer is a refusal.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ..._compat import Value
from ..._values import IndexPart, close, rounding_margin, to_numpy
from ...errors import UnavailableError, UsageError
from ...graph import INPUT, Body, Graph, Loop, Node, Tensor, is_float, operands_of
from ...replay import Choice, Replay, loops_around, repeats, runs, value_at
from ._again import Region, RuleError, lifted, region_of, vjp_of
from ._losses import needed_for
from ._lost_rules import check_region

# Which elements of the loss are summed, or None for all. The run's own cotangents are of them all.
Seed = np.ndarray | None


def original(tensor: Tensor) -> Tensor:
    """The forward tensor, for one that `checkpoint` computed a second time."""
    first = None if tensor.node.stored else tensor.node.repeats
    return first.outputs[tensor.slot] if first and tensor.slot < len(first.outputs) else tensor


def gradients(
    graph: Graph,
    replay: Replay,
    tensors: Sequence[Tensor],
    loss: Tensor,
    choice: Choice,
    part: tuple[IndexPart, ...] = (),
) -> list[Value]:
    """The gradient of `loss[part]`, summed, for each tensor.

    Each loop that is not in `choice` adds an axis.
    """
    for tensor in (*tensors, loss):
        if not is_float(tensor):
            raise UsageError(f"{tensor.name} is {tensor.type}. Only floating point has gradients.")
    with replay.replaying():
        seed = _seed(loss, part)
        unlinked = [tensor for tensor in tensors if tensor.loss is not loss or seed is not None]
        _check_gaps(graph, unlinked, loss)
        try:
            again = _differentiate_again(graph, replay, unlinked, loss, choice, seed)
        except RuleError as error:
            raise RuleError(
                f"The gradient of {loss.name} with respect to {unlinked[0].name} is unavailable. "
                f"The run did not compute it, and it cannot be worked out now, as {error}. "
                "Debug the loss function itself, without `grad`, to keep every rule."
            ) from None
        found = dict(zip(unlinked, again))
        return [found[t] if t in found else _recorded(replay, t, choice) for t in tensors]


def _seed(loss: Tensor, part: tuple[IndexPart, ...]) -> Seed:
    if not part:
        return None
    picked = np.zeros(loss.shape, bool)
    picked[part] = True
    return None if picked.all() else picked


def _check_gaps(graph: Graph, tensors: Sequence[Tensor], loss: Tensor) -> None:
    """Raise if the loss may depend on these tensors through what was not recorded."""
    if shared := next((t for t in tensors if t.node.op == INPUT and t.node.doubt), None):
        raise UnavailableError(
            f"The gradient of {loss.name} with respect to {shared.name} is unavailable, since "
            f"{shared.node.doubt}. Its uses as this argument cannot be told from the others. Give "
            "each its own array, as `jax.tree.map(jnp.copy, tree)` does."
        )
    order = {node: i for i, node in enumerate(graph.body.nodes)}
    end = order[lifted(loss, graph.body)]
    holders = {lifted(tensor, graph.body) for tensor in tensors if tensor.node.parent}
    varying = set(tensors)
    for node in graph.body.nodes[: end + 1]:
        for tensor in filter(is_float, () if node.op == "stop_gradient" else node.outputs):
            if tensor in varying or node in holders or not varying.isdisjoint(operands_of(tensor)):
                varying.add(tensor)
                until = tensor.traced_until
                if tensor is not loss and until and order[until.node] < end:
                    raise UnavailableError(
                        f"The gradient of {loss.name} with respect to {tensors[0].name} is "
                        "unavailable. JAX was given numbers that may be computed from the value of "
                        f"{tensor.name} off the record: Python or NumPy had it, or it may have "
                        "gone through a ref, `materialize`, `pmap`, another thread or a function "
                        "compiled ahead of time. Pass JAX arrays, as from `jnp.asarray`, and "
                        "compute with `jax.numpy` alone."
                    )


def _recorded(replay: Replay, tensor: Tensor, choice: Choice) -> Value:
    """The cotangent that the run computed, in the backward loop's matching iteration."""
    cotangent = tensor.cotangent
    assert cotangent
    if tensor is tensor.loss:
        return jnp.ones_like(value_at(replay, tensor, choice))
    forward, backward = (filter(repeats, t.node.enclosing()) for t in (tensor, cotangent))
    same = {later: choice[node] for node, later in zip(forward, backward) if node in choice}
    return value_at(replay, cotangent, same)


def _differentiate_again(
    graph: Graph,
    replay: Replay,
    tensors: Sequence[Tensor],
    loss: Tensor,
    choice: Choice,
    seed: Seed,
) -> list[Value]:
    """Work in the loss's body or, where a rule is in the way, in a smaller one."""
    if not tensors:
        return []
    bodies = _shared_bodies(graph, tensors)
    home = _shared_bodies(graph, [loss])[-1]
    if home not in bodies:
        assert loss.node.parent
        raise RuleError(f"{loss.name} is inside {loss.node.parent.name}, and it is not")
    errors = []
    for body in bodies[bodies.index(home) :]:
        try:
            return _within(graph, replay, body, tensors, loss, choice, seed)
        except RuleError as error:
            errors.append(error)
    needed = set(needed_for(graph, loss))
    readers = [node for node in graph.readers.get(tensors[0], ()) if node in needed]
    if len(tensors) == len(readers) == 1 and isinstance(loop := readers[0].inner, Loop):
        # All the iterations of a loop share a constant, so its gradient is the sum of theirs.
        _, consts, carry, scanned = loop.split(readers[0].inputs)
        uses = [p.outputs[0] for p, t in zip(loop.body.parameters, consts) if t is tensors[0]]
        if uses and tensors[0] not in (*carry, *scanned):
            axis = sum(repeats(n) and n not in choice for n in readers[0].enclosing())
            each = _differentiate_again(graph, replay, uses, loss, choice, seed)
            return [_stack(each).sum((0, axis + 1))]
    raise errors[0]


def _shared_bodies(graph: Graph, tensors: Sequence[Tensor]) -> list[Body]:
    """The bodies that hold all of these tensors, outermost first."""
    found = [graph.body]
    paths = [[*tensor.node.enclosing(), tensor.node] for tensor in tensors]
    for depth, holder in enumerate(paths[0][:-1]):
        if any(len(path) <= depth + 1 or path[depth] is not holder for path in paths):
            break
        children = {path[depth + 1] for path in paths}
        if not (body := next((b for b in holder.bodies if children <= set(b.nodes)), None)):
            break
        found.append(body)
    return found


def _within(
    graph: Graph,
    replay: Replay,
    body: Body,
    tensors: Sequence[Tensor],
    loss: Tensor,
    choice: Choice,
    seed: Seed,
) -> list[Value]:
    """Differentiate a region of `body`, once for each run of that body that `choice` allows."""
    through = () if seed is None else {t for node in body.nodes for t in node.outputs}
    region = region_of(body, tensors, loss, through)
    witnesses = check_region(graph, region, loss)
    pullback = vjp_of(region, replay)
    checks = [vjp_of(witness, replay) for witness, _ in witnesses]
    anchor = body.nodes[0].outputs[0] if body.nodes[0].outputs else tensors[0]
    outer = [node for node in anchor.node.enclosing() if repeats(node) and node not in choice]
    recorded, each = _RecordedRuns(replay, choice, outer), []
    for tensor in tensors:
        if tensor.node.enclosing():
            value_at(replay, tensor, choice)  # It raises for a branch or iteration that never ran.
    for numbers, inner in runs(replay, anchor, choice):
        for check, (witness, known) in zip(checks, witnesses):
            again = check(inner, recorded.ends(witness, known, numbers))
            for tensor, gradient in zip(witness.targets, again):
                if _differs(gradient, recorded.at(tensor, numbers)):
                    raise RuleError(
                        f"doing so gives another gradient for {tensor.name} than the run computed, "
                        "so a custom rule must lie on the way"
                    )
        ends = recorded.ends(region, loss, numbers) if seed is None else [seed] * len(region.ends)
        each.append(pullback(inner, ends))
    found = []
    for tensor, values in zip(tensors, zip(*each)):
        loops = loops_around(tensor.node)[len(loops_around(anchor.node)) :]
        index = tuple(choice.get(loop, slice(None)) for loop in loops)
        stacked = _stack(values)[(slice(None), *index)]
        lead = value_at(replay, tensor, choice).shape[: len(outer)] if outer else ()
        found.append(stacked.reshape(*lead, *stacked.shape[1:]))
    return found


def _stack(values: Sequence[Value]) -> Value:
    """XLA takes most of a minute to compile the concatenation of a few thousand arrays."""
    if len(values) == 1:
        return values[0][None]
    return jnp.asarray(np.stack(list(map(to_numpy, values))))


class _RecordedRuns:
    """The run's own cotangents, in each iteration of the `loops` that `choice` leaves open.

    The backward loop goes the other way, so one pass over it is much quicker than a visit for each.
    """

    def __init__(self, replay: Replay, choice: Choice, loops: Sequence[Node]) -> None:
        self._replay, self._choice, self._loops = replay, choice, loops
        self._stacked: dict[Tensor, np.ndarray | None] = {}

    def at(self, tensor: Tensor, numbers: Choice) -> Value:
        if tensor not in self._stacked:
            self._stacked[tensor] = self._stack(tensor)
        if (stacked := self._stacked[tensor]) is None:
            return _recorded(self._replay, tensor, numbers)
        return stacked[tuple(numbers[loop] for loop in self._loops)]

    def _stack(self, tensor: Tensor) -> np.ndarray | None:
        if not self._loops or not all(isinstance(node.inner, Loop) for node in self._loops):
            return None
        try:
            stacked = to_numpy(_recorded(self._replay, tensor, self._choice))
        except UnavailableError:  # They may not fit, or lie in a branch that is not always taken.
            return None
        return stacked if stacked.shape[len(self._loops) :] == tensor.shape else None

    def ends(self, region: Region, loss: Tensor, numbers: Choice) -> list[Value]:
        """The cotangents to start from, one for each end of the region."""
        return [1.0 if end is loss else self.at(end, numbers) for end in region.ends]


def _differs(new: Value, recorded: Value) -> bool:
    """Whether two gradients differ by more than rounding where both are finite, however small."""
    new, recorded = np.asarray(new), np.asarray(recorded)
    both = np.isfinite(new) & np.isfinite(recorded)
    return not close(new[both], recorded[both], rounding_margin(recorded.dtype), 1e-12).all()
