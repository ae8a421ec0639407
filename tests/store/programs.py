"""Programs that between them use JAX's primitives widely.

`python -m tests.store.programs FILE` saves them all as one run, with its results.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, sparse, special

import toolkit

X = (np.arange(16, dtype=np.float32).reshape(4, 4) % 7 + 1) / 9 + np.eye(4, dtype=np.float32) / 8
ROWS = np.array([2, 0], np.int32)


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))


def elementwise(x):
    names = "sin cos tan tanh exp exp2 expm1 log log2 log1p sqrt cbrt arcsin arccos arctan sinh abs"
    functions = [getattr(jnp, name) for name in names.split()]
    functions += [special.erf, special.erfc, special.gammaln, jax.nn.relu, jax.nn.sigmoid]
    return sum(f(x) for f in functions) + x**3 * x**x % 2 + halve_gradient(jnp.round(x) * x)


def reductions(x):
    functions = [jnp.max, jnp.min, jnp.prod, jnp.var, jnp.argmax, jnp.argmin, jnp.all, jnp.any]
    return sum(f(x, axis=1) for f in functions) + jnp.cumsum(x, 0) + jnp.sort(x) + lax.cummax(x)


def indexing(x):
    y = x.at[ROWS].add(x[ROWS]).at[ROWS].max(1).at[ROWS, 1].set(x[1, ::2])
    y = lax.dynamic_update_slice(y, lax.dynamic_slice(x, ROWS, (1, 2)), ROWS)
    y = jnp.stack(jnp.unstack(y)[::-1]) + jnp.tile(jnp.split(x, 2)[1], (2, 1)) + jnp.flip(x.T)
    return jnp.pad(y, 1).ravel()[:8] + lax.top_k(x, 2)[0].ravel() + jnp.searchsorted(x[0], x[0, 0])


def windows(x):
    y = lax.conv(x[None, None], x[None, None, :2, :2], (1, 1), "SAME", precision="highest")[0, 0]
    y = lax.reduce_window(y, -np.inf, lax.max, (2, 2), (1, 1), "SAME")
    return lax.reduce_window(y, 0.0, lax.add, (2, 2), (2, 2), "VALID")


def algebra(x):
    square = x @ x.T + jnp.eye(4)
    y = jnp.linalg.solve(square, x) + linalg.cholesky(square) + jnp.linalg.eigvalsh(square)
    y += jnp.abs(jnp.linalg.qr(x)[1]) + jnp.linalg.svd(x, compute_uv=False)
    return y + jnp.abs(jnp.fft.fft(x.ravel())[:4]) + sparse.linalg.cg(square, x[0])[0]


def control(x):
    def row(carry, v):
        carry = lax.cond(v[0] > 0.5, jnp.sin, jax.checkpoint(jnp.cos), carry * v)
        return carry, carry

    count = lax.while_loop(lambda n: n < lax.stop_gradient(x).sum(), lambda n: n * 2, 1)
    return lax.scan(row, x[0], x, reverse=True)[1] * count


def rest(x):
    keys = jax.random.split(jax.random.fold_in(jax.random.key(0), 1))
    noise = jax.random.normal(keys[0], (4,)) + jax.random.randint(keys[1], (4,), 0, 9)
    ref = jax.new_ref(lax.stop_gradient(x))
    ref[jnp.argmax(x[0]), 1:3] += 1
    folded = lax.reduce(lax.stop_gradient(x), 0.0, lambda a, b: jnp.maximum(a, b) + 0, (0,))
    return x.astype(jnp.bfloat16) * noise + ref[...] + folded + jax.device_put(x)


def sharded(x):
    def local(block):
        y = block * lax.psum(block, "a") + lax.all_gather(block, "b").sum(0) * lax.axis_index("a")
        return y + lax.ppermute(block, "a", [(0, 1)]) + lax.pmax(lax.stop_gradient(block), "b")

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    return jax.shard_map(local, mesh=mesh, in_specs=jax.P("b", "a"), out_specs=jax.P("b", "a"))(x)


PROGRAMS = [elementwise, reductions, indexing, windows, algebra, control, rest, sharded]


def everything(x):
    found = {}
    for program in PROGRAMS:
        both = jax.value_and_grad(lambda x, f=program: f(x).sum())
        found[program.__name__] = jax.jit(both)(x)
    shifted = x - 0.2
    logs = jnp.log(shifted)
    return found | {"spoiled": logs.sum()}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    toolkit.debug(everything, X).save(sys.argv[1])
