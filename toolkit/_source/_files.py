"""Whose a source file is, and what to call it."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
import re
import site
import sys
import sysconfig
import warnings
from types import FrameType
from typing import NamedTuple

from .. import errors
from .._compat import jaxprs

PACKAGE_DIR = os.path.join(os.path.dirname(errors.__file__), "")  # A public module never moves.
_LIBRARY_DIRS = tuple(
    os.path.join(path, "")
    for path in (
        sysconfig.get_path("stdlib"),
        os.path.dirname(os.__file__),
        *site.getsitepackages(),
    )
)

CELL_MAGIC = "# %%"  # It begins the line that stands for one of our own, in the code that it runs.
_MARKS = {"run_line_magic": "%", "run_cell_magic": "%%", "system": "!", "getoutput": "!"}
_IPYTHONS_CALL = re.compile(rf"(\s*|.*= *)get_ipython\(\)\.({'|'.join(_MARKS)})\((.*)\)")


class Frame(NamedTuple):
    """One level of a call stack, as plain data that can be shown and saved."""

    file: str
    line: int
    function: str


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether a file lies outside site-packages, the standard library, JAX and toolkit."""
    others = *_LIBRARY_DIRS, PACKAGE_DIR, jaxprs.JAX_DIR, "<frozen "
    return not (path.startswith(others) or is_installed(path))


def is_installed(path: str) -> bool:
    """Whether a path is that of an installed package, on this machine or any other."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def is_only_looking(frame: FrameType | None) -> bool:
    """Whether a frame reads an array for toolkit or for a plot, and so not for the program."""
    while frame:
        package, _, module = str(frame.f_globals.get("__name__")).partition(".")
        if package not in ("jax", "numpy") and not module.startswith("_compat.patches"):
            return package in ("toolkit", "matplotlib")
        frame = frame.f_back
    return False


def warn_at_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into toolkit, however many of our own frames lie between."""
    frame, level = sys._getframe(1), 2
    while frame.f_code.co_filename.startswith((PACKAGE_DIR, contextlib.__file__)) and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def as_typed(line: str) -> str:
    """A line of a cell, with the magic or the shell command that IPython rewrote as Python."""
    if line.startswith(CELL_MAGIC):
        return line.removeprefix("# ")
    if "get_ipython()." not in line or not (call := _IPYTHONS_CALL.fullmatch(line)):
        return line
    head, method, arguments = call.groups()
    with contextlib.suppress(SyntaxError, ValueError):
        words = ast.literal_eval(f"[{arguments}]")[:2]  # The third is a cell magic's cell.
        if all(isinstance(word, str) and "\n" not in word for word in words):
            mark = "!!" if method == "getoutput" and not head.strip() else _MARKS[method]
            return f"{head}{mark}{' '.join(words)}".rstrip()
    return line


def cell_label(path: str) -> str | None:
    """Such as "cell 4" for the file that IPython made for a cell, and otherwise None."""
    if match := re.fullmatch(r"<ipython-input-([0-9]+)-[0-9a-f]+>", path):
        return f"cell {match[1]}"
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return None
    number = getattr(shell.compile, "_filename_map", {}).get(path)
    if number is None and "ipykernel" in path:  # IPython 7 keeps no map, but it has the cells.
        text, cells = "".join(linecache.getlines(path)).strip(), shell.history_manager
        same = [n for n, cell in enumerate(cells.input_hist_parsed) if cell.strip() == text]
        number = same[-1] if same and text else None
    return None if number is None else f"cell {number}"
