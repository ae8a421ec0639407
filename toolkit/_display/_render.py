"""A document as plain text, or as HTML in which every word is escaped."""

from __future__ import annotations

import html

from ._document import Document, Row, Span, Table


def _words(span: Span) -> str:
    return span if isinstance(span, str) else span.text


def _lines(block: Row | Table) -> list[str]:
    if isinstance(block, Row):
        return ["  " * block.depth + "".join(map(_words, block.spans))]
    rows = [list(map(_words, row)) for row in (block.header, *block.rows) if row]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def to_text(document: Document) -> str:
    return "\n".join([document.title, *(line for b in document.blocks for line in _lines(b))])


def to_html(document: Document) -> str:
    return f"<pre>{html.escape(to_text(document))}</pre>"
