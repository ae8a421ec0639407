"""Links that run a command, and names and numbers as commands and the widget take them."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence

from .._display import Link, Span
from .._source import Frame
from ..graph import Node, Tensor
from ..replay import Iteration
from ._base import BaseDebugger


def exact(part: Node | Tensor) -> str:
    """A name that no command can take for a flag, or for a slot of another node."""
    is_like_a_slot = isinstance(part, Node) and part.outputs and re.search(r":\d+$", part.name)
    return escaped(f"{part.name}:0" if is_like_a_slot else part.name)


def escaped(name: str) -> str:
    return "^" + name if name.startswith(("-", "^")) else name


def node_link(part: Node | Tensor) -> Link:
    """A name that opens the node."""
    return Link(part.name, ("ni", exact(part)))


def tensor_link(
    tensor: Tensor, iteration: tuple[int, ...] = (), shard: tuple[int, ...] = ()
) -> Link:
    """A name that prints the tensor."""
    number = ("-n", ",".join(map(str, iteration))) if iteration else ()
    part = ("--shard", ",".join(map(str, shard))) if shard else ()
    return Link(tensor.name, ("pt", exact(tensor), *number, *part))


def source_link(debugger: BaseDebugger, frame: Frame | None) -> Span:
    """Such as `model.py:12`, which opens the source there."""
    if frame is None:
        return ""
    words = ("ps", debugger.sources.label(frame.file), "-b", str(max(frame.line, 1)))
    return Link(f"{debugger.sources.short_label(frame.file)}:{frame.line}", words)


def source_text(debugger: BaseDebugger, frame: Frame | None) -> str:
    return debugger.sources.line(frame.file, frame.line).strip() if frame else ""


def as_numbers(iteration: Iteration) -> list[int] | None:
    if iteration is None:
        return None
    numbers = iteration if isinstance(iteration, Sequence) else [iteration]
    return list(map(operator.index, numbers))
