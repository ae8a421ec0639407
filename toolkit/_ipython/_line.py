"""Reading a magic's line: its options, or the debugger command that it holds."""

from __future__ import annotations

import argparse
import ast
import builtins
import itertools
import keyword
import re
import shlex
from collections.abc import Sequence
from typing import NoReturn

from .. import debugger
from ..errors import UsageError
from ._fields import Fields, Variables
from ._user_code import has_arrays

_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|(?<=\S)#|[^#])*""")


def without_comment(line: str) -> str:
    """The line up to a `#` that begins a word and is not in quotes."""
    return _BEFORE_COMMENT.findall(line)[0]


class Parser(argparse.ArgumentParser):
    """Reads a line of options, with its fields filled in. A mistake raises `UsageError`."""

    def __init__(self, magic: str) -> None:
        super().__init__(prog=f"%{magic}", add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. U{' '.join(self.format_usage().split())[1:]}")

    def read(self, line: str, variables: Variables) -> argparse.Namespace:
        fields = Fields(line, variables)
        words = shlex.shlex(without_comment(fields.marked), posix=True)
        words.commenters = ""  # It would cut `runs/try#2` short.
        words.whitespace_split, words.escape = True, ""  # Backslashes belong to patterns and paths.
        try:
            return self.parse_args([fields.filled(word) for word in words])
        except ValueError as error:
            if isinstance(error, UsageError):
                raise
            self.error(str(error))


def byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmg]?)i?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 0, 200MB or 2GB")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))


def is_command(line: str, variables: Variables, debugging: bool) -> bool:
    """Whether the line of `%dbg` is a debugger command, and not a Python expression.

    `r` is both a command and a likely variable, so `r` and `r * 2` are Python if `r` holds arrays.
    """
    first, *rest = without_comment(line).split() or [""]
    if not debugger.is_command(first):  # A mistyped command gets the debugger's suggestion.
        known = first in variables or hasattr(builtins, first) or keyword.iskeyword(first)
        return bool(rest) and debugging and first.isidentifier() and not known
    try:
        ast.parse(line)
    except SyntaxError:
        return True
    continues = not rest or (re.fullmatch(r"[-+*/@%&|^<>=!]+", rest[0]) and rest[0] != ">")
    return not (continues and has_arrays(variables.get(first)))


def filled_command(line: str, variables: Variables) -> str:
    """A debugger command with its fields filled in. Braces in `ev`'s expression stay Python's."""
    fields = Fields(line, variables)
    line = without_comment(fields.marked)
    words = debugger.split(line)
    command = debugger.COMMANDS.get(words[0].text)
    for before, word in reversed(list(itertools.pairwise(words))):
        flag = command and command.flag(before.typed)
        is_path = (flag and flag.takes) or (before.typed == ">" and word is words[-1])
        if command and command.takes_expression and not is_path:
            continue
        if (text := fields.filled(word.text)) != word.text:
            start = 2 if word.typed[0] == "-" else 0  # A word that begins with a quote is no flag.
            quoted = text[:start] + shlex.quote(text[start:])
            line = line[: word.start] + quoted + line[word.start + len(word.typed) :]
    return fields.as_typed(line)


def take_step(line: str, variables: Variables) -> tuple[int | None, str]:
    """The number after `--step` at either end of a line, and the rest of the line."""
    option, code = r"--step(?:=|\s+|$)(\S*)", without_comment(line)
    if not (match := re.match(rf"\s*{option}", code) or re.search(rf"\s{option}\s*$", code)):
        return None, line
    fields = Fields(match[1], variables)
    try:
        return int(fields.filled(fields.marked)), line[: match.start()] + line[match.end() :]
    except ValueError:
        raise UsageError(f"--step takes a number, such as 150 or -1, not {match[1]:.60}.") from None


def take_expression(line: str, flag: str, others: Sequence[str]) -> tuple[str, str | None]:
    """The line without `flag`, and the Python after it. That ends at any of the `others`."""
    if not (
        match := re.search(rf"(?:^|\s){flag}(?:=|\s+|$)(.*?)(?=\s(?:{'|'.join(others)})\b|$)", line)
    ):
        return line, None
    return line[: match.start()] + line[match.end() :], match[1].strip()


def is_for_ipython(line: str) -> bool:
    """Whether the line of `%history` is IPython's: empty, or with a flag or ranges of cells."""
    return bool(
        re.match(r"\s*($|#|-[-a-zA-Z]|[$]|\{\w+\}|~?[0-9]+(/|[-:][0-9]*)?(\s|$|(?<=/)))", line)
    )
