"""Telling which entry of the step log made a real array.

Each result of a jitted call gets its address as an attribute, `_made`. That costs a tenth of a tiny
step, and is wasted on a state that the next call donates. So such results wait here, where that
call knows them by identity, until anything else happens.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence

from .._compat import Value

_consume, _MADE = collections.deque[None](maxlen=0).extend, itertools.repeat("_made")


def tag(arrays: Iterable[Value], addresses: Iterable[int]) -> None:
    _consume(map(setattr, arrays, _MADE, addresses))


class Untagged:
    __slots__ = ("latest",)

    def __init__(self) -> None:
        # Who expects them, the arrays, and their addresses.
        self.latest: tuple[object, Sequence[Value], Sequence[int]] | None = None

    def flush(self) -> None:
        """Tag the results, and let go of them."""
        if latest := self.latest:
            tag(*latest[1:])
            if self.latest is latest:
                self.latest = None
