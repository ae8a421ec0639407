"""The one evaluator: a body as JAX code, with a `Tap` to read or replace its tensors.

With effects, a body does what the function that it came from does. Refs are real, callbacks run,
and a call is bound whole, so that its custom derivative survives.

Without them, a ref is a plain value and every body is opened. None stands for a value that cannot
be had, such as a callback's result. What reads it is left out of the program and gives None too,
so nothing ever runs on a made-up value. `missing_outputs` says why.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._compat import PyTree, Value, jaxprs
from ..._compat.meshes import Manual
from .._excerpt import excerpt_in, refuse_other_indices
from .._ir import CONSTANT, IDENTITY, Body, Branch, Loop, Missing, Node, Shards, Tensor
from ._missing import missing_outputs, missing_predicate
from ._pure import PureBody, PureNode, is_error_if

Outputs = dict[Tensor, Value]  # What a tap gave for each of its tensors.

_UNSET = np.zeros(1, bool)


class Tap:
    """A hook into `evaluate`. This one reads its `tensors`, and subclasses do more.

    For each tensor it gives the value that later nodes read, and an output. Outputs come back
    stacked, as `scan` stacks them, with a leading axis for each loop and `shard_map` around the
    tensor. Those in a branch or a `while_loop` are dropped, as their number is not fixed.

    If it `folds`, an output instead becomes a flag of shape (1,), and comes back set if it was set
    in any iteration, branch or shard.
    """

    folds = False
    keeps_rules = False  # Whether a custom derivative survives when the tap opens its call.

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.tensors = dict.fromkeys(tensors)
        self.inside: dict[Node, list[Tensor]] = {}  # Its tensors in each node, at any depth.
        for tensor in self.tensors:
            for outer in tensor.node.enclosing():
                self.inside.setdefault(outer, []).append(tensor)

    def __call__(
        self, tensor: Tensor, value: Value, iteration: tuple[Value, ...]
    ) -> tuple[Value, Value | None]:
        """`iteration` has a number for each loop around the tensor, in the order of running."""
        return value, value

    def flags(self, outputs: Outputs) -> Iterable[tuple[Sequence[Tensor], Value]]:
        """The flags for the outputs of a body's run, as groups of tensors with a vector each."""
        return [(list(outputs), jnp.concatenate(list(outputs.values())))] if outputs else []

    def opens(self, node: Node) -> bool:
        """Whether it must see the inside of a call or a `shard_map`."""
        return node in self.inside

    def length(self, node: Node, loop: Loop) -> int | None:
        """How many iterations a loop has. A `while_loop` that is given one runs as a `scan`."""
        return loop.length

    def override(self, node: Node, args: Sequence[Value]) -> Sequence[Value] | None:
        """Outputs that take the place of running a node, or None to run it."""
        return None


_NO_TAP = Tap()


def evaluate(
    body: Body | PureBody, args: Sequence[Value], *, tap: Tap | None = None, effects: bool = True
) -> tuple[list[Value], Outputs]:
    """The results of a body, and the outputs of the tap. Anything with a loop is best traced."""
    pure, tap = PureBody.of(body) if isinstance(body, Body) else body, tap or _NO_TAP
    # A flag starts out the same on all shards and then varies, which `check_vma` would refuse.
    evaluator, outputs = _Evaluator(tap, effects, check_vma=not tap.folds), Outputs()
    return evaluator.body(pure, args, outputs)[: len(pure.results)], _separate(outputs)


def evaluate_node(
    pure: PureNode, args: Sequence[Value], tap: Tap | None = None
) -> tuple[Sequence[Value], Outputs]:
    """`evaluate` for one node, without effects. The tap sees only the tensors inside it.

    The node may come from the body of a `shard_map`, and be run in another without `check_vma`.
    """
    evaluator, outputs = _Evaluator(tap) if tap else _PLAIN, Outputs()
    return evaluator.node(pure, args, outputs), _separate(outputs)


def advance(
    pure: PureNode,
    args: Sequence[Value],
    start: Value,
    stop: Value,
    *,
    test: bool = True,
    fold: Callable[[PyTree, Value, list[Value], list[Value]], PyTree] = lambda *_: None,
    initial: PyTree = None,
) -> tuple[Value, list[Value], PyTree]:
    """Run a loop without effects from iteration `start`, whose state is in `args`, up to `stop`.

    It gives the iteration that was reached, the state there, and what has become of `initial`
    through `fold(so_far, iteration, state_before, state_after)`. With `test`, a `while_loop` may
    end sooner.
    """
    loop, args = pure.loop, _without_missing_state(pure, args)

    def goes_on(now: tuple[Value, list[Value], PyTree]) -> Value:
        if not (test and loop.test):
            return now[0] < stop
        return (now[0] < stop) & _PLAIN.test(pure, pure.with_state(args, now[1]), {}).any()

    def iterate(now: tuple[Value, list[Value], PyTree]) -> tuple[Value, list[Value], PyTree]:
        number, state, folded = now
        rows = rows_at(loop, loop.split(args)[3], number)
        after, _ = _PLAIN.iterate(pure, pure.with_state(args, state), rows, {})
        return number + 1, after, fold(folded, number, state, after)

    with _settings_of(pure.node):
        return lax.while_loop(goes_on, iterate, (start, [args[i] for i in pure.state], initial))


def rows_at(loop: Loop, scanned: Sequence[Value], iteration: Value) -> list[Value]:
    """The row of each scanned array that one iteration reads."""
    row = loop.length - 1 - iteration if loop.reverse else iteration
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, row, keepdims=False), list(scanned))


def apply_node(node: Node, args: Sequence[Value]) -> Sequence[Value]:
    """The outputs of a single operation, or of a call that is bound whole, with its effects."""
    if node.op == CONSTANT:
        if excerpt := excerpt_in(node):
            if not excerpt.constant_indices:
                raise refuse_other_indices(node)
            return [excerpt.padded()]
        return node.stored or ()
    if node.op == IDENTITY:
        return args
    with _settings_of(node):
        return jaxprs.bind(node.primitive, args, node.params)


class _Flag(NamedTuple):
    """A tensor's flag, in the vector of the node around it. XLA is slow to compile many slices."""

    vector: Value
    position: int


def _separate(outputs: Outputs) -> Outputs:
    vectors = {id(x.vector): x.vector for x in outputs.values() if isinstance(x, _Flag)}
    parts = {key: jnp.split(vector, len(vector)) for key, vector in vectors.items()}
    return {
        t: parts[id(x.vector)][x.position] if isinstance(x, _Flag) else x
        for t, x in outputs.items()
    }


class _LoopState(NamedTuple):
    values: list[Value]  # As `PureNode.state` lists them.
    iteration: Value | None  # It is counted only for a tap.
    flags: Value | None


@dataclasses.dataclass(frozen=True)
class _Evaluator:
    tap: Tap = _NO_TAP
    effects: bool = False
    check_vma: bool = False  # Whether types still say which values vary between shards.
    iteration: tuple[Value, ...] = ()

    def body(self, body: PureBody, args: Sequence[Value], outputs: Outputs) -> list[Value]:
        values: dict[Tensor, Value] = {}

        def define(tensors: Iterable[Tensor], given: Iterable[Value]) -> None:
            for tensor, value in zip(tensors, given):
                if tensor in self.tap.tensors and value is not None:
                    value, outputs[tensor] = self.tap(tensor, value, self.iteration)
                values[tensor] = value

        define(body.parameters, args)
        for pure in body.nodes:
            operands = [values[tensor] for tensor in pure.inputs]
            define(pure.outputs, self.node(pure, operands, outputs))
            if self.effects and pure.writes:  # A real ref was written in place.
                define(pure.outputs[len(pure.node.outputs) :], (operands[i] for i in pure.writes))
        return [values[tensor] for tensor in (body.results if self.effects else body.outputs)]

    def node(self, pure: PureNode, args: Sequence[Value], outputs: Outputs) -> Sequence[Value]:
        node, inner = pure.node, pure.node.inner
        if (results := self.tap.override(node, args)) is not None:
            return results
        if not inner:
            return apply_node(node, args) if self.effects else self._operation(pure, args)
        opened = self.tap.opens(node)
        if self.effects and node.primitive and not (opened or isinstance(inner, Loop | Branch)):
            return apply_node(node, args)
        if self.effects and self.tap.keeps_rules and node.has_custom_rule:
            dataclasses.replace(self, effects=False).node(pure, args, outputs)  # For the tap alone.
            return apply_node(node, args)
        missing = [None] * len(pure.outputs) if self.effects else missing_outputs(pure, args)
        if not self.effects and all(missing) and (not opened or missing_predicate(pure, args)):
            return [None] * len(missing)
        with _settings_of(node):
            if isinstance(inner, Loop):
                return self._loop(pure, args, outputs)
            if isinstance(inner, Branch):
                return self._branch(pure, args, missing, outputs)
            if isinstance(inner, Shards):
                return self._shard_map(pure, args, outputs)
            return self.body(pure.bodies[0], args, outputs)

    def _operation(self, pure: PureNode, args: Sequence[Value]) -> Sequence[Value]:
        """A node that has no body, without its effect."""
        node = pure.node
        if (stored := pure.stored) is not None:
            return [None if isinstance(x, Missing) else x for x in stored]
        if node.is_callback or any(x is None for x in args):
            return [None] * len(pure.outputs)
        if node.op == "pvary" and not self.check_vma:
            return args
        if node.op == "psum_invariant" and not self.check_vma:
            return [lax.psum(x, node.params["axes"]) for x in args]
        if not node.effectful:
            return apply_node(node, args)
        if node.op == "freeze" or any(tensor.is_ref for tensor in node.outputs):
            empty = (jnp.zeros(t.shape, t.dtype) for t in node.outputs)  # A ref with no value yet.
            return [*args, *args][: len(pure.outputs)] or list(empty)
        copies = [jax.new_ref(jnp.array(x)) if t.is_ref else x for t, x in zip(node.inputs, args)]
        return [*apply_node(node, copies), *(copies[i][...] for i in pure.writes)]

    def _branch(
        self,
        pure: PureNode,
        args: Sequence[Value],
        missing: Sequence[Missing | None],
        outputs: Outputs,
    ) -> Sequence[Value]:
        def run(body: PureBody, *operands: Value) -> tuple[list[Value], Value | None]:
            results = self.body(body, operands, own := Outputs())
            return [None if why else x for why, x in zip(missing, results)], self._flags(pure, own)

        branches = [functools.partial(run, body) for body in pure.bodies]
        if is_error_if(pure.node) and not self.effects:
            results, flags = branches[0](*args[1:])
        elif platforms := pure.node.params.get("branches_platforms"):
            # These stay apart, since one platform may be unable to compile another's branch.
            named = {p: fn for names, fn in zip(platforms, branches) for p in names or ["default"]}
            results, flags = lax.platform_dependent(*args[1:], **named)
        else:
            results, flags = lax.switch(args[0], branches, *args[1:])
        self._unpack(pure, outputs, flags)
        return results

    def _shard_map(
        self, pure: PureNode, args: Sequence[Value], outputs: Outputs
    ) -> Sequence[Value]:
        params, manual = pure.node.params, Manual.of(pure.node.params)
        check_vma = self.check_vma and params.get("check_vma", False)  # As its nodes were typed.
        inner = dataclasses.replace(self, check_vma=check_vma)

        def local(*args: Value) -> tuple[list[Value], Value | None, list[Value]]:
            results = inner.body(pure.bodies[0], args, own := Outputs())
            if (flags := self._flags(pure, own)) is not None:
                flags = lax.psum(flags.astype(np.int32), manual.axes) > 0
            rows = jax.tree.map(lambda x: jnp.asarray(x)[None], self._rows(pure, own))
            return results, flags, rows

        refs = [] if self.effects else [params["in_specs"][i] for i in pure.writes]
        out_specs = [*params["out_specs"], *refs], jax.P(), jax.P(manual.axes)
        mapped = manual.map(local, tuple(params["in_specs"]), out_specs, check_vma)
        results, flags, stacked = mapped(*args)
        self._unpack(pure, outputs, flags, stacked)
        return results

    def _loop(self, pure: PureNode, args: Sequence[Value], outputs: Outputs) -> Sequence[Value]:
        loop, ends = pure.loop, self._state_of(pure)
        args = args if self.effects else _without_missing_state(pure, args)

        def iterate(now: _LoopState, rows: Sequence[Value] = ()) -> tuple[_LoopState, PyTree]:
            inner, own = self._at(now.iteration), Outputs()
            values, results = inner.iterate(pure, pure.with_state(args, now.values), rows, own)
            iteration = None if now.iteration is None else now.iteration + 1
            after = _LoopState(values, iteration, flagged(now, own))
            return after, (results, self._rows(pure, own))

        def step(carry: list[Value], row: list[Value]) -> tuple[list[Value], PyTree]:
            """Tracing a graph names the parameters of its loops after these, as in `carry/0`."""
            after, stacked = iterate(_LoopState(carry[:-2], *carry[-2:]), row)
            return [*after.values, *after[1:]], stacked

        def test(now: _LoopState) -> tuple[Value, _LoopState]:
            inner, own = self._at(now.iteration), Outputs()
            goes_on = inner.test(pure, pure.with_state(args, now.values), own)
            return goes_on.any() if goes_on.ndim else goes_on, now._replace(flags=flagged(now, own))

        def flagged(now: _LoopState, own: Outputs) -> Value | None:
            return jax.tree.map(operator.or_, now.flags, self._flags(pure, own))

        first = np.int32(0) if pure.node in self.tap.inside else None
        now = _LoopState([args[i] for i in ends], first, self._flags(pure, {}))
        results: list[Value] = [None] * (len(pure.node.outputs if self.effects else pure.outputs))
        stacked: list[Value] = []
        if (length := self.tap.length(pure.node, loop)) is not None:
            scanned = loop.split(args)[3]
            start = [*now.values, *now[1:]]
            end, (results, stacked) = lax.scan(step, start, scanned, length, loop.reverse)
            now = _LoopState(end[:-2], *end[-2:])
        elif now.flags is None:
            now = lax.while_loop(lambda now: test(now)[0], lambda now: iterate(now)[0], now)
        else:  # A condition can give nothing but its answer, so the test moves into the body.
            _, now = lax.while_loop(lambda x: x[0], lambda x: test(iterate(x[1])[0]), test(now))
        self._unpack(pure, outputs, now.flags, stacked)
        final = dict(zip(ends.values(), now.values))
        return [final.get(j, x) for j, x in enumerate(results)]

    def test(self, pure: PureNode, args: Sequence[Value], outputs: Outputs) -> jax.Array:
        """Whether a `while_loop` goes on. Under `vmap` there is an answer for each example."""
        test_consts, _, carry, _ = pure.loop.split(args)
        return jnp.asarray(self.body(pure.bodies[0], [*test_consts, *carry], outputs)[0])

    def iterate(
        self, pure: PureNode, args: Sequence[Value], rows: Sequence[Value], outputs: Outputs
    ) -> tuple[list[Value], list[Value]]:
        """A loop's state after one iteration, and its body's results, with None for the state's."""
        loop, ends = pure.loop, self._state_of(pure)
        _, consts, carry, _ = loop.split(args)
        results = self.body(pure.bodies[-1], [*consts, *carry, *rows], outputs)
        if loop.test and loop.test.results[0].shape:  # An example that is done keeps its carry.
            goes_on = self.test(pure, args, {})
            for j, (new, old) in enumerate(zip(results, carry)):
                if old is not None:
                    mask = lax.broadcast_in_dim(goes_on, jnp.shape(new), range(goes_on.ndim))
                    results[j] = lax.select(mask, new, old)
        state = [None if args[i] is None else results[j] for i, j in ends.items()]
        for j in ends.values():
            results[j] = None
        return state, results

    def _state_of(self, pure: PureNode) -> dict[int, int]:
        """A loop closes over a real ref, and so need not carry it."""
        return {i: j for i, j in pure.state.items() if j < pure.loop.carries or not self.effects}

    def _at(self, iteration: Value | None) -> _Evaluator:
        return dataclasses.replace(self, iteration=(*self.iteration, iteration))

    def _flags(self, pure: PureNode, own: Outputs) -> jax.Array | None:
        """The flags of the tensors in a node, as one vector, so that a loop carries one array."""
        if not self.tap.folds or not (tensors := self.tap.inside.get(pure.node)):
            return None
        places = {tensor: x for tensor, x in own.items() if isinstance(x, _Flag)}
        given = {tensor: x for tensor, x in own.items() if tensor not in places}
        for group, vector in self.tap.flags(given):
            places.update((tensor, _Flag(vector, i)) for i, tensor in enumerate(group))
        if not places:
            return jnp.zeros(len(tensors), bool)
        flags = [places.get(tensor, _Flag(_UNSET, 0)) for tensor in tensors]
        vectors = {id(flag.vector): flag.vector for flag in flags}
        starts = dict(zip(vectors, itertools.accumulate(map(len, vectors.values()), initial=0)))
        order = np.array([starts[id(flag.vector)] + flag.position for flag in flags], np.int32)
        joined = jnp.concatenate(list(vectors.values()))
        return joined if np.array_equal(order, range(len(joined))) else joined[order]

    def _rows(self, pure: PureNode, own: Outputs) -> list[Value]:
        """The outputs to stack, for the tensors in a node."""
        return [] if self.tap.folds else [own.get(t) for t in self.tap.inside.get(pure.node, ())]

    def _unpack(
        self, pure: PureNode, outputs: Outputs, flags: Value | None, stacked: Sequence[Value] = ()
    ) -> None:
        found = stacked if flags is None else [_Flag(flags, i) for i in range(len(flags))]
        outputs.update(zip(self.tap.inside.get(pure.node, ()), found))


_PLAIN = _Evaluator()


def _without_missing_state(pure: PureNode, args: Sequence[Value]) -> list[Value]:
    """A loop's inputs, with None from the start for the state that some iteration loses."""
    missing = missing_outputs(pure, args)
    return pure.with_state(args, [None if missing[j] else args[i] for i, j in pure.state.items()])


def _settings_of(node: Node) -> contextlib.AbstractContextManager[object]:
    return node.context.manager if node.context else contextlib.nullcontext()
