"""Marking where a custom rule may have been lost with no sign in the jaxpr.

Differentiation replaces a `custom_vjp` that returns its operand by nothing at all. On the way to a
loss, its backward code gives it away. On the way to an auxiliary result there is none, and all that
is left is a call in the user's function that made no operation.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from ..._source import Activity, CallStack
from .._ir import Node, set_fields
from ._origins import Origin


def mark_idle_calls(origins: Mapping[Node, Origin], renamings: Iterable[Origin]) -> None:
    """Set `doubt` on the differentiated nodes that take the result of such a call."""
    nodes = [n for n in origins if n.inputs and n.phase == "forward" and "jvp" in n.transforms]
    if not nodes:
        return
    forward = (origin for node, origin in origins.items() if node.phase == "forward")
    activity = Activity(stack.frames for stack in {x.stack for x in (*forward, *renamings)})

    @functools.cache
    def doubt(stack: CallStack) -> str | None:
        start = next(iter(stack.differentiations), -1)
        frames = (stack.frames[depth] for depth in stack.user_depths if depth > start)
        name = next(filter(None, map(activity.idle_call_before, frames)), None)
        return name and f"`{name}` left no operation, and may have had a custom rule"

    for node in nodes:
        set_fields(node, doubt=doubt(origins[node].stack))
