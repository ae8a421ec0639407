"""Phrases that messages share: plurals, sizes and suggestions."""

import difflib
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

_Parts = TypeVar("_Parts", str, tuple[Any, ...])

# Control characters would break a row, or drive a terminal. Lone surrogates cannot be encoded.
_UNPRINTABLE = {
    code: ascii(chr(code))[1:-1] for code in (*range(32), *range(127, 160), *range(0xD800, 0xE000))
}


def printable(text: str) -> str:
    return text if text.isprintable() else text.translate(_UNPRINTABLE)


def plural(number: int, noun: str) -> str:
    """The form of `noun` for so many: `input` or `inputs`."""
    return noun + "s" * (number != 1)


def counted(number: int, noun: str) -> str:
    """Such as `1 node` or `1,200 nodes`."""
    return f"{number:,} {plural(number, noun)}"


def listing(items: Iterable[object], most: int) -> str:
    """Such as `a, b and c`, or `a, b and 7 more` if there are several more than `most`."""
    shown = list(map(str, items))
    if len(shown) > most + 1:
        shown[most:] = [f"{len(shown) - most:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def close_matches(word: str, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    """Up to three of `known` that `word` may be a slip for. `cutoff` is a likeness from 0 to 1."""
    return difflib.get_close_matches(word[:200], list(known), cutoff=cutoff)


def did_you_mean(names: Sequence[str]) -> str:
    """Such as `Did you mean a or b?`, or "" with no names."""
    return f"Did you mean {' or '.join(names)}?" if names else ""


def size_text(nbytes: float) -> str:
    """Such as `512 B` or `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def amount(number: float) -> str:
    """Such as `950` or `1.25 G`."""
    for prefix in "", " k", " M", " G", " T", " P":
        if number < 999.5 or prefix == " P":
            break
        number /= 1000
    return f"{number:.3g}{prefix}"


def digits_to_tell_apart(numbers: Iterable[float], least: int) -> int:
    """The fewest significant digits, from `least` on, at which unequal numbers read differently."""
    unequal = {x for x in numbers if x == x}
    counts = ((n, len({f"{x:.{n}g}" for x in unequal})) for n in itertools.count(least))
    return next(n for n, count in counts if count == len(unequal))


def distinct(numbers: Sequence[float], least: int) -> list[str]:
    """Numbers that are read side by side, such as `1000` and `1000.001`."""
    digits = digits_to_tell_apart(numbers, least)
    return [f"{x:.{digits}g}" for x in numbers]


def shared_start(sequences: Sequence[_Parts]) -> _Parts:
    """The longest start that all of these names, paths or stacks have."""
    low, high = min(sequences), max(sequences)
    return low[: sum(1 for _ in itertools.takewhile(bool, map(operator.eq, low, high)))]
