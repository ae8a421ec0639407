"""One step's graph, as a function of the state that is learned and of all else that it is given."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Hashable, Iterable, Mapping, Sequence

from ..._compat import Function, PyTree, Value
from ..._values import to_numpy
from ...graph import (
    CONSTANT,
    Body,
    Missing,
    Node,
    PureBody,
    Tap,
    Tensor,
    Trait,
    evaluate,
    is_float,
    readers_in,
    traits,
    upstream,
    variable_of,
    walk,
)
from ...replay import available, jit_as_written
from .._counterparts import Counterparts

Values = dict[Tensor, Value]

_OF_A_CALLBACK = Missing("it depends on a callback, which is never run twice.")
SAME_NUMBERS = Trait.SHAPES | Trait.CASTS | Trait.COPIES | Trait.PLACES


class StepCode:
    """A step's graph, cut in two so that one compiled program tries any batch or learning rate.

    `state` has the inputs that training changes, and `learned` all that depends on them. `fed` has
    what is computed from the other inputs alone, and `given` those of them that the rest reads.
    `forward` has what the loss needs, and `weights` the part of the state that is in it.
    """

    def __init__(self, body: Body, loss: Tensor, state: Container[Tensor]) -> None:
        self.body, self.loss, self.pure = body, loss, PureBody.of(body)
        self.readers = readers_in(body)
        self.counterparts = functools.cache(functools.partial(Counterparts, body))
        self.state = [tensor for tensor in self.pure.parameters if tensor in state]
        self.learned = downstream(self.pure, self.state)
        fed = downstream(self.pure, (t for t in self.pure.parameters if t not in state))
        self.fed = {tensor: None for tensor in fed if tensor not in self.learned}
        readers = (pure for pure in self.pure.nodes if self.learned.keys() & {*pure.outputs})
        read = dict.fromkeys([*(tensor for pure in readers for tensor in pure.inputs), loss])
        self.given = [tensor for tensor in read if tensor in self.fed]  # In the order of reading.
        self._cut = dict.fromkeys([*self.state, *self.given])
        self.forward = self.behind([loss])
        self.weights = [tensor for tensor in self.state if tensor in self.forward]
        self._programs: dict[Hashable, tuple[Function, list[Tensor]]] = {}

    def operands(self, tensor: Tensor) -> Sequence[Tensor]:
        return pure.inputs if (pure := self.pure.maker.get(tensor)) else ()

    def behind(self, roots: Iterable[Tensor]) -> dict[Tensor, None]:
        return upstream(roots, self.operands)

    def twin(self, tensor: Tensor, other: StepCode) -> Tensor | None:
        """The counterpart of an input, or of a tensor that is fed."""
        return tensor if other.body is self.body else self.counterparts(other.body).read(tensor)

    def run(
        self, results: Sequence[Tensor], values: Mapping[Tensor, Value], tap: Tap | None = None
    ) -> PyTree:
        """`results`, from the `values` of `state` and `given`. With a `tap`, what that gives."""
        return self._call(results, values, self._cut, tap)

    def prepare(self, inputs: Mapping[Tensor, Value]) -> Values:
        """What is given, and the settings, as far as those are computed from the inputs."""
        results = [t for t in dict.fromkeys([*self.given, *self.settings]) if t in self.pure.maker]
        found = self._call(results, inputs, self.pure.parameters, None) if results else ()
        return {t: _OF_A_CALLBACK if x is None else x for t, x in zip(results, found)}

    def _call(
        self,
        results: Sequence[Tensor],
        values: Mapping[Tensor, Value],
        known: Collection[Tensor],
        tap: Tap | None,
    ) -> PyTree:
        if (key := (*results, tap, known is self._cut)) not in self._programs:
            part = self.pure.pruned(results, known)

            def step(*args: Value) -> PyTree:
                found, tapped = evaluate(part, args, tap=tap, effects=False)
                return [tapped.get(tensor) for tensor in tap.tensors] if tap else found

            self._programs[key] = jit_as_written(step), list(part.parameters)
        program, parameters = self._programs[key]
        return program(*(available(tensor.name, values[tensor]) for tensor in parameters))

    @functools.cached_property
    def settings(self) -> list[Tensor]:
        """The single numbers that it is given, such as a learning rate, before any conversion."""

        def is_of_batch(tensor: Tensor) -> bool:
            return any(Trait.REDUCES in traits(t.node) for t in self.behind([tensor]))

        origins = dict.fromkeys(self.origin(tensor, signed=True) for tensor in self.given)
        return [t for t in origins if not t.shape and is_number(t) and not is_of_batch(t)]

    def origin(self, tensor: Tensor, signed: bool = False) -> Tensor:
        """A fed tensor before it was cast or reshaped or, with `signed`, given a sign."""
        while True:
            node, operands = tensor.node, [t for t in self.operands(tensor) if t in self.fed]
            is_sign = node.op == "neg" or (node.op == "mul" and any(map(_is_unit, node.inputs)))
            is_same = traits(node) & SAME_NUMBERS or (signed and is_sign)
            if not is_same or len(operands) != 1 or operands[0].shape[:1] == (1,):
                return tensor
            tensor = operands[0]


def _is_unit(tensor: Tensor) -> bool:
    node = unconverted(tensor).node
    is_literal = node.op == CONSTANT and node.stored and not tensor.shape and is_number(tensor)
    return bool(is_literal and node.stored and abs(to_numpy(node.stored[0])) == 1)


def unconverted(tensor: Tensor) -> Tensor:
    """A tensor before it was cast or reshaped, or the first on the way there that has a name."""
    while traits(node := tensor.node) & SAME_NUMBERS and not variable_of(node):
        tensor = node.inputs[tensor.slot]
    return tensor


def downstream(body: PureBody, roots: Iterable[Tensor]) -> dict[Tensor, None]:
    """The roots, and all that is computed from them, in order."""
    found = dict.fromkeys(roots)
    for pure in body.nodes:
        if any(tensor in found for tensor in pure.inputs):
            found.update(dict.fromkeys(pure.outputs))
    return found


def trained(body: Body) -> Container[Tensor]:
    """The floats that depend on what is differentiated. With no gradient, that is all of them."""
    pure = PureBody.of(body)
    everything = [*pure.parameters, *pure.maker]
    roots = [tensor for tensor in everything if tensor.cotangent or _has_backward(tensor.node)]
    return set(filter(is_float, downstream(pure, roots) if roots else everything))


def _has_backward(node: Node) -> bool:
    inner = (part for body in node.bodies for part in walk(body))
    return any(part.phase == "backward" for part in (node, *inner))


def is_number(tensor: Tensor) -> bool:
    """Whether it holds real numbers or truth values, and not PRNG keys."""
    kind = None if tensor.is_ref else getattr(tensor.dtype, "kind", None)
    if kind == "u":
        return tensor.dtype.itemsize < 4  # Wider ones are raw keys and random bits.
    return kind in ("b", "i") or (kind not in (None, "c") and is_float(tensor))
