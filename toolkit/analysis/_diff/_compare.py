"""Comparing two runs tensor by tensor, to find the first at which they part."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping

import jax

from ..._compat import Value
from ..._display import listing
from ..._progress import report
from ..._source import warn_at_caller
from ..._values import is_inexact, to_numpy
from ...errors import UnavailableError
from ...graph import Branch, Loop, Node, Tensor, walk
from ...replay import Replay, renumber
from .._match import is_plumbing, match, match_by_name, operations, paired_outputs
from ._comparison import Comparison, Divergence, mismatch
from ._layers import unrolled_pairs
from ._precision import epsilon, product_rounding, tolerance_for
from ._sites import Site

_FEW_ITERATIONS = 32  # So many are compared one by one. More are bisected.


def compare(a: Replay, b: Replay, tolerance: float | None) -> Divergence | None:
    """Where two runs part, or None if they agree. With no `tolerance`, each dtype gets its own."""
    runs = _Pair(a, b, match_by_name(a.body.parameters, b.body.parameters), tolerance)
    comparisons = list(runs.compare())
    if not (first := runs.first_of(comparisons)):
        runs.check_cover(comparisons)
        return None
    layers = list(unrolled_pairs(a.body, b.body, runs.paired))
    layers += [pair[::-1] for pair in unrolled_pairs(b.body, a.body, runs.paired)]
    in_layers = {site.tensor.node.parent or site.tensor.node for pair in layers for site in pair}
    first = runs.first_in_layers(layers, first) or runs.innermost(first)
    return Divergence(first, comparisons, *runs.unpaired(in_layers))


@dataclasses.dataclass
class _Pair:
    """Two runs of corresponding bodies, such as the same iteration of a loop in each."""

    a: Replay
    b: Replay
    parameters: Mapping[Node, Node]
    tolerance: float | None
    rounding: float = 0  # Of the coarsest dtype on which the runs have differed so far.
    iterations: tuple[int, ...] = ()
    unavailable: dict[Tensor, UnavailableError] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def pairs(self) -> dict[Node, Node]:
        return match(self.a.body, self.b.body, self.parameters)

    @functools.cached_property
    def paired(self) -> set[Node]:
        """The nodes of both runs that have a partner. A loop needs another loop for that."""
        alike = (p for p in self.pairs.items() if len({isinstance(n.inner, Loop) for n in p}) == 1)
        return {node for pair in alike for node in pair}

    def compare(self) -> Iterator[Comparison]:
        """Every pair of tensors, in the first run's order. Results are paired by position too."""
        nodes, rounding = self.a.body.nodes, dict[Tensor, float]()
        ours, theirs = self.a.body.results, self.b.body.results
        # Stacked weights and a list of them give different numbers of gradients.
        results = {
            x: y for x, y in zip(ours, theirs) if len(ours) == len(theirs) or x.shape == y.shape
        }
        their_products = self._products_behind(self.b)
        for position, node in enumerate(nodes):
            report("Comparing", position, len(nodes))
            partners = paired_outputs(node, self.pairs[node]) if node in self.pairs else {}
            inherited = max((rounding[t] for t in node.inputs), default=self.rounding)
            inherited = max(inherited, product_rounding(self.a, node))
            for tensor in node.outputs:
                others = [t for t in (partners.get(tensor), results.get(tensor)) if t]
                mixed = [epsilon(tensor.dtype, t.dtype) for t in others if t.dtype != tensor.dtype]
                rounding[tensor] = max(
                    [inherited, *mixed, *(their_products[t.node] for t in others)]
                )
                # Under other rounding a flag may flip. If that matters, some number will show it.
                if is_inexact(tensor.dtype) or not rounding[tensor] or tensor in results:
                    for other in dict.fromkeys(others):
                        if found := self._comparison(Site(tensor), Site(other), rounding[tensor]):
                            yield found

    def check_cover(self, comparisons: Iterable[Comparison]) -> None:
        """To say that the runs agree takes more than that their values could not be had."""
        if not (lost := [tensor for tensor in self.a.body.results if tensor in self.unavailable]):
            return
        error = self.unavailable[lost[0]]
        if not any(c.tensor.node.inputs for c in comparisons):
            raise UnavailableError(f"The runs cannot be compared. {error}")
        names = listing((tensor.name for tensor in lost), 3)
        warn_at_caller(f"The runs agree as far as they were compared, without {names}. {error}")

    @staticmethod
    def _products_behind(replay: Replay) -> dict[Node, float]:
        found: dict[Node, float] = {}
        for node in replay.body.nodes:
            found[node] = max(
                [product_rounding(replay, node), *(found[t.node] for t in node.inputs)]
            )
        return found

    def first_of(self, comparisons: Iterable[Comparison]) -> Comparison | None:
        """The first that parts in the forward pass or, if all of that agrees, anywhere."""
        derived, fallback = set[Tensor](), None
        for node in self.a.body.nodes:
            follows = not derived.isdisjoint(node.inputs) or node.repeats
            derived.update(t for t in node.outputs if follows or t.phase == "backward")
        for comparison in (c for c in comparisons if c.parts):
            if comparison.tensor not in derived:
                return comparison
            fallback = fallback or comparison
        return fallback

    def first_in_layers(
        self, layers: Iterable[tuple[Site, Site]], found: Comparison
    ) -> Comparison | None:
        """The first pair of a scanned and an unrolled layer that parts, sooner than `found`."""
        positions = {node: i for i, node in enumerate(walk(self.a.body))}
        end = Site(found.tensor).order(positions)
        for ours, theirs in sorted(layers, key=lambda pair: pair[0].order(positions)):
            if ours.order(positions) > end:
                break
            if is_inexact(ours.tensor.dtype) or not found.rounding:
                comparison = self._comparison(ours, theirs, found.rounding)
                if comparison and comparison.parts:
                    return comparison
        return None

    def unpaired(self, in_layers: set[Node]) -> tuple[list[str], list[str]]:
        """The names of the nodes that only the first run has, and of those only the second has."""
        paired = {*self.pairs, *self.pairs.values(), *in_layers}
        a, b = ([*r.body.parameters, *operations(r.body)] for r in (self.a, self.b))
        alone = {node for node in (*a, *b) if node not in paired and not is_plumbing(node)}
        return [n.name for n in a if n in alone], [n.name for n in b if n in alone]

    def innermost(self, found: Comparison) -> Comparison:
        """The first tensor that parts inside the loop, branch or call that makes this one."""
        assert isinstance(found.other, Tensor)
        node, partner = found.tensor.node, found.other.node
        opaque = node.is_library_call and not _has_loop(node)
        if not node.inner or type(node.inner) is not type(partner.inner) or opaque:
            return found
        try:
            inner = self._enter(node, partner, self._first_iteration(node, partner, found), found)
            first = inner.first_of(c for c in inner.compare() if c.tensor.node.inputs)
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
            sites = (map(Site, pair) for pair in pairs if pair[0].phase == found.tensor.phase)
            return any(c.parts for x, y in sites if (c := inner._comparison(x, y, found.rounding)))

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

    def _comparison(self, ours: Site, theirs: Site, rounding: float) -> Comparison | None:
        tensor, other = ours.tensor, theirs.tensor
        if tensor.dtype in (None, jax.dtypes.float0) or other.dtype in (None, jax.dtypes.float0):
            return None
        try:
            x, y = to_numpy(_value(self.a, ours)), to_numpy(_value(self.b, theirs))
        except UnavailableError as error:
            self.unavailable[tensor] = error
            return None
        tolerance = self.tolerance
        if tolerance is None:
            tolerance = tolerance_for(max(rounding, epsilon(tensor.dtype, other.dtype)))
        iterations = self.iterations + ours.iterations + theirs.iterations
        return Comparison(
            tensor, other, iterations, *mismatch(x, y, tolerance), tolerance, rounding
        )


def _value(replay: Replay, site: Site) -> Value:
    """The replay of an inner body has that body's tensors at hand."""
    is_inner = site.tensor.node.parent and not site.iterations
    return replay.value(site.tensor) if is_inner else site.value(replay)


def _has_loop(node: Node) -> bool:
    return isinstance(node.inner, Loop) or any(_has_loop(n) for b in node.bodies for n in b.nodes)
