"""Giving nodes the names that their authors would recognise."""

from __future__ import annotations

import collections
import dis
import functools
from collections.abc import Mapping
from types import CodeType

from ._ir import Body, Node, Tensor, settle
from ._source import Origin, is_user_file, stack_of


@functools.lru_cache(maxsize=4096)
def _assigned(code: CodeType, offset: int) -> str | None:
    after = next((i for i in dis.get_instructions(code) if i.offset > offset), None)
    if after and after.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_GLOBAL")):
        return after.argval if isinstance(after.argval, str) else after.argval[0]
    return None


class Namer:
    def __init__(self, origins: Mapping[Node, Origin]) -> None:
        self._origins = origins
        self._suggested: dict[Node, str] = {}
        self._taken: collections.Counter[str] = collections.Counter()

    def suggest(self, tensor: Tensor, name: str) -> None:
        self._suggested[tensor.node] = name

    def name(self, body: Body, prefix: str = "") -> dict[str, Tensor]:
        """Name every node, and return further names for single tensors."""
        origins = [self._origins.get(node, Origin()) for node in body.nodes]
        lines = [[f for f in o.frames if is_user_file(f[0].co_filename)][-1:] for o in origins]
        for node, origin, line, following in zip(body.nodes, origins, lines, [*lines[1:], None]):
            variable = _assigned(*line[0]) if line and line != following else None
            leaf = self._suggested.get(node) or variable or node.op
            name = prefix + "/".join((*origin.scopes, leaf))
            if node.phase == "backward" and not name.startswith("gradients/"):
                name = "gradients/" + name
            count = self._taken[name]
            self._taken[name] += 1
            settle(node, name=f"{name}_{count}" if count else name, stack=stack_of(origin.frames))
            for inner in node.bodies:
                self.name(inner, node.name + "/")
        return {}
