"""The file that the step log spills to.

It has no name in any directory, so no other user can open it, and the system frees it however the
process ends. Space is handed out in pages, which are used again once nothing refers to them.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable
from typing import IO, NamedTuple

PAGE = 1 << 16
DEFAULT_DISK = 16 << 30

Chunk = bytes | memoryview


class _Page:
    __slots__ = ("_free", "offset")

    def __init__(self, offset: int, free: list[int]) -> None:
        self.offset, self._free = offset, free

    def __del__(self) -> None:
        self._free.append(self.offset)


class Extent(NamedTuple):
    """Where some bytes lie: from `start` in the first of `pages`, and on through the others."""

    pages: tuple[_Page, ...]
    start: int
    size: int


def default_budget() -> int:
    """16 GiB, or a quarter of what is free. It raises `OSError` if the directory is gone."""
    return min(DEFAULT_DISK, shutil.disk_usage(tempfile.gettempdir()).free // 4)


class SpillFile:
    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._free: list[int] = []
        self._size = 0
        self._page: _Page | None = None  # The one that is being filled.
        self._filled = PAGE

    @property
    def nbytes(self) -> int:
        return self._size - PAGE * len(self._free)

    def write(self, chunks: Iterable[Chunk]) -> Extent:
        """Store the chunks end to end. It raises `OSError` if they cannot be written."""
        file = self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        pages = [self._page] if self._page and self._filled < PAGE else []
        start, size = self._filled % PAGE, 0
        for chunk in chunks:
            size += len(rest := memoryview(chunk))
            while rest:
                if self._page is None or self._filled == PAGE:
                    self._page, self._filled = self._new_page(), 0
                    pages.append(self._page)
                file.seek(self._page.offset + self._filled)
                written = file.write(rest[: PAGE - self._filled])
                self._filled, rest = self._filled + written, rest[written:]
        return Extent(tuple(pages), start, size)

    def _new_page(self) -> _Page:
        if self._free:
            return _Page(self._free.pop(), self._free)
        self._size += PAGE
        return _Page(self._size - PAGE, self._free)

    def read(self, extent: Extent) -> bytes:
        assert self._file
        parts, start, left = [], extent.start, extent.size
        for page in extent.pages:
            self._file.seek(page.offset + start)
            parts.append(self._file.read(min(left, PAGE - start)))
            start, left = 0, left - len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        if self._file:
            self._file.close()
