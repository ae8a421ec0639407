"""The notebooks as files, their badges and install cells, Binder's start, and the runner."""

import importlib.util
import os
import pathlib
import re
import shutil
import subprocess
import sys
import types

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

from binder import links

ROOT = pathlib.Path(__file__).parents[2]
NOTEBOOKS = sorted([*ROOT.glob("tutorials/*.ipynb"), *ROOT.glob("notebooks/*.ipynb")])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_clean_and_its_links_lead_somewhere(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    for target in re.findall(r"\]\((?!https:)([^)#]+)", prose):
        assert (path.parent / target).exists(), target
    if path.parent.name == "tutorials":
        assert 0 < prose.index("## Exercise") < prose.index("### Answer")


def test_the_badges_and_install_cells_are_current():
    stale = [
        path.name for path, text in links.files(ROOT).items() if path.read_text("utf-8") != text
    ]
    assert not stale, "Run `python binder/links.py`."


@pytest.mark.parametrize(
    "address",
    ["https://github.com/o/n", "\ufeffhttps://github.com/o/n.git/\r\n", "git@github.com:o/n.git"],
)
def test_an_address_reaches_the_readme_and_every_notebook(address, tmp_path):
    for folder in "binder", "tutorials", "notebooks":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "README.md").write_text("a\n<!-- badges -->\nold\n<!-- /badges -->\nb\n")
    (tmp_path / "binder" / "address.txt").write_text(address, "utf-8")
    texts = links.files(tmp_path)
    readme = texts.pop(tmp_path / "README.md")
    assert "old" not in readme and f"/github/o/n/blob/main/{links.FIRST})" in readme
    assert "/v2/gh/o/n/main?labpath=tutorials%2F01" in readme
    assert len(texts) == len(NOTEBOOKS)
    for path, text in texts.items():
        assert f"/o/n/blob/main/{path.parent.name}/{path.name})" in text
        assert "%pip install -q git+https://github.com/o/n" in text


def test_an_address_that_is_not_github_is_refused():
    with pytest.raises(SystemExit, match="OWNER/NAME"):
        links.repository_of("o/n; ls")


@pytest.mark.parametrize(
    ("repository", "folder", "missing", "expected"),
    [
        ("", "tutorials", [], []),
        ("", "tutorials", ["toolkit"], ["install -q .."]),
        ("", None, ["sklearn"], ["install -q optax scikit-learn"]),
        ("", None, ["toolkit"], RuntimeError),
        ("o/n", "notebooks", ["toolkit"], ["install -q .."]),
        ("o/n", None, ["toolkit"], ["install -q git+https://github.com/o/n"]),
    ],
)
def test_the_install_cell(repository, folder, missing, expected, tmp_path, monkeypatch):
    cell = links.install_cell(repository, "import jax\nimport optax\nfrom sklearn.a import b")
    code, calls = TransformerManager().transform_cell(cell), []
    shell = types.SimpleNamespace(run_line_magic=lambda _, line: calls.append(line))
    monkeypatch.chdir(ROOT / folder if folder else tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: name not in missing)
        try:
            exec(code, {"get_ipython": lambda: shell})
        except RuntimeError as error:
            assert "%pip install PATH" in str(error)
            calls = RuntimeError
    assert calls == expected


def test_binder_points_tensorboard_at_the_proxy():
    command = [ROOT / "binder" / "start", "printenv", "TENSORBOARD_PROXY_URL"]
    env = os.environ | {"JUPYTERHUB_SERVICE_PREFIX": "/user/a/"}
    assert subprocess.check_output(command, env=env, text=True) == "/user/a/proxy/%PORT%/\n"


def test_the_runner_goes_on_after_a_failure_and_saves_every_notebook(tmp_path):
    (tmp_path / "notebooks").mkdir()
    shutil.copy(ROOT / "notebooks" / "__main__.py", tmp_path / "notebooks")
    for name, code in ("a", "1 / 0"), ("b", "print(6 * 7)"):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
        nbformat.write(notebook, tmp_path / "notebooks" / f"{name}.ipynb")

    def run(*words):
        command = [sys.executable, "-m", "notebooks", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    done = run()
    assert done.returncode == 1 and "a.ipynb FAILED" in done.stdout
    assert "ZeroDivisionError" in (tmp_path / "runs/notebooks/a.ipynb").read_text()
    assert '"42\\n"' in (tmp_path / "runs/notebooks/b.ipynb").read_text()
    assert "Choose from a, b" in run("c").stderr
    assert "would overwrite" in run("--out", "notebooks").stderr
