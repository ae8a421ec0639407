"""Giving a custom rule's code its own lines back.

When JAX differentiates a body, all the code of a `custom_jvp` rule gets the line of the call. The
rule is still there if it calls its own function, as most do, and it has the true lines.
"""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

from ..._compat import jaxprs
from .._ir import Node
from ._origins import Place
from ._origins import Places
from ._op_groups import OpGroup


def restore_lines(
    sites: Iterable[OpGroup], places: MutableMapping[Node, Place], stacks: Places
) -> None:
    rules: dict[Any, tuple[Sequence[Any], Sequence[Any]]] = {}
    for site in sites:
        source = site if site.forward else site.match
        if not source or not source.place.custom or source.place.stack.is_users:
            continue
        calls = [node for node in source.primal if node.op == "custom_jvp_call"]
        derived = [node for node in site.nodes if node.phase == "backward"]
        if len(calls) != 1 or not derived or not site.place.custom:
            continue
        if (key := source.place.site) not in rules:
            rules[key] = jaxprs.jvp_rule(calls[0].params, len(calls[0].inputs))
        factors, tangents = rules[key]
        eqns = list(reversed(tangents) if site.place.transposed else factors)
        for node in derived:
            at = next((i for i, eqn in enumerate(eqns) if eqn.primitive is node.primitive), None)
            if at is not None:
                own = stacks.stack_of(eqns[at].source_info.traceback)
                places[node] = stacks.within(places[node], own, (), ())
                del eqns[: at + 1]
