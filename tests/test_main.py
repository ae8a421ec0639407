"""`python -m toolkit FILE`."""

import io
import os
import subprocess
import sys

import jax.numpy as jnp
import pytest

import toolkit
from toolkit.__main__ import main


def model(x):
    shifted = x - 1
    return jnp.log(shifted)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "run"
    toolkit.debug(model, jnp.array([0.0, 3.0])).save(path)
    return str(path)


def test_a_script_of_commands_as_windows_saves_it(saved):
    script = (
        "\ufeffpt shifted\r\n\r\n# A note.\r\npt nothing\r\nps test_main.py\r\nexit\r\nhelp\r\n"
    )
    command = [sys.executable, "-X", "utf8", "-m", "toolkit", saved]
    done = subprocess.run(command, input=script, capture_output=True, encoding="utf-8")
    assert "[-1.0  2.0]" in done.stdout
    assert "shifted = x - 1" in done.stdout
    assert "\nCommands" not in done.stdout
    assert "no node named 'nothing'" in done.stderr
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)


def test_a_pipe_whose_encoding_lacks_our_characters(saved):
    done = subprocess.run(
        [sys.executable, "-m", "toolkit", saved],
        input=b"ps test_main.py\rpt caf\xe9\x81\npt shifted\n",
        env={**os.environ, "PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert b"shifted = x - 1" in done.stdout
    assert b"[-1.0  2.0]" in done.stdout
    assert b"no node named 'caf\xe9" in done.stderr


def test_typing_goes_on_after_an_error(saved, monkeypatch, capsys):
    terminal = io.StringIO("oops\nev `x`.sum()\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    assert main([saved]) == 0
    assert "\n3.0\n" in capsys.readouterr().out


def test_the_commands_after_set_see_the_edited_run(saved, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("set x[0] 5\nev `shifted`.sum()\n"))
    assert main([saved]) == 0
    shown = capsys.readouterr().out
    assert "1 element, to or from NaN" in shown and "\n6.0\n" in shown


def test_a_graph_and_a_missing_file(tmp_path, capsys):
    toolkit.trace(model, jnp.ones(2)).save(path := str(tmp_path / "graph"))
    assert main([path, "-c", "lo x"]) == 0
    assert "(1) shifted" in capsys.readouterr().out
    assert main([path + "2"]) == 1
    assert "graph2" in capsys.readouterr().err
