"""What `debug` accepts, and `run` on a generator."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import toolkit


def countdown(taken, wrap=lambda fn: fn, report=lambda loss: loss):
    """`w` is 5 - k after step k, so the loss is first infinite in step 5."""

    @wrap
    def update(w):
        masked = jnp.where(jnp.arange(2) > 0, w, -jnp.inf)
        new = masked.max() - 1
        return new, jnp.log(new)

    w = jnp.float32(6)
    for step in range(8):
        mask = jnp.log(jnp.zeros(2))
        w, loss = update(w + jnp.exp(mask[0]))
        taken.append(step)
        yield report(loss)


def test_run_takes_one_step_or_n():
    debugger = toolkit.debug(countdown(taken := []))
    assert taken == []
    assert debugger.command("run").title == "Step 0"
    assert debugger.command("r -t 3").title == debugger.command("ri").title == "Step 3"
    assert (taken, debugger.value("w")) == ([0, 1, 2, 3], 3)
    debugger.command("run -n -t 2")
    assert (len(taken), debugger.recording.step) == (6, 3)
    assert debugger.command("run -t 9").title == "Step 7. The loop has ended, after 8 steps."
    with pytest.raises(toolkit.ToolkitError, match="has ended"):
        debugger.command("run")
    assert debugger.value("w") == -1


def test_a_look_before_any_run_takes_the_first_step():
    debugger = toolkit.debug(countdown, taken := [], jax.jit)
    assert (debugger.value("new"), taken) == (5, [0])


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize(("report", "step"), [(lambda x: x, 5), (float, 5), (lambda x: None, 6)])
def test_a_mask_does_not_stop_run_f(wrap, report, step):
    debugger = toolkit.debug(countdown(taken := [], wrap, report))
    found = debugger.command("run -f has_inf_or_nan")
    assert (found.title, taken[-1]) == (f"Step {step}", step)
    assert debugger.graph.tensor("masked") in found.data


def test_run_f_stops_when_the_carried_state_goes_bad():
    def loop():
        params = {"w": jnp.float32(2)}
        while True:
            loss = jnp.abs(params["w"])
            params = {"w": params["w"] - 1 + 0 / loss}
            yield loss

    debugger = toolkit.debug(loop())
    assert debugger.command("run -f has_inf_or_nan").title == "Step 2"
    assert debugger.why().tensor == "div:0"


@pytest.mark.parametrize(
    ("flags", "step"),
    [
        ("", 2),
        ("-t 2", 1),
        ("-fenn 'new|w_'", 3),
        ("--node_name_filter w$", 3),
        ("--op_type_filter add", 3),
        ("--tensor_dtype_filter int", 7),
    ],
)
def test_run_to_a_custom_filter(flags, step):
    debugger = toolkit.debug(countdown([]))
    debugger.add_tensor_filter("three", lambda tensor, value: (value == 3).all())
    debugger.command(f"run -f three {flags}")
    assert debugger.recording.step == step


def test_run_p_gives_the_profile():
    debugger = toolkit.debug(countdown([]))
    assert debugger.command("run -p").blocks[0].spans == (debugger.command("lp").title,)


def failing(x):
    doubled = x * 2
    raise KeyError(int(doubled))


def test_an_error_leaves_a_debugger_on_what_ran():
    with pytest.raises(KeyError) as raised:
        toolkit.debug(failing, jnp.float32(1))
    assert raised.value.debugger.value("doubled") == 2
    debugger = toolkit.debug(failing(jnp.float32(i)) for i in (4, 5))
    with pytest.raises(toolkit.ToolkitError, match="Step 0 raised KeyError: 8"):
        debugger.command("run")
    assert debugger.value("doubled") == 8


def test_lazy_arrays_and_an_earlier_step():
    with toolkit.lazy():
        x = jnp.float32(1)
        for _ in range(5):
            hidden = x * 2
            x = hidden + 1
            toolkit.barrier()
    assert toolkit.debug(x).value("hidden") == 62
    assert toolkit.debug(x, step=1).value("hidden") == 6


def test_a_graph_with_and_without_inputs():
    def fn(x):
        y = x + 1
        return y * 2

    x = np.zeros(2, np.float32)
    graph = toolkit.trace(fn, x)
    debugger = toolkit.debug(graph, x)
    x += 5
    assert_array_equal(debugger.value("y"), [1, 1])
    with pytest.raises(toolkit.ToolkitError, match=r"debug\(graph, \*args\)"):
        toolkit.debug(graph).value("y")


def test_a_symbolic_graph():
    def fn(x):
        mean = x.mean()
        return jax.lax.scan(lambda c, row: (toolkit.name(c + row, "sums"), None), mean, x)[0]

    graph = toolkit.trace(fn, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))
    assert "f32[n]" in str(toolkit.debug(graph).command("lt -s dump_size"))
    for line in "lt -f has_inf_or_nan", "ni sums -d":
        assert "unavailable" in str(toolkit.debug(graph).command(line))
    with pytest.raises(toolkit.ToolkitError, match="symbolic sizes"):
        toolkit.debug(graph, jnp.arange(3.0))


@pytest.mark.parametrize("args", [(3,), ("loss",), (np.ones(2),), ([], 1), (iter([]), 1)])
def test_anything_else_is_refused(args):
    with pytest.raises(toolkit.ToolkitError):
        toolkit.debug(*args)


def test_a_loop_may_switch_lazy_mode_on_itself():
    def loop():
        with toolkit.lazy():
            while True:
                doubled = jnp.ones(2) * 2
                toolkit.barrier()
                yield doubled.sum()

    debugger = toolkit.debug(loop())
    assert_array_equal(debugger.value("doubled"), [2, 2])
    debugger.close()
    assert not toolkit.runtime.is_active()


def test_past_steps_are_freed_without_the_garbage_collector():
    def loop():
        x = jnp.zeros((3, 7, 11))
        while True:
            x = x + 1
            yield x.sum()

    debugger = toolkit.debug(loop())
    gc.disable()
    try:
        for _ in range(10):
            debugger.command("run -t 3"), debugger.command("pt x")
        assert sum(array.shape == (3, 7, 11) for array in jax.live_arrays()) <= 3
    finally:
        gc.enable()
