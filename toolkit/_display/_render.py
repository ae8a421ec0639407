"""A document as plain text, or as HTML in which every word is escaped."""

from __future__ import annotations

from html import escape

from ._document import Cell, Document, Link, Row, Span, Table, spans_of

_WIDEST_COLUMN = 80  # A longer cell pushes its own row along, and does not pad all the others.

# Control characters would break a row, or drive a terminal. Lone surrogates cannot be encoded.
_UNPRINTABLE = {
    code: ascii(chr(code))[1:-1] for code in (*range(32), *range(127, 160), *range(0xD800, 0xE000))
}

STYLE = """
.tk-doc { font: 13px/1.45 var(--jp-code-font-family, monospace); overflow-x: auto; }
.tk-doc .tk-title, .tk-doc .tk-strong, .tk-doc th { font-weight: 600; }
.tk-doc .tk-row { white-space: pre; min-height: 1.45em; }
.tk-doc table.tk-table { border-collapse: collapse; margin: 0; font: inherit; table-layout: auto; }
.tk-doc table.tk-table tr { background: none; }
.tk-doc table.tk-table :is(td, th) { padding: 0 2ch 0 0; text-align: left; white-space: pre; }
.tk-doc .tk-link { color: var(--jp-content-link-color, #1a73e8); }
.tk-doc .tk-dim { opacity: 0.7; }
.tk-doc .tk-bad { color: var(--jp-error-color1, #d32f2f); font-weight: 600; }
.tk-doc .tk-mark { background: #ffc10755; text-decoration: underline; }
"""


def plain(cell: Cell) -> str:
    """The words of a row or a cell."""
    return _printable("".join(s if isinstance(s, str) else s.text for s in spans_of(cell)))


def to_text(document: Document) -> str:
    lines = (line for block in document.blocks for line in _lines(block))
    return "\n".join([plain(document.title), *lines])


def to_html(document: Document) -> str:
    """The markup, which `STYLE` styles. A link holds its command in `data-command`."""
    title = f'<div class="tk-title">{_cell(document.title)}</div>'
    return (
        f'<div class="tk-doc tex2jax_ignore">{title}{"".join(map(_block, document.blocks))}</div>'
    )


def _printable(text: str) -> str:
    return text if text.isprintable() else text.translate(_UNPRINTABLE)


def _lines(block: Row | Table) -> list[str]:
    if isinstance(block, Row):
        return [plain(block)]
    rows = [list(map(plain, row)) for row in (block.header, *block.rows) if row]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _block(block: Row | Table) -> str:
    if isinstance(block, Row):
        return f'<div class="tk-row">{_cell(block)}</div>'
    rows = [("th", block.header), *(("td", row) for row in block.rows)]
    cells = ("".join(f"<{tag}>{_cell(cell)}</{tag}>" for cell in row) for tag, row in rows if row)
    return f'<table class="tk-table">{"".join(f"<tr>{row}</tr>" for row in cells)}</table>'


def _cell(cell: Cell) -> str:
    return "".join(map(_span, spans_of(cell)))


def _span(span: Span) -> str:
    words = escape(plain(span))
    if isinstance(span, str):
        return words
    if isinstance(span, Link):
        command = escape(span.command)
        return f'<a class="tk-link" role="link" tabindex="0" data-command="{command}">{words}</a>'
    return f'<span class="tk-{escape(span.style)}">{words}</span>'
