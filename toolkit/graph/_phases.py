"""Telling forward code from derivative code."""

from __future__ import annotations

from collections.abc import Mapping

from ._ir import Body, Node, settle, walk
from ._source import Origin


def mark_phases(body: Body, origins: Mapping[Node, Origin], known: Mapping[Node, Node]) -> None:
    """Set every node's phase. `known` maps derivative nodes to the nodes they differentiate."""
    for node in walk(body):
        top = node
        while top.parent:
            top = top.parent
        if top in known or (node in origins and "transpose" in origins[node].transforms):
            settle(node, phase="backward", differentiates=known.get(top))
            for tensor in node.outputs:
                settle(tensor, phase="backward")
