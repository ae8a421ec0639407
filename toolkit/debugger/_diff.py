"""`diff`: the first tensor at which two runs part."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import runtime
from .._progress import report
from .._values import is_inexact, relative_errors, to_numpy
from ..analysis import is_plumbing, match, match_by_name, operations
from ..errors import ArgumentTypeError, UnavailableError, UsageError
from ..graph import Branch, Loop, Missing, Node, Tensor
from ..replay import Recording, Replay, renumber, replaying
from ._debugger import Debugger
from ._difference import Comparison, Difference, describe

_FEW_TRIPS = 32  # So many are compared one by one. More are bisected.


def diff(
    a: Debugger, b: Debugger | None = None, *, device: Any = None, tolerance: float | None = None
) -> Difference | None:
    """The first tensor at which two runs part, or None when they agree.

    `diff(a, device="cpu:1")` compares a run with the same graph and inputs on another device.
    The relative `tolerance` suits the coarsest dtype that a tensor was computed in, unless given.
    """
    if not isinstance(a, Debugger) or not isinstance(b, Debugger | None):
        raise ArgumentTypeError("`diff` takes debuggers, as in `diff(debug(f, x), debug(g, x))`.")
    if (b is None) == (device is None):
        raise UsageError("`diff` needs a second debugger or a `device`, and not both.")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise UsageError(f"A tolerance is a number, 0 or more, not {tolerance!r:.80}.")
    with replaying(), np.errstate(all="ignore"):
        b = b or _moved(a, runtime.find_device(device))
        inputs = match_by_name(a.graph.body.parameters, b.graph.body.parameters)
        runs = _Runs(a.replay, b.replay, inputs, tolerance)
        comparisons = list(runs.compare())
        first = next((c for c in comparisons if c.parts), None)
        if first is None:
            return None
        return describe(runs.innermost(first), comparisons, *runs.unpaired(), (a, b))


def _moved(debugger: Debugger, device: Any) -> Debugger:
    graph = debugger.graph
    given = graph.arguments or ()
    arguments = tuple(x if isinstance(x, Missing) else jax.device_put(x, device) for x in given)
    results = (Missing("this run is only ever replayed."),) * len(graph.outputs)
    moved = dataclasses.replace(graph, arguments=arguments)
    other = Debugger(Recording(moved, results), sources=debugger.sources)
    other.replay.settings.moved_to = device
    return other


class _Error(NamedTuple):
    size: float
    element: tuple[int, ...]
    values: tuple[Any, Any]


@dataclasses.dataclass
class _Runs:
    """Two runs of bodies that play the same part."""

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
            twins = self.pairs[node].outputs if node in self.pairs else ()
            inherited = max((rounding[t] for t in node.inputs), default=self.rounding)
            for tensor in node.outputs:
                others = dict.fromkeys([*twins[tensor.slot :][:1], results.get(tensor)])
                mixed = [_rounding(tensor, t) for t in others if t and t.dtype != tensor.dtype]
                rounding[tensor] = max([inherited, *mixed])
                # Under other rounding a flag may flip. If that matters, some number will show it.
                if is_inexact(tensor.dtype) or not rounding[tensor] or tensor in results:
                    pairs = (self._pair(tensor, t, rounding[tensor]) for t in others if t)
                    yield from filter(None, pairs)

    def unpaired(self) -> tuple[list[Node], list[Node]]:
        paired = {*self.pairs, *self.pairs.values()}
        a, b = ([*r.body.parameters, *operations(r.body)] for r in (self.a, self.b))
        alone = {node for node in (*a, *b) if node not in paired and not is_plumbing(node)}
        return [node for node in a if node in alone], [node for node in b if node in alone]

    def innermost(self, found: Comparison) -> Comparison:
        """The first tensor that parts inside the loop, branch or call that makes this one."""
        node, twin = found.tensor.node, found.other.node
        closed = getattr(node.inner, "library", False) and not _has_loop(node)
        if not node.inner or type(node.inner) is not type(twin.inner) or closed:
            return found
        try:
            inner = self._enter(node, twin, self._first_trip(node, twin, found), found)
            first = next((c for c in inner.compare() if c.parts and c.tensor.node.inputs), None)
        except UnavailableError:
            return found
        return inner.innermost(first) if first else found

    def _first_trip(self, node: Node, twin: Node, found: Comparison) -> int:
        if not isinstance(loop := node.inner, Loop):
            return 0

        def parts(trip: int) -> bool:
            inner = self._enter(node, twin, trip, found)
            pairs = zip(inner.a.body.results, inner.b.body.results)
            return any(c.parts for pair in pairs if (c := inner._pair(*pair, found.rounding)))

        trips = min(self.a.iterations(node), self.b.iterations(twin))
        if not trips:
            raise UnavailableError("The loop never ran.")
        if trips <= _FEW_TRIPS:
            return next(filter(parts, range(trips)), 0)
        if found.tensor.slot >= loop.carries and found.element:  # That row is known to part.
            trips = min(
                trips, loop.length - found.element[0] if loop.reverse else found.element[0] + 1
            )
        return bisect.bisect_left(range(trips - 1), True, key=parts)

    def _enter(self, node: Node, twin: Node, trip: int, found: Comparison) -> _Runs:
        a, b = self.a.enter(node, trip), self.b.enter(twin, trip)
        if isinstance(node.inner, Branch) and node.bodies.index(a.body) != twin.bodies.index(
            b.body
        ):
            raise UnavailableError("The runs took different branches.")
        numbers = (renumber(node, trip),) if isinstance(node.inner, Loop) else ()
        parameters = match_by_name(a.body.parameters, b.body.parameters)
        iterations = self.iterations + numbers
        return _Runs(a, b, parameters, self.tolerance, found.rounding, iterations)

    def _pair(self, tensor: Tensor, other: Tensor, rounding: float) -> Comparison | None:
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


def _value(replay: Replay, tensor: Tensor) -> Any:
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
    index = np.unravel_index(
        np.argmax(errors > tolerance if largest > tolerance else errors), x.shape
    )
    return _Error(largest, tuple(map(int, index)), (x[index], y[index]))
