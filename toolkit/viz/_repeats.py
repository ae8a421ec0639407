"""Finding stretches of a sequence that repeat back to back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

_MOST_TRIES = 12  # Periods tried at each position, which keeps the search linear.
_LONGEST_PERIOD = 512


def find_repeats(items: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The start, period and count of repetitions that do not overlap, from left to right."""
    following, seen = [len(items)] * len(items), dict[int, int]()
    for position in reversed(range(len(items))):
        following[position] = seen.get(items[position], len(items))
        seen[items[position]] = position
    start = 0
    while start < len(items):
        best, again = (1, 1), start
        for _ in range(_MOST_TRIES):
            again = following[again]
            period = again - start
            if again + period > len(items) or period > _LONGEST_PERIOD:
                break
            end = again
            while end < len(items) and items[end] == items[end - period]:
                end += 1
            count = (end - start) // period
            if count > 1 and period * count > best[0] * best[1]:
                best = period, count
        if best[1] > 1:
            yield start, *best
        start += best[0] * best[1]
