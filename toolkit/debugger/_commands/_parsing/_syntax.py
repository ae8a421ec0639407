"""Reading what users type: words, numbers, patterns, slices and ranges."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

from ....errors import UsageError

Index = tuple[int | slice | EllipsisType | None, ...]
Pattern = re.Pattern[str] | None  # The value of an option that takes a regular expression.

LONGEST_LINE = 100_000

_PIECE = re.compile(r"""\s+|"[^"]*"|'[^']*'|`[^`]*`|[][()>"']|`?[^][()>"'`\s]*""")
_INTEGER = re.compile(r"\s*[-+]?[0-9]{1,18}\s*")
_PAIR = r"\s*([^][,]+),([^][,]+)"
_RANGES = re.compile(rf"{_PAIR}|\[{_PAIR}\]|\[?(\s*\[{_PAIR}\]\s*,?)+\s*\]?")


class Word(NamedTuple):
    """A word without its quotes, as it was typed, and where in the line it starts."""

    text: str
    typed: str
    start: int


def split(line: str) -> list[Word]:
    """Split at spaces and around `>`, except inside quotes, backticks or brackets.

    A backslash is an ordinary character, so patterns and Windows paths need no doubling.
    """
    if len(line) > LONGEST_LINE:
        raise UsageError(f"A command may have {LONGEST_LINE:,} characters, not {len(line):,}.")
    pieces = [match for match in _PIECE.finditer(line) if match[0]]
    opened: list[int] = []
    closes = {}
    for position, piece in enumerate(pieces):
        if piece[0] in ("[", "("):
            opened.append(position)
        elif piece[0] in ("]", ")") and opened:  # Either closes either, as in `[1ms,1s)`.
            closes[opened.pop()] = position
    words, texts, start, position = [], list[str](), 0, 0
    while position <= len(pieces):
        text = pieces[position][0] if position < len(pieces) else " "
        at = pieces[position].start() if position < len(pieces) else len(line)
        if text.isspace() or text == ">":
            if texts:
                words.append(Word("".join(texts), line[start:at], start))
            if text == ">":
                words.append(Word(text, text, at))
            texts, start = [], at + len(text)
        elif text in ("'", '"'):
            raise UsageError(f"The quote ({text}) at character {at + 1} is never closed.")
        elif position in closes:
            position = closes[position]
            texts.append(line[at : pieces[position].end()])
        else:
            texts.append(text[1:-1] if text[0] in "'\"" else text)
        position += 1
    return words


def integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise UsageError(f"{text[:80]!r} is not a whole number.")
    return int(text)


def count(text: str) -> int:
    if (number := integer(text)) < 0:
        raise UsageError(f"{number} is negative. Give 0 or more.")
    return number


def integers(text: str) -> tuple[int, ...]:
    """Such as `3` or, for nested loops, `3,0`."""
    return tuple(map(integer, text.strip("[]()").split(",")))


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        hint = " For any text, write `.*`." if text.startswith("*") else ""
        raise UsageError(f"{text[:80]!r} is not a regular expression: {error}.{hint}") from None


def ranges(text: str) -> list[tuple[float, float]]:
    """Such as `[0,1e-8]`, `0,1e-8` or `[[-inf,-1],[1,inf]]`."""
    advice = 'Write "[low,high]" or a list of them, such as "[[-inf,-1],[1,inf]]".'
    packed = "".join(text.replace("(", "[").replace(")", "]").split())
    try:
        pairs = [(float(low), float(high)) for low, high in re.findall(_PAIR, packed[:2000])]
    except ValueError:
        pairs = []
    if not pairs or len(packed) > 2000 or not _RANGES.fullmatch(packed):
        raise UsageError(f"{text[:80]!r} is not a range. {advice}")
    for low, high in pairs:
        if not low <= high:
            raise UsageError(f"The range [{low}, {high}] holds no number. {advice}")
    return pairs


def name_and_slice(text: str) -> tuple[str, str | None]:
    """`x:1` and `0, :` for `x:1[0, :]`."""
    name, bracket, rest = text.rpartition("[")
    if not bracket:
        return text, None
    if not rest.endswith("]") or "]" in rest[:-1] or name.endswith("["):
        raise UsageError(f"The slice in {text[:80]!r} needs one pair of brackets, as in x[0, :5].")
    return name, rest[:-1]


def read_index(text: str, shape: Sequence[int]) -> Index:
    """NumPy's basic indexing, such as `-1, ..., None, ::2`, checked against a shape."""
    items = text.strip().removesuffix(",").split(",")
    parts = () if text.strip() == "()" else tuple(_index_part(item.strip()) for item in items)
    taken = sum(part is not None and part is not ... for part in parts)
    if parts.count(...) > 1 or len(shape) + parts.count(None) > 32:
        raise UsageError(f"[{text[:80]}] may hold one `...`, and give at most 32 axes.")
    if taken > len(shape):
        raise UsageError(f"[{text[:80]}] indexes {taken} axes, but the shape is {tuple(shape)}.")
    axis = 0
    for part in parts:
        if isinstance(part, int) and not -shape[axis] <= part < shape[axis]:
            raise UsageError(f"Index {part} is outside axis {axis} of shape {tuple(shape)}.")
        axis += len(shape) - taken if part is ... else part is not None
    return parts


def _index_part(text: str) -> int | slice | EllipsisType | None:
    if text in ("None", "np.newaxis", "jnp.newaxis", "newaxis"):
        return None
    if text in ("...", "…", "Ellipsis"):
        return ...
    if _INTEGER.fullmatch(text):
        return int(text)
    bounds = ["" if bound.strip() == "None" else bound.strip() for bound in text.split(":")]
    if len(bounds) not in (2, 3) or not all(_INTEGER.fullmatch(b) for b in bounds if b):
        raise UsageError(
            f"{text[:80]!r} is not an index. Use whole numbers, start:stop:step, `...` and None, "
            "or `ev` for anything else."
        )
    part = slice(*(int(bound) if bound else None for bound in bounds))
    if part.step == 0:
        raise UsageError(f"The step of the slice {text} cannot be 0.")
    return part
