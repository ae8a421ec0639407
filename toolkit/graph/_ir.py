"""Tensors, nodes and bodies: what a `Graph` is made of."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from jax.sharding import Sharding

from .._compat import Aval, DType, Params, Primitive, Value, jaxprs, primitives
from .._source import Frame, is_user_file
from .._values import is_inexact

_T = TypeVar("_T")

Phase = Literal["input", "forward", "backward"]

INPUT = "input"  # An argument of the graph.
PARAMETER = "parameter"  # An argument of a body.
CONSTANT = "constant"  # A literal or a captured value, held in `Node.stored`.
IDENTITY = "identity"  # Output i is input i. `name` makes these.


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Tensor:
    """One output of a node."""

    node: Node
    slot: int
    aval: Aval
    phase: Phase = "forward"
    loss: Tensor | None = None  # What was differentiated with respect to this tensor.
    cotangent: Tensor | None = None  # That derivative, as the program computed it.
    # Python had this value too, so nodes after that tensor's may depend on it with no edge.
    traced_until: Tensor | None = None
    # Python read it once that tensor was computed, and so may have chosen the later nodes by it.
    read_after: Tensor | None = None
    sharding: Sharding | None = None  # Of a run's input or result that spans devices.
    label: str | None = None  # For one result of a library's call, its path in what that returned.

    @property
    def name(self) -> str:
        return f"{self.label}:0" if self.label else f"{self.node.name}:{self.slot}"

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def dtype(self) -> DType:
        return getattr(self.aval, "dtype", None)

    @property
    def nbytes(self) -> Any:
        return math.prod(self.shape) * getattr(self.dtype, "itemsize", 0)

    @property
    def is_ref(self) -> bool:
        """Whether it is a mutable array, such as `jax.new_ref` makes."""
        return isinstance(self.aval, jaxprs.AbstractRef)

    @property
    def type(self) -> str:
        """Such as `f32[128,64]`."""
        return describe_type(self.aval)

    def __repr__(self) -> str:
        return f"<Tensor {self.name} {self.type}>"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    """One operation. Make it with `new_node`."""

    op: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...] = ()
    name: str = ""
    params: Params = dataclasses.field(default_factory=dict)
    primitive: Primitive = None  # With `params`, what JAX binds. Loops and branches do not need it.
    context: Any = None  # Its `.manager` restores the JAX settings that were in force.
    inner: Inner | None = None
    parent: Node | None = None  # The node whose body holds this one.
    stack: tuple[Frame, ...] = ()  # Outermost first.
    phase: Phase = "forward"
    differentiates: Node | None = None  # The forward node of which this is derivative code.
    repeats: Node | None = None  # The forward node that this computes again, under `checkpoint`.
    # Code of a custom derivative rule, or code whose cotangent one stopped. Differentiating it
    # again would not follow that rule.
    from_rule: bool = False
    # Why a gradient that is worked out again may be wrong, if it is of this input or passes
    # through this node where the backward pass did not.
    doubt: str | None = None
    # Those of "vmap", "jvp" and "transpose" that were applied to it, outermost first.
    transforms: tuple[str, ...] = ()
    effectful: bool = False  # It, or something in it, prints, calls back or uses a ref.
    stored: tuple[Value, ...] | None = None  # The outputs' values, if they cannot be recomputed.
    device: str | None = None
    pending: bool = False  # Lazy mode had not run it when the graph was made.

    @property
    def frame(self) -> Frame | None:
        """The user's innermost frame or, with none, the innermost of all."""
        users = (frame for frame in reversed(self.stack) if is_user_file(frame.file))
        return next(users, self.stack[-1] if self.stack else None)

    @property
    def file(self) -> str | None:
        return frame.file if (frame := self.frame) else None

    @property
    def line(self) -> int | None:
        return frame.line if (frame := self.frame) else None

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.inner.bodies if self.inner else ()

    @property
    def is_library_call(self) -> bool:
        """Whether it calls a library's function, which views keep closed until someone asks."""
        return isinstance(self.inner, Call) and self.inner.library

    @property
    def has_custom_rule(self) -> bool:
        """Whether it calls a `custom_jvp` or `custom_vjp`, so its derivative is not its body's."""
        name = self.primitive.name if self.primitive else ""
        is_custom = name.startswith("custom_") or name in primitives.HOLD_CODE
        return isinstance(self.inner, Call) and is_custom

    @property
    def inlined_results(self) -> list[Tensor]:
        """What a custom function computed, if lazy mode ran it inline and left its node no body."""
        if not self.has_custom_rule or self.bodies[0].nodes != self.bodies[0].parameters:
            return []
        results = self.inputs[: self.params.get("num_consts", 0)]
        return [tensor.node.inputs[0] for tensor in results if tensor.node.op == "stop_gradient"]

    @property
    def uses_refs(self) -> bool:
        return any(tensor.is_ref for tensor in (*self.inputs, *self.outputs))

    @property
    def is_callback(self) -> bool:
        """Whether it prints or calls Python itself, so running it again would repeat an effect."""
        return self.effectful and not self.inner and not self.uses_refs

    def enclosing(self) -> list[Node]:
        """The calls, loops, branches and `shard_map`s around this node, outermost first."""
        found, outer = [], self.parent
        while outer:
            found.append(outer)
            outer = outer.parent
        return found[::-1]

    def parts(self) -> Iterator[Node]:
        """This node, and then those in its bodies at any depth."""
        yield self
        for body in self.bodies:
            yield from walk(body)

    def operands_for(self, body: Body) -> list[Tensor]:
        """The input that each parameter of one of this node's bodies starts from.

        A parameter may get only part of it: a row of a scanned array, or one shard.
        """
        if isinstance(loop := self.inner, Loop):
            test_consts, consts, carry, scanned = loop.split(self.inputs)
            return [*test_consts, *carry] if body is loop.test else [*consts, *carry, *scanned]
        return list(self.inputs[1:] if isinstance(self.inner, Branch) else self.inputs)

    def __repr__(self) -> str:
        return f"<Node {self.name} = {self.op}>"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Body:
    """Nodes in execution order. They read only each other, so a body is a closed function."""

    parameters: tuple[Node, ...]  # These are the first of `nodes` too.
    nodes: tuple[Node, ...]
    results: tuple[Tensor, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A body that runs once, on the node's inputs.

    It is a library function that JAX wraps as a unit, or a function with a custom derivative.
    Users' `jit` calls and `checkpoint`s are not calls: their nodes join the caller's.
    """

    body: Body
    library: bool

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A `scan`, or with a `test` a `while_loop`.

    The node's inputs are `test_consts` values for the test, `consts` values for the body,
    `carries` values to start from, and then the arrays that are scanned over. The body takes the
    last three groups, and gives the carry and then the values to stack. The test takes its
    constants and the carry.
    """

    body: Body
    test: Body | None
    test_consts: int
    consts: int
    carries: int
    length: Any  # A number, a symbolic size, or None for a `while_loop`.
    reverse: bool

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.test, self.body) if self.test else (self.body,)

    def split(self, inputs: Sequence[_T]) -> tuple[list[_T], list[_T], list[_T], list[_T]]:
        """The test's constants, the body's constants, the carry and the scanned arrays."""
        first, items = self.test_consts + self.consts, list(inputs)
        last = first + self.carries
        consts = items[self.test_consts : first]
        return items[: self.test_consts], consts, items[first:last], items[last:]


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """A `cond` or `switch`. The node's first input picks a body, which takes the other inputs."""

    bodies: tuple[Body, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Shards:
    """A `shard_map`. Its body runs once for each shard, on that shard's part of each input."""

    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)


Inner = Call | Loop | Branch | Shards


@dataclasses.dataclass(frozen=True)
class Missing:
    """Stands for a value that cannot be had, with the reason and the way to get it."""

    reason: str


def new_node(op: str, inputs: Sequence[Tensor], avals: Sequence[Aval], **fields: Any) -> Node:
    """A node with one output for each of `avals`, which adopts the nodes of its bodies."""
    node = Node(op, tuple(inputs), **fields)
    set_fields(
        node, outputs=tuple(Tensor(node, i, aval, node.phase) for i, aval in enumerate(avals))
    )
    for body in node.bodies:
        for child in body.nodes:
            set_fields(child, parent=node)
    return node


def filler(name: str = "") -> Node:
    """An empty constant, for a slot of a `name` whose value has been pruned."""
    aval = jaxprs.ShapedArray((0,), np.dtype(np.float32))
    return new_node(CONSTANT, (), [aval], name=name, stored=(np.zeros(0, np.float32),))


def set_fields(part: Node | Tensor | Body, **fields: object) -> None:
    """Fill in fields of a node, tensor or body that is not yet part of a `Graph`."""
    for field, value in fields.items():
        object.__setattr__(part, field, value)


def walk(body: Body, *, libraries: bool = True) -> Iterator[Node]:
    """The nodes of a body at any depth, in execution order: a body before the node that has it."""
    for node in body.nodes:
        if node.inner and (libraries or not node.is_library_call):
            for inner in node.bodies:
                yield from walk(inner, libraries=libraries)
        yield node


def is_float(tensor: Tensor) -> bool:
    """Whether a tensor is of real or complex floating point, so that it can have a gradient."""
    return is_inexact(tensor.dtype)


def primal_types(cotangent: Tensor) -> list[tuple[tuple[int, ...], DType]]:
    """The types of the tensors that it could belong to. `jacrev` and `vmap` add leading axes."""
    return [(cotangent.shape[i:], cotangent.dtype) for i in range(len(cotangent.shape) + 1)]


def describe_type(aval: Aval) -> str:
    """Such as `f32[128,64]`, for anything with a shape and a dtype."""
    if not hasattr(aval, "dtype"):
        return str(aval)
    name = str(aval.dtype)
    for long, short in ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"):
        name = name.replace(long, short)
    return f"{name}[{','.join(map(str, aval.shape))}]"
