"""Each patch has a probe, which passes with it and fails without it on the installed JAX."""

import io
import sys
import threading

import equinox as eqx
import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import pytest

import toolkit
from toolkit import _progress, runtime
from toolkit._compat import jit_calls, patches, private
from toolkit._compat.patches._patching import Need, _locate

VERSION = jax.__version_info__
MESH = jax.sharding.Mesh(jax.devices()[:2], ("x",))
ROWS = jax.NamedSharding(MESH, jax.P("x"))


def calls(name, fn):
    """Whether `fn`, once it is warm, runs a Python function of this name."""
    fn()
    seen = set()
    sys.setprofile(lambda frame, *_: seen.add(frame.f_code.co_name))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return name in seen


def real(values):
    return toolkit.materialize(jnp.array(values, jnp.float32) + 0)


def delete():
    x = real([1])
    y = x + 1
    x.delete()
    return y.item() == 2


def donate_ahead_of_time():
    x = real([1, 2])
    compiled = jax.jit(lambda v: v * 3, donate_argnums=0).lower(x).compile()
    y = x + 1
    compiled(x)
    return y.tolist() == [2, 3]


def reads():
    x = real(1)
    before = len(runtime._state.RUNTIME.log.open.reads)
    return float(x) == 1 and len(runtime._state.RUNTIME.log.open.reads) > before


def shards():
    x = toolkit.materialize(jax.device_put(jnp.ones(2), ROWS) + 1)
    return hasattr(x.addressable_shards[0].data, "_birth")


def trace_state():
    with jax.core.eval_context():
        outside = private.trace_ctx.trace
    module = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
    return module.get_opaque_trace_state(convention="nnx")._trace_ref() is outside


def set_mesh():
    with jax.set_mesh(MESH):
        return jax.sharding.get_abstract_mesh().axis_names == ("x",)


def no_tracing():
    double, x = jax.jit(lambda v: v * 2), jnp.ones(2)
    double(x)
    with jax.no_tracing(True):
        return double(x).tolist() == [2, 2]


def array_class():
    return jnp.zeros(3, device=jax.devices()[1]).device == jax.devices()[1]


def pmap_shard():
    return jax.pmap(jnp.negative)(jnp.ones((2, 1)))[0].tolist() == [-1]


def device_get():
    return jax.random.key_data(jax.device_get(jax.random.key(7))).tolist() == [0, 7]


def array_from_shards():
    shards = [jax.device_put(jnp.ones(1), device) + 1 for device in MESH.devices]
    return jax.make_array_from_single_device_arrays((2,), ROWS, shards).tolist() == [2, 2]


def array_from_callback():
    return jax.make_array_from_callback((2,), ROWS, lambda at: jnp.ones(2)[at]).tolist() == [1, 1]


def equinox_checkpoints():
    eqx.tree_serialise_leaves(file := io.BytesIO(), jnp.ones(2) + 1)
    return eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), jnp.ones(2) + 0).sum() == 4


def equinox_tree_equal():
    return bool(eqx.tree_equal(jnp.ones(2) + 0, real([1, 1]), typematch=True))


def jit():
    x, step = jnp.ones(2) + 1, jax.jit(lambda v: jax.lax.fori_loop(0, 2, lambda _, v: v, v))
    repeats = not calls("process_primitive", lambda: step(x))
    return repeats and not calls("process_primitive", lambda: jnp.tanh(x))


older_jit = jit


def jit_entrance():
    x = jnp.ones(2) + 1
    return not calls("cache_miss", lambda: jnp.tanh(x))


def getitem():
    x = real([1, 2])
    return not calls("rewriting_take", lambda: x[1])


def jit_input_types():
    x, step = jnp.ones(2) + 1, jax.jit(lambda v: v)
    return not calls("_infer_input_type", lambda: step(x))


def custom_jvp():
    x = jnp.ones(2) + 1
    return not calls("process_custom_jvp_call", lambda: jax.nn.relu(x))


def asarray():
    x = jnp.ones(2) + 1
    return not calls("_convert_element_type", lambda: jnp.asarray(x, jnp.bfloat16))


def einsum():
    x = jnp.ones(2) + 1
    return not calls("make_jit", lambda: jnp.einsum("i,i", x, x))


def vmap():
    x = jnp.ones(2) + 1
    return not calls("_pjit_batcher", lambda: jax.vmap(jnp.tanh)(x))


def jvp():
    x = jnp.ones(2) + 1
    return not calls("_pjit_jvp", lambda: jax.jvp(jnp.tanh, [x], [x]))


def flax_shape_check():
    layer, x = nn.Dense(2), jnp.ones(2)
    params = layer.init(jax.random.key(0), x)
    return not calls("truncated_normal", lambda: layer.apply(params, x))


def tape():
    seen = []

    def loss(w):
        seen.append((type(w).__name__, len(jax.closure_convert(lambda x: w * x, 1.0)[1])))
        return w

    jax.grad(loss)(1.0)
    return seen == [("Taped", 1)]


def zeros_through_scan():
    def loss(x):
        return jax.lax.scan(lambda c, v: (c + v, jnp.sqrt(v)), 0.0, x)[0]

    return jax.grad(loss)(jnp.arange(3.0)).tolist() == [1, 1, 1]


def converted_operands():
    debugger = toolkit.debug(lambda x: jax.lax.sin(x * 2), jax.device_get(real([1])))
    return len(debugger.graph.inputs) == 1


def backward_rule_lines():
    def backward(_, g):
        return (jnp.log(-g),)

    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), backward)
    return toolkit.why(jax.grad(f), jnp.ones(())).line == backward.__code__.co_firstlineno + 1


def nested_compiler_options():
    step = jax.jit(lambda x: x + 1, compiler_options={"xla_embed_ir_in_executable": False})
    return toolkit.trace(step, 1.0)(1.0) == 2


def compiles_aside():
    names = []
    with _progress.watching(lambda *_: None):
        threading.setprofile(lambda frame, *_: names.append(frame.f_code.co_name))
        try:
            jax.jit(lambda x: x + 1).lower(1.0).compile()
        finally:
            threading.setprofile(None)
    return "backend_compile_and_load" in names


def numpyro_sites():
    import numpyro

    runtime.reset()  # The row waits for that import.
    with toolkit.lazy():
        prior = numpyro.distributions.Normal()
        traced = numpyro.handlers.trace(lambda x: numpyro.sample("x", prior, obs=x))
        site = traced.get_trace(real([1]))["x"]
        density = site["fn"].log_prob(site["value"])
    return toolkit.graph_of(density).outputs[0].node.frame.function == "<site x>"


def latest_jit_calls():
    def double(x):
        return 2 * x

    jax.jit(double)(real([1]))
    return double in jit_calls.LATEST


def jit_compiles():
    def halve(x):
        return x / 2

    before = toolkit.metrics().recompiles
    jax.jit(halve)(real([1])), jax.jit(halve)(real([1, 2]))
    return toolkit.metrics().recompiles != before


def passes(row):
    runtime.reset()
    jax.clear_caches()
    try:
        with toolkit.lazy():
            return globals()[row.name]()
    finally:
        runtime.reset()


NEEDED_SINCE = {"jit": (0, 10), "zeros_through_scan": (0, 10)}


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, marks=[pytest.mark.libraries] * row.name.startswith("numpyro"))
        for row in patches.TABLE
        if NEEDED_SINCE.get(row.name, ()) <= VERSION < (row.fixed_in or (99,))
        and (row.name != "jit_entrance" or sys.version_info >= (3, 12))
    ],
    ids=lambda row: row.name,
)
def test_each_patch_is_in_effect(row, monkeypatch):
    assert passes(row)
    monkeypatch.setitem(vars(row), "fixed_in", (0,))
    try:
        needless = passes(row)
    except Exception:
        needless = False
    assert not needless


def test_a_jitted_call_outside_lazy_mode_runs_no_python():
    double, x = jax.jit(lambda v: v * 2), jnp.ones(2)
    with toolkit.lazy(), toolkit.lazy():
        double(x)
    assert not calls("call", lambda: double(x))


def test_unloading_restores_every_target():
    def current():
        lasting = (row for row in patches.TABLE if row.need is not Need.TEMPORARY)
        return [found[2] for row in lasting for t in row.targets if (found := _locate(t))]

    runtime.reset()
    before = current()
    with toolkit.lazy():
        assert sum(a is not b for a, b in zip(before, current())) > 15
    runtime.reset()
    assert all(a is b for a, b in zip(before, current(), strict=True))
