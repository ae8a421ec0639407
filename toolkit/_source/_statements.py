"""Statements, read from source text."""

from __future__ import annotations

import ast
import itertools
import linecache
from collections.abc import Sequence
from types import CodeType


def statement_at(lines: Sequence[str], number: int) -> str:
    """A line, counted from 1, with those that its open brackets carry it on to."""
    found, depth = [], 0
    for line in lines[number - 1 :] if number > 0 else ():
        found.append(code := line.partition("#")[0])
        depth += sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))
        if depth <= 0:
            break
    return "\n".join(found).strip()


def statements_around(file: str, line: int) -> list[ast.stmt]:
    """The statements that hold a line, outermost first. There are none without the source."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    return [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]


def expression_at(code: CodeType, offset: int) -> ast.expr | ast.stmt | None:
    """What the instruction at an offset was compiled from."""
    first, last, *columns = next(itertools.islice(code.co_positions(), offset // 2, None))
    around = statements_around(code.co_filename, first or 0)
    for node in ast.walk(around[-1]) if around else ():
        if isinstance(node, ast.expr | ast.AugAssign):
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            if (start, end) == ((first, columns[0]), (last, columns[1])):
                return node
    return None
