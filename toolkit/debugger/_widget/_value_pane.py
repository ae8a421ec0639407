"""The value pane: one iteration and slice of a tensor as numbers, a heat map and a histogram."""

from __future__ import annotations

import base64
import contextlib
import functools
import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from ..._compat import Value
from ..._display import digits_to_tell_apart, distinct
from ..._values import NON_FINITE, Health, as_real, health, is_inexact, take
from ...analysis import gradients, original
from ...errors import UnavailableError, UsageError
from ...graph import Graph, Loop, Node, Tensor
from ...replay import Replay, count_runs, repeats, value_at
from ...viz.widgets import Reply
from .._commands import Index, find_loss, read_index
from ._indices import Axis, axes_of, position_in
from ._places import Cursor, first_bad_run, followed

MOST_PIXELS = 128  # Along each side of a heat map.
MOST_CELLS = 64  # Along each side of a window of numbers.
_BINS = 40
_DIGITS = 5  # More are given where these would not tell the numbers in view apart.
_BLOCK = 1 << 20
_NAN, _NEG_INF, _POS_INF = 255, 253, 254  # Pixel values. Those from 0 to 252 are the scale.


class LastShown(TypedDict):
    """What the pane showed before, in the iterations and the shards that are asked for now."""

    name: str
    slice: str
    leading: Sequence[int] | None
    element: Sequence[int] | None


class ValuePane:
    def __init__(self, graph: Graph, replay: Replay) -> None:
        self._graph, self._replay = graph, replay
        self._plane = np.empty((0, 0))
        self._first_bad = functools.cache(functools.partial(first_bad_run, self._replay))

    def value(
        self,
        name: str,
        iteration: Sequence[int] = (),
        shard: Sequence[int] = (),
        slice: str = "",
        leading: Sequence[int] | None = None,
        element: Sequence[int] | None = None,
        inherited: Sequence[str] = (),
        origin: LastShown | None = None,
        gradient: str | None = None,
    ) -> Reply:
        """Describe `name[slice]`, and show its last two axes at the index `leading` of the others.

        With no `leading`, that is the plane of `element`, or else of the first NaN or inf.
        `element` is an index of the whole tensor. If `origin` is a neighbour, all these follow it.

        An iteration or shard that the tensor lacks is an error, unless its word is in `inherited`:
        then it was chosen for something else, and the nearest will do.

        With `gradient`, which is what `grad --of` takes or "", it is the gradient that is shown.
        """
        tensor, loops = self._graph.tensor(name), list[Reply]()
        reply: Reply = {"loops": loops}
        try:
            if origin and (place := self._followed(origin, iteration, shard, tensor)):
                iteration, element, reply["followed"] = place.iteration, place.element, True
                slice, leading = self._part_kept(origin, place)
            tensor = tensor if gradient is None else original(tensor)
            wanted = {"iteration": iteration, "shard": shard}
            choice = self._choose(tensor, wanted, inherited, loops)
            if gradient is None:
                value = value_at(self._replay, tensor, choice)
                reply["departure"] = self._replay.departures.get(tensor)
            else:
                reply["heading"], value = self._gradient(tensor, gradient, choice)
            if not hasattr(value, "shape"):
                raise UnavailableError(f"{tensor.name} is a {tensor.type}, which has no elements.")
            index = _index(slice, value)
            array = take(value, index)
        except (UnavailableError, UsageError) as error:
            return reply | {"reason": str(error)}
        marked = position_in(element, value.shape, index) if element else None
        shown = self._show(array, axes_of(value.shape, index, array.shape), marked, leading)
        return reply | shown | {"slice": slice, "element": element}

    def _gradient(self, tensor: Tensor, of: str, choice: dict[Node, int]) -> tuple[str, Value]:
        loss = find_loss(self._graph, of or None, tensor)
        (value,) = gradients(self._graph, self._replay, [tensor], loss.tensor, choice, loss.part)
        return f"Gradient of {loss.name} with respect to {tensor.name}", value

    def _followed(
        self, origin: LastShown, iteration: Sequence[int], shard: Sequence[int], tensor: Tensor
    ) -> Cursor | None:
        source, element = self._graph.tensor(origin["name"]), origin["element"]
        start = Cursor(source, iteration, shard, None if element is None else tuple(element))
        with contextlib.suppress(UnavailableError):  # Another operand's value may be needed.
            return followed(self._replay, start, tensor)
        return None

    def _part_kept(self, origin: LastShown, place: Cursor) -> tuple[str, Sequence[int] | None]:
        """The origin's slice and plane, if they mean the same here and do not hide the element."""
        tensor, text = place.tensor, origin["slice"]
        if self._graph.tensor(origin["name"]).shape != tensor.shape:
            return "", None
        if not place.element:
            return text, origin["leading"]
        is_hidden = position_in(place.element, tensor.shape, _index(text, tensor)) is None
        return "" if is_hidden else text, None

    def _show(
        self,
        array: np.ndarray,
        axes: list[Axis],
        marked: list[int] | None,
        leading: Sequence[int] | None,
    ) -> Reply:
        found, outer = health(array), array.shape[:-2]
        if not marked or len(marked) != array.ndim:
            marked = _first_bad(array) if found and found.bad else None
        if leading is None and marked:
            leading = marked[: len(outer)]
        at = [min(i, size - 1) for i, size in zip([*(leading or ()), *[0] * len(outer)], outer)]
        self._plane = np.atleast_2d(array[tuple(at)]) if array.size else np.empty((0, 0))
        reply: Reply = {
            "shape": array.shape,
            "axes": [axis._asdict() for axis in axes if axis.step],
            "fixed": {axis.axis: axis.start for axis in axes if not axis.step},
            "leading": at if array.size else [],
            "size": self._plane.shape,
            "numbers": self.numbers(),
            "bad": [0, *marked][-2:] if marked and marked[: len(outer)] == at else None,
        }
        if found and array.size:
            reply |= {
                "health": {"counts": found.counts, "words": str(found)},
                "statistics": _statistics(found) if array.size > 1 else {},
                "heat": heat_map(self._plane, found),
                "histogram": histogram(array, found),
            }
        return reply

    def first_bad(self, name: str) -> Reply | None:
        """Where a tensor inside loops or `shard_map`s first holds NaN or, with none, inf."""
        with contextlib.suppress(UnavailableError):
            if found := self._first_bad(self._graph.tensor(name)):
                word, choice = found
                numbers = {
                    key: [choice[node] for node in choice if _word_for(node) == key]
                    for key in ("iteration", "shard")
                }
                return {"word": word, **numbers}
        return None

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
            word = _word_for(node)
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
        return {"top": top, "left": left, "cells": _cells(window, self._plane.size == 1)}


def _word_for(node: Node) -> str:
    return "iteration" if isinstance(node.inner, Loop) else "shard"


def _index(text: str, whole: Tensor | Value) -> Index:
    text = text.strip().removeprefix("[").removesuffix("]")
    return read_index(text, whole.shape) if text else ()


def _cells(window: np.ndarray, is_alone: bool) -> list[list[str]]:
    """A rounded number keeps its final zeros, so `1000` is exactly that and `1000.0` may not be."""
    if window.dtype.names is not None:  # float0, the tangent of an integer.
        return [["0"] * len(row) for row in window]
    if np.iscomplexobj(window):
        parts = window.real.ravel().tolist(), window.imag.ravel().tolist()
        digits = max(digits_to_tell_apart(part, 3) for part in parts)
        return [[f"{x:.{digits}g}" for x in row] for row in window.tolist()]
    if not is_inexact(window.dtype):
        return [list(map(str, row)) for row in window.tolist()]
    digits = 17 if is_alone else digits_to_tell_apart(as_real(window).ravel().tolist(), _DIGITS)

    def spelled(x: np.generic) -> str:
        if math.isnan(number := float(x.item())):
            return "NaN"
        shortest = float(str(x))  # The fewest digits that give back a number of this type.
        if float(f"{shortest:.{digits}g}") == shortest:
            return f"{shortest:.{digits}g}" if digits < 16 else repr(shortest).removesuffix(".0")
        return f"{number:#.{digits}g}".removesuffix(".")

    return [list(map(spelled, row)) for row in window]


def _range_text(numbers: Sequence[float]) -> list[str]:
    """A range's two ends and then numbers in it, with one digit more than tells the ends apart."""
    digits = digits_to_tell_apart(numbers[:2], 3) + 1
    return [f"{x:.{digits}g}" for x in numbers]


def _statistics(found: Health) -> dict[str, str]:
    if found.min is None or found.max is None or found.mean is None:
        return {}
    low, high, mean = _range_text([found.min, found.max, found.mean])
    return {"min": low, "max": high, "mean": mean, "std": f"{found.std:.4g}"}


def _first_bad(array: np.ndarray) -> list[int]:
    """The index of the first NaN or, with none, of the first inf."""
    position = np.argmax(NON_FINITE.worst_elements(array))
    return [int(i) for i in np.unravel_index(position, array.shape)]


def heat_map(plane: np.ndarray, found: Health) -> Reply:
    """A byte a pixel. Where a pixel has many elements, the worst wins.

    Zero is in the middle of the scale or, if all have one sign, the number that is nearest to it.
    """
    steps = [-(-size // MOST_PIXELS) for size in plane.shape]
    starts = np.arange(0, plane.shape[1], steps[1])
    least, most = found.min or 0.0, found.max or 0.0
    middle = min(max(least, 0.0), most) if least < most else 0.0
    reach = max(most - middle, middle - least) or 1.0
    rows = []
    for top in range(0, len(plane), steps[0]):
        band = as_real(plane[top : top + steps[0]])
        low, high = (f.reduceat(f.reduce(band), starts) for f in (np.minimum, np.maximum))
        worst = np.where(high >= -low, high, low)
        special = np.isnan(worst), worst == -np.inf, worst == np.inf
        offsets = np.where(np.isfinite(worst), worst, middle) - middle
        scaled = np.rint(126 + 126 * (offsets / reach))
        rows.append(np.select(special, (_NAN, _NEG_INF, _POS_INF), scaled))
    pixels = np.array(rows, np.uint8)
    encoded = base64.b64encode(pixels.tobytes()).decode()
    sides = [-1 if least < 0 else 0, 1 if most > 0 or least == 0 else 0]
    ends = _range_text([middle + side * reach for side in sides])
    return {"pixels": encoded, "size": pixels.shape, "steps": steps, "sides": sides, "ends": ends}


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
    return {"counts": counts.tolist(), "edges": distinct(edges.tolist(), 3)}
