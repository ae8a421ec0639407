"""The table of commands, and how a line becomes a call of one."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ...._display import Document, close_matches, did_you_mean
from ....errors import UsageError
from ._syntax import Word

Run = TypeVar("Run", bound=Callable[..., Document])


@dataclasses.dataclass(frozen=True)
class Argument:
    """A word that a command takes by position. `kind` says what Tab completes there."""

    name: str
    help: str
    kind: str = "node"  # Or "input", "source", "command", "expression" (the whole rest), or "".
    required: bool = True


@dataclasses.dataclass(frozen=True)
class Option:
    """A flag of a command. One with a `takes`, such as "N", has a value. Any other is a switch."""

    short: str  # Such as "-d", or "".
    long: str  # Such as "--depth". The command's function gets it as `depth`.
    help: str
    takes: str = ""  # "FILTER" and "NAME" complete filters and nodes.
    convert: Callable[[str], object] = str  # It raises `UsageError`.
    default: object = None
    choices: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.long.removeprefix("--")

    def read(self, text: str) -> object:
        if self.choices and text not in self.choices:
            raise UsageError(f"{self.long} is one of {', '.join(self.choices)}, not {text[:80]!r}.")
        try:
            return self.convert(text)
        except UsageError as error:
            raise UsageError(f"Bad value for {self.long}: {error}") from None


@dataclasses.dataclass(frozen=True)
class Command:
    names: tuple[str, ...]  # The long name first.
    arguments: tuple[Argument, ...]
    flags: tuple[Option, ...]
    run: Callable[..., Document]

    @property
    def help(self) -> str:
        return inspect.getdoc(self.run) or ""

    @property
    def usage(self) -> str:
        words = [a.name.upper() if a.required else f"[{a.name.upper()}]" for a in self.arguments]
        flags = [f"[{f'{flag.short or flag.long} {flag.takes}'.strip()}]" for flag in self.flags]
        return " ".join([self.names[-1], *words, *flags])

    @property
    def takes_expression(self) -> bool:
        return any(argument.kind == "expression" for argument in self.arguments)

    def flag(self, text: str) -> Option | None:
        """The flag that `text` spells. The start of a long flag is enough, if it is unique."""
        text = "--" + text[2:].replace("-", "_") if text.startswith("--") else text
        found = [flag for flag in self.flags if text and text in (flag.short, flag.long)]
        if not found and len(text) > 2 and not self.takes_expression:
            found = [flag for flag in self.flags if flag.long.startswith(text)]
        return found[0] if len(found) == 1 else None

    def parse(self, words: Sequence[Word]) -> dict[str, Any]:
        """The keyword arguments for `run`."""
        values = {flag.name: flag.default if flag.takes else False for flag in self.flags}
        plain, rest = [], iter(words)
        for word in rest:
            is_flag = word.typed.startswith("-") and len(word.text) > 1
            if is_flag and (self.flag(word.text) or not self.takes_expression):
                values.update(self._read_flags(word.text, rest))
            else:
                plain.append(word)
        texts: list[str | None] = [word.text for word in plain]
        last = len(self.arguments) - 1
        if self.takes_expression and plain[last:]:
            texts[last:] = [expression_of(plain[last:])]
        if len(texts) > len(self.arguments):
            extra = plain[len(self.arguments)].text
            raise UsageError(f"{extra[:80]!r} is one word too many. Usage: {self.usage}")
        for argument in self.arguments[len(texts) :]:
            if argument.required:
                raise UsageError(f"{argument.name.upper()} is missing. Usage: {self.usage}")
            texts.append(None)
        return values | {argument.name: text for argument, text in zip(self.arguments, texts)}

    def _read_flags(self, text: str, rest: Iterator[Word]) -> Iterator[tuple[str, object]]:
        """Read `-d 5`, `-d5`, `--depth=5` or `-rd 5`."""
        typed = text
        while text:
            head, equals, tail = text.partition("=")
            if not (flag := self.flag(head)):
                flag, equals, tail = self.flag(text[:2]), "", text[2:]
            if not flag or (equals and not flag.takes):
                spellings = [spelling for f in self.flags for spelling in (f.short, f.long)]
                hint = suggestion(typed, spellings)
                raise UsageError(f"There is no flag {typed[:80]}. {hint}Usage: {self.usage}")
            if flag.takes and not (equals or tail):
                if (word := next(rest, None)) is None:
                    raise UsageError(f"{text} needs a value, {flag.takes}. Usage: {self.usage}")
                tail = (
                    word.text + next(rest, Word("", "", 0)).text if word.typed == ">" else word.text
                )
            yield flag.name, flag.read(tail) if flag.takes else True
            text = "-" + tail if tail and not flag.takes else ""


COMMANDS: dict[str, Command] = {}


def command(*parts: str | Argument | Option) -> Callable[[Run], Run]:
    """Register a function under these names. It gets the debugger, and its docstring is its help.

    Each argument and flag reaches it as a keyword argument.
    """

    def register(run: Run) -> Run:
        names = tuple(part for part in parts if isinstance(part, str))
        arguments = tuple(part for part in parts if isinstance(part, Argument))
        flags = tuple(part for part in parts if isinstance(part, Option))
        COMMANDS.update(dict.fromkeys(names, Command(names, arguments, flags, run)))
        return run

    return register


def is_command(word: str) -> bool:
    """Whether `word` is the long or short name of a debugger command."""
    return word in COMMANDS


def find_command(word: str) -> Command:
    if word not in COMMANDS:
        hint = suggestion(word.lower(), COMMANDS)
        raise UsageError(f"There is no command {word[:80]!r}. {hint}`help` lists the commands.")
    return COMMANDS[word]


def suggestion(word: str, known: Iterable[str]) -> str:
    """A question and a space, or "". A short word may be less alike, as one slip is more of it."""
    close = close_matches(word[:80], known, cutoff=0.5 + 0.1 * (len(word) > 3))
    return f"{did_you_mean(close)} " if close else ""


def expression_of(words: Sequence[Word]) -> str:
    """The Python that these words spell. Quotes around all of it are not part of it."""
    first = words[0]
    if len(words) == 1 and first.typed[0] in "'\"" and first.typed[0] == first.typed[-1]:
        return first.text
    gaps = [b.start > a.start + len(a.typed) for a, b in itertools.pairwise(words)]
    return "".join(" " * gap + word.typed for gap, word in zip([False, *gaps], words))
