"""The magics, in a real IPython shell."""

import gc

import jax
import jax.numpy as jnp
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import toolkit
from tests.runtime.support import counting
from toolkit.runtime import is_active, is_lazy

MAGICS = "lazy", "barrier", "graph", "dbg", "why", "summaries", "devices"


@pytest.fixture
def shell():
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.reset()
    run(shell, "import jax, jax.numpy as jnp, toolkit\n%load_ext toolkit")
    yield shell
    shell.run_cell("%unload_ext toolkit")


def run(shell, cell):
    outcome = shell.run_cell(cell, store_history=True)
    outcome.raise_error()
    return outcome.result


def test_lazy_on_holds_across_cells_and_each_ends_in_a_barrier(shell):
    with counting() as counts:
        run(shell, "%lazy on\nx = jnp.sin(jnp.ones(3)) * 2")
        run(shell, "y = jnp.cos(x) + x")
    assert counts.executions == 2
    assert not is_active()
    assert "Lazy mode is on" in str(run(shell, "%lazy"))
    assert {"x", "y"} <= {node.name for node in run(shell, "%graph y").nodes}
    assert not is_lazy(run(shell, "%lazy off\njnp.ones(2) + y[0]"))


def test_a_loop_in_a_cell_is_a_loop_of_the_block_itself(shell):
    run(shell, "%lazy on")
    run(shell, "x = jnp.ones(3)\nfor i in range(40):\n    x = jnp.sin(x) + i")
    assert toolkit.runtime.recall(shell.user_ns["x"]).step == 39


def test_cell_forms_and_expressions_work_with_lazy_mode_off(shell):
    assert is_lazy(run(shell, "%%lazy --device CPU:1\nx = jnp.ones(3)\nx + 1"))
    assert shell.user_ns["x"].device == jax.devices()[1]
    graph = run(shell, "%%graph\nh = jnp.tanh(jnp.ones(2))\n{'a': h.sum()}")
    assert graph.node("h").op == "tanh"
    assert run(shell, "%graph jnp.exp(jnp.ones(2) * len(f'{1}$x'))").nodes[-1].op == "exp"


def test_dbg_opens_a_diagnosis_at_its_tensor(shell, capsys):
    run(shell, "def f(x):\n    bad = jnp.log(x)\n    total = bad.sum()\n    return total")
    run(shell, "found = toolkit.why(f, -jnp.ones(2))\n%dbg found")
    assert "bad = log" in capsys.readouterr().out


def test_dbg_tells_commands_from_expressions(shell):
    run(shell, "%%lazy\nh = jnp.arange(4.0)\nr = h * 2\nx = toolkit.name(jnp.split(r, 2), 'x')")
    assert run(shell, "%dbg x") is None
    assert "split" in str(run(shell, "%dbg li -r x:1"))
    for expression in "h", "r", "h - r":
        assert run(shell, f"%dbg {expression}") is None
    assert "list_tensors" in str(run(shell, "%dbg help"))


def test_why_names_the_cell_and_opens_its_debugger(shell):
    run(shell, "%lazy on\nx = jnp.arange(3.0) - 1\nroot = jnp.sqrt(x)\nloss = root.sum()")
    diagnosis = run(shell, "%why loss")
    assert (diagnosis.tensor.removesuffix(":0"), diagnosis.line) == ("root", 3)
    assert "nan" in str(run(shell, "%dbg pt root"))
    assert run(shell, "%why x") is None


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("%graph plain", "%lazy on"),
        ("%graph los", "loss"),
        ("%graph", "needs an expression"),
        ("%dbg ni los", "loss"),
        ("%dbg pt loss:3", "1 output"),
        ("%dbg lst -r", "lt"),
        ("%dbg lii loss", "li"),
        ("%dbg li --recursve loss", "--recursive"),
        ("%lazy onn", "on"),
        ("%lazy on --devise cpu", "--device"),
        ("%lazy on --device tpu", "cpu:0"),
        ("%lazy on --history lots", "200MB"),
        ("%devices --cpus 3", "Restart"),
        ("%summaries 'runs", "quotation"),
    ],
)
def test_a_mistake_gets_one_line_of_advice(shell, capsys, line, advice):
    run(shell, "plain = jnp.ones(2)\nwith toolkit.lazy(): loss = plain.sum()\n%dbg loss")
    capsys.readouterr()
    assert isinstance(shell.run_cell(line).error_in_exec, toolkit.ToolkitError)
    shown = "".join(capsys.readouterr())
    assert advice in shown
    assert "Traceback" not in shown and ".py" not in shown


def test_an_error_in_a_cell_leaves_lazy_mode_working(shell):
    shell.run_cell("%lazy on\nx = jnp.ones(2) * 3\nraise KeyboardInterrupt")
    assert run(shell, "x + 1").tolist() == [4, 4]


@pytest.mark.parametrize("timer", ["%timeit -n 3 -r 2 -q", "%time", "%time y ="])
def test_timers_include_pending_work(shell, timer):
    run(shell, "%lazy on\nx = jnp.ones(3)")
    cell = f"before = toolkit.metrics().executions\n{timer} jnp.sin(x) + 1\n"
    assert run(shell, cell + "toolkit.metrics().executions - before") == (6 if "-n" in timer else 1)


def test_summaries_log_an_unmodified_loop(shell, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(shell, f'%summaries {tmp_path} --tensors "lo\\w+"')
    run(
        shell,
        "w = jnp.ones(2)\nfor _ in range(3):\n"
        " loss, g = jax.value_and_grad(lambda v: v.sum())(w)\n w -= g",
    )
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [(0, 2), (1, 0), (2, -2)]


def test_devices_marks_the_one_in_use(shell):
    rows = str(run(shell, "%lazy on --device /device:CPU:2\n%devices")).splitlines()
    assert [row.split()[0] for row in rows if "in use" in row] == ["cpu:2"]


@pytest.mark.parametrize("magic", MAGICS)
def test_each_magic_has_help(shell, magic):
    assert len(shell.object_inspect(f"%{magic}")["docstring"]) > 30


def test_reloading_and_unloading_leave_nothing_behind(shell):
    def state():
        callbacks = {event: list(items) for event, items in shell.events.callbacks.items()}
        magics = {kind: dict(table) for kind, table in shell.magics_manager.magics.items()}
        return callbacks, magics, jax.custom_jvp.__call__, jax.make_array_from_single_device_arrays

    run(shell, "%unload_ext toolkit")
    before = state()
    run(shell, "%load_ext toolkit\n%lazy on\nx = jnp.ones(3) + 1")
    run(shell, "%reload_ext toolkit\n%lazy on\ny = x + jnp.zeros((17, 3))")
    run(shell, "z = y * 2\n%unload_ext toolkit")
    gc.collect()
    assert state() == before
    assert not is_lazy(jnp.ones(2) + 1)
    assert shell.user_ns["z"].sum() == 17 * 3 * 4
