"""Where in the program an operation came from."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import os
import re
import site
import sys
import sysconfig
from typing import Any, NamedTuple

from .._compat import jaxprs
from .._compat.jaxprs import RawFrame

OWN_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_DIRS = tuple(
    os.path.join(path, "")
    for path in (
        sysconfig.get_path("stdlib"),
        os.path.dirname(os.__file__),
        *site.getsitepackages(),
    )
)


class Frame(NamedTuple):
    """One level of a call stack."""

    file: str
    line: int
    function: str


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether a file lies outside site-packages, the standard library, JAX and toolkit."""
    if path.startswith((*_LIBRARY_DIRS, OWN_DIR, jaxprs.JAX_DIR, "<frozen ")):
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """What the recorder is told about the call behind an operation. Names come from it."""

    frames: tuple[RawFrame, ...] = ()  # Outermost first, JAX's own included.
    scopes: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()
    traced: tuple[RawFrame, ...] = ()  # Those within a jaxpr that was being run, which follow.

    @classmethod
    def of(cls, traceback: Any, name_stack: Any) -> Origin:
        return cls(tuple(jaxprs.raw_frames(traceback)), *jaxprs.name_stack(name_stack))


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
