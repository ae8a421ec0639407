"""A view as rows, tables and plots, and its rendering as plain text or as escaped HTML."""

from __future__ import annotations

import base64
import dataclasses
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

from ._plot import Plot, to_svg
from ._words import printable

MOST_ROWS_SHOWN = 1000  # In a cell's output, which is saved with the notebook.
_WIDEST_COLUMN = 80  # A longer cell pushes its own row along, and does not pad all the others.
_AS_TEXT = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)
_LONG_CELL = 24  # On a page, a longer cell wraps when its table would not fit.

STYLE = """
.tk-doc { font: 13px/1.45 var(--jp-code-font-family, monospace); overflow-x: auto; }
.tk-doc :is(.tk-title, .tk-row, .tk-prose) { white-space: pre-wrap; overflow-wrap: anywhere; }
.tk-doc :is(b, th) { font-weight: 600; }
.tk-doc .tk-row { --tk-hang: min(2ch * (var(--tk-depth, 0) + 1), 50%); }
.tk-doc .tk-row { padding-left: var(--tk-hang); text-indent: calc(-1 * var(--tk-hang)); }
.tk-doc .tk-prose { max-width: 100ch; }
.tk-doc .tk-aligned { white-space: pre; }
.tk-doc table.tk-table { border-collapse: collapse; margin: 0; font: inherit; table-layout: auto; }
.tk-doc table.tk-table tr { background: none; }
.tk-doc table.tk-table :is(td, th) { padding: 0 2ch 0 0; text-align: left; vertical-align: top; }
.tk-doc table.tk-table :is(td, th) { max-width: none; white-space: pre; }
.tk-doc table.tk-table td.tk-long { white-space: pre-wrap; padding-left: 4ch; }
.tk-doc .tk-long { min-width: 24ch; text-indent: -4ch; overflow-wrap: anywhere; }
.tk-doc .tk-curves { display: block; max-width: 100%; height: auto; }
.tk-doc .tk-picture { display: block; margin: 0; }
.tk-doc a.tk-link { color: inherit; }
.tk-doc .tk-dim { opacity: 0.7; }
.tk-doc .tk-bad { color: var(--jp-error-color1, #d32f2f); }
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
    """One line, indented by its depth. On a page that is too narrow for it, it wraps."""

    spans: tuple[Span, ...]
    depth: int

    def __init__(self, *spans: Span, depth: int = 0) -> None:
        object.__setattr__(self, "spans", spans)
        object.__setattr__(self, "depth", depth)


class Paragraph(Row):
    """Sentences, which are wrapped as text too."""


class Aligned(Row):
    """A line whose columns stand under those of its neighbours, so it never wraps."""


def prose(text: str) -> list[Row]:
    """A paragraph, or nothing for an empty text."""
    return [Paragraph(" ".join(text.splitlines()))] if text.strip() else []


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
        # A notebook that is not trusted loses its <style> and its <svg>, and keeps the rest.
        page = to_html(self._first_page(), lambda plot: image(to_svg([plot]), plot.title))
        basics = "font-family: monospace; white-space: pre-wrap"
        return f'<style>{STYLE}</style><div style="{basics}">{page}</div>'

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


def to_html(document: Document, draw: Callable[[Plot], str] = lambda plot: to_svg([plot])) -> str:
    """The markup, which `STYLE` styles. A link holds its command in `data-command`."""
    title = f'<div class="tk-title">{_span(Text(document.title, "strong"))}</div>'
    blocks = (
        draw(block) if isinstance(block, Plot) else _block(block) for block in document.blocks
    )
    return f'<div class="tk-doc tex2jax_ignore">{title}{"".join(blocks)}</div>'


def image(svg: str, words: str) -> str:
    """A drawing as an <img>, which even a notebook that is not trusted shows."""
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    look = 'class="tk-picture" style="max-width: 100%"'
    return f'<img {look} alt="{escape(printable(words))}" src="{source}">'


def picture_views(svg: str, words: str) -> dict[str, str]:
    """A drawing by MIME type. Only a trusted notebook shows plain SVG, so it is HTML too."""
    return {"image/svg+xml": svg, "text/html": image(svg, words)}


def _lines(block: Row | Table | Plot) -> list[str]:
    if isinstance(block, Plot):
        return block.lines()
    if isinstance(block, Paragraph):
        return _AS_TEXT.wrap(plain(block))
    if isinstance(block, Row):
        return [plain(block)]
    rows = [list(map(plain, row)) for row in (block.header, *block.rows) if row]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _block(block: Row | Table) -> str:
    if isinstance(block, Row):
        kind = {Paragraph: "prose", Aligned: "aligned"}.get(type(block), "row")
        depth = f' style="--tk-depth: {block.depth}"' if block.depth else ""
        return f'<div class="tk-{kind}"{depth}>{_cell(block) or "<br>"}</div>'
    header = "".join(f"<th>{_cell(cell)}</th>" for cell in block.header)
    rows = header, *("".join(map(_table_cell, row)) for row in block.rows)
    return f'<table class="tk-table">{"".join(f"<tr>{row}</tr>" for row in rows if row)}</table>'


def _table_cell(cell: Cell) -> str:
    if len(plain(cell)) <= _LONG_CELL:
        return f"<td>{_cell(cell)}</td>"
    return f'<td class="tk-long">{_cell(cell, slash="/<wbr>")}</td>'  # A path wraps between scopes.


def _cell(cell: Cell, slash: str = "/") -> str:
    return "".join(_span(span, slash) for span in _spans_of(cell))


def _span(span: Span, slash: str = "/") -> str:
    words = escape(plain(span)).replace("/", slash)
    if isinstance(span, str):
        return words
    if isinstance(span, Link):
        command = escape(span.command)
        return f'<a class="tk-link" role="link" tabindex="0" data-command="{command}">{words}</a>'
    tag = "b" if span.style in ("strong", "bad") else "span"
    return f'<{tag} class="tk-{escape(span.style)}">{words}</{tag}>'
