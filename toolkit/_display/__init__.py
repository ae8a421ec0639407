"""Views as data, and their rendering as text or HTML."""

from ._document import Document, Link, Row, Table, Text
