"""A few operations of a graph as a function, to run them again on other values."""

from __future__ import annotations

from collections.abc import Sequence

from ..._compat import Value
from ...errors import UnavailableError
from ...graph import Node, PureBody, Tensor, evaluate
from ._flow import Flow, Test


class Extract:
    """The function from `operands` to `results`, made of the tensors that pass `inside`.

    It runs each operation by its own derivative, and so by no custom rule.
    """

    def __init__(self, flow: Flow, results: Sequence[Tensor], inside: Test) -> None:
        self._results = list(map(flow.source, results))
        found: dict[Node, None] = {}
        operands: dict[Tensor, None] = {}
        pending = list(self._results)
        while pending:
            tensor = pending.pop()
            if not (tensor.node.inputs and inside(tensor)):
                operands[tensor] = None
            elif tensor.node not in found:
                found[tensor.node] = None
                pending += flow.inputs(tensor.node)
        self.nodes = sorted(found, key=flow.position.__getitem__)
        self.operands = [tensor for tensor in operands if tensor.node not in found]
        self._body = PureBody(self.operands, self.nodes, self._results)
        for pure in self._body.nodes:
            pure.inputs = tuple(map(flow.source, pure.inputs))

    def __call__(self, *operands: Value) -> list[Value]:
        results = evaluate(self._body, operands, effects=False)[0]
        if any(x is None for x in results):
            raise UnavailableError("It would have to run a callback a second time.")
        return results
