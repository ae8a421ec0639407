"""Views as data, and their rendering as text or HTML."""

from ._document import Cell, Document, Link, OnDemand, Row, Span, Table, Text
from ._render import STYLE, plain, to_html, to_text
from ._words import amount, counted, size_text
