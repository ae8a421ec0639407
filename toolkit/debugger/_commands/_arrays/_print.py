"""`pt`, `pf` and `ev`: the values of tensors."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ...._compat import Value
from ...._display import Cell, Document, Link, Row, Table, Text, counted, plain
from ...._values import health, is_key, is_numeric, take
from ....errors import SlotError, UnknownNameError, UsageError
from ....graph import Loop, Node, Tensor, Tree
from ....replay import Choice, StackError, choose, repeats, runs, value_at
from ..._base import BaseDebugger
from ..._links import exact, tensor_link
from .._list import tree_list
from .._parsing import Argument, Index, Option, command, integers, ranges, read_index
from .._shared import departure_rows, find_sliced, find_tensor
from ._array_text import (
    ALL,
    WRITE,
    PrintOptions,
    array_document,
    element_rows,
    extra_blocks,
    health_cell,
)
from ._expression import evaluated

_PRINTING = (
    Option("-n", "--number", "The iteration, or K,K for nested loops.", "K", integers),
    Option("", "--shard", "The shard, inside a shard_map.", "K", integers),
    Option("-r", "--ranges", 'Mark and count "[low,high]", or a list.', "RANGES", ranges, None),
    ALL,
    Option("-s", "--numeric_summary", "Count each kind of number, and give statistics."),
    WRITE,
)
_MOST_RUNS = 200  # Listed without -a.
_MOST_INLINE = 8


@command("print_tensor", "pt", Argument("name", "A tensor, or a slice: x:1[0, :5]."), *_PRINTING)
def print_tensor(debugger: BaseDebugger, name: str, **options: Any) -> Document:
    """Print a tensor, or a slice of it.

    A slice is NumPy's basic indexing. Past 2,000 elements, only the edges are printed.
    Inside a loop it lists the value of each iteration, and -n picks one.
    For a tree it lists the leaves.
    """
    with contextlib.suppress(UnknownNameError, SlotError):  # It may be a slice.
        found = debugger.graph.find(name)
        if isinstance(found, Tree) and not options["write_path"]:
            return tree_list(debugger, found)
    return _print(debugger, *find_sliced(debugger.graph, name), PrintOptions(**options))


@command("print_feed", "pf", Argument("name", "An input, or a slice of one.", "input"), *_PRINTING)
def print_feed(debugger: BaseDebugger, name: str, **options: Any) -> Document:
    """Print an input of the step, as `pt` does."""
    node, slot, cut = find_sliced(debugger.graph, name)
    if node not in debugger.graph.body.parameters:
        raise UsageError(
            f"{node.name} is not an input of the step. `ri` lists those; `pt` prints any tensor."
        )
    return _print(debugger, node, slot, cut, PrintOptions(**options))


def _print(
    debugger: BaseDebugger, node: Node, slot: int | None, cut: str | None, options: PrintOptions
) -> Document:
    if slot is None and len(node.outputs) != 1:
        title = f"{node.name} has {counted(len(node.outputs), 'output')}"
        if options.write_path:
            raise UsageError(f"{title}, so nothing was saved. Give a slot, as in {node.name}:0.")
        rows: list[list[Cell]] = [[tensor_link(tensor), tensor.type] for tensor in node.outputs]
        return Document(title + ". Pick one:" * bool(rows), [Table((), rows)], list(node.outputs))
    tensor = node.outputs[slot or 0]
    index = () if cut is None else read_index(cut, tensor.shape)
    choice = choose(tensor, options.number, options.shard)
    title = f"Tensor {tensor.name}" + ("" if cut is None else f"[{cut}]")
    title += "".join(f", {_kind(outer)} {number}" for outer, number in choice.items())
    if free := [n for n in node.enclosing() if repeats(n) and n not in choice]:
        document = _listing(debugger, title, tensor, choice, free, index, options)
    else:
        document = array_document(title, value_at(debugger.replay, tensor, choice), index, options)
    return Document(document.title, [*document.blocks, *departure_rows(debugger)], document.data)


def _kind(node: Node) -> str:
    return "iteration" if isinstance(node.inner, Loop) else "shard"


def _listing(
    debugger: BaseDebugger,
    title: str,
    tensor: Tensor,
    choice: Choice,
    free: list[Node],
    index: Index,
    options: PrintOptions,
) -> Document:
    """A row for each iteration or shard. -r, -s and -w take them all together."""
    found: Iterable[tuple[Choice, np.ndarray]]
    if (stacked := _stacked(debugger, tensor, choice, free, options)) is None:
        array, total, extras = None, None, []
        each = runs(debugger.replay, tensor, choice)
        found = ((made, take(replay.value(tensor), index)) for made, replay in each)
    else:
        array = take(stacked, (*[slice(None)] * len(free), *index))
        counts = array.shape[: len(free)]
        total, extras = int(np.prod(counts)), extra_blocks(stacked, array, options)
        found = (
            ({**choice, **dict(zip(free, at))}, array[(*at, ...)]) for at in np.ndindex(counts)
        )
    shown = list(itertools.islice(found, None if options.all else _MOST_RUNS + 1))
    listed = shown if options.all else shown[:_MOST_RUNS]
    rows = [_run_row(tensor, made, free, part, options) for made, part in listed]
    header = (", ".join(map(_kind, free)).capitalize(), "Health", "Value")
    blocks: list[Row | Table] = [Row(f"dtype: {tensor.dtype}", depth=1)]
    blocks += [Row(f"shape: {listed[0][1].shape if index and listed else tensor.shape}", depth=1)]
    blocks += [*extras, Row(), Table(header, rows) if rows else Row("Its code never ran.")]
    if len(listed) < len(shown):
        blocks.append(Row(Text("... -a lists the rest, and -n K picks any one.", "dim")))
    count = total if total is not None else len(rows) if len(listed) == len(shown) else None
    title += f" has {'many values' if count is None else counted(count, 'value')}"
    return Document(title, blocks, array)


def _stacked(
    debugger: BaseDebugger, tensor: Tensor, choice: Choice, free: list[Node], options: PrintOptions
) -> Value:
    """All the values, or None if they do not stack, or if that is slow and nothing needs it."""
    needed = options.write_path or options.ranges or options.numeric_summary
    if not needed and free != [tensor.node.parent]:
        beyond = itertools.islice(runs(debugger.replay, tensor, choice), _MOST_RUNS, None)
        if next(beyond, None):
            return None
    try:
        return value_at(debugger.replay, tensor, choice)
    except StackError:
        if needed:
            raise
        return None


def _run_row(
    tensor: Tensor, made: Choice, free: list[Node], part: np.ndarray, options: PrintOptions
) -> list[Cell]:
    words = ["pt", exact(tensor)]
    for flag, kind in ("-n", "iteration"), ("--shard", "shard"):
        numbers = [str(made[n]) for n in tensor.node.enclosing() if n in made and _kind(n) == kind]
        words += [flag, ",".join(numbers)] if numbers else []
    link = Link(", ".join(str(made[node]) for node in free), tuple(words))
    small = part if part.size <= _MOST_INLINE else part.reshape(-1)[:_MOST_INLINE]
    text = " ".join(" ".join(map(plain, element_rows(small, options.ranges or ()))).split())
    text = text.replace("[ ", "[")
    preview = text if small is part else text.removesuffix("]") + " ...]"
    return [link, health_cell(health(part) if is_numeric(tensor.dtype) else None), preview]


@command(
    "eval",
    "ev",
    Argument("expression", "Python, in which `x:1` in backticks is a tensor.", "expression"),
    ALL,
    WRITE,
)
def evaluate(debugger: BaseDebugger, expression: str, **options: Any) -> Document:
    """Evaluate Python, with np, jnp and jax in scope, and tensors in backticks.

    A tensor is a NumPy array. One inside a loop has a leading axis of iterations.
    """

    def value_of(text: str) -> Value:
        tensor, cut = find_tensor(debugger.graph, text)
        value = debugger.value(exact(tensor))
        if cut is None and is_key(value):
            return value
        return take(value, () if cut is None else read_index(cut, value.shape))

    value = evaluated(expression, value_of)
    if isinstance(value, int | float | complex) or (options["write_path"] and not is_key(value)):
        value = _as_array(value)
    elif not isinstance(value, np.ndarray | np.generic | jax.Array):
        return Document(expression, [Row(line) for line in repr(value).splitlines()], value)
    document = array_document(expression, value, (), PrintOptions(**options))
    return Document(document.title, [*document.blocks, *departure_rows(debugger)], document.data)


def _as_array(value: object) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise UsageError(f"The result is not an array, so nothing was saved: {error}") from None
