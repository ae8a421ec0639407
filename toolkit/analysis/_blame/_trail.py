"""What a walk back from a result keeps: where it is, how it got there, and what it found."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..._compat import Value
from ..._values import is_inexact, is_numeric
from ...errors import UnavailableError
from ...graph import (
    CONSTANT,
    PARAMETER,
    Branch,
    Call,
    Excerpt,
    Loop,
    Node,
    Shards,
    Tensor,
    Trait,
    ops_with,
)
from ...replay import Choice, Replay, available, choose, renumber
from ._element_rules import SLOTWISE, Programs, Question, Reads, reads
from ._elements import Index, first, only, to_host

_Key = TypeVar("_Key", Tensor, int)
Elements = tuple[Tensor, np.ndarray]  # A tensor, and a mask of some of its elements.

# Operations that pass a value through, so that a literal is still a literal after them.
PASSING = ops_with(Trait.COPIES | Trait.BROADCASTS | Trait.CASTS) | {PARAMETER, "neg", "pvary"}
# Each element of their results is an element of an operand, or its negative.
CARRYING = PASSING | SLOTWISE | ops_with(Trait.MOVES | Trait.SELECTS) | {"max", "min"}
CARRYING |= {"maybe_set", "select_if_vmap", "stop_gradient"}


@dataclasses.dataclass(eq=False)
class Position:
    """One run of one body, such as the third iteration of a loop, inside the runs around it."""

    replay: Replay
    parent: Position | None = None
    node: Node | None = None  # The node whose body this is.
    number: int = 0  # The shard, or the iteration, counted in the order in which they ran.
    programs: Programs = dataclasses.field(default_factory=dict)

    def enter(self, node: Node, number: int = 0, *, test: bool = False) -> Position:
        inner = self.replay.enter(node, number, test=test)
        return Position(inner, self, node, number, self.programs)

    def down_to(self, tensor: Tensor, numbers: Choice) -> Position:
        """From the top, the run of a tensor's body that has these iterations and shards."""
        position, path = self, [*tensor.node.enclosing(), tensor.node]
        for outer, child in itertools.pairwise(path):
            test = getattr(outer.inner, "test", None)
            number = renumber(outer, numbers.get(outer, 0))
            position = position.enter(outer, number, test=bool(test and child in test.nodes))
        return position

    def at(self, hop: Hop) -> Position:
        """From the top, where a hop was taken."""
        return self.down_to(hop.tensor, choose(hop.tensor, hop.loops, hop.shards))

    @property
    def is_test(self) -> bool:
        """Whether this is the test of a `while_loop`, before iteration `number`."""
        return self.replay.body is getattr(self.node and self.node.inner, "test", None)

    def array(self, tensor: Tensor) -> np.ndarray:
        """A tensor of this body, on the host."""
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

    def reads(self, tensor: Tensor, mask: np.ndarray) -> tuple[Reads, bool]:
        """The elements of each operand that these elements read, and whether that is exact."""
        node = tensor.node
        return reads(
            Question(node, tensor.slot, mask, lambda i: self.array(node.inputs[i]), self.programs)
        )

    def outward(self) -> Iterator[Position]:
        """This position, and then each one around it."""
        position: Position | None = self
        while position:
            yield position
            position = position.parent

    @property
    def shard_maps(self) -> list[Position]:
        """The position just inside each `shard_map` around this one, outermost first."""
        return [p for p in self.outward() if p.node and isinstance(p.node.inner, Shards)][::-1]

    @property
    def shards(self) -> tuple[int, ...]:
        return tuple(position.number for position in self.shard_maps)

    @property
    def loops(self) -> tuple[int, ...]:
        """The iteration of each loop around it, outermost first, as the forward pass counts."""
        around = [(p.node, p.number) for p in self.outward() if p.node]
        return tuple(renumber(node, n) for node, n in around[::-1] if isinstance(node.inner, Loop))

    def move(self, mapped: Position, shard: int) -> None:
        """From now on, look at another shard of one of `shard_maps`."""
        mapped.number, chain = shard, list(self.outward())
        for position in chain[chain.index(mapped) :: -1]:
            assert position.parent and position.node
            position.replay = position.parent.replay.enter(position.node, position.number)

    def source(self, tensor: Tensor) -> tuple[Position, Tensor]:
        """The tensor outside that has the same value as a body's parameter, or else the tensor."""
        position = self
        while tensor.node.op == PARAMETER and position.node and position.parent:
            inner, body = position.node.inner, position.replay.body
            i = body.parameters.index(tensor.node)
            if isinstance(inner, Shards):
                break
            if isinstance(inner, Loop) and i >= (
                inner.test_consts if position.is_test else inner.consts
            ):
                break
            tensor = position.node.operands_for(body)[i]
            position = position.parent
        return position, tensor

    def maker(self, tensor: Tensor) -> Node:
        """The node that makes a tensor's values, before any that only pass them through."""
        position, tensor = self.source(tensor)
        while tensor.node.op in PASSING and tensor.node.inputs and not tensor.node.inner:
            position, tensor = position.source(tensor.node.inputs[tensor.slot])
        return tensor.node

    def copied_from(self, tensor: Tensor, index: Index) -> Iterator[Element]:
        """An element, and then each that it is a copy of, back to a loop or to what computed it."""
        position = self
        while True:
            position, tensor = position.source(tensor)
            yield Element(position, tensor, index)
            node = tensor.node
            if isinstance(node.inner, Call | Branch):
                position = position.enter(node)
                tensor = position.replay.body.results[tensor.slot]
                continue
            if node.inner or node.op not in CARRYING:
                return
            value, found = position.array(tensor)[index], None
            for i, mask in position.reads(tensor, only(index, tensor.shape))[0].items():
                if mask.any() and is_numeric(node.inputs[i].dtype):
                    array = position.array(node.inputs[i])
                    if (
                        same := mask & ((array == value) | (array != array) & (value != value))
                    ).any():
                        found = found or (node.inputs[i], first(same))
            if found is None:
                return
            tensor, index = found

    def is_literal(self, tensor: Tensor) -> bool:
        return self.maker(tensor).op == CONSTANT


class Element(NamedTuple):
    """One element of a tensor, in one run of its body."""

    position: Position
    tensor: Tensor
    at: Index


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Hop:
    """One bad element on the way to the result."""

    tensor: Tensor
    loops: tuple[int, ...]
    shards: tuple[int, ...]
    index: Index
    value: Value
    toward: Hop | None  # The next, on the way to the result.
    guess: Node | None  # A node between here and the result for which there is no exact rule.

    @property
    def is_copy(self) -> bool:
        """Whether it is a float that no arithmetic has just made. A body has hops of its own."""
        node = self.tensor.node
        carries = node.inner or not node.inputs or node.op in CARRYING
        return is_inexact(self.tensor.dtype) and bool(carries)

    def path(self) -> Iterator[Hop]:
        hop: Hop | None = self
        while hop:
            yield hop
            hop = hop.toward


@dataclasses.dataclass(frozen=True, eq=False)
class Suspects:
    """Elements of some tensor that reach the result. The other fields are as in `Hop`."""

    mask: np.ndarray
    toward: Hop | None = None
    guess: Node | None = None

    def over(self, mask: np.ndarray, guess: Node | None = None) -> Suspects:
        """Other elements, which reach the result by the same path."""
        return Suspects(np.asarray(mask), self.toward, self.guess or guess)

    def hop(self, position: Position, tensor: Tensor, array: np.ndarray) -> Hop:
        """The first of these elements, given the tensor that they are of and its value."""
        index, loops, shards = first(self.mask), position.loops, position.shards
        return Hop(tensor, loops, shards, index, array[index], self.toward, self.guess)


class SuspectMap(dict[_Key, Suspects]):
    """The suspects of each tensor, or of each numbered operand, parameter or result."""

    def add(self, key: _Key, suspects: Suspects) -> None:
        """Join the masks, and keep the path that has no guess in it, or else the older."""
        if not suspects.mask.any():
            return
        if known := self.get(key):
            surer = suspects if known.guess and not suspects.guess else known
            suspects = surer.over(known.mask | suspects.mask)
        self[key] = suspects


# From the suspects among a body's results to those among its parameters.
Follow = Callable[[Position, SuspectMap[int]], SuspectMap[int]]


class Kind(enum.IntEnum):
    """How a bad element came to be, the most blameworthy first."""

    INPUT = enum.auto()  # It was in an argument, or in an array that the code captured.
    MADE = enum.auto()  # An operation made it from finite operands.
    TURNED = enum.auto()  # An infinity became NaN.
    WRITTEN = enum.auto()  # It is a literal or a mask, put there on purpose.
    COMPARED = enum.auto()  # A comparison of finite values gave the flag that was followed.
    FUSED = enum.auto()  # It is bad in the compiled program, and finite in the replay.
    UNREPEATABLE = enum.auto()  # It was bad in the run, and is finite however it is replayed.


class Verdict(NamedTuple):
    """What one operation had to do with some bad elements of its result."""

    kind: Kind | None  # None if it only passed them on.
    sources: Sequence[Elements] = ()  # What to follow further back.

    @classmethod
    def of(cls, kind: Kind | None, node: Node, read: Reads) -> Verdict:
        return cls(kind, [(node.inputs[i], mask) for i, mask in read.items()])


@dataclasses.dataclass(frozen=True, eq=False)
class Cause:
    """A place where the walk could go no further, or where it saw an infinity become NaN."""

    kind: Kind
    position: Position
    hop: Hop

    @property
    def node(self) -> Node:
        return self.hop.tensor.node


def hidden_in_library(node: Node, caller: Node) -> bool:
    """Whether `node` is inside a library's function that is called on the line of `caller`."""
    return any(outer.is_library_call and outer.frame == caller.frame for outer in node.enclosing())
