"""The `lp` command. Its clock is replaced, since real times differ from run to run."""

import itertools
import types

import jax
import jax.numpy as jnp
import pytest

import toolkit
from toolkit.debugger._commands._list_profile import interval
from toolkit.profile import _timing


@pytest.fixture
def debugger(monkeypatch):
    ticks = itertools.count()
    clock = types.SimpleNamespace(perf_counter=lambda: next(ticks) / 1000)
    monkeypatch.setattr(_timing, "time", clock)

    def program(x):
        h = jnp.tanh(x @ x)
        jax.debug.callback(calls.append, h)
        return jax.lax.scan(lambda c, _: (c @ x, None), h, length=3)[0]

    calls = []
    yield toolkit.debug(program, jnp.eye(4))
    jax.effects_barrier()
    assert len(calls) == 1


def test_rows_filters_and_the_total(debugger):
    shown = debugger.command("lp --time_unit ms")
    assert [(line.node.op, line.runs) for line in shown.data][:1] == [("dot_general", 3)]
    assert {line.node.op for line in shown.data} == {"dot_general", "tanh", "scan"}
    assert "timed alone" in str(shown)
    assert shown.blocks[-1].rows[0][4:6] == ["3.000 ms", "512"]

    def ops(flags):
        return [line.node.op for line in debugger.command(f"lp {flags}").data]

    assert ops("-e >2ms") == ["dot_general"]
    assert ops("-n h -f test_lp -d cpu") == ["tanh"]
    assert ops("-d gpu") == ops("-o [1s,2s)") == []
    assert ops("-t tanh|scan -s start_time -r") == ["scan", "tanh"]
    with pytest.raises(toolkit.ToolkitError, match="not an interval"):
        debugger.command("lp -o fast")


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [(">100us", 1e-3, 5e-5), ("<=2ms", 2e-3, 3e-3), ("[1ms, 1s)", 1e-3, 1), ("(5,inf]", 9, 1e-6)],
)
def test_intervals(text, inside, outside):
    assert (interval(text)(inside), interval(text)(outside)) == (True, False)
