"""Telling a model's parameters from its other inputs."""

from __future__ import annotations

import re

from ..errors import UsageError
from ..graph import CONSTANT, Graph, Tensor, is_float

_USUAL = re.compile(r"(.*/)?(params?|parameters|weights?|model|kernel|bias|embedding)(/|$)")
_OPTIMIZER = re.compile(r"(.*/)?(opt\w*|mu|nu|trace|batch_stats)(/|$)")


def parameters_of(graph: Graph, pattern: str | None) -> list[Tensor]:
    """The inputs that `pattern` matches or, without one, those that look like parameters."""
    if pattern is not None:
        try:
            matches = re.compile(pattern).match
        except re.error as error:
            raise UsageError(f"`parameters` is not a regular expression: {error}.") from None
        captured = (node.outputs[0] for node in graph.body.nodes if node.op == CONSTANT)
        return [tensor for tensor in (*graph.inputs, *captured) if matches(tensor.node.name)]
    floats = [t for t in graph.inputs if is_float(t) and not _OPTIMIZER.match(t.node.name)]
    return [tensor for tensor in floats if tensor.cotangent or _USUAL.match(tensor.node.name)]
