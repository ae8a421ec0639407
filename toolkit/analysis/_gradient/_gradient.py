"""The gradient with respect to any tensor.

It is the cotangent that the run computed, where the graph links one. Otherwise the code from the
tensor to the nearest such cotangents is differentiated afresh. Differentiating removes custom
rules from a program, so whenever one may have been lost on that stretch, the answer is a refusal.
"""

from __future__ import annotations

import collections
from collections.abc import Container, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...errors import UnavailableError, UsageError
from ...graph import (
    IDENTITY,
    Body,
    Graph,
    Loop,
    Node,
    Tensor,
    ancestors,
    is_float,
    operands_of,
    walk,
)
from ...replay import Choice, Replay, enclosing, loops_around, repeats, runs, value_at
from ._again import RegionVjp, Region, RuleError, check_rules, lifted, region_of
from ._lost_rules import silenced


def losses_of(graph: Graph) -> list[Tensor]:
    """What the step differentiated, in order."""
    return list(dict.fromkeys(t.loss for node in walk(graph.body) for t in node.outputs if t.loss))


def loss_for(graph: Graph, tensor: Tensor | None) -> Tensor:
    """What the step differentiated or, if nothing, its scalar result."""
    # A loss with a gradient penalty differentiates something itself, and either could be meant.
    outer = [t for t in graph.outputs if len(graph.outputs) == 1 and is_float(t) and not t.shape]
    outer = [t for t in outer if not _is_first_order(graph, t) and t.phase == "forward"]
    if tensor and tensor.loss and not outer:
        return tensor.loss
    if not (candidates := [*dict.fromkeys([*losses_of(graph), *outer])]):
        scalars = (t for t in dict.fromkeys(graph.outputs) if is_float(t) and not t.shape)
        candidates = [t for t in scalars if _is_first_order(graph, t)]
    if tensor and len(candidates) > 1:
        start = lifted(tensor, graph.body)
        candidates = [t for t in candidates if start in _before(graph, t)] or candidates
    if len(candidates) == 1:
        return candidates[0]
    how = "Say what to differentiate, with `of='loss'` or `grad --of loss`."
    if not candidates:
        raise UsageError(
            f"This run has no loss that it differentiated, and no scalar result. {how}"
        )
    names = ", ".join(t.name for t in candidates[:5]) + ", …" * (len(candidates) > 5)
    raise UsageError(f"This could be the gradient of any of {names}. {how}")


def _before(graph: Graph, tensor: Tensor) -> list[Node]:
    return ancestors(
        graph.body.nodes, [tensor] if not tensor.node.parent else lifted(tensor, graph.body).outputs
    )


def _is_first_order(graph: Graph, tensor: Tensor) -> bool:
    return all(node.phase != "backward" for node in _before(graph, tensor))


def original(tensor: Tensor) -> Tensor:
    """The forward tensor, for one that `checkpoint` computed a second time."""
    first = None if tensor.node.stored else tensor.node.repeats
    return first.outputs[tensor.slot] if first and tensor.slot < len(first.outputs) else tensor


def gradients(
    graph: Graph, replay: Replay, tensors: Sequence[Tensor], loss: Tensor, choice: Choice
) -> list[Any]:
    """The gradient of `loss`, summed, for each tensor. Each loop not in `choice` adds an axis."""
    for tensor in (*tensors, loss):
        if not is_float(tensor):
            raise UsageError(f"{tensor.name} is {tensor.type}. Only floating point has gradients.")
    with replay.replaying():
        unlinked = [tensor for tensor in tensors if tensor.loss is not loss]
        _check_host(graph, unlinked, loss)
        try:
            found = dict(zip(unlinked, _afresh(graph, replay, unlinked, loss, choice)))
        except RuleError as error:
            raise RuleError(
                f"The gradient of {loss.name} with respect to {unlinked[0].name} is unavailable. "
                f"The run did not compute it, and it cannot be worked out afresh, as {error}. "
                "Debug the loss function itself, without `grad`, to keep every rule."
            ) from None
        return [found[t] if t in found else _recorded(replay, t, choice) for t in tensors]


def _check_host(graph: Graph, tensors: Sequence[Tensor], loss: Tensor) -> None:
    """Raise if the loss may depend on these tensors through what Python or NumPy computed."""
    order = {node: i for i, node in enumerate(graph.body.nodes)}
    end, holders = (
        order[lifted(loss, graph.body)],
        {lifted(t, graph.body) for t in tensors if t.node.parent},
    )
    varying = set(tensors)
    for node in graph.body.nodes[: end + 1]:
        for tensor in filter(is_float, () if node.op == "stop_gradient" else node.outputs):
            if tensor in varying or node in holders or not varying.isdisjoint(operands_of(tensor)):
                varying.add(tensor)
                if (
                    tensor is not loss
                    and tensor.traced_until
                    and order[tensor.traced_until.node] < end
                ):
                    raise UnavailableError(
                        f"The gradient of {loss.name} with respect to {tensors[0].name} is "
                        f"unavailable. Python or NumPy had the value of {tensor.name}, and then "
                        "gave JAX numbers that may be computed from it. Pass JAX arrays, as from "
                        "`jnp.asarray`, and compute with `jax.numpy` alone."
                    )


def _recorded(replay: Replay, tensor: Tensor, choice: Choice) -> Any:
    cotangent = tensor.cotangent
    assert cotangent
    if tensor is tensor.loss:
        return jnp.ones_like(value_at(replay, tensor, choice))
    forward, backward = (filter(repeats, enclosing(t.node)) for t in (tensor, cotangent))
    same = {later: choice[node] for node, later in zip(forward, backward) if node in choice}
    return value_at(replay, cotangent, same)


def _afresh(
    graph: Graph, replay: Replay, tensors: Sequence[Tensor], loss: Tensor, choice: Choice
) -> list[Any]:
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
            return _within(graph, replay, body, tensors, loss, choice)
        except RuleError as error:
            errors.append(error)
    readers = [node for node in graph.readers.get(tensors[0], ()) if node in _before(graph, loss)]
    if len(tensors) == len(readers) == 1 and isinstance(loop := readers[0].inner, Loop):
        # All the trips of a loop share a constant, so its gradient is the sum of theirs.
        _, consts, *rest = loop.split(readers[0].inputs)
        uses = [p.outputs[0] for p, t in zip(loop.body.parameters, consts) if t is tensors[0]]
        if uses and tensors[0] not in (*rest[0], *rest[1]):
            axis = sum(repeats(n) and n not in choice for n in enclosing(readers[0]))
            return [jnp.stack(_afresh(graph, replay, uses, loss, choice)).sum((0, axis + 1))]
    raise errors[0]


def _shared_bodies(graph: Graph, tensors: Sequence[Tensor]) -> list[Body]:
    """The bodies that hold all of these tensors, outermost first."""
    found = [graph.body]
    paths = [[*enclosing(tensor.node), tensor.node] for tensor in tensors]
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
) -> list[Any]:
    linked = loss.loss is loss
    region = region_of(body, tensors, loss)
    check_rules(region)
    if not linked and (copy := _captured(graph, region)):
        raise RuleError(f"a jitted function captured it, or a tensor made from it, as {copy.name}")
    # The method is tried on what the run differentiated, which need not be what is asked for.
    # A second derivative passes through a rule's forward code, so it says nothing of the rule.
    losses = [loss] if linked else [t for t in losses_of(graph) if _is_first_order(graph, t)]
    trials = ((_witness(region, known), known) for known in losses if region.ends)
    witnesses = [(witness, known) for witness, known in trials if witness]
    checked = {tensor for witness, _ in witnesses for tensor in witness.tensors}
    if rule := _stray_rule(graph, region, checked):
        raise RuleError(f"the custom rule behind {rule.name} may lie on the way")
    if term := silenced(graph, region, [loss, *losses], checked):
        raise RuleError(f"a custom rule may have stopped the gradient of {term.name}")
    if _is_first_order(graph, loss) and (twice := _differentiated_twice(graph, region)):
        raise RuleError(f"a second derivative hides whether a custom rule acted on {twice.name}")
    pullback = RegionVjp(region)
    checks = [RegionVjp(witness) for witness, _ in witnesses]
    anchor = body.nodes[0].outputs[0] if body.nodes[0].outputs else tensors[0]
    outer = [node for node in enclosing(anchor.node) if repeats(node) and node not in choice]
    each = []
    for tensor in tensors:
        if enclosing(tensor.node):
            value_at(replay, tensor, choice)  # It raises for a branch or iteration that never ran.
    for made, inner in runs(replay, anchor, choice):
        for check, (witness, known) in zip(checks, witnesses):
            for tensor, fresh in zip(
                witness.targets, check(inner, _ends(replay, witness, known, made))
            ):
                if _differs(fresh, _recorded(replay, tensor, made)):
                    raise RuleError(
                        f"doing so gives another gradient for {tensor.name} than the run computed, "
                        "so a custom rule must lie on the way"
                    )
        each.append(pullback(inner, _ends(replay, region, loss, made)))
    found = []
    for tensor, values in zip(tensors, zip(*each)):
        loops = loops_around(tensor.node)[len(loops_around(anchor.node)) :]
        index = tuple(choice.get(loop, slice(None)) for loop in loops)
        stacked = jnp.stack([value[index] for value in values])
        lead = value_at(replay, tensor, choice).shape[: len(outer)] if outer else ()
        found.append(stacked.reshape(*lead, *stacked.shape[1:]))
    return found


def _ends(replay: Replay, region: Region, loss: Tensor, choice: Choice) -> list[Any]:
    return [1.0 if end is loss else _recorded(replay, end, choice) for end in region.ends]


def _differs(fresh: Any, recorded: Any) -> bool:
    """Whether two gradients part by more than rounding, however small they are."""
    fresh, recorded = np.asarray(fresh), np.asarray(recorded)
    both = np.isfinite(fresh) & np.isfinite(recorded)
    a, b = (np.asarray(x[both], np.complex128) for x in (fresh, recorded))
    margin = 4 * float(jnp.finfo(recorded.dtype).eps) ** 0.5 * np.abs(b).max(initial=0)
    return bool((np.abs(a - b) > margin + 1e-12).any())


def _witness(region: Region, loss: Tensor) -> Region | None:
    """The same code, from the tensors in it and the nearest before it that have cotangents."""
    holder = region.body.nodes[0].parent
    nodes = *region.nodes, *(lifted(target, region.body) for target in region.targets)
    starts = dict.fromkeys(t for node in nodes for t in node.inputs if t not in region.ends)
    seen = set(pending := list(filter(is_float, starts)))
    found = []
    while pending:
        tensor = pending.pop()
        if tensor.loss is loss and tensor.node.parent is holder:
            found += [] if tensor.cotangent and _is_stray(tensor.cotangent.node) else [tensor]
        elif tensor.node.op != "stop_gradient":
            fresh = [t for t in operands_of(tensor) if is_float(t) and t not in seen]
            seen.update(fresh)
            pending += fresh
    try:
        witness = region_of(region.body, found, loss, through={*found, *region.tensors})
        check_rules(witness)
    except RuleError:
        return None
    return witness if found else None


def _stray_rule(graph: Graph, region: Region, checked: Container[Tensor]) -> Node | None:
    """A custom rule with no forward code, such as one that clips, where no check would see it."""
    nodes = list(walk(graph.body)) if region.ends else []
    if not (strays := dict.fromkeys(filter(_is_stray, nodes))):
        return None
    owners = collections.defaultdict(list)
    for tensor in (tensor for node in nodes for tensor in node.outputs):
        owners[tensor.cotangent].append(tensor)
    holders = (node for node in region.nodes if not any(t in checked for t in node.inputs))
    inside = (part for node in holders for body in node.bodies for part in walk(body))
    exposed = {tensor for tensor in region.tensors if tensor not in checked}
    exposed.update(tensor for node in inside for tensor in node.outputs)
    shapes = {tensor.shape for tensor in exposed}
    for node in strays:
        for gradient in node.outputs:
            if any(reader in strays for reader in graph.readers.get(gradient, ())):
                continue
            # The rule acts on the tensor whose cotangent it made, or on a sum that holds that one.
            acted = list(owners[gradient])
            for tensor in acted:
                sums = (
                    n for n in graph.readers.get(tensor, ()) if n.op in ("add", "sub", IDENTITY)
                )
                acted += [t for n in sums for t in n.outputs if t not in acted]
            if not exposed.isdisjoint(acted) if acted else gradient.shape in shapes:
                return node
    return None


def _differentiated_twice(graph: Graph, region: Region) -> Node | None:
    """A node of the region whose derivative code is itself part of a loss."""
    derived = {node.differentiates for loss in losses_of(graph) for node in _before(graph, loss)}
    return next((node for node in region.nodes if node in derived), None)


def _captured(graph: Graph, region: Region) -> Node | None:
    """A constant in a body that is really one of the region's tensors."""
    nodes = {tensor.node for tensor in region.tensors}
    return next((node for node in walk(graph.body) if node.stored and node.repeats in nodes), None)


def _is_stray(node: Node) -> bool:
    owner = node.parent and node.parent.differentiates
    return node.from_rule and node.phase == "backward" and node.differentiates in (None, owner)
