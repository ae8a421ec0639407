"""`python -m toolkit run` and `pytest --why`, in real processes. Python itself is the oracle."""

import importlib.metadata
import os
import pathlib
import signal
import socket
import subprocess
import sys
import textwrap
import tomllib

import pytest

import toolkit
from tests.summary.reading import scalars

ROOT = pathlib.Path(__file__).parents[2]
RUN = "-m", "toolkit", "run"
TRAINING = """
    import sys
    import jax, jax.numpy as jnp

    @jax.jit
    def step(w, batch):
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((w - jnp.log(batch)) ** 2))(w)
        return w - 0.1 * gradient, loss

    def main():
        w = jnp.zeros(2)
        for i in range(20):
            w, loss = step(w, jnp.array([1.0, -1.0 if i == int(sys.argv[1]) else 2.0]))
            if "--strict" in sys.argv:
                assert jnp.isfinite(loss)
        print(f"{loss:.2f}")
        for i in range(100):
            right = (w > i).mean()
            float(right)

    padded = jnp.where(jnp.arange(3) < 2, 1.0, jnp.nan)
    main()
"""


@pytest.fixture
def python(tmp_path):
    def start(*arguments, **files):
        for name, text in files.items():
            (tmp_path / "code").mkdir(exist_ok=True)
            (tmp_path / "code" / f"{name}.py").write_text(textwrap.dedent(text))
        folders = str(ROOT), str(tmp_path / "site"), os.environ.get("PYTHONPATH")
        path = os.pathsep.join(filter(None, folders))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}, "text": True}
        return subprocess.Popen([sys.executable, *arguments], **pipes, **options)

    return start


def outcome(process, typed=""):
    try:
        out, err = process.communicate(typed, timeout=240)
    finally:
        process.kill()
    return process.returncode, out, err


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "sys.exit(3)",
        "sys.exit('No.')",
        "1 / 0",
        f"os.kill(os.getpid(), {signal.SIGINT:d})",
        f"os.kill(os.getpid(), {signal.SIGTERM:d})",
        "(]",
    ],
)
def test_a_script_cannot_tell_it_from_python(python, ending):
    script = f"""
        import atexit, os, pickle, sys, helper
        class Own: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
        print(sys.argv, sys.path, __name__, __file__, __spec__, "jax" in sys.modules)
        print(input(), flush=True)
        {ending}
    """
    arguments = "code/script.py", "--save", "-m", "--", "a b"
    expected = outcome(python(*arguments, script=script, helper=""), "typed\n")
    assert ("typed" in expected[1]) != (ending == "(]")
    assert outcome(python(*RUN, *arguments), "typed\n") == expected


@pytest.mark.parametrize("target", [("-m", "code.__main__"), ("-mjson.tool",), ("code",), ("-",)])
def test_modules_folders_and_standard_input_run_as_under_python(python, target):
    text = "import sys; print(sys.argv, sys.path, __name__)"
    typed = text if target == ("-",) else "[1]"
    expected = outcome(python(*target, __main__=text, __init__=""), typed)
    assert expected[0] == 0 and outcome(python(*RUN, *target), typed) == expected


@pytest.mark.parametrize(
    ("arguments", "said"),
    [((), "name a script"), (("absent.py",), "can't open"), (("--save", "no/x", "a.py"), "folder")],
)
def test_a_wrong_command_line_runs_nothing(python, arguments, said):
    status, _, err = outcome(python(*RUN, *arguments))
    assert status == 2 and said in err


def test_a_healthy_script_prints_and_writes_nothing_more(python, tmp_path):
    script = """
        import os
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax
        jax.config.update("jax_num_cpu_devices", 3)
        import toolkit.runtime
        print(jax.numpy.ones(1).dtype, jax.device_count(), toolkit.runtime.is_active())
    """
    script = textwrap.dedent(script) + textwrap.dedent(TRAINING)
    status, out, err = outcome(python(*RUN, "code/script.py", "99", script=script))
    assert (status, out.splitlines()[0], err) == (0, "float64 3 True", "")
    assert [path.name for path in tmp_path.iterdir()] == ["code"]


def test_a_script_that_ends_with_nan_gets_the_diagnosis_and_keeps_its_status(python, tmp_path):
    options = "--save", "bad.run", "--summaries", "logs"
    status, out, err = outcome(python(*RUN, *options, "code/train.py", "12", train=TRAINING))
    assert (status, out) == (0, "nan\n")
    assert "at step 12" in err and "train.py:7" in err and "logarithm of a negative" in err
    assert toolkit.load(tmp_path / "bad.run").why().step == 12
    assert len(scalars(tmp_path / "logs")["step/loss"]) == 20


def test_the_last_arrays_count_though_no_variable_holds_them(python):
    script = """
        import jax, jax.numpy as jnp
        def main():
            drain, level = jax.jit(lambda h: h - jnp.sqrt(h)), jnp.array([400.0, 9.0])
            for _ in range(12):
                level = drain(level)
        main()
    """
    status, _, err = outcome(python(*RUN, "code/script.py", script=script))
    assert status == 0 and "at step 5" in err and "root of a negative" in err


def test_a_script_that_dies_shows_its_traceback_and_then_the_diagnosis(python):
    status, _, err = outcome(python(*RUN, "code/train.py", "12", "--strict", train=TRAINING))
    assert status == 1 and err.count("Traceback") == 1 and "_runner" not in err
    assert err.index("AssertionError") < err.index("at step 12")


def test_a_failure_of_the_diagnosis_hides_nothing(python):
    script = """
        import toolkit.debugger
        toolkit.debugger.Ending.why = lambda self: 1 / 0
        raise SystemExit(7)
    """
    status, _, err = outcome(python(*RUN, "code/script.py", script=script))
    assert status == 7 and "the diagnosis failed: ZeroDivisionError" in err


def test_check_reports_on_the_last_step(python):
    script = """
        import jax.numpy as jnp
        def main():
            table = jnp.arange(3.0) * 2
            print(table[jnp.array([0, 7])].sum())
        main()
    """
    status, _, err = outcome(python(*RUN, "--check", "code/script.py", script=script))
    assert status == 0 and "script.py:5" in err


@pytest.mark.parametrize("ending", ["", "assert rank == 0"])
def test_each_process_saves_its_part_and_none_hangs(python, tmp_path, ending):
    script = f"""
        import sys
        import jax, jax.numpy as jnp, numpy as np
        rank = int(sys.argv[2])
        jax.distributed.initialize(f"127.0.0.1:{{sys.argv[1]}}", 2, rank)
        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
        x = jax.make_array_from_process_local_data(rows, np.float32([1, 1 - 2 * rank]))
        loss = jax.jit(lambda x: jnp.log(x).sum())(x)
        print(float(loss))
        {ending}
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    command = *RUN, "--save", "bad.run", "code/script.py", port
    workers = python(*command, "0", script=script), python(*command, "1")
    statuses, _, errors = zip(*map(outcome, workers))
    assert statuses == (0, int(bool(ending)))
    assert all(("logarithm of a negative" in err) != bool(ending) for err in errors)
    assert toolkit.load(tmp_path / "bad.0.run", tmp_path / "bad.1.run").why().index == (3,)


def test_the_plugin_explains_failing_tests_and_imports_no_jax_unless_asked(python, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    ((name, module),) = project["entry-points"]["pytest11"].items()
    if not importlib.metadata.entry_points(group="pytest11", value=module):  # A bare checkout.
        (installed := tmp_path / "site" / "installed-0.dist-info").mkdir(parents=True)
        (installed / "METADATA").write_text("Name: installed\nVersion: 0\n")
        (installed / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}\n")
    tests = """
        import sys
        import numpy as np
        import pytest

        def test_alone():
            assert "toolkit._pytest" in sys.modules and "jax" not in sys.modules

        @pytest.fixture
        def jnp():
            return pytest.importorskip("jax.numpy")

        @pytest.fixture
        def roots(jnp):
            return jnp.sqrt(jnp.arange(2.0) - 1)

        def test_fixture(roots):
            assert roots.sum() > 0

        def test_temporary(jnp):
            np.testing.assert_allclose(np.array(jnp.log(jnp.arange(2.0) - 3)), [0, 0])

        def test_finite(jnp):
            assert jnp.ones(2).sum() == 3
    """
    plugins = "-m", "pytest", "-q", "-p", "no:jaxtyping", "-p", "no:hypothesispytest"
    assert outcome(python(*plugins, "-k", "alone", test_them=tests))[0] == 0
    status, out, _ = outcome(python(*plugins, "--why"))
    assert status == 1 and "3 failed, 1 passed" in out and out.count("- why -") == 2
    assert out.index("root of a negative") < out.index("logarithm of a negative")
