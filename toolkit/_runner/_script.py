"""Running a script or a module as `__main__`, with what `python` would have set up."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence


def new_main() -> types.ModuleType:
    """An empty `__main__`. It stays, since `pickle` and `atexit` handlers look there."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main


def run_module(name: str, arguments: Sequence[str]) -> None:
    sys.argv[:] = "-m", *arguments
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # It is what `python -m` calls.


def run_script(main: types.ModuleType, script: str, arguments: Sequence[str]) -> None:
    """`script` is a file, a folder or a zip that has a `__main__.py`, or `-` for standard input."""
    sys.argv[:] = script, *arguments
    path = os.path.join(os.getcwd(), script)
    first = slice(0 if sys.flags.safe_path else 1)  # `python -m` has put its folder there.
    if script == "-":
        path, source, folder = "<stdin>", sys.stdin.buffer.read(), ""
    elif pkgutil.get_importer(path):
        sys.path[first] = [path]
        return runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        source, folder = _read(path), os.path.dirname(os.path.realpath(path))
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    sys.path[first] = [folder] * first.stop
    vars(main).update(__file__=path, __cached__=None)
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        message = f"can't open file {path!r}: [Errno {error.errno}] {error.strerror}"
        print(f"python -m toolkit run: {message}", file=sys.stderr)
        raise SystemExit(2) from None


def print_traceback(error: BaseException) -> None:
    """Show an error as `python` would have, without the runner's frames, and only once."""
    entry = error.__traceback__
    while entry and os.path.dirname(entry.tb_frame.f_code.co_filename) == os.path.dirname(__file__):
        entry = entry.tb_next
    try:
        sys.excepthook(type(error), error.with_traceback(entry), entry)
    except Exception:  # The script's own hook has failed.
        sys.__excepthook__(type(error), error, entry)
    sys.excepthook = lambda *_: None
