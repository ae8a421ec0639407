"""Lazy mode's shortcuts for differentiation give JAX's own gradients, effects and errors."""

import functools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.interpreters import ad, mlir

import toolkit
from tests.runtime.support import assert_same, both


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def rounded(f, *args):
    return jnp.round(f(*args))


rounded.defvjp(lambda f, *xs: (rounded(f, *xs), xs), lambda f, xs, g: jax.vjp(f, *xs)[1](g))


def through_a_closure(w):
    x = jnp.float32(3)
    f, hoisted = jax.closure_convert(lambda x: w * x, x)
    return rounded(f, x, *hoisted)


def decay(rate):
    return odeint(lambda y, t: -rate * y, jnp.float32(1), jnp.array([0.0, 1.0]))[-1]


@pytest.mark.parametrize(
    ("loss", "slope"),
    [
        (through_a_closure, 3),
        (lambda w: jax.vmap(through_a_closure)(w * jnp.ones(2)).sum(), 6),
        (decay, -np.exp(-0.4)),
    ],
)
def test_closure_convert_hoists_what_is_differentiated(loss, slope):
    with toolkit.lazy():
        assert float(jax.grad(loss)(jnp.float32(0.4))) == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap], ids=["plain", "jit", "vmap"])
@pytest.mark.parametrize("primal", [jnp.sign, jax.nn.relu, lax.floor])
def test_each_custom_jvp_of_a_jax_function_keeps_its_own_rule(primal, wrap):
    def slopes(factor):
        f = jax.custom_jvp(primal)
        f.defjvps(lambda t, y, x: t * factor)
        return jax.grad(lambda x: wrap(f)(x).sum())(jnp.array([0.3, -2.2])).tolist()

    with toolkit.lazy():
        assert [slopes(2.0), slopes(5.0)] == [[2, 2], [5, 5]]


def test_the_rule_of_a_users_primitive_runs_on_every_call():
    scale, factor = jax.extend.core.Primitive("scale"), [2.0]
    scale.def_impl(lambda x: x * factor[0])
    scale.def_abstract_eval(lambda x: x)
    mlir.register_lowering(scale, mlir.lower_fun(lambda x: x * factor[0], multiple_results=False))
    ad.defjvp(scale, lambda t, x: t * factor[0])
    with toolkit.lazy():
        got = [jax.value_and_grad(scale.bind)(jnp.float32(1)) for factor[0] in (2.0, 3.0)]
    assert np.array(got).tolist() == [[2, 2], [3, 3]]


@jax.custom_vjp
def tap(sink, x):
    return x


def tap_backward(sink, g):
    sink[...] = g
    return None, g


tap.defvjp(lambda sink, x: (x, sink), tap_backward)


def layer(sink, x):
    return 3 * tap(sink, x)


def scanned(sink, x):
    return lax.scan(lambda carry, _: (layer(sink, carry), None), x, length=1)[0]


@pytest.mark.parametrize("f", [layer, jax.jit(layer), jax.checkpoint(layer), scanned])
def test_a_backward_rule_writes_to_a_ref(f):
    with toolkit.lazy():
        sink = jax.new_ref(jnp.float32(0))
        slope = jax.grad(f, 1)(sink, jnp.float32(1))
        assert (sink[...], slope) == (3, 3)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def test_a_custom_rule_holds_beside_a_differentiated_ref():
    @jax.jit
    def accumulate(total, x):
        total[...] += 5 * clip_gradient(x)

    def loss(x):
        total = jax.new_ref(jnp.zeros(2))
        accumulate(total, x)
        accumulate(total, x * x)
        return jax.ref.freeze(total).sum()

    assert_same(*both(lambda: jax.grad(loss)(jnp.arange(2.0))))


@pytest.mark.parametrize("f", [clip_gradient, jax.jit(clip_gradient)])
def test_forward_mode_through_a_custom_vjp_raises_at_the_call(f):
    with toolkit.lazy():
        x = jnp.ones(2) * 2
        with pytest.raises(TypeError, match="forward-mode"):
            jax.jvp(f, (x,), (x,))


def test_a_custom_rule_that_closes_over_what_is_differentiated_is_refused():
    def loss(x):
        shifted = jax.custom_jvp(lambda y: x + y)
        shifted.defjvps(lambda t, *_: 2 * t)
        return shifted(1.0)

    with toolkit.lazy(), pytest.raises(jax.errors.UnexpectedTracerError):
        jax.grad(loss)(3.0)


def test_a_custom_function_may_return_a_python_number():
    with toolkit.lazy():
        assert isinstance(clip_gradient(2.0), float)
