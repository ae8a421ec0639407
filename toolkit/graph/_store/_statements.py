"""The source that goes into a file: the statements that made nodes, and nothing around them.

Source often has keys and passwords in it. So comments are dropped too, and a string stays only
where it could be part of an operation, as in `jnp.einsum("ij->i", params["w"])`.
"""

from __future__ import annotations

import functools
import tokenize
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from ..._source import is_user_file
from .._graph import Graph
from .._ir import walk

Statement = list[tokenize.TokenInfo]  # A simple statement, or the head of a compound one.

_LAYOUT = tokenize.NL, tokenize.COMMENT, tokenize.NEWLINE, tokenize.ENDMARKER
_HIDDEN = '"..."'


def statements(
    graphs: Iterable[Graph], lines_of: Callable[[str], Sequence[str]]
) -> dict[str, list[str]]:
    """The lines of each source that a graph's stacks mention, with all others blank."""
    called, written = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for node in {node.stack: node for graph in graphs for node in walk(graph.body)}.values():
        for frame in node.stack:
            called[frame.file].add(frame.line)
        if innermost := node.frame:
            written[innermost.file].add(innermost.line)
    found = {}
    for file, numbers in sorted(called.items()):
        lines = lines_of(file)
        if is_user_file(file):
            found[file] = _users_lines(lines, numbers, written[file])
        else:
            found[file] = [text * (n in numbers) for n, text in enumerate(lines, 1)]
    return found


def _users_lines(lines: Sequence[str], called: set[int], written: set[int]) -> list[str]:
    """`called` are all the lines on some stack, and `written` the innermost of the user's."""
    kept = [""] * len(lines)
    around: list[Statement] = []  # The heads of the blocks that hold the current statement.
    for statement in _split(lines):
        while around and around[-1][0].start[1] >= statement[0].start[1]:
            around.pop()
        if not called.isdisjoint(range(statement[0].start[0], statement[-1].end[0] + 1)):
            for shown in (*filter(_only_names_parameters, around), statement):
                first, last = shown[0].start[0], shown[-1].end[0]
                kept[first - 1 : last] = _text(lines, shown, written)
        around.append(statement)
    return kept


def _only_names_parameters(statement: Statement) -> bool:
    """Whether it is a `def` with no default values."""
    words = [token.string for token in statement]
    return words[0] == "def" and words[-1] == ":" and "=" not in words


def _split(lines: Sequence[str]) -> Iterator[Statement]:
    """The statements of a source. What is not Python, such as a cell's `!ls`, is skipped."""
    done = 0  # Lines.
    while done < len(lines):
        skipped, statement = done, Statement()
        # With no indentation, the tokenizer has none to object to in an excerpt.
        unindented = (f"{line.lstrip()}\n" for line in lines[skipped:])
        try:
            for token in tokenize.generate_tokens(functools.partial(next, unindented, "")):
                if token.type not in _LAYOUT:
                    start, end = (_position(lines, skipped, at) for at in (token.start, token.end))
                    statement.append(token._replace(start=start, end=end))
                elif token.type == tokenize.NEWLINE and statement:
                    yield statement
                    done, statement = statement[-1].end[0], []
            return
        except (tokenize.TokenError, SyntaxError, ValueError):
            done = statement[0].start[0] if statement else done + 1


def _position(lines: Sequence[str], skipped: int, at: tuple[int, int]) -> tuple[int, int]:
    line = lines[skipped + at[0] - 1]
    return skipped + at[0], at[1] + len(line) - len(line.lstrip())


def _text(lines: Sequence[str], statement: Statement, written: Container[int]) -> list[str]:
    """A statement's own lines, without its comments and the strings that may be secrets."""
    words = ["", *(token.string for token in statement), ""]
    first, last = statement[0].start[0], statement[-1].end[0]
    text, column, row, quoted = [""] * (last - first + 1), 0, first, 0
    for before, token, after in zip(words, statement, words[2:]):
        kind, (line, start) = tokenize.tok_name[token.type], token.start
        if not quoted:
            gap = lines[line - 1][column if line == row else 0 : start]
            is_key = (before, after) == ("[", "]") or (before in ("{", ",") and after == ":")
            is_operand = line in written and before != ":" and ";" not in words
            is_safe = kind == "STRING" and token.end[0] == line and (is_key or is_operand)
            text[line - first] += gap
            text[line - first] += token.string if is_safe or "STRING" not in kind else _HIDDEN
        # From Python 3.12 on, an f-string is several tokens.
        quoted += kind.endswith("STRING_START") - kind.endswith("STRING_END")
        row, column = token.end
    return text
