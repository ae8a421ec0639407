"""On random programs, a gradient is the one that `jax.grad` gives, or it is refused."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit.errors import UnavailableError, UnknownNameError


def backward_only(backward):
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return rule


stop, reverse = backward_only(lambda g: None), backward_only(lambda g: -2 * g)


@jax.custom_jvp
def steep(x):
    return jnp.sin(x)


steep.defjvp(lambda xs, ts: (jnp.sin(xs[0]), 3 * ts[0]))


def loop(step, start):
    return jax.lax.scan(lambda c, _: (step(c), None), start, None, 2)[0]


PLAIN = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "tanh": lambda a, b: jnp.tanh(a),
    "scale": lambda a, b: a * 0.5,
    "softmax": lambda a, b: jax.nn.softmax(a) + b,
    "where": lambda a, b: jnp.where(a > 0.1, jnp.sin(a), b),
    "frozen": lambda a, b: a + jax.lax.stop_gradient(b * a),
    "jit": lambda a, b: jax.jit(lambda u, v: jnp.sin(u) * v)(a, b),
    "remat": lambda a, b: jax.checkpoint(lambda u: jnp.cos(u * b))(a),
    "scan": lambda a, b: loop(lambda c: jnp.sin(c + b), a),
    "cond": lambda a, b: jax.lax.cond(a[0] > 0, jnp.multiply, jnp.subtract, a, b),
}
RULES = {
    "stop": lambda a, b: stop(a) + b,
    "stop sum": lambda a, b: stop(a + b) + a,
    "stop product": lambda a, b: stop(a * b) + b,
    "stop factor": lambda a, b: stop(a) * b,
    "stop in scan": lambda a, b: loop(lambda c: jnp.sin(stop(c + b) + c), a),
    "reverse": lambda a, b: reverse(a) + b,
    "reverse in scan": lambda a, b: loop(lambda c: jnp.sin(reverse(c) + b), a),
    "steep": lambda a, b: steep(a) * b,
}


def penalty(f):
    def objective(w, v, x):
        score, slope = jax.value_and_grad(lambda x: (jnp.tanh(w * x) ** 3).sum())(x)
        return score + (slope**2).sum() + f(w, v, x)

    return objective


def inner_step(f):
    def objective(w, v, x):
        return f(w - 0.1 * jax.grad(lambda w: jnp.sin(w * x + v).sum())(w), v, x)

    return objective


def with_aux(f):
    return jax.value_and_grad(lambda w, v, x: (f(w, v, x), (w * x).sum()), (0, 1), has_aux=True)


def after_another_loss(f):
    def step(w, v, x):
        other = jax.grad(lambda v: (jnp.sin(w * v + x) ** 2).sum())(v)
        return other, jax.grad(f)(w, v, x)

    return step


def per_example(f):
    batched = jax.vmap(jax.grad(f), (None, None, 0))
    return lambda w, v, x: batched(w, v, x[None])


# From the function `loss` to the function `total`, and from that to a step.
TOTALS = {
    "same": lambda f: f,
    "scaled": lambda f: lambda *args: f(*args) * 128,
    "decay": lambda f: lambda w, v, x: f(w, v, x) + (w * w).sum(),
    "penalty": penalty,
    "inner step": inner_step,
}
STEPS = {
    "loss": lambda f: f,
    "grad": jax.value_and_grad,
    "grad of both": lambda f: jax.grad(f, (0, 1)),
    "grad of jit": lambda f: jax.value_and_grad(jax.jit(f)),
    "aux": with_aux,
    "two losses": after_another_loss,
    "vmap": per_example,
    "vjp": lambda f: lambda *args: jax.vjp(lambda *xs: f(*xs) * 1.0, *args)[1](jnp.float32(2.5)),
    "jacrev": lambda f: jax.jacrev(lambda *args: f(*args) * jnp.arange(1.0, 3)),
    "second order": lambda f: jax.grad(lambda *args: (jax.grad(f)(*args) ** 2).sum()),
}


def compare(seed, layers):
    """Check each gradient of one random program. Gives how many were answered and asked."""
    rng = random.Random(seed)
    form, total = rng.choice(list(STEPS)), rng.choice(["same", "same", *TOTALS])
    jitted, on_host = rng.random() < 0.6, rng.random() < 0.25
    plan = {
        f"h{i}": (rng.choice(list(layers)), rng.randrange(3 + i), rng.randrange(3 + i))
        for i in range(rng.randint(2, 4))
    }
    named = [name for name in plan if rng.random() < 0.6]

    def objective(tap):
        def loss(*values):
            for name, (layer, i, j) in plan.items():
                values += (tap(layers[layer](values[i], values[j]), name),)
            return tap((values[-1] ** 2).sum() + jnp.sin(values[-2] + values[0]).sum(), "loss")

        return lambda w, v, x: tap(TOTALS[total](loss)(w, v, x) * 0.5, "total")

    def results(nudges):
        seen = {}

        def tap(value, name):
            return seen.setdefault(name, value + nudges.get(name, 0))

        objective(tap)(*(tap(x, name) for x, name in zip(args, "wvx")))
        return {"loss": seen["loss"], "total": seen["total"]}

    data = np.random.default_rng(seed).normal(size=(3, 3)).astype(np.float32) * 0.7
    args = list(map(jnp.asarray, data))
    expected = jax.jit(jax.jacrev(results))(dict.fromkeys([*"wvx", *named], jnp.zeros(3)))
    labels = *named, "loss", "total"
    step = STEPS[form](objective(lambda x, name: toolkit.name(x, name) if name in labels else x))
    step = jax.jit(step) if jitted else step
    debugger = toolkit.debug(step, *args[:2], data[2] if on_host else args[2])
    tensors = dict(zip("wvx", debugger.graph.inputs)) | {name: name for name in named}
    answered = 0
    for name, tensor in tensors.items():
        of = rng.choice(["loss", "total", "total"])
        try:
            got = debugger.gradient(tensor, of=of)
        except (UnavailableError, UnknownNameError):  # `grad` drops what a jitted loss never uses.
            continue
        about = f"{of} by {name} in {form}, {total}, {jitted=}, {on_host=}, {plan}, {named}"
        want = expected[of][name]
        margin = 1e-4 * (1 + abs(want).max())
        np.testing.assert_allclose(got.ravel(), want, 1e-3, margin, err_msg=about)
        answered += 1
    return answered, len(tensors)


@pytest.mark.parametrize("seeds", [range(8), range(8, 16)])
def test_without_rules_most_gradients_are_given(seeds):
    answered, asked = np.sum([compare(seed, PLAIN) for seed in seeds], axis=0)
    assert answered >= 0.6 * asked  # Most of the rest are under a second derivative.


@pytest.mark.parametrize("seeds", [range(100, 108), range(108, 116)])
def test_with_rules_none_is_wrong(seeds):
    answered, asked = np.sum([compare(seed, PLAIN | RULES) for seed in seeds], axis=0)
    assert answered >= 0.4 * asked
