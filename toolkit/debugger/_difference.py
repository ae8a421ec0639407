"""`Difference`: the answer that `diff` gives, as data and as a document."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from .._display import Cell, Document, Link, Row, Table, Text, listing
from ..analysis import Comparison, Divergence, Foreign
from ..graph import Tensor
from ..replay import loops_around
from ._base import BaseDebugger
from ._links import source_link, source_text, tensor_link

_MOST_ROWS = 12


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Difference:
    """Where two runs part. `print` it, or show it in a notebook."""

    tensor: str  # Its name in the first run.
    other: str  # Its name in the second, or its key.
    index: tuple[int, ...]
    file: str | None
    line: int | None
    iteration: int | None  # Of the innermost loop.
    error: float  # Relative, and infinite when the shapes differ or only one is finite.
    tolerance: float
    errors: Mapping[str, float]  # Of every paired tensor, in order.
    pairs: Mapping[str, str]  # The partner of each of those.
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    document: Document

    def __str__(self) -> str:
        return str(self.document)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self.document._repr_html_()


def describe(found: Divergence, a: BaseDebugger, b: BaseDebugger | None) -> Difference:
    """Put a divergence into words. There is no `b` for the arrays of another program."""
    first, comparisons, only_a, only_b, doubt = found
    node, iteration = first.tensor.node, first.iterations[-1] if first.iterations else None
    blocks: list[Row | Table] = [*_side(first, 0, a), *_side(first, 1, b)]
    if first.values is None:
        blocks.append(Row("Their shapes differ."))
    else:
        allowed = f"{first.tolerance:.2g} is allowed"
        blocks.append(Row(f"The relative error is {first.error:.2g}, and {allowed}."))
    blocks += [Row(Text(doubt, "dim"))] if doubt else []
    header = "Tensor", *["Array"] * (b is None), "Error", "Allowed", "Line"
    blocks += [Row(), Row(Text("Where the error grows", "strong"))]
    blocks.append(Table(header, _growth(a, comparisons)))
    for run, names in ("a", only_a), ("b", only_b):
        if names:
            blocks.append(Row(f"Only in {run}: {listing(names, _MOST_ROWS)}"))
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
        errors={_label(comparison): comparison.error for comparison in comparisons},
        pairs={_label(comparison): comparison.other.name for comparison in comparisons},
        only_in_a=tuple(only_a),
        only_in_b=tuple(only_b),
        document=Document(f"The runs part at {first.tensor.name}{during}", blocks),
    )


def _side(comparison: Comparison, side: int, debugger: BaseDebugger | None) -> list[Row]:
    """What one run has at the first difference, and the line that computes it."""
    tensor = (comparison.tensor, comparison.other)[side]
    text = f"{tensor.name} is {tensor.type}"
    if comparison.values:
        element = list(comparison.element) if comparison.element else ""
        text = f"{tensor.name}{element} ({tensor.type}) is {comparison.values[side]!s}"
    rows = [Row(f"In {'ab'[side]}, {text}")]
    if debugger and isinstance(tensor, Tensor) and (frame := tensor.node.frame):
        code = Text(source_text(debugger, frame), "code")
        rows.append(Row(source_link(debugger, frame), "  ", code, depth=1))
    return rows


def _iterations(comparison: Comparison) -> tuple[int, ...]:
    return comparison.iterations if loops_around(comparison.tensor.node) else ()


def _label(comparison: Comparison) -> str:
    """A tensor's name, as `pt` takes it for that iteration."""
    numbers = ",".join(map(str, _iterations(comparison)))
    return comparison.tensor.name + f" -n {numbers}" * bool(numbers)


def _growth(debugger: BaseDebugger, comparisons: Sequence[Comparison]) -> list[list[Cell]]:
    """The first that parts, each that doubles the largest error so far, and the last.

    For another program's arrays, the fault lies after the last that agrees, so that is shown too.
    """
    first = next(i for i, comparison in enumerate(comparisons) if comparison.parts)
    is_foreign = isinstance(comparisons[first].other, Foreign)
    always, shown, largest = {first - is_foreign, first, len(comparisons) - 1}, [], 0.0
    for i, c in enumerate(comparisons):
        if c.error > 2 * largest or i in always:
            shown.append(c)
            largest = max(largest, c.error)
    return [
        [
            Link(_label(c), tensor_link(c.tensor, _iterations(c)).runs),
            *[c.other.name] * is_foreign,
            Text("shape" if c.values is None else f"{c.error:.2g}", "bad" if c.parts else ""),
            f"{c.tolerance:.2g}",
            source_link(debugger, c.tensor.node.frame),
        ]
        for c in shown[-2 * _MOST_ROWS :]
    ]
