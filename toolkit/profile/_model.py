"""A model's parameters: telling them from the other inputs, and listing them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from .._display import Document, Row, Table, size_text
from ..errors import UsageError
from ..graph import CONSTANT, Graph, Tensor, is_float
from ._cost import Sizes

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


def model_summary(parameters: Mapping[Tensor, int], sizes: Sizes) -> Document:
    """A table of the parameters, given with their numbers of elements, layer by layer."""
    layers: defaultdict[str, list[Tensor]] = defaultdict(list)
    for tensor in parameters:
        layers[tensor.node.name.rpartition("/")[0] or tensor.node.name].append(tensor)
    counts = {name: sum(parameters[t] for t in layer) for name, layer in layers.items()}
    cells = [
        [
            name,
            ", ".join(f"{t.node.name.rpartition('/')[2]} {t.type}" for t in layer),
            f"{counts[name]:,}",
            size_text(sum(map(sizes.nbytes, layer))),
        ]
        for name, layer in layers.items()
    ]
    nbytes = size_text(sum(map(sizes.nbytes, parameters)))
    advice = "No input looks like a parameter. Say which are: `graph.profile(parameters='w|b')`."
    block = Table(["Layer", "Tensors", "Parameters", "Bytes"], cells) if cells else Row(advice)
    return Document(f"{sum(counts.values()):,} parameters, in {nbytes}", [block], counts)
