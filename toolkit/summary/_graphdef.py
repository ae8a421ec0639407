"""A `Graph` as TensorBoard's `GraphDef`: structure, types and lines, but no values."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from ..graph import CONSTANT, IDENTITY, INPUT, Branch, Graph, Node, Tensor

if TYPE_CHECKING:
    from tensorboardX.proto.graph_pb2 import GraphDef

_OPS = {CONSTANT: "Const", INPUT: "Placeholder", IDENTITY: "Identity"}  # Drawn specially.
_UNSAFE = re.compile(r"[^\w./\-\[\]<>]|^/|/(?=/|$)")  # Colons and carets are syntax there.


def graph_def(graph: Graph) -> GraphDef:
    from tensorboardX.proto.graph_pb2 import GraphDef

    names, taken = dict[Node, str](), {node.name for node in graph.nodes}
    for node in graph.nodes:
        name = _UNSAFE.sub("_", node.name)
        while name != node.name and name in taken:
            name += "_"
        names[node] = name
        taken.add(name)

    def source(tensor: Tensor) -> str:
        return names[tensor.node] + (f":{tensor.slot}" if tensor.slot else "")

    feeds = {
        parameter: tensor
        for node in filter(_is_open, graph.nodes)
        for body in node.bodies
        for parameter, tensor in zip(body.parameters, node.operands_for(body))
    }
    proto = GraphDef(versions={"producer": 22})
    for node in graph.nodes:
        inputs = [feeds[node]] if node in feeds else list(node.inputs)
        if _is_open(node):
            inputs = [*inputs[: isinstance(node.inner, Branch)]]
            inputs += [tensor for body in node.bodies for tensor in body.results]
        entry = proto.node.add(name=names[node], op=_OPS.get(node.op, node.op), device=node.device)
        entry.input.extend(map(source, inputs))
        for tensor in node.outputs:
            dims = [{"size": n if isinstance(n, int) else -1} for n in tensor.shape]
            entry.attr["_output_shapes"].list.shape.add(dim=dims)
        entry.attr["type"].s = ", ".join(tensor.type for tensor in node.outputs).encode()
        if node.file:
            entry.attr["source"].s = f"{os.path.basename(node.file)}:{node.line}".encode()
    return proto


def _is_open(node: Node) -> bool:
    return node.inner is not None and not node.is_library_call
