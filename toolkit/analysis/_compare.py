"""Comparing two runs tensor by tensor, to find the first at which they part."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._compat import Value
from .._progress import report
from .._values import is_inexact, relative_errors, to_numpy
from ..errors import UnavailableError
from ..graph import Branch, Loop, Node, Tensor
from ..replay import Replay, renumber
from ._match import is_plumbing, match, match_by_name, operations

_FEW_ITERATIONS = 32  # So many are compared one by one. More are bisected.


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One tensor of the first run against its partner in the second."""

    tensor: Tensor
    other: Tensor
    iterations: tuple[int, ...]  # Of each loop around it, outermost first.
    error: float  # The largest relative error of any element.
    element: tuple[int, ...]  # The first that is past the tolerance, or else the worst.
    values: tuple[object, object]  # Of that element, in each run.
    tolerance: float
    rounding: float  # The epsilon of the coarsest dtype on which the runs differed upstream.

    @property
    def parts(self) -> bool:
        return self.error > self.tolerance


class Divergence(NamedTuple):
    """Where two runs part, and how the rest of them compares."""

    first: Comparison  # It may lie inside a loop, a branch or a call.
    comparisons: list[Comparison]  # Of every tensor outside those that both runs have, in order.
    only_in_a: list[Node]
    only_in_b: list[Node]


def compare(a: Replay, b: Replay, tolerance: float | None) -> Divergence | None:
    """Where two runs part, or None if they agree. With no `tolerance`, each dtype gets its own."""
    runs = _Pair(a, b, match_by_name(a.body.parameters, b.body.parameters), tolerance)
    comparisons = list(runs.compare())
    first = next((c for c in comparisons if c.parts), None)
    return Divergence(runs.innermost(first), comparisons, *runs.unpaired()) if first else None


class _Error(NamedTuple):
    size: float
    element: tuple[int, ...]
    values: tuple[object, object]


@dataclasses.dataclass
class _Pair:
    """Two runs of corresponding bodies, such as the same iteration of a loop in each."""

    a: Replay
    b: Replay
    parameters: Mapping[Node, Node]
    tolerance: float | None
    rounding: float = 0  # Of the coarsest dtype on which the runs have differed so far.
    iterations: tuple[int, ...] = ()

    @functools.cached_property
    def pairs(self) -> dict[Node, Node]:
        return match(self.a.body, self.b.body, self.parameters)

    def compare(self) -> Iterator[Comparison]:
        """Every pair of tensors, in the first run's order. Results are paired by position too."""
        nodes, rounding = self.a.body.nodes, dict[Tensor, float]()
        results = dict(zip(self.a.body.results, self.b.body.results))
        for position, node in enumerate(nodes):
            report("Comparing", position, len(nodes))
            partners = self.pairs[node].outputs if node in self.pairs else ()
            inherited = max((rounding[t] for t in node.inputs), default=self.rounding)
            for tensor in node.outputs:
                others = dict.fromkeys([*partners[tensor.slot :][:1], results.get(tensor)])
                mixed = [_rounding(tensor, t) for t in others if t and t.dtype != tensor.dtype]
                rounding[tensor] = max([inherited, *mixed])
                # Under other rounding a flag may flip. If that matters, some number will show it.
                if is_inexact(tensor.dtype) or not rounding[tensor] or tensor in results:
                    pairs = (self._comparison(tensor, t, rounding[tensor]) for t in others if t)
                    yield from filter(None, pairs)

    def unpaired(self) -> tuple[list[Node], list[Node]]:
        """The nodes that only the first run has, and those that only the second has."""
        paired = {*self.pairs, *self.pairs.values()}
        a, b = ([*r.body.parameters, *operations(r.body)] for r in (self.a, self.b))
        alone = {node for node in (*a, *b) if node not in paired and not is_plumbing(node)}
        return [node for node in a if node in alone], [node for node in b if node in alone]

    def innermost(self, found: Comparison) -> Comparison:
        """The first tensor that parts inside the loop, branch or call that makes this one."""
        node, partner = found.tensor.node, found.other.node
        opaque = node.is_library_call and not _has_loop(node)
        if not node.inner or type(node.inner) is not type(partner.inner) or opaque:
            return found
        try:
            inner = self._enter(node, partner, self._first_iteration(node, partner, found), found)
            first = next((c for c in inner.compare() if c.parts and c.tensor.node.inputs), None)
        except UnavailableError:
            return found
        return inner.innermost(first) if first else found

    def _first_iteration(self, node: Node, partner: Node, found: Comparison) -> int:
        """The first iteration of a loop whose results part. Any other node has only number 0."""
        if not isinstance(loop := node.inner, Loop):
            return 0

        def parts(iteration: int) -> bool:
            inner = self._enter(node, partner, iteration, found)
            pairs = zip(inner.a.body.results, inner.b.body.results)
            return any(c.parts for pair in pairs if (c := inner._comparison(*pair, found.rounding)))

        count = min(self.a.iterations(node), self.b.iterations(partner))
        if not count:
            raise UnavailableError("The loop never ran.")
        if count <= _FEW_ITERATIONS:
            return next(filter(parts, range(count)), 0)
        if found.tensor.slot >= loop.carries and found.element:  # That row is known to part.
            row = found.element[0]
            count = min(count, loop.length - row if loop.reverse else row + 1)
        return bisect.bisect_left(range(count - 1), True, key=parts)

    def _enter(self, node: Node, partner: Node, iteration: int, found: Comparison) -> _Pair:
        a, b = self.a.enter(node, iteration), self.b.enter(partner, iteration)
        if isinstance(node.inner, Branch):
            taken = node.bodies.index(a.body), partner.bodies.index(b.body)
            if taken[0] != taken[1]:
                raise UnavailableError("The runs took different branches.")
        numbers = (renumber(node, iteration),) if isinstance(node.inner, Loop) else ()
        parameters = match_by_name(a.body.parameters, b.body.parameters)
        iterations = self.iterations + numbers
        return _Pair(a, b, parameters, self.tolerance, found.rounding, iterations)

    def _comparison(self, tensor: Tensor, other: Tensor, rounding: float) -> Comparison | None:
        if tensor.dtype in (None, jax.dtypes.float0) or other.dtype in (None, jax.dtypes.float0):
            return None
        try:
            x, y = to_numpy(_value(self.a, tensor)), to_numpy(_value(self.b, other))
        except UnavailableError:
            return None
        tolerance = self.tolerance
        if tolerance is None:  # Two thirds of the digits must agree.
            tolerance = max(rounding, _rounding(tensor, other)) ** (2 / 3)
        error = _error(x, y, tolerance)
        return Comparison(tensor, other, self.iterations, *error, tolerance, rounding)


def _value(replay: Replay, tensor: Tensor) -> Value:
    """What the run really gave, where that is known: compiling can change a result."""
    recorded = replay.as_recorded(tensor)
    return replay.value(tensor) if recorded is None else recorded


def _has_loop(node: Node) -> bool:
    return isinstance(node.inner, Loop) or any(_has_loop(n) for b in node.bodies for n in b.nodes)


def _rounding(*tensors: Tensor) -> float:
    return max((float(jnp.finfo(t.dtype).eps) for t in tensors if is_inexact(t.dtype)), default=0)


def _error(x: np.ndarray, y: np.ndarray, tolerance: float) -> _Error:
    """The largest relative error, and the first element that is past the tolerance."""
    if x.shape != y.shape:
        return _Error(np.inf, (), (f"of shape {x.shape}", f"of shape {y.shape}"))
    errors = relative_errors(x, y)
    if not (largest := float(errors.max(initial=0))):
        return _Error(0.0, (), (None, None))
    at = np.argmax(errors > tolerance if largest > tolerance else errors)
    index = np.unravel_index(at, x.shape)
    return _Error(largest, tuple(map(int, index)), (x[index], y[index]))
