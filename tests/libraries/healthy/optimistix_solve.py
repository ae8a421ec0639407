"""Optimistix: an implicit Euler step as a fixed point, its gradient, and a least-squares fit."""

import jax
import jax.numpy as jnp
import optimistix as optx


def implicit(y0):
    def fn(y, args):
        return y0 + jnp.tanh(y) * 0.1

    return optx.fixed_point(fn, optx.Newton(rtol=1e-5, atol=1e-5), y0).value


def residuals(p, data):
    t, y = data
    prediction = p[0] * jnp.exp(-p[1] * t)
    return prediction - y


def run():
    y1, slope = jax.value_and_grad(implicit)(jnp.array(1.0))
    t = jnp.linspace(0, 2, 10)
    fit = optx.least_squares(
        residuals, optx.LevenbergMarquardt(1e-5, 1e-5), jnp.ones(2), args=(t, 3 * jnp.exp(-0.5 * t))
    )
    return {"y1": y1, "slope": slope, "fit": fit.value}
