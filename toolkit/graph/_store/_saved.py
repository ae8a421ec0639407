"""What a file holds."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections.abc import Mapping, Sequence

from ..._compat import Value
from .._graph import Graph
from .._ir import Body


@dataclasses.dataclass(frozen=True)
class Run:
    """A graph, and for a debugger what running it gave."""

    graph: Graph
    results: tuple[Value, ...] | None = None
    step: int | None = None
    error: str | None = None
    # For some inputs, by position: the later item of `Saved.runs` in which they went bad.
    gone_bad: Mapping[int, int] = dataclasses.field(default_factory=dict)
    doubt: str | None = None  # Why its inputs may not be those of the real run.


@dataclasses.dataclass(frozen=True)
class Saved:
    runs: Sequence[Run]
    sources: Mapping[str, Sequence[str]]  # The lines of each path. Most are blank.
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class SavedJaxpr:
    """A parameter that was a jaxpr, such as a scatter's update."""

    body: Body

    def __repr__(self) -> str:
        return f"<{', '.join(node.op for node in self.body.nodes[len(self.body.parameters) :])}>"


@dataclasses.dataclass(frozen=True, eq=False)
class Described:
    """Something that is not data, such as a function. It equals whatever is described alike."""

    text: str

    def __eq__(self, other: object) -> bool:
        return self.text == describe(other)

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


def describe(value: object) -> str:
    if isinstance(value, Described):
        return value.text
    if type(value) is str:  # 16 bits tell "eval" from "train", and are too few to give it away.
        return f"<str {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:4]}>"
    name = value if isinstance(value, enum.Enum) else getattr(value, "__name__", None)
    return f"<{name or type(value).__name__}>"
