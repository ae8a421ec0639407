"""Spikes and divergence in a curve of numbers."""

import numpy as np
import pytest

from toolkit.analysis import find_spikes

T = np.arange(1000)
FALLING = 0.3 + 2 * np.exp(-T / 120)

HEALTHY = {
    "normal noise": lambda rng: FALLING + 0.03 * rng.normal(size=T.size),
    "a batch of one": lambda rng: FALLING * rng.chisquare(1, T.size),
    "heavy tails": lambda rng: FALLING * np.exp(0.4 * rng.standard_t(12, T.size)),
    "warm-up": lambda rng: (2.3 - 2 / (1 + np.exp((300 - T) / 20))) * rng.normal(1, 0.02, T.size),
    "epochs": lambda rng: 2 * 0.7 ** (T // 100) * (1 + T % 100 / 500) * rng.normal(1, 0.02, T.size),
    "short batches": lambda rng: FALLING * rng.normal(1, 0.03, T.size) / (1 + 7 * (T % 50 == 49)),
    "negative": lambda rng: 100 * FALLING - 150 + 4 * rng.normal(size=T.size),
    "no noise": lambda rng: np.exp(-T / 10) * (1.1 + np.cos(T / 3)),
    "rounding": lambda rng: np.exp(-T / 10) + 1e-14 * rng.integers(0, 3, T.size) ** 8,
    "constant": lambda rng: np.ones(T.size),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_curve_has_none(name):
    for seed in range(8):
        assert find_spikes(HEALTHY[name](np.random.default_rng(seed))) == []


def noisy(seed=0):
    return FALLING * np.random.default_rng(seed).normal(1, 0.05, T.size)


@pytest.mark.parametrize("step", [15, 150, 999])
@pytest.mark.parametrize("offset", [0, -10])
def test_a_spike_is_found_at_its_step(step, offset):
    curve = noisy(step)
    curve[step] *= 3
    (spike,) = find_spikes(curve + offset)
    assert (spike.kind, spike.step, spike.peak) == ("spike", step, step)
    assert spike.value == curve[step] + offset
    assert spike.usual == pytest.approx(FALLING[step] + offset, abs=0.2)


def test_a_spike_and_its_recovery_are_one():
    curve = noisy()
    curve[400:] += 5 * np.exp(-T[:600] / 6)
    curve[401] += 9
    curve[800] = 4
    assert [(x.step, x.peak) for x in find_spikes(curve)] == [(400, 401), (800, 800)]


def test_a_jump_that_lasts_is_a_spike_and_not_growth():
    assert [(x.kind, x.step) for x in find_spikes(noisy() + 3 * (T >= 600))] == [("spike", 600)]


def test_a_dip():
    curve = noisy()
    curve[300] = 0
    assert [(x.kind, x.step) for x in find_spikes(curve)] == [("dip", 300)]


def test_slow_divergence_is_dated_from_where_it_began():
    curve = noisy() * np.exp(np.maximum(T - 600, 0) / 150)
    (growth,) = find_spikes(curve)
    assert growth.kind == "growth" and 600 <= growth.step <= 650 and growth.last == 999
    assert find_spikes(curve, is_loss=False) == []


def test_steps_keep_their_numbers_and_nan_is_passed_over():
    curve = noisy()
    curve[[10, 499]], curve[500] = np.nan, 9
    assert [x.step for x in find_spikes(curve, 7 + 10 * T)] == [5007]
    assert find_spikes([]) == find_spikes([1.0, 100.0]) == []
    with pytest.raises(ValueError, match="one value a step"):
        find_spikes(np.ones((20, 2)))
