"""Numbers that their dtype cannot hold."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...._compat import Value
from ....graph import Node, Tensor
from ....replay import Choice
from .._flow import COMPARISONS, SAME, Flow, carried_to, is_integer, is_real, is_users, visible
from .._probes import Probe
from .._subject import Subject
from .._table import Breach, Results, rule

# What each operation on integers should give, from its node and its operands as floats.
_EXACT: dict[str, Callable[..., Value]] = {
    "add": lambda xp, node, a, b: a + b,
    "sub": lambda xp, node, a, b: a - b,
    "mul": lambda xp, node, a, b: a * b,
    "square": lambda xp, node, a: a * a,
    "integer_pow": lambda xp, node, a: a ** node.params["y"],
    "reduce_sum": lambda xp, node, a: a.sum(tuple(node.params["axes"])),
    "reduce_prod": lambda xp, node, a: a.prod(tuple(node.params["axes"])),
    "cumsum": lambda xp, node, a: _running(xp, xp.cumsum, node, a),
    "cumprod": lambda xp, node, a: _running(xp, xp.cumprod, node, a),
    "dot_general": lambda xp, node, a, b: xp.asarray(
        lax.dot_general(a, b, node.params["dimension_numbers"])
    ),
}
_ON_BITS = {"and", "or", "xor", "rem", "bitcast_convert_type"}
_ON_BITS |= {"shift_left", "shift_right_logical", "shift_right_arithmetic"}
_ON_BITS |= {"random_bits", "random_fold_in", "random_seed", "random_wrap"}


def _running(xp: ModuleType, accumulate: Callable[..., Value], node: Node, x: Value) -> Value:
    axis = node.params["axis"]
    if node.params["reverse"]:
        return xp.flip(accumulate(xp.flip(x, axis), axis), axis)
    return accumulate(x, axis)


def _exact(node: Node, xp: ModuleType, *operands: Value) -> Value:
    wide = np.float64 if xp is np else np.float32
    return _EXACT[node.op](xp, node, *(x.astype(wide) for x in operands))


def _wrapped_round(node: Node, xp: ModuleType, *values: Value) -> Value:
    *operands, result = values
    half = 2.0 ** (8 * result.dtype.itemsize - 1)  # It is off by twice this, or by rounding.
    return xp.abs(_exact(node, xp, *operands) - result.astype(np.float32)) > half


def _is_hashing(flow: Flow, node: Node) -> bool:
    """Whether arithmetic is meant to wrap round: it is among operations on bits, or a remainder."""
    steps = SAME | {"add", "sub", "mul", "reduce_sum", "dot_general"}

    def is_step(tensor: Tensor) -> bool:
        return is_integer(tensor) and bool(
            tensor.node.op in steps or tensor.node.inner or carried_to(tensor)
        )

    before = flow.upstream(node.inputs, is_step)
    after = flow.downstream(node.outputs, is_step)
    if any(t.node.op in _ON_BITS - {"rem"} and is_integer(t) for t in before):
        return True
    if any(reader.op in _ON_BITS for t in after for reader in flow.readers(t)):
        return True
    for product in (t.node for t in (*node.outputs, *before) if t.node.op == "mul"):
        result = product.outputs[0]
        if result.dtype.kind == "u" and result.dtype.itemsize >= 4:
            return True
        # `h = h * 31 + c`, round a loop of JAX's or of Python's.
        earlier = flow.upstream(product.inputs, is_step)
        repeats = any(t.node.op == "mul" and t.node.stack == product.stack for t in earlier)
        if repeats and any(
            (flow.number(t) or 0) % 2 == 1 and (flow.number(t) or 0) > 30 for t in product.inputs
        ):
            return True
    return False


@rule("integer-overflow")
def integer_overflow(subject: Subject) -> Results:
    """Arithmetic on integers that wraps round, other than in a hash."""
    flow = subject.flow
    nodes = [
        node
        for node in flow.forward(*_EXACT)
        if is_integer(node.outputs[0])
        and any(
            flow.is_passed_in(t, node)
            for t in node.inputs
            if flow.number(t) is None or is_users(node)
        )
    ]
    tests = [functools.partial(_wrapped_round, node) for node in nodes]
    probes = [Probe([*n.inputs, *n.outputs], test, thorough=True) for n, test in zip(nodes, tests)]
    yield probes
    for node, test, probe in zip(nodes, tests, probes):
        result = node.outputs[0]
        if not probe.sightings or _is_hashing(flow, node):
            continue
        if subject.matters(result, probe.tensors, test):
            at = probe.sightings[0]
            values = at.values(*probe.tensors)
            bad, limits = test(np, *values), np.iinfo(result.dtype)
            exact = np.broadcast_to(_exact(node, np, *values[:-1]), bad.shape)[bad][0]
            yield Breach(
                visible(node).outputs[0],
                node,
                f"An {result.dtype} overflows"
                if result.dtype.kind == "i"
                else f"A {result.dtype} wraps round",
                f"`{node.op}` should give {exact:,.0f}, but {result.dtype} holds {limits.min:,} to "
                f"{limits.max:,}, so it gives {values[-1][bad][0]:,}.{_share(bad)}",
                "Cast to a wider or a signed dtype before the operation, or to a float.",
                certain=True,
                choice=at.choice,
            )


def _share(bad: np.ndarray) -> str:
    return f" That happens to {bad.sum():,} of {bad.size:,} elements." * (bad.size > 1)


def _does_not_fit(dtype: np.dtype, xp: ModuleType, x: Value) -> Value:
    limits, wide = np.iinfo(dtype), x.astype(np.float32)
    return ~((wide >= float(limits.min) - 0.999) & (wide <= float(limits.max) + 0.999))


def _is_rounded(xp: ModuleType, x: Value, rounded: Value) -> Value:
    """Which elements moved by half a unit or more, and are not simply too large."""
    if jnp.issubdtype(x.dtype, np.integer):
        error = rounded.astype(x.dtype) != x
    else:
        error = xp.abs(rounded.astype(x.dtype) - x) >= 0.5
    return error & xp.isfinite(rounded.astype(np.float32))


def _needs_every_digit(flow: Flow, tensor: Tensor) -> Node | None:
    """An operation that needs a number's last digits: an angle, a difference, an index."""
    linear = SAME | {"mul", "div", "add", "neg", "concatenate", "slice", "gather"}

    def is_scaled(t: Tensor) -> bool:
        contracts = t.node.op == "dot_general" and t.node.params["dimension_numbers"][0][0]
        return is_real(t) and (
            t.node.op in linear or (t.node.op == "dot_general" and not contracts)
        )

    scaled = flow.downstream([tensor], is_scaled)
    same = flow.downstream([tensor], lambda t: is_real(t) and t.node.op in SAME | {"slice"})
    for node in (reader for t in scaled for reader in flow.readers(t) if reader.outputs):
        operands = (flow.behind(t, SAME | {"slice"}) for t in node.inputs)
        casts = all(not is_real(t) or t is flow.behind(tensor) for t in operands)
        reads_it = any(t in same for t in flow.inputs(node))
        between = node.op in COMPARISONS | {"sub"} and reads_it and casts
        back = node.op == "convert_element_type" and is_integer(node.outputs[0]) and reads_it
        if (node.op in ("sin", "cos") or between or back) and node.outputs[0] in flow.live:
            return node
    return None


@rule("lossy-cast")
def lossy_cast(subject: Subject) -> Results:
    """A cast that loses what matters, such as positions in bfloat16 or NaN in an integer."""
    flow = subject.flow
    to_integers: dict[Node, Probe] = {}
    to_floats: dict[Node, tuple[Probe, Node]] = {}
    for node in flow.forward("convert_element_type"):
        (x,), (result,) = node.inputs, node.outputs
        if not (is_real(x) or is_integer(x)) or not flow.is_passed_in(x, node):
            continue
        if is_integer(result) and (is_real(x) or result.dtype.itemsize < x.dtype.itemsize):
            test = functools.partial(_does_not_fit, result.dtype)
            to_integers[node] = Probe([x], test, thorough=True)
        elif (
            is_real(result)
            and _digits(result) < _digits(x)
            and (use := _needs_every_digit(flow, result))
        ):
            to_floats[node] = Probe([x, result], _is_rounded, thorough=True), use
    yield [*to_integers.values(), *(probe for probe, _ in to_floats.values())]
    for node, probe in to_integers.items():
        (x,), (result,) = node.inputs, node.outputs
        if not probe.sightings or (is_integer(x) and _is_hashing(flow, node)):
            continue
        assert probe.test
        if subject.matters(result, [x], probe.test):
            at = probe.sightings[0]
            before, after = at.values(x, result)
            bad = probe.test(np, before)
            yield Breach(
                visible(node).outputs[0],
                node,
                f"A cast to {result.dtype} changes values",
                f"{result.dtype} cannot hold {before[bad][0]}, which becomes "
                f"{after[bad][0]}.{_share(bad)}",
                "Use a dtype that holds the values, or mask or clip them before the cast.",
                certain=True,
                choice=at.choice,
            )
    for node, (probe, use) in to_floats.items():
        (x,), (result,) = node.inputs, node.outputs
        if probe.sightings and not (is_integer(x) and _is_hashing(flow, node)):
            at = probe.sightings[0]
            before, after = at.values(x, result)
            bad = _is_rounded(np, before, after)
            example = f"{before[bad][0]} becomes {float(after[bad][0]):.0f}.{_share(bad)}"
            yield _too_few_digits(node, use, example, at.choice)
    yield from _narrowed_arguments(subject)
    for node in flow.forward("iota"):
        result = node.outputs[0]
        if is_real(result) and is_users(node):
            count, exact = result.shape[node.params["dimension"]], 2 ** _digits(result)
            if count > exact + 1 and (use := _needs_every_digit(flow, result)):
                yield _too_few_digits(node, use, f"These count up to {count - 1:,}.", {})


def _narrowed_arguments(subject: Subject) -> Iterator[Breach]:
    """JAX makes 32-bit integers of NumPy's 64-bit ones, before any operation sees them."""
    flow = subject.flow
    for tensor, given in zip(flow.graph.inputs, subject.called.arguments if subject.called else ()):
        is_wide = isinstance(given, np.ndarray) and given.dtype.kind in "iu" and given.itemsize == 8
        if (
            is_wide
            and tensor in flow.live
            and (tensor.shape, tensor.dtype.kind) == (given.shape, given.dtype.kind)
        ):
            narrow = given.astype(tensor.dtype)
            if (bad := narrow != given).any():
                yield Breach(
                    tensor,
                    next(iter(flow.readers(tensor)), None),
                    f"An argument does not fit {tensor.dtype}",
                    f"`{flow.name(tensor)}` is given as {given.dtype}, which JAX makes "
                    f"{tensor.dtype}: {given[bad][0]:,} becomes {narrow[bad][0]:,}.{_share(bad)}",
                    "Renumber the values, subtract an offset, or switch on `jax_enable_x64`.",
                    certain=True,
                )


def _digits(tensor: Tensor) -> int:
    """How many binary digits a dtype holds."""
    return jnp.finfo(tensor.dtype).nmant + 1 if is_real(tensor) else jnp.iinfo(tensor.dtype).bits


def _too_few_digits(node: Node, use: Node, example: str, choice: Choice) -> Breach:
    result = node.outputs[0]
    return Breach(
        visible(node).outputs[0],
        node,
        f"{result.dtype} has too few digits for these numbers",
        f"{result.dtype} holds every whole number only up to {2 ** _digits(result):,}. {example} "
        f"Neighbours become equal, and `{use.op}` depends on the digits that are lost.",
        "Keep positions, times and indices as integers or in a wider float. Take differences and "
        "angles first, and cast the result.",
        certain=True,
        choice=choice,
        related=[("Used at", use)],
    )


def _vanishes(xp: ModuleType, *values: Value) -> Value:
    *operands, result = values
    nonzero = functools.reduce(operator.and_, ((x != 0) & xp.isfinite(x) for x in operands))
    return (result == 0).all() & (2 * xp.broadcast_to(nonzero, result.shape).sum() > result.size)


@rule("underflow")
def underflow(subject: Subject) -> Results:
    """A float16 result, or gradient, that is all zeros because its numbers are too small."""
    flow = subject.flow
    probes = {
        node: Probe([*node.inputs, *node.outputs], _vanishes)
        for node in flow.every("mul", "div", "square", "integer_pow", "convert_element_type")
        if node.outputs[0].dtype == np.float16 and node.outputs[0] in flow.live
        if any(flow.number(t) is None for t in node.inputs) or node.phase == "backward"
    }
    yield list(probes.values())
    for node, probe in probes.items():
        if probe.sightings and subject.matters(node.outputs[0], probe.tensors, _vanishes):
            at, kind = probe.sightings[0], "gradient" if node.phase == "backward" else "result"
            sizes = (f"{np.abs(x.astype(float)).max():.3g}" for x in at.values(*node.inputs))
            yield Breach(
                visible(node).outputs[0],
                node,
                f"A {kind} underflows in float16",
                f"This `{node.op}` of numbers up to {' and '.join(sizes)} gives only zeros, since "
                "float16 holds nothing below 6e-08.",
                "Compute this in float32 or bfloat16. For gradients, scale the loss up.",
                choice=at.choice,
            )
