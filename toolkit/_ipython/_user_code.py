"""Running the Python that a magic is given, in the user's namespace."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Callable
from typing import TypeVar

import jax
from IPython.core.interactiveshell import InteractiveShell

from .. import debugger, runtime
from .._display import close_matches, did_you_mean
from .._progress import USER_CODE, report, shown
from .._source import CELL_MAGIC
from ..errors import UsageError
from ..graph import Graph

__tracebackhide__ = True  # An error in the user's code shows the user's frames.

T = TypeVar("T")


def run_source(shell: InteractiveShell, source: str) -> object:
    """Run Python as a cell would, and give the value of its last expression."""
    code = shell.transform_cell(source)
    filename = shell.compile.cache(code, shell.displayhook.prompt_count, raw_code=source)
    tree = shell.transform_ast(shell.compile.ast_parse(code, filename))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(shell.compile(tree, filename, "exec"), shell.user_global_ns, shell.user_ns)
    if last is None:
        return None
    expression = shell.compile(ast.Expression(last.value), filename, "eval")
    return eval(expression, shell.user_global_ns, shell.user_ns)


def look_at(
    shell: InteractiveShell, magic: str, line: str, cell: str | None, look: Callable[[object], T]
) -> T:
    """Call `look` on the value of an expression or a cell, while its work is still pending.

    With neither, `%why` and `%dbg` look at the last error.
    """
    source = line.strip() if cell is None else f"{line.strip() or CELL_MAGIC + magic}\n{cell}"
    if not source.strip():
        if magic in ("dbg", "why") and (error := getattr(sys, "last_value", None)):
            return look(error)
        raise UsageError(f"%{magic} needs an expression, as in `%{magic} loss`.")
    if source.isidentifier() and source not in shell.user_ns:
        names = [name for name, x in shell.user_ns.items() if name[0] != "_" and has_arrays(x)]
        close = close_matches(source, [*names, *(debugger.COMMANDS if magic == "dbg" else ())])
        hint = did_you_mean(close) or f"Try `%{magic}?`."
        raise UsageError(f"There is no variable {source!r}. {hint}")
    with shown(), contextlib.nullcontext() if runtime.is_active() else runtime.lazy_cell():
        report(USER_CODE)
        value = run_source(shell, source)
        report("Working")
        if value is None:
            raise UsageError(f"%{magic} needs a value: end with an expression that gives one.")
        return look(value)


def has_arrays(value: object) -> bool:
    if isinstance(value, Graph | debugger.Debugger):
        return True
    with contextlib.suppress(Exception):  # Any of the user's objects can be here.
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return False
