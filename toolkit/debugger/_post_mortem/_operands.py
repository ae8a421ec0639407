"""Where the arrays of an expression that raised were made."""

from __future__ import annotations

import jax

from ..._compat import libraries
from ..._source import is_user_file
from ...graph import CONSTANT, INPUT, Tensor
from .._base import BaseDebugger
from ._frames import frames_of


def operands_note(error: Exception, debugger: BaseDebugger) -> str | None:
    """A line for each array. The run's results are those that the expression names."""
    graph = debugger.graph
    users = (
        (f.f_code.co_filename, n) for f, n in frames_of(error) if is_user_file(f.f_code.co_filename)
    )
    if libraries.check_message(error) or (place := next(users, None)) is None:
        return None
    operands: dict[str, Tensor] = jax.tree.unflatten(graph.out_tree, graph.outputs) or {}
    for node in reversed(graph.body.nodes):  # What it had computed, and not yet used.
        if node.op != CONSTANT and (node.file, node.line) != place:
            break
        for tensor in node.outputs[:1] if node.inputs else ():
            if not graph.readers.get(tensor) and tensor not in operands.values():
                operands[node.name] = tensor
    rows = [
        f"  {name}: {tensor.type}, {_made(debugger, tensor)}" for name, tensor in operands.items()
    ]
    return "\n".join(["The arrays in the expression that raised:", *rows]) if rows else None


def _made(debugger: BaseDebugger, tensor: Tensor) -> str:
    node = tensor.node
    if node.op == INPUT or (frame := node.frame) is None:
        return f"the input `{node.name}`"
    text = debugger.sources.line(frame.file, frame.line).strip()
    return f"made at {debugger.sources.short_label(frame.file)}:{frame.line}: {text}"
