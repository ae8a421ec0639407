"""Whether Python raised an error because of an array's values, and on which flag."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from ... import runtime
from ..._compat import Value
from ..._source import Frame, statements_around
from ...graph import Graph, Tensor
from ._frames import frames_of

_BAD_VALUES = re.compile(r"(\b|_)(is|non)?(nans?|infs?|infinity|finite)(\b|_)", re.IGNORECASE)


class Guard(NamedTuple):
    """The test of an `if` around the `raise`, or of the `assert`."""

    test: ast.expr
    frame: Frame  # Where it begins.
    variables: dict[str, Value]

    def flags(self) -> Iterator[tuple[jax.Array, np.ndarray]]:
        """The lazy boolean arrays that it names, each with the elements that decided it."""
        words = {getattr(node, "id", getattr(node, "attr", None)) for node in ast.walk(self.test)}
        for value in self.variables.values():
            if runtime.has_history(value) and value.dtype == np.bool_:
                flags = np.asarray(value)
                if flags.all() or not flags.any():
                    yield value, np.ones(flags.shape, bool)
                elif len(words & {"all", "any"}) == 1:
                    yield value, np.asarray(flags == ("any" in words))

    def computed_flag(self, graph: Graph) -> Tensor | None:
        """The last flag that the test itself computed, in a graph of all that ran."""
        file, first, function = self.frame
        lines = {Frame(file, n, function) for n in range(first, (self.test.end_lineno or 0) + 1)}
        nodes = (node for node in reversed(graph.body.nodes) if not lines.isdisjoint(node.stack))
        last = next((node for node in nodes if node.inputs), None)
        is_flag = last and [(t.dtype, t.nbytes) for t in last.outputs] == [(np.bool_, 1)]
        return last.outputs[0] if last and is_flag else None


def guard_of(error: BaseException) -> Guard | None:
    """The test that led straight to an error's `raise`, or that its `assert` made."""
    if not (frames := frames_of(error)):
        return None
    frame, line = frames[0]
    code, around = frame.f_code, statements_around(frame.f_code.co_filename, line)
    if not around or not isinstance(around[-1], ast.Raise | ast.Assert):
        return None
    tests = ast.If, ast.Assert, ast.FunctionDef, ast.AsyncFunctionDef, ast.Try
    statement = next((s for s in reversed(around) if isinstance(s, tests)), None)
    if not isinstance(statement, ast.If | ast.Assert):
        return None
    test, space = statement.test, {**frame.f_globals, **frame.f_locals}
    names = (node.id for node in ast.walk(test) if isinstance(node, ast.Name))
    variables = {name: space[name] for name in names if name in space}
    return Guard(test, Frame(code.co_filename, test.lineno, code.co_qualname), variables)


def mentions_bad_values(error: BaseException) -> bool:
    """Whether an error, or the test that led to it, speaks of NaN or infinity."""
    guard = guard_of(error)
    return bool(_BAD_VALUES.search(f"{error} {ast.unparse(guard.test) if guard else ''}"))


def message_of(error: BaseException) -> str:
    """What an error says or, for a bare `assert`, what it tested."""
    if text := str(error).strip():
        return text
    guard = guard_of(error)
    return ast.unparse(guard.test) if guard else type(error).__name__
