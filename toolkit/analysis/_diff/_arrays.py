"""Comparing a run with a dict of arrays from another program, to find where a port goes wrong.

A key that names a tensor is compared with it. Any other array is looked for among the tensors of
its shape. One that is not even nearly equal to any is either something that the run never computes,
or the first difference. It is the former if all that could stand for it lead on to values that
agree.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import jax
import numpy as np

from ..._compat import Value
from ..._progress import report
from ..._source import warn_at_caller
from ..._values import as_real, is_inexact, is_numeric, relative_errors, to_numpy
from ...errors import ToolkitError, UnavailableError, UsageError
from ...graph import CONSTANT, INPUT, Graph, Tensor, walk
from ...replay import Replay, loops_around
from .._match import is_chosen
from ._comparison import Comparison, Divergence, mismatch
from ._foreign import Foreign, read_arrays
from ._precision import rounding_behind, tolerance_for
from ._sites import Site, behind, length_if_unrolled, sites

_SAMPLE = 1024  # The elements of a tensor by which it is told from the others of its shape.
_NEAR = 0.15  # Within this `_distance`, two arrays are taken for versions of one tensor.
_UNRELATED = 0.7  # The `_distance` from which two arrays have no more in common than by chance.
_FEWEST = 16  # With fewer elements than this, two arrays can be correlated by chance.
_MASK = 1e8  # Programs differ in the huge number by which they mask a score.
_NUMBER = re.compile(r"[/_]?(?<![0-9])([0-9]{1,9})(?![0-9A-Za-z])")


def compare_arrays(
    graph: Graph, replay: Replay, arrays: Mapping[str, object], tolerance: float | None
) -> Divergence | None:
    """Where a run parts from the arrays, or None if they agree."""
    port, others = _Port(graph, replay, tolerance), read_arrays(arrays)
    found: dict[Foreign, Comparison] = {}
    for done, other in enumerate(others):
        report("Comparing", done, len(others))
        latest = max((_site(c) for c in found.values()), key=port.order, default=None)
        if pair := port.by_name(other, others) or port.by_value(other, latest):
            found[other] = pair
    agreed = [c for c in found.values() if not c.parts]
    # A constant or a flag can be right for the wrong reasons.
    settled = behind(_site(c) for c in agreed if _is_telling(c)) | set(map(_site, agreed))
    for other, pair in found.items():
        # Two programs may use one word for two things, such as `attn` for weights and for output.
        equal = port.by_value(other, _site(pair)) if pair.parts and _is_telling(pair) else None
        if not equal or equal.parts or not equal.tensor.node.inputs:
            continue
        if _site(pair) in (right := settled | behind([_site(equal)])):
            found[other], settled = equal, right
    differing = [c for c in found.values() if c.parts]
    unpaired: list[Foreign] = []
    guess = None
    for position, other in enumerate(others):
        if other in found:
            continue
        if guess or any(c.parts for x in others[:position] if (c := found.get(x))):
            if near := port.nearest(other, settled):  # It only shows how the error grows.
                found[other] = near
            continue
        later = (c for x in others[position:] if (c := found.get(x)) and not c.parts)
        guess = port.nearest(other, settled)
        guess = guess or port.next_in_line(other, settled, next(map(_site, later), None))
        if guess and guess.parts:
            differing.append(found.setdefault(other, guess))
        else:
            guess = None
            unpaired.append(other)
    if not differing:
        _check_cover(graph, others, found)
        return None
    first = min(differing, key=lambda c: port.order(_site(c)))
    assert isinstance(first.other, Foreign)
    # Arrays just before it that have no partner may be those of a layer whose shape is wrong.
    before = reversed(others[: others.index(first.other)])
    gap = list(itertools.takewhile(unpaired.__contains__, before))
    if gap and (reshaped := port.of_another_shape(gap[-1], others, settled, _site(first))):
        first = guess = found[gap[-1]] = reshaped
        del unpaired[unpaired.index(gap[-1]) :]
    doubt = (
        f"No tensor has the name or the values of {first.other.name}, so {first.tensor.name} is "
        "only its likeliest partner."
    )
    comparisons = [found[other] for other in others if other in found]
    names = [other.name for other in unpaired]
    return Divergence(first, comparisons, (), names, doubt if first is guess else None)


def _site(comparison: Comparison) -> Site:
    return Site(comparison.tensor, comparison.iterations)


def _is_telling(comparison: Comparison) -> bool:
    assert isinstance(comparison.other, Foreign)
    array = comparison.other.array
    varies = (array != array.flat[0]).any() if array.size > 1 else array.any()
    return is_inexact(array.dtype) and bool(varies)


def _check_cover(
    graph: Graph, others: Sequence[Foreign], found: Mapping[Foreign, Comparison]
) -> None:
    """To say that the programs agree takes more than that nothing was compared."""
    if not found:
        listed = ", ".join(f"{other.name} ({other.type})" for other in others[:5])
        raise UsageError(
            f"No array could be paired with a tensor, by its name or by its shape: {listed}. "
            "Name the keys as `lt` lists the tensors."
        )
    compared = {c.tensor for c in found.values()}
    if others[-1] not in found and not compared.issuperset(graph.outputs):
        last = next(other for other in reversed(others) if other in found)
        warn_at_caller(
            f"The programs agree as far as {last.name}. No later array has a tensor of its name or "
            f"its shape, so the rest was not compared, down to {others[-1].name} "
            f"({others[-1].type})."
        )


class _Port:
    """The run that is compared, with the ways to find an array's partner in it."""

    def __init__(self, graph: Graph, replay: Replay, tolerance: float | None) -> None:
        self._graph, self._replay, self._tolerance = graph, replay, tolerance
        self._positions = {node: i for i, node in enumerate(walk(graph.body))}
        self._rounding = rounding_behind(replay)
        held = (tensor for tree in graph.trees.values() for tensor in tree.tensors)
        self._named = {*graph.aliases.values(), *graph.outputs, *held}
        self._by_size = collections.defaultdict[int, list[Site]](list)
        for site in sites(graph.body):
            if is_numeric(site.tensor.dtype) and not site.tensor.is_ref:
                self._by_size[math.prod(site.tensor.shape)].append(site)
        self._samples: dict[Site, np.ndarray | None] = {}

    def order(self, site: Site) -> list[int]:
        return site.order(self._positions)

    def _is_named(self, tensor: Tensor) -> bool:
        """A call's later results may be residuals, unless a variable holds them."""
        return (is_chosen(tensor.node) and not tensor.slot) or tensor in self._named

    def by_name(self, other: Foreign, others: Sequence[Foreign]) -> Comparison | None:
        """`blocks.2.attn` is `blocks/2/attn`, `blocks_2/attn`, or `attn` in a `scan`."""
        path = other.name.replace(".", "/")
        for name in other.name, path, re.sub(r"/([0-9]+)\b", r"_\1", path):
            if tensor := self._find(name):
                if found := self._all_iterations(tensor, other):
                    return found
                break
        if not (numbered := _NUMBER.search(path)):
            return None
        stem = _NUMBER.sub("", path, count=1).strip("/")
        tensor = self._find(stem) or self._find(path[numbered.end() :].strip("/"))
        loops = loops_around(tensor.node) if tensor else []
        if not tensor or len(loops) != 1 or not (length := length_if_unrolled(loops[0])):
            return None
        # The other program may count its layers from 1.
        paths = (x.name.replace(".", "/") for x in others)
        alike = [p for p in paths if _NUMBER.sub("", p, count=1).strip("/") == stem]
        number = alike.index(path) if len(alike) == length else int(numbered[1])
        is_sure = len(alike) == length or any(
            int(m[1]) == 0 for p in alike if (m := _NUMBER.search(p))
        )
        return (
            self._compare(Site(tensor, (number,)), other) if is_sure and number < length else None
        )

    def _find(self, name: str) -> Tensor | None:
        """The tensor of a name, unless the name could as well mean something else.

        That of an operation could mean another call of it. A layer's weights often have the name
        that a hook gives its output. And a bare number, as in a `Sequential`, says nothing.
        """
        with contextlib.suppress(ToolkitError):
            tensor = self._graph.tensor(name)
            node, is_number = tensor.node, not re.search("[^0-9/_]", name)
            is_operation = re.sub(r"_[0-9]+$", "", name) == node.op
            is_meant = name in (tensor.name, node.name) or name.endswith(("/weight", "/bias"))
            is_vague = is_number or is_operation or (node.op in (INPUT, CONSTANT) and not is_meant)
            return tensor if is_numeric(tensor.dtype) and not is_vague else None
        return None

    def _all_iterations(self, tensor: Tensor, other: Foreign) -> Comparison | None:
        """In a loop, the array is stacked as `value` stacks it, or else is of one iteration."""
        depth = len(loops_around(tensor.node))
        if depth and other.laid_out_as(tensor.shape) is not None:
            return None
        if not (found := self._compare(Site(tensor), other)) or not depth:
            return found
        iterations, element = found.element[:depth], found.element[depth:]
        if not found.parts:
            iterations = tuple(size - 1 for size in other.array.shape[:depth])
        return dataclasses.replace(found, iterations=iterations, element=element)

    def by_value(self, other: Foreign, latest: Site | None) -> Comparison | None:
        """An equal tensor or else one that has half the digits which it should have in common.

        Of several that are equal, it is the first after the `latest` pair that has a name.
        """
        start = self.order(latest) if latest else []

        def rank(site: Site) -> list[int]:
            is_earlier = self.order(site) <= start
            return [is_earlier, site.tensor.phase == "backward", not self._is_named(site.tensor)]

        misses: dict[Site, float] = {}
        for site, ours, theirs in self._candidates(other, rank):
            error, allowed = (
                relative_errors(ours, theirs).max(initial=0),
                self._allowed(site, other),
            )
            if error <= 2 * allowed and (found := self._compare(site, other)) and not found.parts:
                return found
            if error <= min(allowed**0.5, _NEAR / 10) and other.array.size >= _FEWEST:
                misses[site] = error
        return self._compare(min(misses, key=misses.__getitem__), other) if misses else None

    def nearest(self, other: Foreign, settled: Container[Site]) -> Comparison | None:
        """The tensor that is most like an array, if it is much like it."""
        distances = self._distances(other, settled)
        best = min(distances, key=distances.__getitem__, default=None)
        return self._compare(best, other) if best and distances[best] < _NEAR else None

    def next_in_line(
        self, other: Foreign, settled: Container[Site], until: Site | None
    ) -> Comparison | None:
        """One of the first tensors with an array's shape that are not known to be right.

        They go as far as the first that has a name, and must come before `until`.
        """
        distances, line = self._distances(other, settled), []
        for site in (s for s in distances if until is None or self.order(s) < self.order(until)):
            line.append(site)
            if self._is_named(site.tensor):
                best = min(line, key=distances.__getitem__)
                return self._compare(best if distances[best] < _UNRELATED else site, other)
        return None

    def of_another_shape(
        self, other: Foreign, others: Sequence[Foreign], settled: Container[Site], until: Site
    ) -> Comparison | None:
        """For an array whose shape no tensor has, the first named one whose shape no array has."""
        known = set(itertools.chain(*self._by_size.values()))
        for site in sorted(known & behind([until]) - {until}, key=self.order):
            tensor, theirs = site.tensor, other.array.shape
            is_open = site not in settled and tensor.node.inputs and self._is_named(tensor)
            is_alike = len(tensor.shape) in (len(theirs), len(theirs) - (theirs[:1] == (1,)))
            if is_open and is_alike and all(x.laid_out_as(tensor.shape) is None for x in others):
                return self._compare(site, other)
        return None

    def _distances(self, other: Foreign, settled: Container[Site]) -> dict[Site, float]:
        """In order. One without a name counts as further, since hooks see what layers return."""
        return {
            site: _distance(ours, theirs) * (1 if self._is_named(site.tensor) else 1.5)
            for site, ours, theirs in self._candidates(other, self.order)
            if site not in settled and site.tensor.node.inputs
            if site.tensor.phase != "backward" or self._is_named(site.tensor)
        }

    def _candidates(
        self, other: Foreign, key: Callable[[Site], list[int]]
    ) -> Iterator[tuple[Site, np.ndarray, np.ndarray]]:
        """The sites that have an array's shape, each with the same few elements of both."""
        size = other.array.size
        picked = np.sort(np.random.default_rng(0).choice(size, min(size, _SAMPLE), replace=False))

        @functools.cache
        def theirs(shape: tuple[int, ...]) -> np.ndarray | None:
            array = other.laid_out_as(shape)
            return None if array is None else array.reshape(-1)[picked]

        for site in sorted(self._by_size[size], key=key):
            if (sample := theirs(site.tensor.shape)) is None:
                continue
            if site not in self._samples:
                self._samples[site] = None
                with contextlib.suppress(UnavailableError):
                    self._samples[site] = to_numpy(_elements(site.value(self._replay), picked))
            if (ours := self._samples[site]) is not None:
                yield site, ours, sample

    def _allowed(self, site: Site, other: Foreign) -> float:
        if self._tolerance is not None:
            return self._tolerance
        if not is_inexact(site.tensor.dtype) and not is_inexact(other.array.dtype):
            return 0
        return tolerance_for(max(self._rounding.get(site.tensor, 0), other.rounding))

    def _compare(self, site: Site, other: Foreign) -> Comparison | None:
        try:
            ours = to_numpy(site.value(self._replay))
        except UnavailableError:
            return None
        theirs, allowed = other.laid_out_as(ours.shape), self._allowed(site, other)
        found = mismatch(ours, other.array if theirs is None else theirs, allowed)
        return Comparison(site.tensor, other, site.iterations, *found, allowed)


@jax.jit
def _elements(array: Value, positions: np.ndarray) -> jax.Array:
    """They are picked where the array lies, so that little is read from an accelerator."""
    return array.reshape(-1)[positions]


def _distance(x: np.ndarray, y: np.ndarray) -> float:
    """From 0 for equal arrays to about 1 for unrelated ones. A wrong scale counts for little."""
    x, y = (as_real(array).astype(float).ravel() for array in (x, y))
    if x.size != y.size:
        return math.inf
    is_masked = ~(np.abs(x) < _MASK) | ~(np.abs(y) < _MASK)
    x, y = x[~is_masked], y[~is_masked]
    if not (largest := max(np.linalg.norm(x), np.linalg.norm(y))):
        return 1.0
    apart = float(np.linalg.norm(x - y) / largest)
    if x.size < _FEWEST or not (x.std() and y.std()):
        return apart
    sine = math.sqrt(max(0.0, 1 - np.corrcoef(x, y)[0, 1] ** 2))
    return 0.9 * sine + 0.1 * apart
