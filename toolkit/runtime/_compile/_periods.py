"""Finding the loops that Python unrolled into a segment, and what compiling them would cost."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence

from ..._compat import Jaxpr, jaxprs
from ...graph import Trait, ops_with
from .._op import Op

# Costs are in units of one plain operation, which XLA compiles in about a millisecond.
_OF_A_PROGRAM, _PIECE = 20, 192
_WORTH_SAVING = 1500
_FEWEST_ITERATIONS = 4
_LONGEST_PERIOD = 2048  # Operations.
_STRIDE, _TRIES = 16, 64  # How often to look for a loop, and at how many periods.
_CUTS = "unstack", "split"  # Each of their results costs as much as a slice.
_COSTS = {
    **dict.fromkeys({"jit", *ops_with(Trait.RESHAPES | Trait.BROADCASTS | Trait.CASTS)}, 0),
    **dict.fromkeys(("random_bits", "random_split", "random_fold_in", "threefry2x32"), 60),
    **dict.fromkeys(("lu", "sort", "cumsum", "cumprod"), 20),
    **dict.fromkeys(("lgamma", "digamma", "erf_inv", "erfc", "polygamma", "zeta"), 20),
    **dict.fromkeys(("igamma", "igammac", "regularized_incomplete_beta"), 100),
    **dict.fromkeys(ops_with(Trait.SCATTERS | Trait.CONTROL_FLOW), 20),
    **dict.fromkeys(("gather", "dynamic_slice", "dynamic_update_slice"), 5),
    "random_gamma": 600,
}


def cost(op: Op) -> int:
    """Roughly how long XLA takes to compile one use of an operation."""
    if "cost" not in op.derived:
        op.derived["cost"] = max(_cost(op.jaxpr), 1)
    return op.derived["cost"]


def _cost(jaxpr: Jaxpr) -> int:
    return sum(
        _COSTS.get(eqn.primitive.name, 1) * (len(eqn.outvars) if eqn.primitive.name in _CUTS else 1)
        + sum(map(_cost, jaxprs.jaxprs_in(eqn.params)))
        for eqn in jaxpr.eqns
    )


def pieces(ops: Sequence[Op]) -> list[range]:
    """Consecutive ranges that cover `ops`. There are several only if many of them are alike."""
    spent = [0, *itertools.accumulate(map(cost, ops))]
    loops = list(_loops(ops, spent)) if spent[-1] > _WORTH_SAVING else []
    if sum(spent[loop[-1]] - spent[loop[1]] for loop in loops) < _WORTH_SAVING:
        return [range(len(ops))]
    bounds = sorted({0, len(ops), *itertools.chain(*loops)})
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def cost_alone(op: Op) -> int:
    return _OF_A_PROGRAM + cost(op)


def cost_fused(ops: Sequence[Op]) -> int:
    programs = {tuple(ops[part.start : part.stop]) for part in pieces(ops)}
    return sum(_OF_A_PROGRAM + sum(map(cost, program)) for program in programs)


def _loops(ops: Sequence[Op], spent: list[int]) -> Iterator[range]:
    """For each stretch that repeats, the bounds of its pieces."""
    uses = collections.defaultdict(list)
    for at, op in enumerate(ops):
        uses[op].append(at)
    start = floor = 0
    while start < len(ops):
        if not (length := _period(ops, start, uses[ops[start]], spent)):
            start += _STRIDE
            continue
        while start > floor and ops[start - 1] is ops[start - 1 + length]:
            start -= 1
        # Pieces begin at their rarest operation, so that other segments of this loop share them.
        counts = collections.Counter(ops[start : start + length])
        start = ops.index(min(counts, key=lambda op: (counts[op], op.label)), start)
        end, piece = start + length, ops[start : start + length]
        while ops[end : end + length] == piece:
            end += length
        yield range(start, end + 1, length)
        start = floor = end


def _period(ops: Sequence[Op], start: int, uses: list[int], spent: list[int]) -> int:
    """The length of the shortest piece from `start` that is worth a program and repeats, or 0."""
    first = bisect.bisect_left(uses, bisect.bisect_left(spent, spent[start] + _PIECE))
    for again in uses[first : first + _TRIES]:
        length = again - start
        end = start + _FEWEST_ITERATIONS * length
        if length > _LONGEST_PERIOD or end > len(ops):
            break
        if ops[again - 1] is ops[end - 1] and ops[start : end - length] == ops[again:end]:
            return length
    return 0
