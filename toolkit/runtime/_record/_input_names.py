"""Naming the inputs of a segment after the variables that hold them in that very call.

Searching all of the user's variables is slow, so each line remembers where it found its inputs
before. That is only a guess: a name is given when its path is seen to lead to the array.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from ..._compat import Value
from ..._source import Holder, Seen, Variables, spelled_first
from .._call_sites import CallSite

MOST_SEARCHES = 8  # That one line may cause. After those, what moved elsewhere goes unnamed.


class InputNames:
    def __init__(self, entry: CallSite) -> None:
        self._entry = entry
        self._variables: Variables | None = None  # From the latest search.
        # By `id`, each array that was made from NumPy's: itself, the original and its holder.
        self._converted: dict[int, tuple[weakref.ref[Any], weakref.ref[Any], Holder]] = {}

    def find(self, x: Value, site: CallSite, nth: int, variables: Seen) -> Holder | None:
        """What holds `x`, the `nth` input that `site` reads."""
        usual = site.holders.get(nth)
        if usual and usual[0].holds(x, variables):
            return usual[0]
        guesses = self._variables.guesses(x) if self._variables else []
        guesses = spelled_first(guesses) if usual is None else guesses
        for holders in guesses, *(site.searches if usual is None else ()):
            if holders and holders[0].holds(x, variables):
                site.holders[nth] = holders if variables.searched else usual or holders
                return holders[0]
        found = self._search(x, site, variables) if usual != () else ()
        site.holders[nth] = found or usual or ()
        others = (h for h in (*guesses, *(usual or ())) if h.holds(x, variables))
        return found[0] if found else next(others, None) or self._original_of(x, variables)

    def _search(self, x: Value, site: CallSite, variables: Seen) -> Sequence[Holder]:
        if self._variables and variables.searched:
            return self._variables.holders_of(x)
        if len(site.searches) >= MOST_SEARCHES:
            return ()
        block_depth = self._entry.stack.shared_depth(site.stack)
        self._variables, variables.searched = Variables(block_depth), True
        site.searches.append(self._variables.holders_of(x))
        return site.searches[-1]

    def note_conversion(self, x: Value, array: Value, site: CallSite) -> None:
        """`array` was made from the NumPy data `x`, whose name it takes if it has no other."""
        if holder := self.find(x, site, 0, variables := Seen(site.readers)):
            key, table = id(array), self._converted
            forget = weakref.ref(array, lambda _: table.pop(key, None))
            table[key] = forget, weakref.ref(holder.value(variables)), holder

    def _original_of(self, x: Value, variables: Seen) -> Holder | None:
        if (known := self._converted.get(id(x))) is None or (original := known[1]()) is None:
            return None
        return known[2] if known[2].value(variables) is original else None
