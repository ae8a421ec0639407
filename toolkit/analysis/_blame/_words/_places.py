"""Which tensor to name for a cause, and which of a library's functions."""

from __future__ import annotations

import itertools

from ...._compat import libraries, primitives
from ...._source import Frame, is_user_file
from ...._values import is_inexact
from ....graph import CONSTANT, Node
from ....replay import repeats
from .._trail import PASSING, Cause, Hop, Kind


def visible(cause: Cause) -> Hop:
    """The hop to name: the library call around the cause, or the tensor that takes a literal."""
    best = cause.hop
    if cause.kind in (Kind.INPUT, Kind.COMPARED) or (
        best.tensor.phase == "backward" and cause.kind != Kind.WRITTEN
    ):
        return best
    calls = []
    for outer in reversed(cause.node.enclosing()):
        if repeats(outer) or outer.frame != cause.node.frame:
            break
        calls += [outer] if outer.is_library_call else []
    for hop in cause.hop.path():
        node = hop.tensor.node
        if cause.kind == Kind.WRITTEN:
            leaves = node.frame != cause.node.frame or not is_inexact(hop.tensor.dtype)
            if leaves and best.tensor.node.op not in (CONSTANT, *PASSING):
                break
            best = hop
        elif node in calls and is_inexact(hop.tensor.dtype):
            best = hop
    return best


def library_frames(node: Node) -> list[Frame]:
    """The libraries' frames under the user's innermost, outermost first, without wrappers."""
    inner = itertools.takewhile(lambda frame: not is_user_file(frame.file), reversed(node.stack))
    return [frame for frame in inner if not libraries.is_plumbing(frame.file)][::-1]


def library_function(node: Node) -> str | None:
    """The library's function that the user's line called, if the node is a part of one."""
    if frames := library_frames(node):
        return frames[0].function.partition(".<")[0]
    whole = (n for n in node.enclosing() if n.is_library_call or n.op in primitives.HOLD_CODE)
    calls = (n.op for n in whole if n.frame == node.frame)
    return next((op for op in calls if op != "where"), None)


def site(node: Node) -> str | None:
    """The NumPyro site whose density a node is a part of."""
    return next(filter(None, (libraries.site_of(f.function) for f in reversed(node.stack))), None)
