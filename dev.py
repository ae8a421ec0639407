"""Set up a local environment, and use it. It needs only Python and pip.

python dev.py lab             open JupyterLab on the first tutorial
python dev.py test [ARG ...]  run the tests, with any arguments for pytest

Each has an environment of its own: the lab needs a JAX on which Flax's nnx imports, and the tests
take the newest. TOOLKIT_VENV names another folder for it.
"""

import os
import pathlib
import shutil
import subprocess
import sys
import venv

ROOT = pathlib.Path(__file__).resolve().parent
FOLDERS = {"lab": ".venv-lab", "test": ".venv"}  # By the extra that is installed there.


def install(extra):
    """The environment for an extra, which is installed again when the dependencies change."""
    home = ROOT / os.environ.get("TOOLKIT_VENV", FOLDERS[extra])
    wanted, done = (ROOT / "pyproject.toml").read_bytes(), home / f"installed-{extra}"
    if done.exists() and done.read_bytes() == wanted:
        return home
    print(f"Installing into {home}. The first time takes a few minutes.", flush=True)
    if not (home / "pyvenv.cfg").exists():
        venv.create(home, with_pip=True)
    if run(home, "pip", "install", "--quiet", "--no-compile", "--editable", f".[{extra}]"):
        sys.exit("The install failed: see pip's message above.")
    done.write_bytes(wanted)
    return home


def run(home, *module):
    scripts = home / ("Scripts" if os.name == "nt" else "bin")
    env = os.environ | {"PATH": os.pathsep.join((str(scripts), os.environ.get("PATH", "")))}
    return subprocess.call([str(scripts / "python"), "-m", *module], cwd=ROOT, env=env)


def lab(*arguments):
    home = install("lab")
    first = min(ROOT.glob("tutorials/01_*.ipynb")).relative_to(ROOT).as_posix()
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    return run(home, "jupyterlab", f"--LabApp.default_url=/lab/tree/{first}", *as_root, *arguments)


def test(*arguments):
    home = install("test")
    if not shutil.which("chromium"):
        print("There is no `chromium` on PATH, so the browser tests are left out.", flush=True)
        arguments = "-m", "not browser", *arguments
    return run(
        home, "pytest", "-n", "auto", "--maxprocesses", "4", "--dist", "loadfile", *arguments
    )


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("toolkit needs Python 3.11 or later.")
    if sys.argv[1:2] not in (["lab"], ["test"]):
        sys.exit(__doc__)
    try:
        sys.exit({"lab": lab, "test": test}[sys.argv[1]](*sys.argv[2:]))
    except KeyboardInterrupt:
        sys.exit(130)
