"""Bodies restated so that a ref is a plain value, as when JAX discharges state.

A node that may write to a ref gets a further output, the ref's next value, which later nodes read
in its place. So all that a tensor depends on is upstream of it, and the rest can be left out.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from ..._compat import Value
from .._ir import IDENTITY, Body, Branch, Loop, Missing, Node, Shards, Tensor
from .._walk import upstream

_T = TypeVar("_T")

_LARGEST_LITERAL = 256  # In bytes. Larger constants are compared by identity.


@dataclasses.dataclass(eq=False)
class PureNode:
    """A node, or one slot of a `name`, since those are independent."""

    node: Node
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]  # The node's, and then the next value of each ref in `writes`.
    position: int  # In its `PureBody`.
    writes: tuple[int, ...] = ()  # The positions of the inputs that it may write to.

    @functools.cached_property
    def bodies(self) -> tuple[PureBody, ...]:
        return tuple(map(PureBody.of, self.node.bodies))

    @property
    def stored(self) -> tuple[Value | Missing, ...] | None:
        """All its outputs, if it is a single operation for which the graph holds them."""
        return None if self.node.inner or self.writes else self.node.stored

    @functools.cached_property
    def structure_key(self) -> object:
        """The same object for nodes that compute the same function of their inputs."""
        node, inner = self.node, self.node.inner
        details: Hashable
        if self.stored is not None:
            details = tuple(map(_literal, self.stored))
        elif node.is_callback:
            details = None
        elif isinstance(inner, Loop):
            details = inner.consts, inner.carries, inner.length, inner.reverse
        elif inner and not isinstance(inner, Shards):
            details = is_error_if(node), node.params.get("branches_platforms")
        else:
            details = tuple(p for p in node.params.items() if not (inner and p[0] == "jaxpr"))
        avals = tuple([tensor.aval for tensor in self.outputs])
        bodies = tuple([body.structure_key for body in self.bodies]) if inner else ()
        primitive = None if inner else node.primitive  # A loaded call's holds that very body.
        return _interned((node.op, primitive, node.context, details, avals, bodies))

    @functools.cached_property
    def has_gaps(self) -> bool:
        """Whether some value in it may be missing, even when all its inputs are known."""
        own = self.node.effectful or any(isinstance(x, Missing) for x in self.node.stored or ())
        return own or any(inner.has_gaps for body in self.bodies for inner in body.nodes)

    @property
    def loop(self) -> Loop:
        assert isinstance(self.node.inner, Loop)
        return self.node.inner

    @functools.cached_property
    def state(self) -> dict[int, int]:
        """What changes as a loop runs: its carry, and then the refs that its body closes over.

        It maps the position of each such input to that of the output with its final value.
        """
        first = self.loop.test_consts + self.loop.consts
        refs = {i: j for j, i in enumerate(self.writes, len(self.node.outputs)) if i < first}
        return {first + j: j for j in range(self.loop.carries)} | refs

    def with_state(self, args: Sequence[_T], state: Sequence[_T]) -> list[_T]:
        """A loop's inputs, were it to start from `state`. Its test may read the refs too."""
        new = dict(zip(self.state, state))
        refs = {self.inputs[i]: new[i] for i in self.writes if i in new}
        return [new.get(i, refs.get(t, x)) for i, (t, x) in enumerate(zip(self.inputs, args))]


class PureBody:
    """The `nodes` that compute `results` from `parameters`."""

    def __init__(
        self, parameters: Iterable[Tensor], nodes: Iterable[Node], results: Iterable[Tensor]
    ) -> None:
        self.parameters = {tensor: i for i, tensor in enumerate(parameters)}
        self.nodes: list[PureNode] = []
        self.of_node: dict[Node, PureNode] = {}
        latest = {tensor: tensor for tensor in self.parameters if tensor.is_ref}
        for node in nodes:
            if node.op == IDENTITY:
                for source, tensor in zip(node.inputs, node.outputs):
                    self.nodes.append(PureNode(node, (source,), (tensor,), len(self.nodes)))
                continue
            pure = self.of_node[node] = PureNode(node, node.inputs, node.outputs, len(self.nodes))
            self.nodes.append(pure)
            if node.effectful and node.uses_refs:
                pure.inputs = tuple(latest.get(tensor, tensor) for tensor in node.inputs)
                first = node.inner.test_consts if isinstance(node.inner, Loop) else 0
                refs = [i for i, t in enumerate(node.inputs) if i >= first and t.is_ref]
                pure.writes = () if node.op == "get" else tuple(refs)
                for ref in (node.inputs[i] for i in pure.writes):
                    latest[ref] = Tensor(node, len(pure.outputs), ref.aval)
                    pure.outputs += (latest[ref],)
        self.maker = {tensor: pure for pure in self.nodes for tensor in pure.outputs}
        self.results = tuple(results)
        # The results, and then the last value of each ref among the parameters.
        self.outputs = (*self.results, *(latest[t] for t in self.parameters if t in latest))

    @classmethod
    def of(cls, body: Body) -> PureBody:
        parameters = [node.outputs[0] for node in body.parameters]
        return cls(parameters, body.nodes[len(parameters) :], body.results)

    def needed(
        self, roots: Iterable[Tensor], at_hand: Callable[[Tensor], bool] = lambda tensor: False
    ) -> list[PureNode]:
        """The nodes that computing `roots` takes, in order. `at_hand` is asked once a tensor."""
        found: set[PureNode] = set()

        def operands(tensor: Tensor) -> Sequence[Tensor]:
            if at_hand(tensor) or (pure := self.maker.get(tensor)) is None or pure in found:
                return ()
            found.add(pure)
            return pure.inputs

        upstream(roots, operands)
        return sorted(found, key=lambda pure: pure.position)

    def pruned(
        self, results: Sequence[Tensor], known: Collection[Tensor] | None = None
    ) -> PureBody:
        """A body that gives these tensors, with only the parameters and nodes that they need.

        With `known`, those tensors are its parameters, and what computes them is left out.
        """
        known, part = self.parameters if known is None else known, copy.copy(self)
        part.nodes = self.needed(results, known.__contains__)
        read = {*results, *(tensor for pure in part.nodes for tensor in pure.inputs)}
        part.parameters = {t: i for i, t in enumerate(t for t in known if t in read)}
        part.results = part.outputs = tuple(results)
        return part

    @property
    def structure_key(self) -> object:
        """The same object for bodies of the same nodes, joined in the same way."""
        tensors = [*self.parameters, *(tensor for pure in self.nodes for tensor in pure.outputs)]
        number = {tensor: i for i, tensor in enumerate(tensors)}.__getitem__
        edges = tuple([(pure.structure_key, *map(number, pure.inputs)) for pure in self.nodes])
        return _interned((len(tensors), edges, *map(number, self.outputs)))


def is_error_if(node: Node) -> bool:
    """Whether this is the branch of `equinox.error_if`, whose first body gives the value back."""
    if not (node.effectful and isinstance(node.inner, Branch)):
        return False
    return any(outer.op == "branched_error_if_impl" for outer in node.enclosing())


@functools.lru_cache(maxsize=16384)
def _interned(description: Hashable) -> object:
    """A stand-in that is quick to hash and compare."""
    return object()


def _literal(value: Value | Missing) -> Hashable:
    if isinstance(value, Missing) or getattr(value, "nbytes", 0) > _LARGEST_LITERAL:
        return object()
    try:
        return np.asarray(value).tobytes()
    except TypeError:  # A PRNG key.
        return object()
