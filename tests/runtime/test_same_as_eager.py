"""The contract beyond the parity cases: numerics, gradients, other libraries, and errors."""

import concurrent.futures
import contextlib
import io
import pickle
import sys

import diffrax
import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from jax.experimental import checkify

import toolkit
from tests.runtime.support import assert_same, both
from toolkit.errors import ExecutionError


@jax.custom_vjp
def first_only(x, y):
    return x * 2


first_only.defvjp(lambda x, y: (x * 2, None), lambda _, g: (g * 3, None))

STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b - 0.5,
    lambda a, b: a / (1.5 + jnp.cos(b)),
    lambda a, b: jnp.tanh(a @ b),
    lambda a, b: jnp.where(a > b + 0.01, a, jnp.sin(b)),
    lambda a, b: jax.nn.relu(a - 0.01) + jax.nn.softmax(b),
    lambda a, b: a.T**2 + b.mean(axis=0),
    lambda a, b: a.at[1].set(b[2]),
    lambda a, b: a.at[1:, :-1].set(b[:-1, None, 1:][:, 0]),
    lambda a, b: jnp.concatenate([*jnp.split(a, 3)[::2], b[:1]]),
    lambda a, b: lax.stop_gradient(a) * b,
    lambda a, b: first_only(a, b),
    lambda a, b: jax.vmap(jnp.dot)(a, b)[:, None] + a,
    lambda a, b: lax.scan(lambda c, x: (jnp.sin(c + x), c), a[0], b)[1],
    lambda a, b: lax.cond(a.sum() > 0.01, jnp.sin, jnp.cos, b),
    lambda a, b: jax.checkpoint(lambda v: jnp.sin(v) * b)(a),
    lambda a, b: jax.jit(lambda v: jnp.cos(v) * b)(a),
    lambda a, b: jax.grad(lambda v: jnp.sum(jnp.sin(v * b)))(a),
    lambda a, b: jnp.abs(jnp.fft.fft(a) + 7) / 7 + b,
]
ENDINGS = [lambda x: None, lambda x: None, lambda x: toolkit.barrier(), lambda x: bool(x[0, 0] > 0)]
programs = st.lists(
    st.tuples(*map(st.sampled_from, (STEPS, range(3), range(3), ENDINGS))), min_size=1, max_size=6
)


def run(program, a, b):
    values = [a, b, a - b]
    for step, i, j, ending in program:
        values.append(step(values[-1 - i], values[-1 - j]))
        ending(values[-1])
    return values[-1].sum() + values[-2].mean()


@pytest.mark.filterwarnings("ignore::toolkit.RecompileWarning")
@hypothesis.settings(max_examples=15)
@hypothesis.given(programs)
def test_random_programs_and_their_gradients(program):
    a, b = jnp.asarray(np.random.default_rng(0).normal(size=(2, 3, 3)), jnp.float32)
    got, expected = both(
        lambda: (run(program, a, b), jax.grad(lambda *xs: run(program, *xs), (0, 1))(a, b))
    )
    assert_same(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: jnp.log(jnp.exp(x)),
        lambda x: jnp.exp(x) * jnp.exp(-x),
        lambda x: x / jnp.exp(x) * jnp.exp(x),
        lambda x: jnp.sqrt((x * 1e20) * (x * 1e20)),
        lambda x: x * 1e37 * 1e-37,
        lambda x: x * 1e37 - (x + 0) * 1e37,
        lambda x: x / 1e-30 / 1e-10 / 1e30,
        lambda x: (x * 100).astype(jnp.float16).astype(jnp.float32),
        lambda x: jnp.sqrt((x / 7) * (x / 7) - (x / 7 + 0) ** 2),
        lambda x: jnp.log(jnp.sqrt(-x) ** 2),
        lambda x: jnp.signbit(jnp.negative(x * jnp.nan).astype(jnp.float16)) * 1.0,
        lambda x: (x + 1e30) - 1e30,
    ],
)
def test_fusion_neither_hides_nor_makes_a_bad_value(formula):
    x = jnp.linspace(700.0, 900.0, 50)
    assert_same(*both(lambda: formula(x)))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: first_only(x, jnp.sqrt(x)).sum(),
        lambda x: lax.scan(lambda c, v: (c + v, jnp.sqrt(v)), 0.0, x)[0],
        lambda x: lax.scan(lambda c, v: (c * v + 1, (v, c)), 1.0, x)[1][1].sum(),
        lambda x: lax.scan(lambda c, v: (c + 1, v), x[1], x)[0],
        lambda x: jax.jit(lambda a, b: (a * 2, b))(x, jnp.sqrt(x))[0].sum(),
        lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(),
    ],
)
def test_absent_cotangents_stay_symbolic(loss):
    assert_same(*both(lambda: jax.grad(loss)(jnp.arange(3.0))))


def test_gradient_with_respect_to_numpy_and_python_values():
    values = {"a": np.ones(2), "b": 2.0}
    assert_same(*both(lambda: jax.grad(lambda p: (p["a"] * p["b"]).sum())(values)))


def test_gradient_through_a_ref():
    def loss(x):
        ref = jax.new_ref(x * 2)
        ref[0] = ref[1] * x[2]
        ref[...] += jnp.sin(x)
        return (ref[...] ** 2).sum()

    assert_same(*both(lambda: jax.grad(loss)(jnp.arange(3.0))))


def test_grad_never_skips_the_users_python():
    calls, scale = [], [1.0]

    def loss(x):
        calls.append(len(calls))
        return (x * scale[0]).sum() if len(calls) % 2 else (x**2).sum()

    with toolkit.lazy():
        slopes = []
        for scale[0] in 2.0, 3.0, 4.0:
            slopes.append(jax.grad(loss)(jnp.ones(1)).item())
    assert slopes == [2, 2, 4]


def test_keys_pickle_as_ordinary_arrays():
    with toolkit.lazy():
        data = pickle.dumps(jax.random.split(jax.random.key(1)))
    assert b"toolkit" not in data
    assert (pickle.loads(data) == jax.random.split(jax.random.key(1))).all()


def test_threads_have_lazy_modes_of_their_own():
    def count(start):
        with toolkit.lazy():
            x = jnp.full(2, start)
            for _ in range(40):
                x = x + 1
            return x

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert [x[0] for x in pool.map(count, range(3))] == [40, 41, 42]


def test_checkify_and_diffrax():
    def program():
        checked = checkify.checkify(lambda x: jnp.log(x), errors=checkify.float_checks)
        term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        solution = diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.1, jnp.ones(2) * 2, 0.5)
        return "nan" in checked(-jnp.ones(2))[0].get(), solution.ys

    assert_same(*both(program))


def test_precision_and_debug_flags_are_honoured():
    with toolkit.lazy():
        with jax.default_matmul_precision("highest"):
            y = jnp.ones((2, 2)) @ jnp.ones((2, 2))
        with jax.debug_nans(True), pytest.raises(FloatingPointError):
            jnp.log(-y)
    assert "HIGHEST" in str(toolkit.graph_of(y).node("y").params["precision"])


def test_other_libraries_take_a_lazy_array(tmp_path):
    import orbax.checkpoint as ocp
    import tensorboardX.x2num

    with toolkit.lazy():
        x = jnp.arange(3.0) * 2
        assert pd.DataFrame({"x": x + 0})["x"].tolist() == [0, 2, 4]
        assert np.from_dlpack(x + 1).tolist() == [1, 3, 5]
        assert tensorboardX.x2num.make_np(x + 2).tolist() == [2, 4, 6]
        assert np.mean(x + 3) == 5
        if sys.version_info >= (3, 12):
            assert np.frombuffer(x + 4, np.float32).tolist() == [4, 6, 8]
        with ocp.StandardCheckpointer() as saver:
            saver.save(tmp_path / "saved", {"x": x * 2})
            saver.wait_until_finished()
            assert saver.restore(tmp_path / "saved", {"x": x})["x"].tolist() == [0, 4, 8]


@pytest.mark.parametrize("made_in", [toolkit.lazy, contextlib.nullcontext])
@pytest.mark.parametrize("loaded_in", [toolkit.lazy, contextlib.nullcontext])
def test_equinox_checkpoints(made_in, loaded_in):
    with made_in():
        model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    eqx.tree_serialise_leaves(file := io.BytesIO(), model)
    with loaded_in():
        loaded = eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), model)
        assert eqx.tree_equal(loaded, model, typematch=True)


def test_a_run_time_error_spoils_only_what_depends_on_it():
    with toolkit.lazy():
        x = jnp.eye(2) * 4
        bad = lax.dot(x, x, precision="TF32_TF32_F32") + 1  # A CPU has no such algorithm.
        good = x + 1
    assert good.tolist() == [[5, 1], [1, 5]]
    with pytest.raises(ExecutionError, match=r"bad = lax.dot.*test_same_as_eager.py"):
        np.asarray(bad)


def test_an_interrupted_compile_leaves_the_work_pending(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with toolkit.lazy():
        x = jnp.cosh(jnp.zeros(11)) * 3
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("toolkit.runtime._compile._numerics.apply", interrupt)
            toolkit.barrier()
        assert (x + 1).tolist() == [4] * 11


@pytest.mark.parametrize(
    ("dtype", "first"), [(jnp.bfloat16, 255), (jnp.float16, 2047), (jnp.float32, 2**24 - 2)]
)
def test_a_changing_exponent_keeps_its_parity(dtype, first):
    signs = []
    with toolkit.lazy():
        for exponent in range(first, first + 6):
            signs.append(jnp.full(2, -1, dtype) ** exponent)
            toolkit.barrier()
    assert [(x.dtype, x[0].item()) for x in signs] == [
        (dtype, (-1) ** n) for n in range(first, first + 6)
    ]


@pytest.mark.parametrize("history", [None, 0])
@pytest.mark.parametrize(
    "consume", [jax.jit(lambda v: v + 1, donate_argnums=0), lambda v: v.delete()]
)
def test_an_array_may_be_deleted_under_grad(consume, history):
    outside = []

    def loss(w):
        made, given = jnp.arange(3.0) * 2, outside.pop()
        total = jnp.sum((w + made + given) ** 2)
        consume(made), consume(given)
        return total

    outside += jnp.ones(3), jnp.ones(3)
    with toolkit.lazy(history=history):
        got = jax.grad(loss)(jnp.ones(3))
    assert_same(got, jax.grad(loss)(jnp.ones(3)))


def test_a_transfer_guard_holds_where_an_operation_is_written():
    x, step = jnp.ones(3), jax.jit(lambda v: v * v)
    with toolkit.lazy():
        pending = x * 2.0 + np.ones(3, np.float32)
        with jax.transfer_guard("disallow"):
            squared = step(pending).block_until_ready()
            with pytest.raises(Exception, match="Disallowed host-to-device"):
                squared * 2.0
    assert squared.tolist() == [9, 9, 9]


def test_deleting_every_live_array_leaves_lazy_mode_good():
    def loop():
        with toolkit.lazy():
            x = jnp.zeros(2)
            for _ in range(20):
                x = x * 0.5 + 1.25
                toolkit.barrier()
        return x.tolist()

    others = jax.live_arrays()
    first = loop()
    for x in jax.live_arrays():
        if not any(x is other for other in others):
            x.delete()
    assert loop() == first


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.filterwarnings("ignore::toolkit.RecompileWarning")
def test_numpy_data_that_a_jitted_function_captured_is_copied(shape, nested):
    table, results = np.ones(shape, np.float32), []

    def scale(x):
        scaled = x * table
        return scaled.sum()

    with toolkit.lazy():
        for i in range(3):
            table[...] = i
            step = jax.jit(
                lambda x: lax.cond(x > 0, lambda x: scale(x), abs, x) if nested else scale(x)
            )
            results.append(step(jnp.ones(()) + 1))
        table[...] = 7
    assert [x.item() / table.size for x in results] == [0, 2, 4]
    assert toolkit.debug(results[1]).value("scaled").sum() == 2 * table.size


def test_a_moving_slice_past_the_end_raises():
    with toolkit.lazy():
        x = jnp.arange(10.0)
        for start in range(0, 10, 2):
            with pytest.raises(TypeError) if start > 6 else contextlib.nullcontext():
                assert lax.slice_in_dim(x, start, start + 4)[0] == start


def test_a_jit_of_a_jax_function_keeps_its_options():
    donating = jax.jit(lax.sin, donate_argnums=0)
    with toolkit.lazy():
        x = jnp.zeros(3) + 1
        donating(x)
    assert x.is_deleted()


@pytest.mark.parametrize("source", [jax.P(), jax.P("batch"), None])
def test_make_array_from_callback(source):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("batch",))
    rows = jax.NamedSharding(mesh, jax.P("batch"))
    with toolkit.lazy():
        batch = jnp.arange(4.0) * 2
        if source is not None:
            batch = jax.device_put(batch, jax.NamedSharding(mesh, source))
        made = jax.make_array_from_callback(batch.shape, rows, lambda index: batch[index])
    assert (made.tolist(), made.sharding) == ([0, 2, 4, 6], rows)


def test_device_get_of_keys():
    def fetch():
        keys = jax.device_get(jax.random.split(jax.random.key(1)))
        return type(keys).__name__, jax.random.key_data(keys)

    assert_same(*both(fetch))


@pytest.mark.parametrize("warmed_in", [toolkit.lazy, contextlib.nullcontext])
def test_no_tracing_refuses_only_what_must_be_traced(warmed_in):
    double, x, other = jax.jit(lambda x: x * 2), jnp.ones(2), jnp.ones(5)
    with warmed_in():
        double(x) + 1
    with toolkit.lazy(), jax.no_tracing(True):
        assert (double(double(x) + 1) + 1).tolist() == [7, 7]
        with pytest.raises(RuntimeError, match="no_tracing"):
            double(other)


def test_device_put_hands_back_an_array_that_need_not_move():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("x",)), jax.P("x"))
    with toolkit.lazy():
        placed = jax.device_put(jnp.arange(2), rows)
        assert jax.device_put(placed, rows) is placed


def test_a_platform_without_a_branch_raises_at_the_call():
    with toolkit.lazy(), pytest.raises(NotImplementedError):
        lax.platform_dependent(3.0, tpu=lambda x: x + 2)
