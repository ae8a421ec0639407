"""Control flow and its gradients give the same answer on every kind of device present.

`python dev.py test tests/test_conformance.py` runs it on a machine's GPUs or TPUs as well.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import toolkit
from tests.runtime.support import assert_same

REFERENCE = jax.devices("cpu")[0]
OTHERS = [jax.devices("cpu")[-1], *(d for d in jax.devices() if d.platform != "cpu")]
OPERANDS = np.int32([3, -4, 0]), np.array([True, False, True]), np.float32([0.5, -1.5, 2.0])


def integer_negation_in_a_branch(n, flags, x):
    return lax.cond(flags[0], lambda v: -v, lambda v: v * 2, n)


def boolean_branches(n, flags, x):
    return lax.cond(n[1] > 0, jnp.logical_not, lambda v: v ^ (x > 0), flags)


def switch_on_an_integer(n, flags, x):
    return lax.switch(n[0], [jnp.sin, jnp.cos, jnp.exp], x)


def mixed_while_loop(n, flags, x):
    def body(carry):
        count, on, value = carry
        return count - 1, ~on, jnp.where(on, value * 1.5, -value)

    return lax.while_loop(lambda carry: carry[0] > 0, body, (n[0], flags, x))


def gradient_of_a_branch(n, flags, x):
    def loss(x):
        scale, y = lax.cond(flags[0], lambda: (-n, jnp.tanh(x)), lambda: (n, x**2))
        return jnp.sum(scale * y)

    return jax.grad(loss)(x)


def derivative_of_a_while_loop(n, flags, x):
    return jax.jacfwd(lambda x: mixed_while_loop(n, flags, x)[2])(x)


def gradient_of_branches_in_a_scan(n, flags, x):
    def step(total, row):
        k, on, v = row
        return lax.cond(on, lambda: total * v + -k, lambda: total + jnp.sin(v)), None

    return jax.grad(lambda x: lax.scan(step, 1.0, (n, flags, x))[0])(x)


PROGRAMS = [
    integer_negation_in_a_branch,
    boolean_branches,
    switch_on_an_integer,
    mixed_while_loop,
    gradient_of_a_branch,
    derivative_of_a_while_loop,
    gradient_of_branches_in_a_scan,
]


@pytest.mark.parametrize("device", OTHERS, ids=str)
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_device_agrees_with_the_first_cpu(program, device):
    with jax.default_device(REFERENCE):
        expected = program(*map(jnp.asarray, OPERANDS))
        reference = toolkit.debug(program, *map(jnp.asarray, OPERANDS))
    with toolkit.lazy(device=device):
        got = program(*map(jnp.asarray, OPERANDS))
    assert_same(got, expected)
    assert {x.device for x in jax.tree.leaves(got)} == {device}
    assert toolkit.diff(reference, device=device) is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpu", "GPU:0", "cuda:0", "/device:GPU:0"])
def test_a_gpu_is_chosen_by_name(name):
    with toolkit.lazy(device=name):
        x = jnp.ones(2) + 1
    assert x.devices() == {jax.devices("gpu")[0]}
