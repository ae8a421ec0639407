"""Counting NaN and inf, closeness and snapshots."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from toolkit import _values
from toolkit._values import NON_FINITE, BadCount, _health, _non_finite, close, count_bad, snapshot

MIXED = [np.nan, np.inf, -np.inf, 1.0]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64])
def test_the_host_and_the_device_count_alike(dtype, monkeypatch):
    x = jnp.array(MIXED, dtype)
    assert count_bad(x) == count_bad(np.asarray(x)) == BadCount(nan=1, bad=3)
    assert _values.count_bad_of_each([x, x[3:], np.asarray(x), 1]) == [(1, 3), (0, 0)] * 2
    monkeypatch.setattr(_non_finite, "on_accelerator", lambda value: True)
    assert count_bad(x) == BadCount(nan=1, bad=3)
    assert not count_bad(x[3:])


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        (jnp.float32, 1, 1e4),
        (jnp.float32, 5e37, 0),
        (jnp.float32, 1e-30, 0),
        (jnp.float32, 1e-42, 0),  # Subnormal, which XLA takes for zero on a CPU.
        (jnp.bfloat16, 1e-39, 0),
        (jnp.bfloat16, 3, 1),
        (jnp.float16, 1e4, 0),
    ],
)
def test_health_on_the_device_is_that_on_the_host(dtype, scale, offset, monkeypatch):
    numbers = np.random.default_rng(0).normal(size=500) * scale + offset
    x = np.concatenate([numbers, [np.nan, np.inf, -np.inf, *[0.0, -0.0] * (not offset)]])
    wide = x.astype(dtype).astype(np.float64)
    finite = wide[np.isfinite(wide)]
    monkeypatch.setattr(_health, "on_accelerator", lambda value: True)
    monkeypatch.setattr(_health, "_LARGE", 500)
    if scale > 1e-38:
        monkeypatch.setattr(_health, "as_real", None)  # The host sees no element.
    found = _values.health(jax.device_put(x.astype(dtype)))
    assert found.counts == (1, 1, sum(finite < 0), sum(finite == 0), sum(finite > 0), 1)
    assert (found.min, found.max) == (finite.min(), finite.max())
    np.testing.assert_allclose([found.mean, found.std], [finite.mean(), finite.std()], rtol=1e-5)


def test_only_numbers_can_be_bad():
    assert not any(map(count_bad, [jax.random.key(0), jnp.arange(3), "nan", None, 2.0]))
    assert count_bad(float("inf")).inf == 1


@pytest.mark.parametrize("spec", [(), ("x",)])
def test_a_replicated_shard_counts_once(spec):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    x = jax.device_put(np.float32(MIXED), jax.NamedSharding(mesh, jax.P(*spec)))
    assert count_bad(x) == BadCount(nan=1, bad=3)


def test_a_sum_that_overflows_is_not_bad():
    assert _values.count_bad_of_each([jnp.full(4, 3e38)]) == [BadCount()]


def test_an_infinity_that_turns_into_nan_is_worse():
    mask = count_bad(np.array([-np.inf, 0]))
    assert not NON_FINITE.got_worse(mask, mask)
    assert NON_FINITE.got_worse(mask, count_bad(np.array([np.nan, 0])))
    assert NON_FINITE.worst_elements(np.array(MIXED)).tolist() == [True, False, False, False]
    assert NON_FINITE.worst_elements(np.array(MIXED[1:])).tolist() == [True, True, False]


def test_the_margin_is_relative_to_the_largest_finite_element():
    old = np.float32([100, 0, 0, np.nan, np.inf, np.inf, 1])
    new = np.float32([100, 0.5, 2, np.nan, np.inf, -np.inf, np.nan])
    assert close(new, old, 0.01).tolist() == [True, True, False, True, True, False, False]
    assert close(new, old, 0.01, floor=1)[2]


def test_a_snapshot_misses_later_writes():
    array, ref = np.zeros(2), jax.new_ref(jnp.zeros(2))
    kept = snapshot(array), snapshot(array, canonical=True), snapshot(ref)
    array[...], ref[...] = 1, jnp.ones(2)
    assert not any(x[...].any() for x in kept)
    assert [x.dtype for x in kept[:2]] == [np.float64, np.float32]
