"""A differentiated function has the forward code of the function itself, and nothing more."""

import collections

import jax
import jax.numpy as jnp
import pytest

import toolkit
from toolkit.errors import UnknownNameError
from toolkit.graph import walk

X = jnp.array([0.5, 1.0, 2.0])


@jax.custom_jvp
def plogp(p):
    return p * jnp.log(p)


@plogp.defjvp
def plogp_jvp(primals, tangents):
    slope = jnp.log(primals[0]) + 1.0
    return plogp(primals[0]), slope * tangents[0]


@jax.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (sine(x), jnp.cos(x)), lambda slope, g: (slope * g,))


def repeated(x):
    for _ in range(3):
        x = jnp.sqrt(x) ** 3
    return x.sum()


def scanned(x):
    def step(carry, row):
        carry = jnp.tanh(carry / x + row)
        return carry, jnp.sqrt(carry)

    return jax.lax.scan(step, x, x)[1].sum()


PROGRAMS = {
    "sqrt": lambda x: jnp.sqrt(x).sum(),
    "ends in sqrt": lambda x: jnp.sqrt(x.sum()),
    "ends in lax.sqrt": lambda x: jax.lax.sqrt(jax.lax.sin(x).sum()),
    "ends in square": lambda x: x.sum() ** 2,
    "max": lambda x: jnp.maximum(jnp.abs(x), 1.0).max(),
    "norm": jnp.linalg.norm,
    "library": lambda x: jnp.where(x > 1, jax.nn.softmax(x), jax.nn.relu(x)).std(),
    "custom": lambda x: sine(plogp(x)).sum(),
    "repeated": repeated,
    "jit": lambda x: jax.jit(repeated)(x) + jax.jit(repeated)(jnp.exp(x)),
    "scan": scanned,
    "cond": lambda x: jax.lax.cond(x[0] > 0, jnp.sqrt, jnp.sin, x).sum(),
    "checkpoint": lambda x: jax.checkpoint(lambda x: jnp.sqrt(jnp.sin(x)))(x).sum(),
    "vmap": lambda x: jax.vmap(jnp.sqrt)(x).sum(),
}
TRANSFORMS = {
    "value_and_grad": jax.value_and_grad,
    "grad": jax.grad,
    "grad of jit": lambda f: jax.value_and_grad(jax.jit(f)),
    "jacfwd": jax.jacfwd,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jax.lax.copy_p.bind(x),)),
}


def forward_ops(graph):
    ignored = "constant", "parameter", "copy", "broadcast_in_dim", "convert_element_type"
    nodes = (n for n in walk(graph.body) if n.phase == "forward" and n.op not in ignored)
    return collections.Counter(node.op for node in nodes if not node.repeats and not node.inner)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_only_the_functions_own_code_is_forward(program, transform):
    if program == "custom" and transform in ("jvp", "jacfwd"):
        fn = lambda x: plogp(x).sum()  # noqa: E731  A custom_vjp has no forward mode.
    else:
        fn = PROGRAMS[program]
    graph = toolkit.trace(TRANSFORMS[transform](fn), X)
    expected = forward_ops(toolkit.trace(lambda x: fn(x), X))
    if transform == "jacfwd":  # It also makes a basis.
        expected += forward_ops(toolkit.trace(jax.jacfwd(lambda x: 1.0), X))
    assert forward_ops(graph) == expected
    for node in walk(graph.body):
        assert node.name.startswith("gradients/") == (node.phase == "backward"), node
        assert node.differentiates is None or node.differentiates.phase == "forward"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_derivative_code_points_at_its_forward_line(wrap):
    def f(x):
        for _ in range(2):
            h = jnp.sqrt(x)
            x = h + 1
        return x.sum()

    graph = toolkit.trace(jax.grad(wrap(f)), X)
    for name in "h", "h_1":
        derived = [n for n in graph.nodes if n.differentiates is graph.node(name) and n.inputs]
        assert [node.name for node in derived] == [f"gradients/{name}/div", f"gradients/{name}/mul"]
        assert {node.line for node in derived} == {f.__code__.co_firstlineno + 2}
        assert derived[0].outputs[0] in derived[1].inputs


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_custom_rule_keeps_its_own_line(wrap):
    graph = toolkit.trace(jax.grad(wrap(lambda x: plogp(x).sum())), X)
    (log,) = (node for node in graph.nodes if node.op == "log" and node.phase == "backward")
    assert log.line == plogp.jvp.__code__.co_firstlineno + 2


def test_the_loop_of_a_custom_rule_differentiates_its_forward_loop():
    def doubled(x):
        return jax.lax.scan(lambda c, _: (c * 2, None), x, None, 3)[0] + 1

    f = jax.custom_vjp(doubled)
    f.defvjp(lambda x: (doubled(x), None), lambda _, g: (doubled(g) - 1,))
    graph = toolkit.trace(jax.grad(lambda x: f(x).sum()), X)
    assert graph.node("gradients/scan").differentiates is graph.node("scan")


def test_a_tangent_that_is_its_own_primal():
    graph = toolkit.trace(lambda x: jax.jvp(lambda v: jnp.sqrt(v), (x,), (x,)), X)
    assert [tensor.phase for tensor in graph.outputs] == ["forward", "backward"]
    assert graph.node("div").differentiates.op == "sqrt"


def test_recomputed_code_is_forward():
    def block(x):
        return jnp.exp(jnp.sin(x))

    def f(x):
        first = jax.checkpoint(block)(x)
        second = jax.checkpoint(block)(first)
        return second.sum()

    graph = toolkit.trace(jax.grad(f), X)
    assert graph.inputs_of(graph.inputs_of("second")[0]) == ["first:0"]
    again = [node for node in graph.nodes if node.repeats]
    assert {node.phase for node in again} == {"forward"}
    assert [node.repeats.name for node in again if node.op == "exp"] == ["second", "first"]
    assert {node.phase for node in graph.nodes if node.op == "cos"} == {"backward"}


def test_a_tensor_that_grad_dropped_gets_that_reason():
    def f(x):
        def step(carry, _):
            spare = jnp.cos(carry)  # noqa: F841
            return jnp.sin(carry), None

        return jax.lax.scan(step, x, None, 3)[0].sum()

    assert toolkit.trace(f, X).node("spare").op == "cos"
    with pytest.raises(UnknownNameError, match="`grad` drops unused tensors"):
        toolkit.trace(jax.grad(f), X).node("spare")
