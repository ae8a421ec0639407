"""A view as data: rows of text and links."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Any

MOST_ROWS_SHOWN = 1000  # In a cell's output, which is saved with the notebook.


@dataclasses.dataclass(frozen=True)
class Text:
    """Words with a role, such as "dim", "strong", "bad", "mark" or "code"."""

    text: str
    style: str = ""


@dataclasses.dataclass(frozen=True)
class Link:
    """Words that run a debugger command, given as its words: `("ni", "x")`."""

    text: str
    runs: tuple[str, ...]

    @property
    def command(self) -> str:
        """The command as one line, quoted so that it splits into the same words."""
        return shlex.join(self.runs)


Span = str | Text | Link


@dataclasses.dataclass(frozen=True, init=False)
class Row:
    """One line, indented by its depth."""

    spans: tuple[Span, ...]
    depth: int

    def __init__(self, *spans: Span, depth: int = 0) -> None:
        object.__setattr__(self, "spans", spans)
        object.__setattr__(self, "depth", depth)


Cell = Span | Row


@dataclasses.dataclass(frozen=True)
class OnDemand(Sequence[Sequence[Cell]]):
    """A table's rows, each made only when it is read, so that one page costs one page."""

    make: Callable[[int], Sequence[Cell]]
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, at: Any) -> Any:
        found = self.numbers[at]
        return OnDemand(self.make, found) if isinstance(found, range) else self.make(found)


@dataclasses.dataclass(frozen=True)
class Table:
    """Cells in aligned columns. The header may be empty."""

    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]


@dataclasses.dataclass(frozen=True)
class Document:
    """A title, and then rows and tables. `str()` gives text, and a notebook shows HTML."""

    title: str
    blocks: Sequence[Row | Table] = ()
    data: Any = dataclasses.field(default=None, compare=False)  # What it shows, for programs.

    @property
    def length(self) -> int:
        """The number of rows, those of tables included."""
        return sum(len(block.rows) if isinstance(block, Table) else 1 for block in self.blocks)

    def page(self, start: int, rows: int) -> Document:
        """At most `rows` rows from row `start` on. A table keeps its header."""
        blocks: list[Row | Table] = []
        stop = start + rows
        for block in self.blocks:
            if stop <= 0:
                break
            size = len(block.rows) if isinstance(block, Table) else 1
            if isinstance(block, Table) and start < size:
                blocks.append(Table(block.header, block.rows[max(start, 0) : stop]))
            elif start < size:
                blocks.append(block)
            start, stop = start - size, stop - size
        return Document(self.title, blocks)

    def links(self) -> Iterator[Link]:
        """Every link, in reading order."""
        for block in self.blocks:
            for row in [[block]] if isinstance(block, Row) else [block.header, *block.rows]:
                yield from (s for cell in row for s in spans_of(cell) if isinstance(s, Link))

    def __str__(self) -> str:
        from ._render import to_text

        return to_text(self)

    def __repr__(self) -> str:
        return str(self._first_page())

    def _repr_html_(self) -> str:
        from ._render import STYLE, to_html

        return f"<style>{STYLE}</style>{to_html(self._first_page())}"

    def _first_page(self) -> Document:
        if (left := self.length - MOST_ROWS_SHOWN) <= 0:
            return self
        note = f"… and {left:,} more rows. print() shows them all, and `> FILE` saves them."
        return Document(self.title, [*self.page(0, MOST_ROWS_SHOWN).blocks, Row(Text(note, "dim"))])


def spans_of(cell: Cell) -> tuple[Span, ...]:
    return ("  " * cell.depth, *cell.spans) if isinstance(cell, Row) else (cell,)
