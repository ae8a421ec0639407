"""Logging under transformations and in lazy mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit

from .reading import histograms, scalars, texts


def test_inside_jit_scan_and_grad(tmp_path):
    with toolkit.SummaryWriter(tmp_path) as writer:

        @jax.checkpoint
        def body(x, step):
            writer.add_scalar("x", {"now": x, "constant": 5}, step)
            writer.add_histogram("wide", jnp.full(70_000, x), step)
            jax.lax.cond(step == 1, lambda: writer.add_text("note", "one", 1), lambda: None)
            return x * x, None

        power = jax.jit(jax.grad(lambda x: jax.lax.scan(body, x, jnp.arange(3))[0]))
        assert power(2.0) == 8 * 2**7
    assert scalars(tmp_path) == {
        "x/now": [(0, 2), (1, 4), (2, 16)],
        "x/constant": [(0, 5), (1, 5), (2, 5)],
    }
    assert [(h.num, h.max) for h in histograms(tmp_path)["wide"].values()] == [
        (70_000, x) for x in (2, 4, 16)
    ]
    assert texts(tmp_path) == {"note": [(1, "one")]}


def test_under_vmap_and_over_many_devices(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    sharded = jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, jax.P("data")))
    with toolkit.SummaryWriter(tmp_path) as writer:
        jax.vmap(lambda x, i: writer.add_scalar("row", x, i))(jnp.arange(2.0) + 5, jnp.arange(2))
        jax.jit(lambda x: writer.add_scalar("sum", x.sum(), 0) or x)(sharded)
    assert scalars(tmp_path) == {"row": [(0, 5), (1, 6)], "sum": [(0, 28)]}


def test_logging_does_not_wait_for_the_device(tmp_path):
    slow = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: jnp.tanh(y @ x), x))
    total, x = jax.jit(jnp.sum), jnp.eye(300)
    with toolkit.SummaryWriter(tmp_path) as writer:
        for step, trips in enumerate([1, 600]):  # The first compiles.
            y = slow(x, trips)
            writer.add_scalar("total", total(y), step)
            writer.add_histogram("y", y, step)
        assert not y.is_ready()
    assert scalars(tmp_path)["total"][1] == (1, pytest.approx(float(y.sum())))


def test_logging_never_cuts_a_lazy_trace(tmp_path):
    def loss(w, step):
        hidden = w * 2
        writer.add_histogram("hidden", hidden, step)
        writer.add_scalar("inside", hidden[0, 0], step)
        return hidden.sum()

    w = jnp.ones((300, 300))
    with toolkit.SummaryWriter(tmp_path) as writer, toolkit.lazy():
        for step in range(8):
            before = toolkit.metrics().executions
            w = w - 0.25 * jax.grad(loss)(w, step)
            writer.add_scalar("w", w[0, 0], step)
            writer.add_image("picture", w, step)
            assert toolkit.metrics().executions == before
            toolkit.barrier()
        assert toolkit.metrics().executions == before + 1
        writer.add_scalar("last", w.max(), 8)
        writer.add_metrics(8)
        writer.flush()
        found = scalars(tmp_path)
    assert found["w"] == [(step, 0.5 - step / 2) for step in range(8)]
    assert found["inside"] == [(step, 2 - step) for step in range(8)]
    assert found["last"] == [(8, -3)]
    assert found["lazy/executions"] == [(8, before + 1)]
    assert [h.max for h in histograms(tmp_path)["hidden"].values()] == list(range(2, -6, -1))


def test_a_jitted_step_that_logs_in_lazy_mode_and_under_the_debugger(tmp_path):
    with toolkit.SummaryWriter(tmp_path) as writer:

        @jax.jit
        def step(x, number):
            doubled = x * 2
            writer.add_scalar("x", doubled, number)
            return doubled + 1

        with toolkit.lazy():
            x = step(step(jnp.zeros(()), 0), 1)
        assert toolkit.debug(step, x, 2).value("doubled") == 6
    assert scalars(tmp_path) == {"x": [(0, 0), (1, 2), (2, 6)]}


def test_a_pending_value_may_be_donated(tmp_path):
    advance = jax.jit(lambda x: x + 1, donate_argnums=0)
    with toolkit.SummaryWriter(tmp_path) as writer, toolkit.lazy():
        x = jnp.zeros(())
        for step in range(4):
            x = x * 2
            writer.add_scalar("x", x, step)
            x = advance(x)
    assert scalars(tmp_path) == {"x": [(0, 0), (1, 2), (2, 6), (3, 14)]}
