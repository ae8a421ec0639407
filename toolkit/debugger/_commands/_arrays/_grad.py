"""`grad`: one gradient, or the size of the gradient layer by layer."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._compat import Value
from ...._display import Cell, Document, Link, Row, Table, Text, counted
from ...._progress import report
from ...._values import as_real, to_numpy
from ....analysis import gradients, lifted, loss_for, original
from ....errors import UnavailableError, UsageError
from ....graph import CONSTANT, INPUT, PARAMETER, Graph, Tensor, ancestors, is_float
from ....replay import Replay, choose, repeats
from ..._base import BaseDebugger
from ..._links import exact
from .._parsing import Argument, Index, Option, command, integers, pattern, read_index
from .._shared import find_tensor
from ._array_text import ALL, WRITE, PrintOptions, array_document

_MOST_ROWS = 200  # Without -a.
_FAR = 1e4  # A gradient this many times from the typical one has vanished or exploded.
_BAR = 16
_BLOCK = 1 << 16
_HEADER = "RMS", "Largest", "Zeros", "Size (log scale)", ""


@dataclasses.dataclass(frozen=True)
class Size:
    """How large one gradient is. `rms` and `largest` are of its finite elements."""

    rms: float
    largest: float
    zeros: float  # The share of elements that are exactly zero.
    bad: int  # The number that are NaN or infinite.

    @classmethod
    def of(cls, gradient: Value) -> Size:
        """It goes through the elements in blocks, whose copies as float64 stay in the cache."""
        values = np.ravel(to_numpy(gradient))
        largest, squares, zeros, bad = 0.0, 0.0, 0, 0  # The squares are of each over the largest.
        for start in range(0, values.size, _BLOCK):
            block = as_real(values[start : start + _BLOCK])
            zeros += int(np.count_nonzero(block == 0))
            if not math.isfinite(top := float(np.abs(block, out=block).max())):
                finite = block[np.isfinite(block)]
                bad, block, top = bad + block.size - finite.size, finite, finite.max(initial=0)
            if top > largest:
                largest, squares = float(top), squares * (largest / top) ** 2
            if top:
                block /= largest
                squares += float(np.square(block, out=block).sum())
        rms = largest * math.sqrt(squares / (values.size - bad)) if largest else 0.0
        return cls(rms, largest, zeros / max(values.size, 1), bad)


class Loss(NamedTuple):
    """What a gradient is of: the sum of a tensor, or of a slice of one."""

    tensor: Tensor
    part: Index = ()
    brackets: str = ""  # The slice as it was typed, such as `[0, -1]`.

    @property
    def name(self) -> str:
        return self.tensor.name + self.brackets


def find_loss(graph: Graph, of: str | Tensor | None, tensor: Tensor | None) -> Loss:
    """What `of` names or, without it, what the run differentiated with respect to `tensor`."""
    if of is None or isinstance(of, Tensor):
        return Loss(of or loss_for(graph, tensor))
    loss, cut = find_tensor(graph, of)
    return Loss(loss) if cut is None else Loss(loss, read_index(cut, loss.shape), f"[{cut}]")


@command(
    "gradient",
    "grad",
    Argument("name", "A tensor, or a slice of one.", required=False),
    Option("-o", "--of", "The tensor or slice to differentiate, summed if need be.", "NAME"),
    Option("-n", "--number", "The iteration, or K,K for nested loops.", "K", integers),
    Option("-t", "--tensors", "With no NAME, list the tensors that match.", "RE", pattern),
    Option("-s", "--numeric_summary", "Count each kind of number, and give statistics."),
    ALL,
    WRITE,
)
def gradient(
    debugger: BaseDebugger,
    name: str | None,
    of: str | None,
    tensors: re.Pattern[str] | None,
    **flags: Any,
) -> Document:
    """Print the gradient with respect to a tensor or, with no name, its size layer by layer.

    It is the gradient of what the step differentiated, or else of the step's scalar result.
    Inside a loop it lists the size at each iteration, and -n picks one.
    """
    graph, options = debugger.graph, PrintOptions(**flags)
    if name is None:
        if options.number or options.write_path or options.numeric_summary:
            raise UsageError("-n, -s and -w need a tensor, as in `grad h -s`.")
        return _by_layer(debugger, find_loss(debugger.graph, of, None), tensors, options.all)
    tensor, cut = find_tensor(debugger.graph, name)
    tensor = original(tensor)
    loss = find_loss(debugger.graph, of, tensor)
    choice = choose(tensor, options.number)
    (value,) = gradients(graph, debugger.replay, [tensor], loss.tensor, choice, loss.part)
    index = () if cut is None else read_index(cut, tensor.shape)
    title = f"Gradient of {loss.name} with respect to {tensor.name}" + f"[{cut}]" * bool(cut)
    title += "".join(f", iteration {number}" for number in choice.values())
    free = sum(repeats(outer) and outer not in choice for outer in tensor.node.enclosing())
    index = (*[slice(None)] * free, *index)
    if not free or options.write_path or options.numeric_summary:
        return array_document(title, value, index, options)
    array = to_numpy(value)[index]
    iterations = list(np.ndindex(array.shape[:free]))
    iterations = (
        iterations if options.all else iterations[:: -(-len(iterations) // _MOST_ROWS) or 1]
    )
    numbers = [",".join(map(str, (*choice.values(), *at))) for at in iterations]
    links = [Link(number, (*_words(tensor, loss), "-n", number)) for number in numbers]
    rows = [
        [link, *cells]
        for link, cells in zip(links, _cells([Size.of(array[t]) for t in iterations]))
    ]
    return Document(title, [Table(("Iteration", *_HEADER), rows)], array)


def _words(tensor: Tensor, loss: Loss) -> tuple[str, ...]:
    return "grad", exact(tensor), "--of", exact(loss.tensor) + loss.brackets


def _by_layer(
    debugger: BaseDebugger, loss: Loss, pattern: re.Pattern[str] | None, everything: bool
) -> Document:
    listed = list(_layers(debugger.graph, loss.tensor, pattern))
    shown = listed if everything else listed[:_MOST_ROWS]
    found = each_gradient(debugger.graph, debugger.replay, shown, loss)
    sizes = {tensor: Size.of(value) for tensor, value in found}
    cells = dict(zip(sizes, _cells(list(sizes.values()))))
    unknown: list[Cell] = ["", "", "", "", Text("unavailable", "dim")]
    rows = [[Link(t.name, _words(t, loss)), t.type, *cells.get(t, unknown)] for t in shown]
    blocks: list[Row | Table] = [Table(("Tensor", "Type", *_HEADER), rows)]
    if len(shown) < len(listed):
        more = counted(len(listed) - len(shown), "more tensor")
        blocks.append(Row(Text(f"... {more}. -a lists them, and -t RE picks some.", "dim")))
    data = {tensor.name: size for tensor, size in sizes.items()}
    return Document(f"Gradient of {loss.name}, from the first layer to the last", blocks, data)


def _layers(graph: Graph, loss: Tensor, pattern: re.Pattern[str] | None) -> Iterator[Tensor]:
    """The inputs and named tensors that lead to the loss, each input where it is first read."""
    outer = set(ancestors(graph.body.nodes, lifted(loss, graph.body).outputs))
    aliased, seen = set(graph.aliases.values()), set[Tensor]()
    for node in graph.nodes:
        top = (node.enclosing() or [node])[0]
        if node.phase != "forward" or top not in outer:
            continue
        inputs = [tensor for tensor in top.inputs if tensor.node.op == INPUT]
        word = re.sub(r"_\d+$", "", node.name.rpartition("/")[2])
        named = pattern or (word != node.op and node.op not in (CONSTANT, PARAMETER))
        made = [t for t in node.outputs if t.phase == "forward" and (named or t in aliased)]
        for tensor in filter(is_float, (*inputs, *made)):
            if tensor not in seen and (not pattern or pattern.search(tensor.name)):
                seen.add(tensor)
                yield tensor


def each_gradient(
    graph: Graph, replay: Replay, tensors: Sequence[Tensor], loss: Loss
) -> Iterator[tuple[Tensor, Value]]:
    """One pullback serves many tensors. When it is refused, halving finds those to leave out."""
    pending, done = [tensors], 0
    while pending:
        report("Gradients", done, len(tensors))
        batch = pending.pop()
        try:
            found = gradients(graph, replay, batch, loss.tensor, {}, loss.part)
        except UnavailableError:
            half = len(batch) // 2
            pending += [batch[half:], batch[:half]] if half else []
        else:
            for pair in zip(batch, found):
                report("Gradients", done := done + 1, len(tensors))
                yield pair


def _cells(sizes: Sequence[Size]) -> Iterator[list[Cell]]:
    logs = sorted(math.log10(size.rms) for size in sizes if size.rms)
    high, typical = (logs[-1], 10 ** logs[len(logs) // 2]) if logs else (0.0, 0.0)
    span = max(high - logs[0], 3.0) if logs else 1.0
    for size in sizes:
        length = (
            1 + round((_BAR - 1) * (1 + (math.log10(size.rms) - high) / span)) if size.rms else 0
        )
        if size.bad:
            verdict = f"{size.bad:,} NaN or inf"
        elif not size.rms:
            verdict = "zero"
        elif size.rms > typical * _FAR:
            verdict = "exploding"
        else:
            verdict = "vanishing" if size.rms * _FAR < typical else ""
        numbers = f"{size.rms:.2e}", f"{size.largest:.2e}", f"{size.zeros:.0%}"
        yield [*numbers, "█" * length, Text(verdict, "bad")]
