"""Custom derivatives that disagree with their functions."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ...._values import is_inexact
from ....graph import Node, Tensor, Trait, is_float, ops_with, traits, walk
from .._extract import Extract
from .._flow import COMPARISONS, SAME, Flow, is_forward, is_users, scope, visible
from .._patterns import is_cotangent
from .._probes import Probe, Sighting
from .._subject import Subject
from .._table import Breach, Results, Skip, rule

_TOLERANCE = 0.05  # A rule may well compute in lower precision, but a mistake is rarely this small.
# A function with one of these has a rule in order to differ from its true derivative.
_STEPS = {*ops_with(Trait.FLAT), "argmax", "argmin", "top_k", "sort"}
_STEPS |= {"reduce_precision", "bitcast_convert_type", "random_bits"}
_LINEAR = Trait.MOVES | Trait.CASTS | Trait.ADDS | Trait.BILINEAR | Trait.SELECTS
_ALSO_LINEAR = "neg", "reduce_sum", "cumsum", "scatter-add"


@rule("wrong-derivative")
def wrong_derivative(subject: Subject) -> Results:
    """A `custom_vjp` or `custom_jvp` whose gradient is not that of its function."""
    flow = subject.flow
    rules = list(_rules(flow))
    probes = [Probe([cotangent]) for _, cotangent, _ in rules]
    yield probes
    ends = {flow.source(result) for result, _, _ in rules}  # Where one function meets the next.
    for (result, cotangent, code), probe in zip(rules, probes):
        function = _function(flow, result, ends)
        if any(node.inner or node.effectful for node in function.nodes):
            yield Skip(
                f"The function behind {flow.name(result)} has a loop, a branch or a callback, so "
                "its own derivative is no standard for its rule."
            )
        elif probe.sightings and not _is_surrogate(flow, function, cotangent, code):
            yield from _compare(flow, function, result, cotangent, code, probe.sightings[0])


def _rules(flow: Flow) -> Iterator[tuple[Tensor, Tensor, list[Node]]]:
    """The result of each function with a rule of the user's, its cotangent, and the rule's code."""
    transposed = [n for n in flow.position if "transpose" in n.transforms and not n.repeats]
    groups = collections.defaultdict[Node, list[Node]](list)
    ruled = (t for node in flow.position if _has_rule(node) for t in node.outputs)
    owners = {tensor.cotangent: tensor.node for tensor in ruled if tensor.cotangent}
    linked = set(owners)
    for node in (n for n in transposed if n.inputs and visible(n) is n):
        owner = node.differentiates
        if owner is None and node.op != "add_any":  # As for a `custom_vjp` outside `jit`.
            owner = next((owners[t] for t in node.inputs if t in owners), None)
            owners |= {t: owner for t in node.outputs if owner and t not in linked}
        if owner and _has_rule(owner):
            groups[owner].append(node)
    for forward, code in groups.items():
        outputs = [t for t in forward.outputs if is_float(t) and t.phase == "forward"]
        made = {t for node in code for t in node.outputs}
        read = {t for n in code if n.op != "add_any" for t in n.inputs if t not in made}
        incoming = [*read & linked] or [t for t in read if is_cotangent(t) and t.node.inputs]
        first_order = next(t for t in code[0].transforms if t != "vmap") == "transpose"
        single = len(outputs) == len(incoming) == 1 and outputs[0].shape == incoming[0].shape
        # A library's rule may differentiate the user's code, by JAX's own rules and at its lines.
        is_plain = not forward.has_custom_rule and all(n.stack == forward.stack for n in code)
        if first_order and single and not is_plain and scope(forward) is scope(code[0]):
            yield outputs[0], incoming[0], code


def _has_rule(node: Node) -> bool:
    return (
        is_forward(node)
        and is_users(node)
        and not node.is_library_call
        and (node.has_custom_rule or node.from_rule)
    )


def _function(flow: Flow, result: Tensor, ends: set[Tensor]) -> Extract:
    """JAX keeps the call only if the rule calls the function. Otherwise its code is in the open."""
    call, last = result.node, flow.source(result)
    is_closed = call in last.node.enclosing()
    operands = flow.inputs(call) if call.has_custom_rule else []
    if operands and last.node.op == "stop_gradient" and not is_closed:
        last = flow.source(last.node.inputs[0])  # Lazy mode's tape computes it ahead of the call.

    def is_inside(tensor: Tensor) -> bool:
        around = tensor.node.enclosing()
        if is_closed:
            return call in around
        own = next((n for n in around if n.parent is call.parent), tensor.node)
        depth = len(call.stack)
        same_call = len(own.stack) >= depth and own.stack[: depth - 1] == call.stack[:-1]
        is_given = tensor in operands or (tensor is not last and tensor in ends)
        return own.from_rule and same_call and not is_given

    return Extract(flow, [last], is_inside)


def _is_surrogate(flow: Flow, function: Extract, cotangent: Tensor, code: Sequence[Node]) -> bool:
    """Whether a rule differs on purpose: it goes straight through a step, or reshapes gradients."""
    for node in function.nodes:
        result, is_cast = node.outputs[0], node.op == "convert_element_type"
        quantizes = is_cast and (
            result.dtype.itemsize < 2 or not is_float(result) or node.inputs[0].dtype == bool
        )
        if node.op in _STEPS or quantizes:
            return True
    if all(
        node.op in SAME | {"max", "min", "clamp", "select_n", *COMPARISONS}
        for node in function.nodes
    ):
        return True  # The identity, a clip or a step: only its rule makes it worth having.
    linear = {flow.source(cotangent)}
    inner = (
        n
        for node in code
        for n in (*(m for b in node.bodies for m in walk(b)), node)
        if not n.inner
    )
    for node in inner:
        places = [i for i, t in enumerate(flow.inputs(node)) if t in linear]
        if places:
            keeps = traits(node) & _LINEAR or node.op in _ALSO_LINEAR
            if not (keeps or (node.op == "div" and places == [0])):
                return True  # It clips or normalises the gradient.
            linear.update(map(flow.source, node.outputs))
    return False


def _compare(
    flow: Flow,
    function: Extract,
    result: Tensor,
    cotangent: Tensor,
    code: Sequence[Node],
    at: Sighting,
) -> Iterator[Breach]:
    values = at.fetch(*function.operands)
    free = [
        i for i, t in enumerate(function.operands) if is_inexact(t.dtype) and flow.number(t) is None
    ]

    def plain(*varied: jax.Array) -> jax.Array:
        given = dict(zip(free, varied))
        return function(*(given.get(i, x) for i, x in enumerate(values)))[0]

    incoming = jax.numpy.asarray(at.fetch(cotangent)[0], result.dtype)
    true = jax.vjp(plain, *(jax.numpy.asarray(values[i]) for i in free))[1](incoming)
    expected = {function.operands[i]: np.asarray(x) for i, x in zip(free, true)}
    reached = {cotangent}
    for node in code:
        if node.op != "add_any" and not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    for made in (t for node in code for t in node.outputs if t in reached):
        if any(n in code and n.op != "add_any" for n in flow.graph.readers.get(made, ())):
            continue
        linked = [t for t in expected if t.cotangent is made]
        rivals = linked or [t for t in expected if t.shape == made.shape]
        (given,) = at.values(made)
        errors = {t: _error(given, expected[t]) for t in rivals}
        if not errors or min(errors.values()) < _TOLERANCE or not given.any():
            continue
        operand = min(errors, key=errors.__getitem__)
        worst = np.nanargmax(
            np.where(np.isfinite(expected[operand]), np.abs(given - expected[operand]), 0)
        )
        yield Breach(
            made,
            made.node,
            "A custom derivative disagrees with its function",
            f"The rule gives {given.flat[worst]:.4g} for an element of the gradient of "
            f"`{flow.name(operand)}`, where differentiating the function gives "
            f"{expected[operand].flat[worst]:.4g}. Over all elements it is off by "
            f"{errors[operand]:.0%}.",
            "Correct the rule, and test it with `jax.test_util.check_grads`.",
            choice=at.choice,
            related=[("The function is at", flow.source(result).node)],
        )


def _error(given: np.ndarray, expected: np.ndarray) -> float:
    """The relative error, or 0 where rounding, a kink or a singularity could explain it.

    Rules are often written for the very elements at which the plain derivative fails.
    """
    given, expected = (np.asarray(x, np.complex128).ravel() for x in (given, expected))
    usable = np.isfinite(given) & np.isfinite(expected) & (expected != 0)
    errors = np.abs(given - expected)[usable] / np.maximum(np.abs(given), np.abs(expected))[usable]
    whole = np.linalg.norm((given - expected)[usable]) / (np.linalg.norm(expected[usable]) or 1)
    return float(whole) if errors.size and np.mean(errors > _TOLERANCE) > 0.25 else 0.0
