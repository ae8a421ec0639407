"""`Difference`: the answer that `diff` gives, as data and as a document."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from .._display import Cell, Document, Row, Table, Text
from ..analysis import Comparison, Divergence
from ._base import BaseDebugger
from ._links import source_link, tensor_link

_MOST_ROWS = 12


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Difference:
    """Where two runs part. `print` it, or show it in a notebook."""

    tensor: str  # Its name in the first run.
    other: str  # Its name in the second.
    index: tuple[int, ...]
    file: str | None
    line: int | None
    iteration: int | None  # Of the innermost loop.
    error: float  # Relative, and infinite when only one side is finite.
    tolerance: float
    errors: Mapping[str, float]  # Of every tensor that both runs have, outside loops, in order.
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    document: Document

    def __str__(self) -> str:
        return str(self.document)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self.document._repr_html_()


def describe(found: Divergence, debuggers: tuple[BaseDebugger, BaseDebugger]) -> Difference:
    """Put a divergence into words."""
    first, comparisons, only_a, only_b = found
    node, iteration = first.tensor.node, first.iterations[-1] if first.iterations else None
    blocks: list[Row | Table] = []
    for debugger, tensor, value, run in zip(
        debuggers, (first.tensor, first.other), first.values, "ab"
    ):
        element = f"{tensor.name}{list(first.element) if first.element else ''}"
        blocks.append(Row(f"In {run}, {element} ({tensor.type}) is {value!s}"))
        if frame := tensor.node.frame:
            text = Text(debugger.sources.line(frame.file, frame.line).strip(), "code")
            blocks.append(Row(source_link(debugger, frame), "  ", text, depth=1))
    blocks += [
        Row(f"The relative error is {first.error:.2g}, and {first.tolerance:.2g} is allowed."),
        Row(),
        Row(Text("Where the error grows", "strong")),
        Table(("Tensor", "Error", "Allowed", "Line"), _growth(debuggers[0], comparisons)),
    ]
    for run, nodes in ("a", only_a), ("b", only_b):
        if nodes:
            more = f", and {len(nodes) - _MOST_ROWS:,} more" * (len(nodes) > _MOST_ROWS)
            blocks.append(
                Row(f"Only in {run}: {', '.join(n.name for n in nodes[:_MOST_ROWS])}{more}")
            )
    during = "" if iteration is None else f", in iteration {iteration}"
    return Difference(
        tensor=first.tensor.name,
        other=first.other.name,
        index=first.element,
        file=node.file,
        line=node.line,
        iteration=iteration,
        error=first.error,
        tolerance=first.tolerance,
        errors={comparison.tensor.name: comparison.error for comparison in comparisons},
        only_in_a=tuple(node.name for node in only_a),
        only_in_b=tuple(node.name for node in only_b),
        document=Document(f"The runs part at {first.tensor.name}{during}", blocks),
    )


def _growth(debugger: BaseDebugger, comparisons: Sequence[Comparison]) -> list[list[Cell]]:
    """The first that parts, each that doubles the largest error so far, and the last."""
    first, shown, largest = next(c for c in comparisons if c.parts), [], 0.0
    for c in comparisons:
        if c.error > 2 * largest or c is first or c is comparisons[-1]:
            shown.append(c)
            largest = max(largest, c.error)
    return [
        [
            tensor_link(c.tensor),
            Text(f"{c.error:.2g}", "bad" if c.parts else ""),
            f"{c.tolerance:.2g}",
            source_link(debugger, c.tensor.node.frame),
        ]
        for c in shown[-2 * _MOST_ROWS :]
    ]
