"""Having JAX differentiate one call that the tape cannot, with symbolic zeros kept both ways."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ...._compat import PyTree, Value, patches
from ._op_derivatives import pick, restrict, varies

Call = Callable[[list[Value]], Sequence[Value]]

_NOTHING = np.zeros((), np.float32)


class JaxVjp:
    """One call under `jax.vjp`.

    `jax.vjp` makes every absent cotangent a dense zero, and zero times an infinite slope is NaN.
    So the cotangents go in and out through two gates, whose custom rules can see absence.
    """

    def __init__(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> None:
        self._positions = [i for i, on in enumerate(active) if on]
        self.varying: list[bool] = []
        # The rules reach these lists and not `self`, so that no cycle keeps arrays alive.
        incoming, outgoing = self._incoming, self._outgoing = list[Value](), list[Value]()

        def leave(_: None, cotangents: Sequence[Value]) -> tuple[Value, ...]:
            outgoing.extend(None if isinstance(ct, SymbolicZero) else ct for ct in cotangents)
            return tuple(outgoing)

        entrance = _gate(lambda *xs: xs, leave)
        exit = _gate(lambda *_: _NOTHING, lambda *_: tuple(incoming))

        def through(*values: Value) -> PyTree:
            results = list(restrict(call, primals, active)(*entrance(*values)))
            self.varying.extend(map(varies, results))
            return exit(*pick(results, self.varying)) if any(self.varying) else _NOTHING, results

        _, self._back, self.results = jax.vjp(through, *pick(primals, active), has_aux=True)
        # A rule may pass an operand through, whose cotangent is then not that of the result.
        self.own = [None if any(x is y for y in primals) else x for x in self.results]

    def pull_back(self, cotangents: Sequence[Value]) -> list[tuple[int, Value]]:
        """Given one cotangent or None for each result, those of the operands, by position."""
        self._incoming[:] = pick(cotangents, self.varying)
        with patches.zeros_through_scan.applied():
            self._back(_NOTHING)
        return [(i, ct) for i, ct in zip(self._positions, self._outgoing) if ct is not None]


def _gate(forward: Callable[..., Value], backward: Callable[..., Value]) -> PyTree:
    gate = jax.custom_vjp(forward)
    gate.defvjp(lambda *xs: (forward(*[x.value for x in xs]), None), backward, symbolic_zeros=True)
    return gate
