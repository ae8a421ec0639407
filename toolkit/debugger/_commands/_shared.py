"""Lookups and phrases that several commands need."""

from __future__ import annotations

from typing import Any

from ..._display import Row, Text, counted
from ...errors import UnknownNameError
from ...graph import INPUT, Graph, Node, Tensor
from .._base import BaseDebugger
from .._links import tensor_link
from ._parsing import name_and_slice


def find_sliced(graph: Graph, text: str) -> tuple[Node, int | None, str | None]:
    """The node, the slot and the slice in `x:1[0, :]`. A name may itself hold brackets."""
    try:
        return *graph.directory.find(text), None
    except UnknownNameError:
        if "[" not in text:
            raise
    name, cut = name_and_slice(text)
    return *graph.directory.find(name), cut


def find_tensor(graph: Graph, text: str) -> tuple[Tensor, str | None]:
    """The tensor and the slice in `x:1[0, :]`."""
    node, slot, cut = find_sliced(graph, text)
    return graph.tensor(f"^{node.name}:{slot or 0}"), cut


def sharding_text(sharding: Any) -> str:
    """Such as `P('data', None) on data=8`, or "" when it names no more than one device."""
    mesh = getattr(sharding, "mesh", None)
    if mesh is None:
        return str(sharding) if sharding is not None and sharding.num_devices > 1 else ""
    axes = ", ".join(f"{name}={size}" for name, size in mesh.shape.items())
    return f"P({', '.join(map(repr, sharding.spec))}) on {axes}" if mesh.size > 1 else ""


def placement(debugger: BaseDebugger, tensor: Tensor) -> str:
    """A tensor's sharding, as far as it is known without computing anything."""
    values = [debugger.replay.recorded.get(tensor)]
    if tensor.node.op == INPUT and debugger.graph.arguments:
        values.append(debugger.graph.arguments[debugger.replay.pure.parameters[tensor]])
    known = [tensor.sharding, *(getattr(value, "sharding", None) for value in values)]
    if not any(known) and (typed := getattr(tensor.aval, "sharding", None)) and typed.mesh.size > 1:
        mesh = typed.mesh
        return (
            "one value a shard"
            if mesh.manual_axes
            else sharding_text(typed) * bool(mesh.explicit_axes)
        )
    return sharding_text(next(filter(None, known), None))


def departure_rows(debugger: BaseDebugger) -> list[Row]:
    """A warning, if the replay was seen to depart from the run."""
    if doubt := debugger.recording.doubt:
        return [Row(), Row(Text("This step is in doubt: ", "bad"), f"{doubt}.")]
    if not (found := debugger.replay.departures):
        return []
    tensor, how = next(iter(found.items()))
    others = f" (and {counted(len(found) - 1, 'other result')})" * (len(found) > 1)
    advice = "Fusion can change rounding and overflow, so recomputed values may not be the run's."
    warning = Text("The replay does not reproduce the recorded result ", "bad")
    return [Row(), Row(warning, tensor_link(tensor), f": {how}{others}."), Row(Text(advice, "dim"))]
