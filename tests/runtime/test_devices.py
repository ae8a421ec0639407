"""Placement and sharding in lazy mode, on simulated CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import toolkit
from tests.runtime.support import assert_same, counting
from tests.runtime.training import DATA, train
from toolkit.errors import DeviceError


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((8,), ("data",), axis_types=(kind,), devices=jax.devices("cpu"))


def placement(x):
    return x.committed, x.sharding.devices_indices_map(x.shape)


@pytest.mark.parametrize("name", ["cpu:1", "CPU:1", "/device:CPU:1", "/cpu:1", " cpu:01 "])
def test_a_device_is_chosen_by_name(name):
    with toolkit.lazy(device=name):
        x = jnp.ones(2) + 1
    assert x.devices() == {jax.devices("cpu")[1]}


@pytest.mark.parametrize("name", ["cpu:8", "tpu", "cpu:-1", "", "1"])
def test_an_absent_device_lists_those_present(name):
    with pytest.raises(DeviceError, match="cpu:0, cpu:1"):
        toolkit.lazy(device=name)


def test_arrays_are_made_on_the_device_asked_for():
    device = jax.devices("cpu")[2]
    with toolkit.lazy():
        made = jnp.zeros(3, device=device), jnp.ones_like(jax.device_put(jnp.ones(2), device) + 1)
    assert [(x.committed, x.device) for x in made] == [(True, device)] * 2


def test_the_graph_shows_devices_and_transfers():
    with toolkit.lazy():
        here = jnp.ones(2) * 2
        moved = jax.device_put(here, jax.devices("cpu")[3])
        there = moved + 1
    graph = toolkit.graph_of(there)
    assert graph.node("moved").op == "device_put"
    assert [graph.node(name).device for name in ("moved", "there")] == ["cpu:3", "cpu:3"]
    assert graph.node("here").device != "cpu:3"


def test_uncommitted_results_stay_so_beside_sharded_ones():
    x = jax.device_put(np.arange(16.0), NamedSharding(mesh_of(), P("data")))

    def program():
        count, key = jnp.ones(()) + 1, jax.random.key(0)
        return (
            count,
            jax.random.key_data(key),
            key,
            x * count,
            (x * count).sum(),
            jnp.zeros_like(x + 1),
        )

    with toolkit.lazy():
        got = program()
    assert list(map(placement, got)) == list(map(placement, program()))
    assert_same(got[3:], program()[3:])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_results_keep_their_shardings_under_a_mesh(kind):
    def program():
        with jax.set_mesh(mesh := mesh_of(kind)):
            x = jax.device_put(np.arange(32.0).reshape(8, 4), NamedSharding(mesh, P("data")))
            y = jnp.tanh(x @ jnp.ones((4, 2)))
            return y, y.sum(axis=0), jax.grad(lambda v: (v**2).sum())(y), jnp.ones(3)

    with toolkit.lazy():
        got = program()
    assert_same(got, program())
    assert list(map(placement, got)) == list(map(placement, program()))


def test_the_graph_has_the_shardings_of_inputs_and_results():
    x = jax.device_put(np.arange(8.0), NamedSharding(mesh_of(), P("data")))
    with toolkit.lazy():
        y = x * 2
    graph = toolkit.graph_of(y)
    assert [graph.tensor(name).sharding.spec for name in "xy"] == [P("data")] * 2


def test_an_uncommitted_array_that_feeds_sharded_work_comes_back_whole():
    with toolkit.lazy():
        x = jnp.arange(8.0) * 2
        spread = jax.lax.with_sharding_constraint(x, NamedSharding(mesh_of(), P("data"))) + 1
    assert (x + 1).tolist() == spread.tolist() == list(range(1, 17, 2))
    assert not x.committed


def test_pmap_and_sharding_constraints():
    def program():
        x = jnp.arange(8.0) * 2
        spread = jax.lax.with_sharding_constraint(x, NamedSharding(mesh_of(), P("data"))) + 1
        return spread, jax.pmap(lambda v: v / jax.lax.psum(v, "i"), "i")(x) * 2

    with toolkit.lazy():
        got = program()
    assert_same(got, program())
    assert placement(got[0]) == placement(program()[0])


def test_shard_map_may_close_over_what_is_differentiated():
    def loss(w):
        local = lambda x: jax.lax.psum((x * w).sum(), "data")  # noqa: E731
        return jax.shard_map(local, mesh=mesh_of(), in_specs=P("data"), out_specs=P())(
            jnp.arange(8.0)
        )

    with toolkit.lazy():
        assert jax.grad(loss)(jnp.float32(2)) == 28


@pytest.mark.parametrize("style", ["auto", "shard_map"])
def test_data_parallel_training_is_one_execution_a_step(style):
    expected = train(DATA, None, 6)
    with counting() as counts, toolkit.lazy():
        losses = train(DATA, mesh_of(), 6, style)
    if style == "auto" or jax.__version_info__ >= (0, 12):  # See the limit in docs/devices.md.
        assert counts.executions == 6
    assert_same(losses, expected, rtol=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_types_name_the_mesh_as_they_do_eagerly(kind):
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices()[:2])
    outside = jnp.ones(3)

    def types():
        with jax.set_mesh(mesh):
            made = jnp.zeros([], int), jnp.asarray(1.0), jnp.sin(outside), jax.random.key(0)
            return [jax.typeof(x) for x in (*made, made[0] + 1)]

    with toolkit.lazy():
        lazily = types()
    assert lazily == types()


def test_a_results_sharding_does_not_depend_on_its_readers():
    mesh = jax.make_mesh((4, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    specs = P(), P("a"), P(None, "b")
    whole, rows, columns = (jax.device_put(jnp.ones((8, 8)), NamedSharding(mesh, s)) for s in specs)

    def program():
        hidden = whole + 1
        replicated, by_rows = hidden * 2, rows * 3
        return replicated, by_rows, hidden + rows, replicated + rows, by_rows + columns

    with toolkit.lazy():
        got = program()
    assert list(map(placement, got)) == list(map(placement, program()))
    assert_same(got, program())
