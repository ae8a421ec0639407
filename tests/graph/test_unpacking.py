"""A variable that a call's result is unpacked into names the right tensor, or none."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit.errors import UnknownNameError

X, M = jnp.array([3.0, 1.0, 2.0, 5.0]), jnp.array([[2.0, 1.0], [0.5, 3.0]])


def cubes(v):
    return (v**3).sum()


def product(p, q):
    return (p * q * q).sum()


def with_aux(v):
    return cubes(v), v * 7


def lazily(f, x):
    with toolkit.lazy():
        results = f(x)
    return toolkit.debug(results)


# Each call gives three results or two, with the variables that must be found.
CALLS = {
    "jnp.meshgrid(x, x * 2)": "",
    "jnp.histogram(x, 3)": "",
    "jnp.average(x, weights=x, returned=True)": "",
    "jax.nn.logsumexp(x, b=-x, return_sign=True)": "",
    "jnp.unique(x, return_counts=True, size=4)": "",
    "jax.lax.linalg.svd(M * x[0])": "",
    "jnp.linalg.svd(M * x[0])": "abc",
    "jnp.linalg.slogdet(M * x[0])": "ab",
    "jnp.linalg.eigh(M * x[0])": "ab",
    "jax.lax.linalg.eigh(M * x[0])": "ab",
    "jax.lax.linalg.qr(M * x[0])": "ab",
    "jax.lax.linalg.lu(M * x[0])": "abc",
    "jax.lax.top_k(x, 2)": "ab",
    "jax.lax.sort_key_val(x, x * 2)": "ab",
    "jnp.split(x, 2)": "ab",
    "M * x[0]": "ab",
    "jax.random.split(jax.random.PRNGKey(0))": "ab",
    "jax.lax.scan(lambda c, t: (c + t, c * t), 0.0, x)": "ab",
    "jax.value_and_grad(cubes)(x)": "ab",
    "jax.grad(with_aux, has_aux=True)(x)": "ab",
    "jax.jvp(cubes, (x,), (x,))": "a",
    "jax.grad(product, (0, 1))(x, x * 2)": "",
    "jax.vmap(jax.grad(product, (0, 1)))(x, x * 2)": "",
    "jax.jacrev(lambda p, q: p * q, (0, 1))(x[0], x[1])": "",
    "jax.jacfwd(lambda p, q: p * q, (0, 1))(x[0], x[1])": "",
    "eqx.filter_value_and_grad(cubes)(x)": "ab",
    "eqx.filter_grad(with_aux, has_aux=True)(x)": "",
}


@pytest.mark.parametrize("call", CALLS)
def test_a_name_is_right_or_unknown(call):
    variables = "a, b, c" if "svd" in call or "lu(" in call else "a, b"
    scope = globals() | {"eqx": eqx}
    exec(f"def f(x):\n    {variables} = {call}\n    return {variables}", scope)
    f = scope["f"]
    for debugger in toolkit.debug(f, X), toolkit.debug(jax.jit(f), X), lazily(f, X):
        for name, expected in zip("abc", f(X)):
            try:
                value = debugger.value(name)
            except UnknownNameError:
                assert name not in CALLS[call]
            else:
                np.testing.assert_allclose(value, expected, rtol=1e-5, strict=True)


def passing_through(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return f(*args, **kwargs)

    return wrapper


def injecting(f):
    @functools.wraps(f)
    def wrapper(*args):
        return f(2.0, *args)

    return wrapper


def swapping(f):
    @functools.wraps(f)
    def wrapper(second, first):
        return f(first, second)

    return wrapper


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("decorator", "names"),
    [
        (passing_through, ["scale", "x"]),
        (injecting, ["args/0", "args/1"]),
        (swapping, ["second", "first"]),
    ],
)
def test_inputs_are_named_after_the_parameters_that_take_them(decorator, names, wrap):
    f = wrap(decorator(lambda scale, x, y=0.0: scale * x + y))
    assert [tensor.node.name for tensor in toolkit.trace(f, X, X).inputs] == names
