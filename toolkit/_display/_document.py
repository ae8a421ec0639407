"""A view as rows, tables and plots, and its rendering as plain text or as escaped HTML."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

from ._plot import Plot, to_svg
from ._words import printable

MOST_ROWS_SHOWN = 1000  # In a cell's output, which is saved with the notebook.
_WIDEST_COLUMN = 80  # A longer cell pushes its own row along, and does not pad all the others.

STYLE = """
.tk-doc { font: 13px/1.45 var(--jp-code-font-family, monospace); overflow-x: auto; }
.tk-doc .tk-title, .tk-doc .tk-strong, .tk-doc th { font-weight: 600; }
.tk-doc .tk-row { white-space: pre; min-height: 1.45em; }
.tk-doc table.tk-table { border-collapse: collapse; margin: 0; font: inherit; table-layout: auto; }
.tk-doc table.tk-table tr { background: none; }
.tk-doc table.tk-table :is(td, th) { padding: 0 2ch 0 0; text-align: left; white-space: pre; }
.tk-doc .tk-curves { display: block; max-width: 100%; height: auto; }
.tk-doc .tk-link { color: var(--jp-content-link-color, #1a73e8); }
.tk-doc .tk-dim { opacity: 0.7; }
.tk-doc .tk-bad { color: var(--jp-error-color1, #d32f2f); font-weight: 600; }
.tk-doc .tk-mark { background: #ffc10755; text-decoration: underline; }
"""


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
    """A title, and then rows, tables and plots. `str()` gives text, and a notebook shows HTML."""

    title: str
    blocks: Sequence[Row | Table | Plot] = ()
    data: Any = dataclasses.field(default=None, compare=False)  # What it shows, for programs.

    @property
    def length(self) -> int:
        """The number of rows, those of tables included."""
        return sum(len(block.rows) if isinstance(block, Table) else 1 for block in self.blocks)

    def page(self, start: int, rows: int) -> Document:
        """At most `rows` rows from row `start` on. A table keeps its header."""
        blocks: list[Row | Table | Plot] = []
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
            if isinstance(block, Plot):
                continue
            for row in [[block]] if isinstance(block, Row) else [block.header, *block.rows]:
                yield from (s for cell in row for s in _spans_of(cell) if isinstance(s, Link))

    def __str__(self) -> str:
        lines = (line for block in self.blocks for line in _lines(block))
        return "\n".join([plain(self.title), *lines])

    def __repr__(self) -> str:
        return str(self._first_page())

    def _repr_html_(self) -> str:
        return f"<style>{STYLE}</style>{to_html(self._first_page())}"

    def _first_page(self) -> Document:
        if (left := self.length - MOST_ROWS_SHOWN) <= 0:
            return self
        note = f"… and {left:,} more rows. print() shows them all, and `> FILE` saves them."
        return Document(self.title, [*self.page(0, MOST_ROWS_SHOWN).blocks, Row(Text(note, "dim"))])


def _spans_of(cell: Cell) -> tuple[Span, ...]:
    return ("  " * cell.depth, *cell.spans) if isinstance(cell, Row) else (cell,)


def plain(cell: Cell) -> str:
    """The words of a row or a cell."""
    return printable("".join(s if isinstance(s, str) else s.text for s in _spans_of(cell)))


def to_html(document: Document) -> str:
    """The markup, which `STYLE` styles. A link holds its command in `data-command`."""
    title = f'<div class="tk-title">{_cell(document.title)}</div>'
    return (
        f'<div class="tk-doc tex2jax_ignore">{title}{"".join(map(_block, document.blocks))}</div>'
    )


def _lines(block: Row | Table | Plot) -> list[str]:
    if isinstance(block, Plot):
        return block.lines()
    if isinstance(block, Row):
        return [plain(block)]
    rows = [list(map(plain, row)) for row in (block.header, *block.rows) if row]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _block(block: Row | Table | Plot) -> str:
    if isinstance(block, Plot):
        return to_svg([block])
    if isinstance(block, Row):
        return f'<div class="tk-row">{_cell(block)}</div>'
    rows = [("th", block.header), *(("td", row) for row in block.rows)]
    cells = ("".join(f"<{tag}>{_cell(cell)}</{tag}>" for cell in row) for tag, row in rows if row)
    return f'<table class="tk-table">{"".join(f"<tr>{row}</tr>" for row in cells)}</table>'


def _cell(cell: Cell) -> str:
    return "".join(map(_span, _spans_of(cell)))


def _span(span: Span) -> str:
    words = escape(plain(span))
    if isinstance(span, str):
        return words
    if isinstance(span, Link):
        command = escape(span.command)
        return f'<a class="tk-link" role="link" tabindex="0" data-command="{command}">{words}</a>'
    return f'<span class="tk-{escape(span.style)}">{words}</span>'
