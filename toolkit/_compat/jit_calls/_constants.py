"""The values that tracing has made part of a jaxpr."""

from __future__ import annotations

from collections.abc import Iterator

from .. import jaxprs
from ..aliases import Eqn, Jaxpr, Value


def equations(closed: Jaxpr) -> Iterator[tuple[Eqn, list[Value]]]:
    """Each equation at any depth, with the literals and the captured values that it reads."""
    jaxpr, consts = jaxprs.open_jaxpr(closed)
    captured = dict(zip(jaxpr.constvars, consts))
    for eqn in jaxpr.eqns:
        literals = [x.val for x in eqn.invars if isinstance(x, jaxprs.Literal)]
        variables = (x for x in eqn.invars if not isinstance(x, jaxprs.Literal))
        yield eqn, literals + [captured[x] for x in variables if x in captured]
        for inner in jaxprs.jaxprs_in(eqn.params):
            yield from equations(inner)
