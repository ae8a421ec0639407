"""The value pane: one iteration and slice of a tensor as numbers, a heat map and a histogram."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence

import numpy as np

from ..._values import NON_FINITE, Health, as_real, health, take
from ...errors import UnavailableError, UsageError
from ...graph import Graph, Loop, Node, Tensor
from ...replay import Replay, count_runs, repeats, value_at
from ...viz.widgets import Reply
from .._commands import Index, read_index

MOST_PIXELS = 128  # Along each side of a heat map.
MOST_CELLS = 64  # Along each side of a window of numbers.
_BINS = 40
_BLOCK = 1 << 20
_NAN, _NEG_INF, _POS_INF = 255, 253, 254  # Pixel values. Those from 0 to 252 are the scale.


class ValuePane:
    def __init__(self, graph: Graph, replay: Replay) -> None:
        self._graph, self._replay = graph, replay
        self._plane = np.empty((0, 0))

    def value(
        self,
        name: str,
        iteration: Sequence[int] = (),
        shard: Sequence[int] = (),
        slice: str = "",
        leading: Sequence[int] | None = None,
        element: Sequence[int] | None = None,
        inherited: Sequence[str] = (),
    ) -> Reply:
        """Describe `name[slice]`, and show its last two axes at the index `leading` of the others.

        With no `leading`, that is the plane of `element`, or else of the first NaN or inf.

        An iteration or shard that the tensor lacks is an error, unless its word is in `inherited`:
        then it was chosen for something else, and the nearest will do.
        """
        tensor, loops = self._graph.tensor(name), list[Reply]()
        try:
            wanted = {"iteration": iteration, "shard": shard}
            choice = self._choose(tensor, wanted, inherited, loops)
            value = value_at(self._replay, tensor, choice)
            if not hasattr(value, "shape"):
                raise UnavailableError(f"{tensor.name} is a {tensor.type}, which has no elements.")
            text = slice.strip().removeprefix("[").removesuffix("]")
            index = read_index(text, value.shape) if text else ()
            array = take(value, index)
        except (UnavailableError, UsageError) as error:
            return {"loops": loops, "reason": str(error)}
        found, outer = health(array), array.shape[:-2]
        first = _first_bad(array) if found and found.bad else None
        if element and len(element) == array.ndim and not text:
            first = list(element)
        if leading is None and first:
            leading = first[: len(outer)]
        at = [min(i, size - 1) for i, size in zip([*(leading or ()), *[0] * len(outer)], outer)]
        self._plane = np.atleast_2d(array[tuple(at)]) if array.size else np.empty((0, 0))
        reply: Reply = {
            "loops": loops,
            "shape": array.shape,
            "axes": _axes(value.shape, index, array.shape),
            "leading": at if array.size else [],
            "size": self._plane.shape,
            "numbers": self.numbers(),
            "departure": self._replay.departures.get(tensor),
        }
        if found and array.size:
            here = first and list(first[: len(outer)]) == at
            reply |= {
                "health": {"counts": found.counts, "words": str(found)},
                "statistics": _statistics(found),
                "heat": heat_map(self._plane, found),
                "histogram": histogram(array, found),
                "bad": [0, *first][-2:] if first and here else None,
            }
        return reply

    def _choose(
        self,
        tensor: Tensor,
        wanted: dict[str, Sequence[int]],
        inherited: Sequence[str],
        loops: list[Reply],
    ) -> dict[Node, int]:
        """A number for each loop and `shard_map` around it, each described in `loops` too."""
        numbers, choice = {word: iter(given) for word, given in wanted.items()}, dict[Node, int]()
        for node in filter(repeats, tensor.node.enclosing()):
            if not (count := count_runs(self._replay, tensor, node, choice)):
                raise UnavailableError(f"{tensor.name} has no value: {node.name} did not run it.")
            word = "iteration" if isinstance(node.inner, Loop) else "shard"
            number = next(numbers[word], 0)
            nearest = max(-count, min(number, count - 1))
            at = nearest if word in inherited else number
            loops.append({"word": word, "name": node.name, "count": count, "at": at})
            if at != nearest:
                raise UsageError(
                    f"There is no {word} {at}: {node.name} has {count:,}, counted from 0."
                )
            choice[node] = loops[-1]["at"] = at % count
        return choice

    def numbers(self, top: int = 0, left: int = 0, rows: int = 16, columns: int = 10) -> Reply:
        """A window of the plane that was last shown."""
        window = self._plane[top:, left:][: min(rows, MOST_CELLS), : min(columns, MOST_CELLS)]
        return {"top": top, "left": left, "cells": [list(map(_number, row)) for row in window]}


def _axes(shape: Sequence[int], index: Index, sliced: Sequence[int]) -> list[dict[str, int | None]]:
    """Where each axis of `x[index]` lies in `x`, so that labels give the tensor's own indices.

    For `x[0, 5::2]`, the first is axis 1, from 5 in steps of 2. An axis that `x` lacks, such as
    that of a key's words, has None for its number.
    """
    parts = list(index if ... in index else [*index, ...])
    at, free = parts.index(...), len(shape) - sum(part not in (None, ...) for part in parts)
    parts[at : at + 1] = [slice(None)] * free
    sizes, found = enumerate(shape), list[dict[str, int | None]]()
    for part in parts:
        axis, size = (None, 1) if part is None else next(sizes)
        if not isinstance(part, int):
            start, _, step = (part if isinstance(part, slice) else slice(None)).indices(size)
            found.append({"axis": axis, "start": start, "step": step, "size": size})
    return found + [{"axis": None, "start": 0, "step": 1, "size": n} for n in sliced[len(found) :]]


def _number(x: np.generic) -> str:
    if x.dtype.names is not None:  # float0, the tangent of an integer.
        return "0"
    if np.iscomplexobj(x):
        return f"{complex(x):.3g}"
    if isinstance(item := x.item(), float):
        return "NaN" if math.isnan(item) else f"{item:.5g}"
    return str(item)


def _statistics(found: Health) -> dict[str, str]:
    numbers = {"min": found.min, "max": found.max, "mean": found.mean, "std": found.std}
    return {word: f"{x:.4g}" for word, x in numbers.items() if x is not None}


def _first_bad(array: np.ndarray) -> list[int]:
    """The index of the first NaN or, with none, of the first inf."""
    position = np.argmax(NON_FINITE.worst_elements(array))
    return [int(i) for i in np.unravel_index(position, array.shape)]


def heat_map(plane: np.ndarray, found: Health) -> Reply:
    """A byte a pixel, with 0 in the middle. Where a pixel has many elements, the worst wins."""
    steps = [-(-size // MOST_PIXELS) for size in plane.shape]
    starts = np.arange(0, plane.shape[1], steps[1])
    reach = max(abs(found.min or 0), abs(found.max or 0)) or 1.0
    rows = []
    for top in range(0, len(plane), steps[0]):
        band = as_real(plane[top : top + steps[0]])
        low, high = (f.reduceat(f.reduce(band), starts) for f in (np.minimum, np.maximum))
        worst = np.where(high >= -low, high, low)
        special = np.isnan(worst), worst == -np.inf, worst == np.inf
        scaled = np.rint(126 + 126 * (np.where(np.isfinite(worst), worst, 0) / reach))
        rows.append(np.select(special, (_NAN, _NEG_INF, _POS_INF), scaled))
    pixels = np.array(rows, np.uint8)
    encoded = base64.b64encode(pixels.tobytes()).decode()
    return {"pixels": encoded, "size": pixels.shape, "steps": steps, "reach": f"{reach:.3g}"}


def histogram(array: np.ndarray, found: Health) -> Reply | None:
    """Of the finite elements. It is binned by hand, as NumPy refuses very wide or narrow ranges."""
    if found.min is None or found.max is None:
        return None
    flat, span = array.reshape(-1), found.max / 2 - found.min / 2
    counts = np.zeros(_BINS if span else 1, np.int64)
    for start in range(0, flat.size, _BLOCK):
        x = as_real(flat[start : start + _BLOCK])
        bins = (x[np.isfinite(x)] / 2 - found.min / 2) / (span or 1) * len(counts)
        counts += np.bincount(bins.astype(int).clip(0, len(counts) - 1), minlength=len(counts))
    shares = np.linspace(0, 1, len(counts) + 1)
    edges = found.min * (1 - shares) + found.max * shares
    return {"counts": counts.tolist(), "edges": _distinct(edges.tolist())}


def _distinct(numbers: Sequence[float], digits: int = 3) -> list[str]:
    """The numbers, with as many more digits as it takes to tell them apart."""
    while len({f"{x:.{digits}g}" for x in numbers}) < len(set(numbers)):
        digits += 1
    return [f"{x:.{digits}g}" for x in numbers]
