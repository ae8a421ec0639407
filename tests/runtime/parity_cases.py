"""Programs whose `case_*(lazy)` result is the same for `toolkit.lazy` and `nullcontext`."""

import contextlib
import copy
import io
import pickle
import threading
import traceback

import equinox as eqx
import flax.linen as nn
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64


def host(tree):
    return jax.tree.map(np.array, tree)


def ramp(*shape):
    return jnp.linspace(-1.0, 2.0, np.prod(shape)).reshape(shape)


def failure(fn):
    """The name of what `fn` raises, and the line of this file that raised it."""
    try:
        fn()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        return type(error).__name__, [f.line for f in frames if f.filename == __file__][-1]
    return "no error"


# Host conversions


def case_python_scalars_steer_control_flow(lazy):
    with lazy():
        x, halvings = ramp(6) * 10, 0
        while jnp.abs(x).max() > 1:
            x, halvings = x / 2, halvings + 1
        return halvings, float(x.sum()), "abcdef"[jnp.argmax(x)], list(range((x > 0).sum()))


def case_printing(lazy):
    with lazy(), contextlib.redirect_stdout(io.StringIO()) as out:
        x = jnp.arange(4.0) / 2
        print(x, repr(x + 1), f"{x.sum():.3f}", {"mean": x.mean()})
    return out.getvalue()


def case_device_get_gives_numpy(lazy):
    with lazy():
        got = jax.device_get({"a": ramp(3) * 2, "b": [jnp.arange(2) + 1]})
        return got, [type(leaf).__name__ for leaf in jax.tree.leaves(got)]


def case_pickle_and_deepcopy(lazy):
    with lazy():
        state = {"w": ramp(2, 2) ** 2, "step": jnp.int32(3) + 1}
        restored, copied = pickle.loads(pickle.dumps(state)), copy.deepcopy(state)
        return host((restored, copied)), isinstance(restored["w"], jax.Array)


# Inputs and types


def case_numpy_batch_buffer_is_reused(lazy):
    batch, totals = np.zeros(5), []
    with lazy():
        for step in range(3):
            batch[:] = step
            totals.append(ramp(5) * batch + jnp.array(batch))
    return host(totals)


def case_weak_types(lazy):
    with lazy():
        weak, half = jnp.asarray(2.0) * 3, jnp.ones(2, jnp.bfloat16)
        results = [weak, weak * half, half + 1, jnp.arange(2, dtype=jnp.int8) * 2, half * ramp(2)]
    results.append(weak * half)
    return [(str(r.dtype), r.weak_type, np.asarray(r, np.float32)) for r in results]


def case_equal_scalars_of_different_types(lazy):
    with lazy():
        x = jnp.arange(1, 4)
        results = [x * 1, x * 1.0, x * True, 1 / (x * 0.0), 1 / (x * -0.0), x**2, x**3, x**2.0]
    return [(str(r.dtype), np.asarray(r)) for r in results]


def case_x64_ends_before_the_value_is_read(lazy):
    with lazy():
        before = ramp(3) + 1
        with enable_x64(True):
            tiny = (jnp.ones(3, jnp.float64) + 1e-12 - 1) * 1e12
        after = before * 2
        return str(tiny.dtype), str(after.dtype), host((tiny, after))


def case_strict_promotion_applies_to_a_repeated_operation(lazy):
    with lazy():
        x, n = ramp(3) + 1, jnp.arange(3) + 1
        allowed = x + n
        with jax.numpy_dtype_promotion("strict"):
            return host(allowed), failure(lambda: x + n)


def case_typed_keys(lazy):
    with lazy():
        key, draws = jax.random.key(0), []
        for _ in range(2):
            key, subkey = jax.random.split(key)
            draws.append(jax.random.normal(subkey, (3,)))
        described = str(key.dtype), key.shape, repr(key)
    return described, host((draws, jax.random.key_data(key), jax.random.uniform(key)))


# Lifetimes


def case_donating_an_input_of_pending_work(lazy):
    update = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = ramp(8) + 0
    with lazy():
        norm = jnp.sum(x * x)
        y = update(x)
        return host((norm, y)), x.is_deleted()


def case_survivors_in_eager_code_and_jit(lazy):
    with lazy():
        x = jnp.tanh(ramp(4))
    slope = jax.grad(lambda v: (v**2).sum())(x)
    return host((x + 1, x.at[0].set(5), jax.jit(jnp.cumsum)(x), slope, jax.vmap(jnp.sin)(x)))


def case_jit_closes_over_a_pending_array(lazy):
    with lazy():
        table = jnp.exp(ramp(5))
        lookup = jax.jit(lambda i: table[i] * 2)
        inside = lookup(1)
    outside = lookup(2)
    with lazy():
        return host((inside, outside, lookup(3)))


def case_arrays_do_not_look_traced(lazy):
    with lazy():
        x = ramp(3) * 2
        kinds = isinstance(x, jax.Array), isinstance(x, jax.core.Tracer), eqx.is_array(x)
        return kinds, x.nbytes, len(x), str(x.device), x.is_fully_addressable


# Transformations


def case_grad_with_python_branch_and_aux(lazy):
    def loss(w):
        size = jnp.sum(w**2)
        return (jnp.sqrt(size) if size > 1 else size), {"size": size}

    with lazy():
        return host([jax.value_and_grad(loss, has_aux=True)(ramp(3) * s) for s in (0.1, 3.0)])


def case_scan_while_cond(lazy):
    with lazy():
        rate = jnp.cos(ramp(3)).mean()
        last, path = lax.scan(lambda c, x: (c * rate + x, c), 0.0, ramp(5))
        grown = lax.while_loop(lambda v: v < 50, lambda v: v * 2, last)
        return host((path, lax.cond(grown > 60, jnp.sin, jnp.cos, grown)))


def case_custom_vjp_under_vmap_and_remat(lazy):
    @jax.custom_vjp
    def clip_gradient(x):
        return x

    clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))

    def loss(x):
        return jnp.sum(clip_gradient(x) ** 3)

    with lazy():
        x = ramp(2, 3) * 2
        return host((jax.grad(loss)(x[0]), jax.vmap(jax.grad(jax.checkpoint(loss)))(x)))


def case_compile_time_eval(lazy):
    with lazy():
        sizes = jnp.arange(3) + 1

        @jax.jit
        def head(x):
            with jax.ensure_compile_time_eval():
                count = int(sizes.sum())
            return x[:count]

        return host(head(ramp(10)))


def case_refs(lazy):
    with lazy():
        ref = jax.new_ref(jnp.zeros(3) + 1)
        before = ref[...] * 2
        ref[1] = before.sum()
        ref[...] += 1
        return host((before, ref[...]))


# Effects and errors


def case_debug_print_interleaves_with_print(lazy):
    with lazy(), contextlib.redirect_stdout(io.StringIO()) as out:
        for step in range(2):
            jax.debug.print("device {}", jnp.arange(3).sum() * step, ordered=True)
            jax.effects_barrier()
            print("host", step)
    return out.getvalue()


def case_io_callback_with_unused_result(lazy):
    log = []

    def record(x):
        log.append(float(x))
        return x

    with lazy():
        for x in ramp(3) * 2:
            jax.experimental.io_callback(record, jax.ShapeDtypeStruct((), x.dtype), x, ordered=True)
    jax.effects_barrier()
    return log


def case_value_dependent_shapes(lazy):
    with lazy():
        x = jnp.arange(10) * 7 % 4
        return host((x[x > 1], jnp.unique(x, return_counts=True), jnp.zeros(x.max())))


def case_errors_come_from_the_same_line(lazy):
    with lazy():
        x = ramp(2, 3) + 1
        return [
            failure(lambda: x @ x),
            failure(lambda: x.reshape(4)),
            failure(lambda: bool(x)),
            failure(lambda: float(x)),
            failure(lambda: x[0, 0, 0]),
            failure(lambda: hash(x)),
        ]


def case_exception_in_the_middle_of_a_block(lazy):
    with contextlib.suppress(KeyError), lazy():
        x = ramp(3) * 3
        raise KeyError("stop")
    return host((x, x + 1)), type(jnp.ones(2) + 1).__name__


# Threads and devices


def case_another_thread_reads_a_pending_array(lazy):
    seen = []
    with lazy():
        x = jnp.exp(ramp(4))
        logger = threading.Thread(target=lambda: seen.extend([np.array(x), float(jnp.sum(x * 2))]))
        logger.start()
        y = x + 1
        logger.join()
    return seen, host(y)


def case_work_on_two_devices(lazy):
    with lazy():
        a, b = (jax.device_put(ramp(3) * 2, device) for device in jax.devices()[1:3])
        results = [a + 1, b * 2, ramp(3) - 1]
        clash = failure(lambda: a + b)
    return host(results), [(r.device.id, r.committed) for r in results], clash


def case_sharded_arrays_and_shard_map(lazy):
    mesh = Mesh(np.array(jax.devices()[:4]), ("data",))
    total = jax.shard_map(
        lambda x: lax.psum(x.sum(), "data"), mesh=mesh, in_specs=P("data"), out_specs=P()
    )
    with lazy():
        x = jnp.sin(jax.device_put(ramp(8, 2) * 2, NamedSharding(mesh, P("data"))))
        return host((x, total(x) + 1)), [shard.data.shape for shard in x.addressable_shards]


def case_grad_through_shard_map(lazy):
    mesh = Mesh(np.array(jax.devices()[:4]), ("data",))
    square = jax.shard_map(jnp.square, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    with lazy():
        return host(jax.grad(lambda x: square(x * 2).sum())(ramp(4)))


# Libraries


def case_linen_with_optax(lazy):
    model, optimizer = nn.Sequential([nn.Dense(4, use_bias=False), nn.relu]), optax.adam(0.1)
    with lazy():
        x = ramp(5, 4)
        params = model.init(jax.random.key(0), x)
        state = optimizer.init(params)
        for _ in range(2):
            grads = jax.grad(lambda p: jnp.mean((model.apply(p, x) - 1) ** 2))(params)
            updates, state = optimizer.update(grads, state)
            params = optax.apply_updates(params, updates)
    return host(params)


@pytest.mark.nnx
def case_nnx_model_built_outside_is_updated_inside(lazy):
    from flax import nnx

    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    with lazy():
        for _ in range(2):
            optimizer.update(model, nnx.grad(lambda m: jnp.sum(m(ramp(4, 3)) ** 2))(model))
    return host((model.kernel[...], optimizer.step[...]))


def case_equinox_filter_jit(lazy):
    @eqx.filter_jit
    def step(model, x):
        grads = eqx.filter_grad(lambda m: jnp.sum(jax.vmap(m)(x) ** 2))(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))

    with lazy():
        model = eqx.nn.Linear(3, 2, key=jax.random.key(1))
        model = step(step(model, ramp(4, 3) * 2), ramp(4, 3))
    return host((model.weight, model(jnp.ones(3))))
