"""The magics, in a real IPython shell."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import toolkit
from tests.runtime.support import counting
from tests.summary.disks import full_disk
from tests.summary.reading import scalars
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


def test_a_cells_source_is_shown_as_it_was_typed(shell):
    lines = [
        "%lazy on",
        "if False:",
        "    !echo 'a b'",
        "    here = %pwd",
        "x = jnp.sin(jnp.ones(3))",
    ]
    for head in [], ["%%lazy --history 1GB"]:
        typed = [*head, *lines[bool(head) :]]
        run(shell, "\n".join(typed))
        debugger = run(shell, "toolkit.debug(x)")
        assert debugger.sources.lines(debugger.graph.node("x").frame.file) == typed


LOOP = """%lazy on
w = jnp.ones(3)
for i in range(12):
    loss, slope = jax.value_and_grad(lambda w: jnp.sum(w**2))(w)
    w = w - 0.1 * slope
"""


def test_history_shows_the_run_and_summaries_writes_it_in_hindsight(shell, tmp_path):
    run(shell, LOOP)
    history = run(shell, "%history loss")
    data, _ = history._repr_mimebundle_()
    assert len(history) == 12 and "<svg" in data["image/svg+xml"]
    for i, line in enumerate(["--every 5 --of [loss, w]", "--of loss --tensors loss --every 5"]):
        run(shell, f"%summaries {tmp_path}/{i} {line}")
        steps, losses = zip(*scalars(tmp_path / str(i))["loss"])
        assert steps == (0, 5, 10)
        np.testing.assert_allclose(losses, 3 * 0.64 ** np.array(steps), rtol=1e-5)
    for line in "%summaries runs --of", "%summaries off --of loss":
        with pytest.raises(toolkit.ToolkitError, match="Give a directory and a value"):
            run(shell, line)
    with pytest.raises(toolkit.ToolkitError, match=r"no variable 'los'.* Did you mean loss"):
        run(shell, "%history los")


@pytest.mark.parametrize("line", ["", "-n", "1-2", "2", "1 2", "-g first", "-l 5", "1:3", "{n}"])
def test_ipythons_own_history_still_works(shell, capsys, line):
    run(shell, "first = 1")
    run(shell, "n = 1")
    run(shell, f"%history {line}")
    ours = capsys.readouterr().out
    run(shell, "%unload_ext toolkit")
    run(shell, f"%history {line}")
    theirs = capsys.readouterr().out
    assert ours.split("%hist")[0] == theirs.split("%hist")[0]
    assert ours or line.startswith(("-g", "-l"))  # Those two need IPython's database.


def test_unloading_gives_history_back(shell):
    run(shell, "%reload_ext toolkit\n%unload_ext toolkit")
    assert type(shell.find_line_magic("history").__self__).__name__ == "HistoryMagics"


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


def test_dbg_goes_on_with_the_edited_run(shell):
    run(shell, "%%lazy\nh = jnp.arange(4.0) + 1\nr = h * 2")
    run(shell, "%dbg r\n%dbg set h[:2] 0")
    assert run(shell, "%dbg pt r").data.tolist() == [0, 0, 6, 8]


def test_why_names_the_cell_and_opens_its_debugger(shell):
    run(shell, "%lazy on\nx = jnp.arange(3.0) - 1\nroot = jnp.sqrt(x)\nloss = root.sum()")
    diagnosis = run(shell, "%why loss")
    assert (diagnosis.tensor.removesuffix(":0"), diagnosis.line) == ("root", 3)
    assert "nan" in str(run(shell, "%dbg pt root"))
    assert run(shell, "%why x") is None


def test_check_takes_a_step_and_what_to_ignore(shell):
    run(shell, "%lazy on\nx = jnp.ones(4)\nfor i in range(6):\n    x = x + x[jnp.array([i])]")
    (finding,) = run(shell, "%check x")
    assert (finding.rule, finding.line) == ("read-out-of-bounds", 4)
    assert run(shell, f"%dbg pt {finding.tensor}").data == 32
    assert not run(shell, "%check --ignore key-reuse --step 2 x")
    assert not run(shell, "%check --step 5 --ignore read-out-of-bounds x")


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
        ("%summaries runs/{absent}", "'absent' is not defined"),
        ("%dbg pt loss -w $absent.npy", "'absent' is not defined"),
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


TRAIN = "for _ in range(2):\n loss, g = jax.value_and_grad(lambda v: v.sum())(w)\n w -= g"


def test_a_logdir_takes_the_values_of_variables(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SWEEP", "sweep")
    folders = {
        "lr_{lr}": "lr_0.1",
        "{lr:.0e}_{ 2 * lr }": "1e-01_0.2",
        "{config['name']}": "it's {two} words",
        "$SWEEP/${lr}/$lr": "sweep/0.1/0.1",
        "{{lr}}$$": "{lr}$",
        "try#2  # It's {a comment}.": "try#2",
    }
    run(shell, "lr, config = 0.1, {'name': \"it's {two} words\"}")
    run(shell, "def start(rate):\n %summaries local_{rate} --tensors 'los{2}$'")
    with pytest.warns(UserWarning, match="ran no step"):
        for line, folder in folders.items():
            run(shell, f"%summaries {line}")
            assert len(list((tmp_path / folder).glob("events.*"))) == 1
        run(shell, "start(3)")
    run(shell, f"w = jnp.ones(2)\n{TRAIN}")
    assert scalars(tmp_path / "local_3") == {"loss": [(0, 2), (1, 0)]}


def test_a_debugger_command_takes_variables_in_its_paths(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(shell, "%%lazy\nh = jnp.arange(2.0) + 1\nname = 'a \"b\"'")
    run(shell, "%dbg h")
    run(shell, "%dbg pt h --write_path={name}.npy")
    run(shell, "%dbg ev {'k': `h`}['k'] * 2 -w {name}2.npy")
    run(shell, "%dbg ev len({1: 2}) + `h`.sum() > {name}.txt")
    assert [np.load(f'a "b"{n}.npy').tolist() for n in ("", 2)] == [[1, 2], [2, 4]]
    assert "4.0" in (tmp_path / 'a "b".txt').read_text()


@pytest.mark.parametrize("mistake", ["new --tensors '*w'", "new --every 0", "file/new", "{absent}"])
def test_a_bad_line_leaves_the_logger_running(shell, tmp_path, monkeypatch, mistake):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    run(shell, "%summaries good --tensors loss")
    assert isinstance(shell.run_cell(f"%summaries {mistake}").error_in_exec, toolkit.ToolkitError)
    run(shell, f"w = jnp.ones(2)\n{TRAIN}")
    assert scalars(tmp_path / "good") == {"loss": [(0, 2), (1, 0)]}


@pytest.mark.filterwarnings("default:.*Cannot write")  # If the writing thread meets it first.
def test_a_full_disk_costs_a_cell_one_line(shell, tmp_path, capsys):
    run(shell, f"%summaries {tmp_path} --tensors loss")
    with full_disk(60):
        run(shell, f"w = jnp.ones(2)\n{TRAIN}")
    shown = "".join(capsys.readouterr())
    assert "Cannot write summaries" in shown and "Traceback" not in shown
    run(shell, "%summaries off")
    assert scalars(tmp_path) == {"loss": [(0, 2), (1, 0)]}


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


def test_bare_why_and_dbg_look_at_the_last_error(shell, capsys):
    run(shell, "%lazy on\nstale = jnp.log(-jnp.ones(2))")
    assert shell.run_cell("root = jnp.sqrt(jnp.arange(2.0) - 1)\nint(root[0])").error_in_exec
    assert run(shell, "%why").tensor == "root:0"
    run(shell, "%dbg")
    assert run(shell, "%dbg pt root").data is not None
    assert shell.run_cell("del root, stale\n1 / 0").error_in_exec
    assert run(shell, "%why") is None
    assert "The frames of that error hold no NaN or inf" in capsys.readouterr().out


def test_a_line_may_end_in_a_comment(shell):
    run(shell, LOOP)
    run(shell, "%dbg loss --step 1  # the user's second step")
    assert run(shell, "%dbg pt loss  # it's {unknown}").data == pytest.approx(3 * 0.64)
    assert run(shell, "%dbg ev len('a # b')  # five").data == 5


def test_why_points_to_a_spike_and_explains_it(shell, capsys):
    run(shell, "from tests.analysis.spikes import runs\n%lazy on\nloss = runs.empty_batch()")
    assert run(shell, "%why loss") is None
    assert "Try `%why --step 130 loss`." in capsys.readouterr().out
    found = run(shell, "at = 130\n%why --step {at} loss")
    assert (found.kind, found.step, found.tensor) == ("spike", 130, "x:0")
    assert not run(shell, "%dbg pt x").data.any()
    assert run(shell, "%why --step 100 loss") is None
    assert "Nothing is unusual in step 100" in capsys.readouterr().out
