"""Giving a custom rule's code its own lines back.

When JAX differentiates a body, all the code of a `custom_jvp` rule gets the line of the call. The
rule is still there if it calls its own function, as most do, and it has the true lines.
"""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping, Sequence

from ..._compat import Eqn, jaxprs
from ..._source import CallStack
from .._ir import Node
from ._op_groups import OpGroup
from ._origins import Origin, OriginFactory


def restore_lines(
    groups: Iterable[OpGroup], origins: MutableMapping[Node, Origin], factory: OriginFactory
) -> None:
    rules: dict[CallStack, tuple[Sequence[Eqn], Sequence[Eqn]]] = {}
    for group in groups:
        source = group if group.forward else group.match
        if not source or not source.origin.custom or source.origin.stack.runs_user_code:
            continue
        calls = [node for node in source.primal if node.op == "custom_jvp_call"]
        derived = [node for node in group.nodes if node.phase == "backward"]
        if len(calls) != 1 or not derived or not group.origin.custom:
            continue
        if (key := source.origin.op_stack) not in rules:
            rules[key] = jaxprs.jvp_rule(calls[0].params, len(calls[0].inputs))
        residuals, tangents = rules[key]
        eqns = list(reversed(tangents) if group.origin.transposed else residuals)
        for node in derived:
            at = next((i for i, eqn in enumerate(eqns) if eqn.primitive is node.primitive), None)
            if at is not None:
                own = factory.stack_of(eqns[at].source_info.traceback)
                origins[node] = factory.within(origins[node], own, (), ())
                del eqns[: at + 1]
