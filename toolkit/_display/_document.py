"""A view as data: rows of text and links."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Text:
    """Words with a role, such as "dim", "strong", "bad" or "code"."""

    text: str
    style: str = ""


@dataclasses.dataclass(frozen=True)
class Link:
    """Words that run a debugger command, given as its words: `("ni", "x")`."""

    text: str
    runs: tuple[str, ...]


Span = str | Text | Link


@dataclasses.dataclass(frozen=True, init=False)
class Row:
    """One line, indented by its depth."""

    spans: tuple[Span, ...]
    depth: int

    def __init__(self, *spans: Span, depth: int = 0) -> None:
        object.__setattr__(self, "spans", spans)
        object.__setattr__(self, "depth", depth)


@dataclasses.dataclass(frozen=True)
class Table:
    """Cells in aligned columns."""

    header: Sequence[Span]
    rows: Sequence[Sequence[Span]]


@dataclasses.dataclass(frozen=True)
class Document:
    """A title, and then rows and tables. `str()` gives text, and a notebook shows HTML."""

    title: str
    blocks: Sequence[Row | Table] = ()

    def __str__(self) -> str:
        from ._render import to_text

        return to_text(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from ._render import to_html

        return to_html(self)
