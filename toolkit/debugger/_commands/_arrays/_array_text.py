"""An array as a document, for `pt`, `ev` and `grad`: its elements, summary and shards."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ...._compat import Device, Value
from ...._display import Aligned, Document, Row, Span, Table, Text
from ...._values import KINDS, Health, as_real, health, is_key, is_numeric, is_spread, pieces, take
from ....errors import UsageError
from .._parsing import Index, Option, writing
from .._shared import sharding_text

Ranges = Sequence[tuple[float, float]]

MOST_ELEMENTS = 2000
_MOST_WITH_ALL = 5_000_000
_EDGE = 3  # Elements shown at each end of an axis that is cut.
_WIDTH = 100

ALL = Option("-a", "--all", "Print every element, however many.")
WRITE = Option("-w", "--write_path", "Save the value in .npy format at exactly this path.", "PATH")


@dataclasses.dataclass(frozen=True)
class PrintOptions:
    """The values of the flags that say how to print an array."""

    all: bool
    write_path: str | None
    ranges: Ranges | None = None
    numeric_summary: bool = False
    number: tuple[int, ...] | None = None
    shard: tuple[int, ...] | None = None


def array_document(title: str, value: Value, index: Index, options: PrintOptions) -> Document:
    if not hasattr(value, "dtype"):
        return Document(title, [Row(line) for line in repr(value).splitlines()], value)
    if (
        not index
        and not getattr(value, "is_fully_addressable", True)
        and not value.is_fully_replicated
    ):
        note = Row("Other processes hold the rest. A slice of these shards can be printed.")
        return Document(title, [*shard_table(value), note])
    array = take(value, index)
    shape = array.shape[: array.ndim - is_key(value)]
    blocks: list[Row | Table] = [
        Row(f"dtype: {value.dtype}", depth=1),
        Row(f"shape: {shape}", depth=1),
    ]
    if sharding := sharding_text(getattr(value, "sharding", None)):
        blocks.append(Row(f"sharding: {sharding}", depth=1))
    blocks += [*shard_table(None if index else value), *extra_blocks(value, array, options), Row()]
    if is_key(value):
        blocks.append(Row(Text("The words of each key:", "dim")))
    return Document(
        title, [*blocks, *element_rows(array, options.ranges or (), options.all)], array
    )


def extra_blocks(value: Value, array: np.ndarray, options: PrintOptions) -> list[Row | Table]:
    """What -r, -s and -w add."""
    blocks: list[Row | Table] = []
    if options.ranges:
        if not is_numeric(value.dtype):
            raise UsageError(f"-r needs numbers, and the elements are {value.dtype}.")
        count = np.count_nonzero(_in_ranges(array, options.ranges))
        spans = " or ".join(f"[{low:g}, {high:g}]" for low, high in options.ranges)
        share = f" ({count / array.size:.2%})" if array.size else ""
        words = f"Highlighted (*): {count} of {array.size} elements{share} lie in {spans}."
        blocks += [Row(), Row(Text(words, "strong"))]
    if options.numeric_summary:
        blocks += _summary_blocks(value if is_key(value) else array)
    if options.write_path is not None:
        if array.dtype.hasobject:
            raise UsageError("Only an array of numbers can be saved, so nothing was.")
        saved = array
        if array.dtype.isbuiltin != 1 and is_numeric(array.dtype):  # The format lacks bfloat16.
            saved = array.astype(
                np.int8 if jnp.issubdtype(array.dtype, jnp.integer) else np.float32
            )
        with writing(options.write_path) as file:
            np.save(file, saved)
        blocks += [Row(), Row(f"Saved the value to {options.write_path}, as {saved.dtype}.")]
    return blocks


def element_rows(array: np.ndarray, ranges: Ranges = (), everything: bool = False) -> list[Row]:
    """Laid out as NumPy does, with a `*` after each element that lies in one of the ranges."""
    if everything and array.size > _MOST_WITH_ALL:
        raise UsageError(
            f"-a prints at most {_MOST_WITH_ALL:,} elements, not {array.size:,}. "
            "Give a slice, or save them all with -w PATH."
        )
    if not array.size:
        return [Row("[]")]
    cut = array.size > MOST_ELEMENTS and not everything
    axes = _shown(array.shape) if cut else [list(range(size)) for size in array.shape]
    if cut:
        array = array[np.ix_(*([i for i in axis if i is not None] for axis in axes))]
    spans = _elements(array, ranges)
    return list(_block(iter(spans), axes, max(len(_text(s)) for s in spans), "", "", 0))


def _shown(shape: Sequence[int]) -> list[list[int | None]]:
    """The indices to show along each axis, with None for a gap. Leading axes give way first."""
    axes: list[list[int | None]] = []
    for size in reversed(shape):
        left = MOST_ELEMENTS // math.prod(len(axis) - axis.count(None) for axis in axes)
        edge = min(_EDGE, left // 2)
        ends = [*range(max(edge, 1)), None, *range(size - edge, size)]
        axes.append(ends if size > max(2 * edge, 1) else list(range(size)))
    return axes[::-1]


def _elements(array: np.ndarray, ranges: Ranges) -> list[Span]:
    flat = array.reshape(-1)
    if flat.dtype == jax.dtypes.float0:
        return ["0"] * flat.size
    if not is_numeric(flat.dtype):
        return list(map(str, flat))
    bad, marked = ~np.isfinite(as_real(flat)), _in_ranges(flat, ranges)
    gap = " " * bool(marked.any())
    return [
        Text(f"{x!s}*", "mark") if mark else Text(f"{x!s}{gap}", "bad") if wrong else f"{x!s}{gap}"
        for x, wrong, mark in zip(flat, bad.tolist(), marked.tolist())
    ]


def _in_ranges(array: np.ndarray, ranges: Ranges) -> np.ndarray:
    """Ends are included, and are rounded as the elements were, so that 0.1 is in [0, 0.1]."""
    found = np.zeros(array.shape, bool)
    values = as_real(array) if ranges else found
    with np.errstate(all="ignore"):
        for ends in ranges:
            rounded = (
                as_real(np.array(ends).astype(array.dtype)) if array.dtype.kind in "fV" else ()
            )
            found |= (ends[0] <= values) & (values <= ends[1])
            for end, near in zip(ends, rounded):
                found |= (values == near) & bool(np.isclose(near, end, rtol=0.01, atol=0))
    return found


def _text(span: Span) -> str:
    return span if isinstance(span, str) else span.text


def _block(
    spans: Iterator[Span],
    axes: Sequence[Sequence[int | None]],
    width: int,
    before: str,
    after: str,
    depth: int,
) -> Iterator[Row]:
    if not axes:
        yield Row(next(spans))
        return
    indent = " " * (depth + 1)
    if len(axes) > 1:
        for place, i in enumerate(axes[0]):
            last = place == len(axes[0]) - 1
            start, end = indent if place else before + "[", "]" + after if last else ""
            if i is None:
                yield Row(start + "..." + end)
            else:
                yield from _block(spans, axes[1:], width, start, end, depth + 1)
            if len(axes) > 2 and not last:
                yield Row()
        return
    line = ["..." if i is None else next(spans) for i in axes[0]]
    per_row = max((_WIDTH - depth) // (width + 1), 1)
    for at in range(0, len(line), per_row):
        cells: list[Span] = [indent if at else before + "["]
        for k, span in enumerate(line[at : at + per_row]):
            cells += [" " * (bool(k) + (span != "...") * (width - len(_text(span)))), span]
        yield Aligned(*cells, "]" + after if at + per_row >= len(line) else "")


def health_cell(found: Health | None) -> Span:
    return Text(str(found), "bad" if found.bad else "") if found else Text("not numbers", "dim")


def _summary_blocks(value: Value) -> list[Row | Table]:
    if not (found := health(value)):
        return [Row(), Row("There is no numeric summary, since the elements are not numbers.")]
    of = " of the magnitudes" if np.iscomplexobj(value) else ""
    statistics = found.min, found.max, found.mean, found.std
    return [
        Row(),
        Row(Text(f"Numeric summary{of}:", "strong")),
        Table((*KINDS, "total"), [[str(n) for n in (*found.counts, sum(found.counts))]]),
        Row(Text("No element is finite.", "dim"))
        if found.min is None
        else Table(("min", "max", "mean", "std"), [[f"{x:.7g}" for x in statistics]]),
    ]


def shard_table(value: Value) -> list[Row | Table]:
    """The health of each shard, for an array that lies on several devices."""
    if not is_spread(value):
        return []
    rows = [
        [str(i), piece.where, _devices_text(piece.devices), health_cell(health(piece.data))]
        for i, piece in enumerate(pieces(value))
    ]
    return [Row(), Table(("Shard", "Elements", "Devices", "Health"), rows)]


def _devices_text(devices: Sequence[Device]) -> str:
    names = [f"{device.platform}:{device.id}" for device in devices]
    return ", ".join(names if len(names) <= 4 else [*names[:2], "…", names[-1]])
