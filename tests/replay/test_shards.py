"""Sharded tensors, and the inside of `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices
from jax import lax
from jax.sharding import AxisType
from numpy.testing import assert_array_equal

import toolkit
from toolkit import name
from toolkit._values import _transfer

P = jax.P
GRID = np.arange(48, dtype=np.float32).reshape(8, 6)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((4, 2), ("i", "j"), axis_types=(kind, kind))


def spread(array, spec, kind=AxisType.Auto):
    return jax.device_put(array, jax.NamedSharding(mesh_of(kind), spec))


@settings(max_examples=150)
@given(basic_indices(GRID.shape, allow_newaxis=True))
def test_a_slice_of_a_sharded_array_is_numpys(index):
    index = index if isinstance(index, tuple) else (index,)
    for spec in P("i", "j"), P(None, "j"):
        assert_array_equal(_transfer.take(spread(GRID, spec), index), GRID[index], strict=True)


def test_only_the_slice_is_fetched(monkeypatch):
    debugger = toolkit.debug(lambda x: name(x * 2, "y"), spread(GRID, P("i")))
    fetched, fetch = [], _transfer._fetch
    debugger.value("y")
    monkeypatch.setattr(
        _transfer, "_fetch", lambda *args: fetched.append(fetch(*args)) or fetched[-1]
    )
    assert_array_equal(debugger.command("pt y[5, 1:3]").data, 2 * GRID[5, 1:3])
    assert [part.size for part in fetched] == [2]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shows_the_sharding_and_each_shards_health(kind):
    def fn(x):
        y = jnp.log(x - jnp.ones_like(x))
        return y

    with jax.set_mesh(mesh_of(kind)):
        debugger = toolkit.debug(fn, spread(GRID, P("i"), kind))
    assert "on i=4, j=2" in str(debugger.command("lt -n x"))
    for line in "pt y", "ni y -d":
        rows = [row for row in str(debugger.command(line)).splitlines() if ", 0:6]" in row]
        assert ["NaN" in row for row in rows] == [True, False, False, False]
    assert [tensor.name for tensor in debugger.command("lt -f has_inf_or_nan").data] == ["y:0"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sees_inside_shard_map(kind, capsys):
    def local(x):
        own = name(x.sum() + 1000 * lax.axis_index("j"), "own")
        jax.debug.print("own {}", own)

        def body(total, _):
            return total + name(lax.ppermute(total, "j", [(0, 1), (1, 0)]), "other"), None

        lax.scan(body, own, None, 2)
        root = lax.cond(own > 1000, lambda: name(jnp.sqrt(-own), "root"), lambda: own)
        return name(lax.psum(own, "i"), "total")[None], root[None]

    def fn(x):
        specs = P("j"), P(("i", "j"))
        total, _ = jax.shard_map(local, mesh=mesh_of(kind), in_specs=P("i"), out_specs=specs)(x)
        return name(total + 1, "after")

    debugger = toolkit.debug(fn, spread(GRID, P("i"), kind))
    jax.effects_barrier()
    capsys.readouterr()
    own = GRID.reshape(4, -1).sum(1)[:, None] + [0, 1000]
    assert_array_equal(debugger.value("own"), own.ravel())
    assert debugger.value("total", shard=3) == own[:, 1].sum()
    assert_array_equal(debugger.value("other", shard=2), [own[1, 1], own[1].sum()])
    assert_array_equal(debugger.value("other", iteration=0), own[:, ::-1].ravel())
    assert_array_equal(debugger.value("after"), own.sum(0) + 1)
    assert debugger.command("pt own --shard 5").data == own[2, 1]
    assert [link.text for link in debugger.command("pt root").links()] == ["1", "3", "5", "7"]
    debugger.add_tensor_filter("nan", lambda tensor, value: np.isnan(value).any())
    bad = debugger.command("lt -f has_inf_or_nan").data
    assert debugger.graph.tensor("root") in bad
    assert bad == debugger.command("lt -f nan").data
    jax.effects_barrier()
    assert capsys.readouterr().out == ""


def test_nested_shard_maps():
    def inner(x):
        return name(x + 1, "deep")

    def outer(x):
        return jax.shard_map(
            inner, in_specs=P(None, "j"), out_specs=P(None, "j"), axis_names={"j"}
        )(x)

    fn = jax.jit(
        jax.shard_map(outer, mesh=mesh_of(), in_specs=P("i"), out_specs=P("i"), axis_names={"i"})
    )
    debugger = toolkit.debug(fn, spread(GRID, P("i", "j")))
    assert_array_equal(debugger.value("deep", shard=(2, 1)), GRID[4:6, 3:] + 1)


def test_a_run_under_a_mesh_is_replayed_outside_it():
    def local(x):
        return lax.while_loop(lambda x: x.sum() < 200, lambda x: name(x * 2, "twice"), x)

    @jax.jit
    def fn(x):
        ones = name(jnp.ones(GRID.shape, out_sharding=P("i")), "ones")
        return jax.shard_map(local, in_specs=P("i"), out_specs=P("i"))(x * ones)

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        debugger = toolkit.debug(fn, spread(GRID, P("i"), AxisType.Explicit))
    assert len(debugger.value("ones").sharding.device_set) == 8
    assert_array_equal(debugger.value("twice", shard=0), [2 * GRID[:2], 4 * GRID[:2]])
    assert debugger.value("twice", shard=7).shape == (0, 2, 6)
    assert "reproduces all 1 result" in str(debugger.command("ri -c"))
