"""`summaries`, on loops that know nothing about it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit

from .reading import histograms, load, scalars

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def loss_fn(params, x):
    hidden = jnp.tanh(x @ params["dense"]["kernel"] + params["dense"]["bias"])
    loss = jnp.mean((hidden - 1) ** 2)
    return loss


def train_step(params, x, rate):
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    return jax.tree.map(lambda p, g: p - rate * g, params, grads), loss


def start():
    return {"dense": {"kernel": jnp.full((3, 2), 0.5), "bias": jnp.zeros(2)}}


def tag_of(found, tail):
    (tag,) = (tag for tag in found if f"/{tag}".endswith(f"/{tail}") and "gradients" not in tag)
    return tag


def test_a_gradient_is_found_by_the_tail_of_its_tensors_name(tmp_path):
    with toolkit.summaries(tmp_path, "loss|gradients/hidden"):
        _held = jax.jit(train_step)(start(), X, 0.1)
    assert list(histograms(tmp_path)) == ["gradients/train_step/hidden"]


@pytest.mark.parametrize("barriers", [True, False])
@pytest.mark.parametrize("step", [train_step, jax.jit(train_step, donate_argnums=0)])
def test_losses_parameters_activations_and_gradients(tmp_path, step, barriers):
    params, history = start(), []
    for i in range(7):
        history.append(params)
        params, _ = train_step(params, X, 1 / (1 + i))
    params, x = start(), jnp.asarray(X)
    with toolkit.summaries(tmp_path, "loss|hidden|.*kernel", every=2):
        for i in range(7):
            params, _ = step(params, x, 1 / (1 + i))
            if barriers:
                toolkit.barrier()
    curves, spreads = scalars(tmp_path), histograms(tmp_path)
    (losses,) = curves.values()
    assert tag_of(curves, "loss")
    np.testing.assert_allclose(losses, [(i, loss_fn(history[i], X)) for i in (0, 2, 4, 6)], 1e-5)
    for i in 0, 2, 4, 6:
        layer, gradient = history[i]["dense"], jax.grad(loss_fn)(history[i], X)["dense"]
        expected = {
            "params/dense/kernel": layer["kernel"],
            "gradients/params/dense/kernel": gradient["kernel"],
            tag_of(spreads, "hidden"): jnp.tanh(X @ layer["kernel"] + layer["bias"]),
        }
        for tag, values in expected.items():
            assert spreads[tag][i].sum == pytest.approx(float(values.sum()), abs=1e-5)
    assert load(tmp_path).Tags()["graph"]


def test_curves_carry_on_from_one_block_to_the_next(tmp_path):
    params = start()
    with contextlib.closing(toolkit.summaries(tmp_path)):
        with toolkit.lazy():
            jnp.ones(3) * 2
        for _ in range(2):
            with toolkit.lazy():
                for _ in range(3):
                    params, _ = train_step(params, X, 0.1)
    (losses,) = scalars(tmp_path).values()
    assert [step for step, _ in losses] == list(range(6))
    assert losses == sorted(losses, key=lambda point: -point[1])


def test_loops_are_opened_and_effects_are_not_repeated(tmp_path):
    calls = []

    @jax.jit
    def step(x):
        def layer(carry, scale):
            jax.debug.callback(calls.append, carry)
            inner = carry * scale
            return inner, None

        def double(x):
            doubled = x * 2
            return doubled

        y = jax.lax.cond(x > 0, double, jnp.abs, jax.lax.scan(layer, x, jnp.arange(1.0, 4))[0])
        asked = jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), np.float32), y)
        return y + 0 * asked

    x = jnp.float32(1)
    with pytest.warns(UserWarning) as caught, toolkit.summaries(tmp_path, "inner|doubled|asked"):
        for _ in range(2):
            x = step(x)
            toolkit.barrier()
    jax.effects_barrier()
    assert len(calls) == 6
    (series,) = histograms(tmp_path).values()
    assert [h.sum for h in series.values()] == [1 + 2 + 6, 12 * (1 + 2 + 6)]
    assert any("no fixed number of values" in str(warning.message) for warning in caught)


def test_only_what_reads_a_callback_is_left_out_of_a_loop(tmp_path):
    @jax.jit
    def step(x):
        def layer(carry, row):
            asked = jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), np.float32), row)
            clean = row * 2
            return carry + asked, clean

        return jax.lax.scan(layer, x[0], x)

    with (
        pytest.warns(UserWarning, match="asked is not written: it depends on a callback"),
        toolkit.summaries(tmp_path, "asked|clean"),
    ):
        _held = step(jnp.arange(3.0))
    (series,) = histograms(tmp_path).values()
    assert series[0].sum == 6


def test_a_ref_is_read_after_its_writes_and_is_not_written_again(tmp_path):
    @jax.jit
    def step(total, x):
        jax.lax.fori_loop(0, 3, lambda _, __: jax.ref.addupdate(total, (), x), None)
        seen = total[...] * 2
        return seen

    total = jax.new_ref(jnp.zeros(()))
    with toolkit.summaries(tmp_path, "seen"):
        for _ in range(2):
            _held = step(total, jnp.ones(()))
            toolkit.barrier()
    (series,) = scalars(tmp_path).values()
    assert (series, total[...]) == ([(0, 6), (1, 12)], 6)


def test_a_tensor_inside_shard_map_covers_every_shard(tmp_path):
    def local(block):
        kept = jax.lax.scan(lambda x, _: (x + 0, None), jax.nn.relu(block), None, 2)[0]
        squares = kept * block
        return block + jax.lax.psum(squares.sum(), "data")

    mesh, rows = jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data")
    step = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=rows, out_specs=rows))
    x = jax.device_put(np.arange(16, dtype=np.float32), jax.NamedSharding(mesh, rows))
    with toolkit.summaries(tmp_path, "squares"):
        step(x)
    (series,) = histograms(tmp_path).values()
    assert (series[0].num, series[0].sum) == (16, 1240)


def test_a_pattern_that_matches_nothing_suggests_names(tmp_path):
    params = start()
    with (
        pytest.warns(UserWarning, match=r"No tensor matches 'hiden'.*include hidden") as caught,
        toolkit.summaries(tmp_path, "hiden"),
    ):
        for _ in range(5):
            params, _ = train_step(params, X, 0.1)
    assert sum(warning.category is UserWarning for warning in caught) == 1
    with pytest.warns(UserWarning, match="lazy mode ran no step"):
        toolkit.summaries(tmp_path).close()


@pytest.mark.parametrize("options", [{"tensors": "*kernel"}, {"tensors": 3}, {"every": 0}])
def test_bad_options_start_nothing(tmp_path, options):
    with pytest.raises(toolkit.ToolkitError):
        toolkit.summaries(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
