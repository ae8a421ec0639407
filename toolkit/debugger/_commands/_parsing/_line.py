"""Running a whole line, redirection included, and completing a part of one."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import IO

from ...._display import Document, Row, Text
from ...._values import reading
from ....errors import ArgumentTypeError, SlotError, UnknownNameError, UsageError
from ..._base import BaseDebugger
from ._registry import COMMANDS, Command, find_command
from ._syntax import Word, split

MOST_COMPLETIONS = 200

# What follows `>` in an expression, when it is the right side of a comparison and not a file.
_OPERAND = re.compile(r"=.*|[-+]?[0-9.]+(e[-+]?[0-9]+)?|.*[`(].*|-?j?np\.\w+", re.DOTALL)


class SavedNote(Row):
    """The row that `> FILE` adds to a command's output."""


def run_line(debugger: BaseDebugger, line: str) -> Document:
    if not isinstance(line, str):
        raise ArgumentTypeError(f"A command is a string such as 'lt', not {type(line).__name__}.")
    first, *words = split(line.lstrip("\ufeff")) or split("help")
    command = find_command(first.text)
    words, path = redirection(command, words)
    if words and words[-1].typed in ("-h", "--help"):
        return COMMANDS["help"].run(debugger, command=first.text)
    # `run` executes the user's own code, which stays under their transfer guard.
    with contextlib.nullcontext() if command is COMMANDS["run"] else reading():
        document = command.run(debugger, **command.parse(words))
    if path is None:
        return document
    with writing(path) as file:
        file.write(f"{document}\n".encode())
    saved = SavedNote(Text(f"Saved this output to {path}.", "dim"))
    return Document(document.title, [*document.blocks, saved], document.data)


@contextlib.contextmanager
def writing(path: str) -> Iterator[IO[bytes]]:
    try:
        with open(os.path.expanduser(path), "wb") as file:
            yield file
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(f"Cannot write to {path[:200]!r}: {reason}. Give another path.") from None


def redirection(command: Command, words: list[Word]) -> tuple[list[Word], str | None]:
    """A command's words without a final `> FILE`, and that file."""
    typed = ["", "", "", *(word.typed for word in words)]
    if typed[-1] == ">":
        raise UsageError("A final `>` needs the name of the file to save the output to.")
    flag = command.flag(typed[-3])  # As in `lp -o >100us`.
    if typed[-2] != ">" or (flag and flag.takes):
        return words, None
    is_quoted = "".join(typed[2 + len(command.arguments) :])[:1] in ("'", '"')
    if command.takes_expression and not is_quoted and _OPERAND.fullmatch(typed[-1]):
        return words, None
    if typed[-3] == ">":
        raise UsageError("`>>` is not supported. `> FILE` saves the output in a file of its own.")
    return words[:-2], words[-1].text


def complete(debugger: BaseDebugger, line: str) -> list[str]:
    """The words that could stand for the last word of `line`, quoted as they need to be."""
    try:
        *before, last = split(line + "\0")
    except UsageError:
        return []
    start = last.text[:-1]
    if not before:
        return sorted(name for name in COMMANDS if name.startswith(start))
    if not (command := COMMANDS.get(before[0].text)):
        return []
    if (flag := command.flag(before[-1].text)) and flag.takes:
        known = flag.choices or _known(
            debugger, {"FILTER": "filter", "NAME": "node"}.get(flag.takes), start
        )
    elif start.startswith("-"):
        known = [spelling for flag in command.flags for spelling in (flag.short, flag.long)]
    elif start.count("`") % 2:
        head, _, start = start.rpartition("`")
        return [f"{head}`{name}`" for name in _matching(_known(debugger, "node", start), start)]
    elif command.arguments:
        known = _known(debugger, command.arguments[0 if len(before) == 1 else -1].kind, start)
    else:
        known = []
    return [shlex.quote(word) for word in _matching(known, start)]


def _known(debugger: BaseDebugger, kind: str | None, start: str) -> Iterable[str]:
    name, colon, digits = start.rpartition(":")
    if kind in ("node", "input") and colon and (digits.isdigit() or not digits):
        return [*_slots(debugger, name), *_known(debugger, kind, "")]
    if kind == "node":
        graph = debugger.graph
        leaves = (name for tree in graph.trees.values() for name in (tree.name, *tree.named()))
        return dict.fromkeys((*(node.name for node in graph.nodes), *graph.aliases, *leaves))
    if kind == "input":
        return [tensor.node.name for tensor in debugger.graph.inputs]
    if kind == "source":
        return [debugger.sources.label(path) for path in debugger.sources.paths]
    return debugger.filters if kind == "filter" else COMMANDS if kind == "command" else ()


def _slots(debugger: BaseDebugger, name: str) -> Iterator[str]:
    """`name:0`, `name:1` and so on, for as long as they mean something."""
    with contextlib.suppress(SlotError, UnknownNameError):
        for slot in range(MOST_COMPLETIONS):
            debugger.graph.find(f"{name}:{slot}")
            yield f"{name}:{slot}"


def _matching(known: Iterable[str], start: str) -> list[str]:
    """The words that begin with `start` or, with none, those in which a part of the path does."""
    words = [word for word in dict.fromkeys(known) if word]
    found = [word for word in words if word.startswith(start)]
    tails = (word for word in words if "/" + start in word)
    return list(itertools.islice(found or tails, MOST_COMPLETIONS))
