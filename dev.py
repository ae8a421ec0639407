"""Set up a local environment, and use it. It needs only Python and pip.

python dev.py lab             open JupyterLab on the first tutorial
python dev.py test [ARG ...]  run the tests, with any arguments for pytest
"""

import os
import pathlib
import shutil
import subprocess
import sys
import venv

ROOT = pathlib.Path(__file__).resolve().parent
HOME = ROOT / os.environ.get("TOOLKIT_VENV", ".venv")
SCRIPTS = HOME / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(SCRIPTS / "python")


def install(extra):
    """Install the project with an extra, unless that was done since its dependencies changed."""
    wanted, done = (ROOT / "pyproject.toml").read_bytes(), HOME / f"installed-{extra}"
    if done.exists() and done.read_bytes() == wanted:
        return
    print(f"Installing into {HOME}. The first time takes a few minutes.", flush=True)
    if not (HOME / "pyvenv.cfg").exists():
        venv.create(HOME, with_pip=True)
    if run("pip", "install", "--quiet", "--no-compile", "--editable", f".[{extra}]"):
        sys.exit("The install failed: see pip's message above.")
    done.write_bytes(wanted)


def run(*module):
    path = os.pathsep.join((str(SCRIPTS), os.environ.get("PATH", "")))
    return subprocess.call([PYTHON, "-m", *module], cwd=ROOT, env=os.environ | {"PATH": path})


def lab(*arguments):
    install("notebook")
    first = min(ROOT.glob("tutorials/01_*.ipynb")).relative_to(ROOT).as_posix()
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    return run("jupyterlab", f"--LabApp.default_url=/lab/tree/{first}", *as_root, *arguments)


def test(*arguments):
    install("test")
    if not shutil.which("chromium"):
        print("There is no `chromium` on PATH, so the browser tests are left out.", flush=True)
        arguments = "-m", "not browser", *arguments
    return run("pytest", "-n", "auto", "--maxprocesses", "4", "--dist", "loadfile", *arguments)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("toolkit needs Python 3.11 or later.")
    if sys.argv[1:2] not in (["lab"], ["test"]):
        sys.exit(__doc__)
    try:
        sys.exit({"lab": lab, "test": test}[sys.argv[1]](*sys.argv[2:]))
    except KeyboardInterrupt:
        sys.exit(130)
