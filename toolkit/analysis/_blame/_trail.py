"""What a walk back from a result keeps: where it is, how it got there, and what it found."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...errors import UnavailableError
from ...graph import CONSTANT, IDENTITY, PARAMETER, Branch, Call, Excerpt, Loop, Node, Tensor
from ...replay import Replay, available, renumber
from ._elements import Index, first, to_host

# Operations that only hand a value on.
PASSING = {IDENTITY, PARAMETER, "broadcast_in_dim", "convert_element_type", "copy", "neg", "pvary"}


@dataclasses.dataclass(eq=False)
class Position:
    """One run of one body, inside the runs around it."""

    replay: Replay
    parent: Position | None = None
    node: Node | None = None  # The call, loop or branch that was entered.
    trip: int = 0  # Round a loop, or the shard of a `shard_map`.
    programs: dict[Any, Any] = dataclasses.field(default_factory=dict)  # What rules have compiled.

    def enter(self, node: Node, trip: int = 0) -> Position:
        return Position(self.replay.enter(node, trip), self, node, trip, self.programs)

    def array(self, tensor: Tensor) -> np.ndarray:
        if self.shards:
            return np.asarray(self.on_all_shards(tensor)[self.shards])
        try:
            return to_host(self.replay.value(tensor))
        except UnavailableError:
            if excerpt := self.excerpt(tensor):  # The walk comes only to elements that were read.
                return excerpt.padded()
            raise

    def excerpt(self, tensor: Tensor) -> Excerpt | None:
        """What a saved file kept of a tensor, if that is only a part."""
        (value,) = self.replay.fetch([tensor])
        return value if isinstance(value, Excerpt) else None

    def known_elements(self, tensor: Tensor) -> np.ndarray:
        return excerpt.values if (excerpt := self.excerpt(tensor)) else self.array(tensor)

    def on_all_shards(self, tensor: Tensor) -> np.ndarray:
        """A tensor inside `shard_map`s, with a leading axis for each of them."""
        return to_host(available(tensor.name, self.replay.fetch([tensor])[0]))

    @property
    def shards(self) -> tuple[int, ...]:
        return tuple(s.trip for s in self.outward() if s.node and s.node.op == "shard_map")[::-1]

    def move(self, mapped: Position, shard: int) -> None:
        """Look at another shard of a `shard_map` around this scope, from now on."""
        mapped.trip, chain = shard, list(self.outward())
        for scope in chain[chain.index(mapped) :: -1]:
            assert scope.parent and scope.node
            scope.replay = scope.parent.replay.enter(scope.node, scope.trip)

    def outward(self) -> Iterator[Position]:
        scope: Position | None = self
        while scope:
            yield scope
            scope = scope.parent

    @property
    def loops(self) -> tuple[int, ...]:
        """The iteration of each loop around it, outermost first."""
        around = [(s.node, s.trip) for s in self.outward() if s.node]
        return tuple(renumber(*run) for run in around[::-1] if isinstance(run[0].inner, Loop))

    def source(self, tensor: Tensor) -> tuple[Position, Tensor]:
        """The tensor outside that a body's parameter stands for, or else the tensor itself."""
        scope = self
        while tensor.node.op == PARAMETER and scope.node and scope.parent:
            inner, position = scope.node.inner, scope.replay.body.parameters.index(tensor.node)
            if isinstance(inner, Loop) and position < inner.consts:
                position += inner.test_consts
            elif isinstance(inner, Branch):
                position += 1
            elif not isinstance(inner, Call):
                break
            tensor = scope.node.inputs[position]
            scope = scope.parent
        return scope, tensor

    def maker(self, tensor: Tensor) -> Node:
        """The node that makes a tensor's values, before any that only hand them on."""
        scope, tensor = self.source(tensor)
        while tensor.node.op in PASSING and tensor.node.inputs and not tensor.node.inner:
            scope, tensor = scope.source(tensor.node.inputs[tensor.slot])
        return tensor.node

    def is_literal(self, tensor: Tensor) -> bool:
        return self.maker(tensor).op == CONSTANT


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Hop:
    """One bad element on the way to the result."""

    tensor: Tensor
    loops: tuple[int, ...]
    shards: tuple[int, ...]
    index: Index
    value: Any
    toward: Hop | None  # The next, on the way to the result.
    guess: Node | None  # A node between here and the result for which there is no exact rule.

    def path(self) -> Iterator[Hop]:
        hop: Hop | None = self
        while hop:
            yield hop
            hop = hop.toward


@dataclasses.dataclass(frozen=True, eq=False)
class Suspects:
    """Elements of some tensor that reach the result."""

    mask: np.ndarray
    toward: Hop | None = None
    guess: Node | None = None

    def over(self, mask: np.ndarray, guess: Node | None = None) -> Suspects:
        return Suspects(np.asarray(mask), self.toward, self.guess or guess)

    def hop(self, scope: Position, tensor: Tensor, array: np.ndarray) -> Hop:
        index = first(self.mask)
        return Hop(tensor, scope.loops, scope.shards, index, array[index], self.toward, self.guess)


class Flows(dict[Any, Suspects]):
    """At most one flow for each tensor, slot or position."""

    def add(self, key: Any, flow: Suspects) -> None:
        if not flow.mask.any():
            return
        if known := self.get(key):
            flow = (flow if known.guess and not flow.guess else known).over(known.mask | flow.mask)
        self[key] = flow


Follow = Callable[[Position, Flows], Flows]  # From a body's results to its parameters.


class Kind(enum.IntEnum):
    """How a bad element came to be, the most blameworthy first."""

    INPUT = enum.auto()  # It was in an argument, or in an array that the code captured.
    MADE = enum.auto()  # An operation made it from finite operands.
    TURNED = enum.auto()  # An infinity became NaN.
    WRITTEN = enum.auto()  # It is a literal or a mask, put there on purpose.
    COMPARED = enum.auto()  # A comparison of finite values gave the flag that was followed.
    FUSED = enum.auto()  # It is bad in the compiled program, and finite in the replay.
    UNREPEATABLE = enum.auto()  # It was bad in the run, and is finite however it is replayed.


@dataclasses.dataclass(frozen=True, eq=False)
class Cause:
    """A place where the walk could go no further, or where it saw an infinity become NaN."""

    kind: Kind
    scope: Position
    hop: Hop

    @property
    def node(self) -> Node:
        return self.hop.tensor.node


def is_library(node: Node) -> bool:
    return isinstance(node.inner, Call) and node.inner.library
