"""Testing many tensors with one filter, in one pass over the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from .._compat import Value
from .._progress import report
from .._values import any_bad, has_inf_or_nan, is_inexact
from ..errors import ExecutionError, UnavailableError
from ..graph import Loop, Missing, Node, Tap, Tensor, evaluate_node, is_complete, walk
from ._checkpoints import failing_as
from ._finite import non_finite
from ._position import repeats
from ._replay import Replay

Filter = Callable[[Tensor, Value], object]

# Past this, compiling the tests into a loop is quicker than running its iterations one by one.
_MANY_ITERATIONS = 100
_STACKED_BYTES = 1024  # Copying a value of this size costs no more than starting a kernel.


@dataclasses.dataclass
class Findings:
    """The tensors that passed in at least one of their runs, and those that could not be tested."""

    passed: set[Tensor] = dataclasses.field(default_factory=set)
    untested: dict[Tensor, str] = dataclasses.field(default_factory=dict)


def passing(replay: Replay, tensors: Collection[Tensor], predicate: Filter) -> Findings:
    """Test tensors at any depth. The verdicts of `has_inf_or_nan` are remembered."""
    with replay.replaying():
        if predicate is has_inf_or_nan:
            return _non_finite_among(replay, tensors)
        return _FilterPass(tensors, predicate).run(replay)


def _non_finite_among(replay: Replay, tensors: Collection[Tensor]) -> Findings:
    verdicts, predicate = replay.verdicts, has_inf_or_nan
    new = [tensor for tensor in tensors if tensor not in verdicts and is_inexact(tensor.dtype)]
    found = _FilterPass(new, predicate).run(replay)
    verdicts.update((t, t in found.passed) for t in new if t not in found.untested)
    for tensor in new:
        recorded = replay.as_recorded(tensor)
        if recorded is not None and (bad := predicate(tensor, recorded)) != verdicts.get(tensor):
            if tensor in verdicts:
                replay.departures[tensor] = "only one of the two holds NaN or inf"
            verdicts[tensor] = bad or verdicts.get(tensor, False)
    found.passed.update(filter(verdicts.get, tensors))
    return found


class _FilterPass:
    def __init__(self, tensors: Collection[Tensor], predicate: Filter) -> None:
        self._predicate, self._found = predicate, Findings()
        self._wanted = set(tensors)
        self._within: dict[Node, list[Tensor]] = {}
        for tensor in tensors:
            for node in tensor.node.enclosing():
                self._within.setdefault(node, []).append(tensor)

    def run(self, replay: Replay, times: int = 1) -> Findings:
        """Test one run of a body, which is one of about so many `times`."""
        found, nodes = self._found, replay.body.nodes
        own = [
            t for node in nodes for t in node.outputs if t in self._wanted and t not in found.passed
        ]
        holders = [node for node in nodes if node in self._within]
        values = replay.stream(own, keeping={t for node in holders for t in node.inputs})
        if self._predicate is has_inf_or_nan:
            found.passed.update(non_finite(self._present(replay, values), replay.memory.room))
        else:
            found.passed.update(t for t, x in self._present(replay, values) if self._test(t, x))
        for node in holders:
            try:
                self._enter(replay, node, times)
            except UnavailableError as error:
                found.untested.update(dict.fromkeys(self._within[node], str(error)))
        return found

    def _present(
        self, replay: Replay, values: Iterable[tuple[Tensor, Value]]
    ) -> Iterator[tuple[Tensor, Value]]:
        as_is = self._predicate is has_inf_or_nan and not replay.context.shard
        for tensor, value in values:
            try:
                ready = as_is and not isinstance(value, Missing)
                yield tensor, value if ready else replay.present(tensor, value)
            except UnavailableError as error:
                self._found.untested[tensor] = str(error)

    def _test(self, tensor: Tensor, value: Value) -> bool:
        try:
            return bool(self._predicate(tensor, value))
        except Exception as error:
            raise ExecutionError(
                f"The filter raised {type(error).__name__} on {tensor.name} ({tensor.type}): "
                f"{error}. It must give one truth value for any (tensor, value)."
            ) from error

    def _enter(self, replay: Replay, node: Node, times: int) -> None:
        count = replay.iterations(node) if repeats(node) else 1
        many = isinstance(node.inner, Loop) and count * times * _inner_runs(node) > _MANY_ITERATIONS
        if many and self._predicate is has_inf_or_nan and self._compiled(replay, node):
            return
        for index in range(count + 1):
            report(f"Testing {node.name}", index, count)
            if isinstance(node.inner, Loop) and node.inner.test:
                self.run(replay.enter(node, index, test=True), count * times)
            if index == count or self._found.passed.issuperset(self._within[node]):
                return
            self.run(replay.enter(node, index), count * times)

    def _compiled(self, replay: Replay, node: Node) -> bool:
        """Test a whole loop in one program, unless some value in it cannot be had."""
        pure = replay.pure.of_node[node]
        tap, args = _FlagNonFinite(_floats_in(node)), replay.fetch(pure.inputs)
        if any(isinstance(x, Missing) for x in args) or not is_complete(pure):
            return False
        if not tap.tensors.keys() >= set(self._within[node]):
            return False

        def flagged(args: list[Value]) -> Value:
            _, flags = evaluate_node(pure, args, tap)
            return jnp.concatenate([flags[tensor] for tensor in tap.tensors])

        with failing_as(node):
            flags = replay.context.launch(("health", pure.structure_key), flagged, args, node=node)
            flags = replay.context.pick(flags)
        bad = {tensor for tensor, flag in zip(tap.tensors, np.asarray(flags)) if flag}
        self._found.passed |= bad & self._wanted
        return True


class _FlagNonFinite(Tap):
    """Flags each tensor that holds NaN or inf in any of its runs."""

    folds = True

    def flags(self, outputs: dict[Tensor, Value]) -> Iterator[tuple[list[Tensor], Value]]:
        """Small values of one type are tested together, since each test is a kernel to compile."""
        groups: dict[object, list[Tensor]] = {}
        for tensor, value in outputs.items():
            is_small = tensor.nbytes <= _STACKED_BYTES
            groups.setdefault(jax.typeof(value) if is_small else tensor, []).append(tensor)
        for tensors in groups.values():
            yield tensors, jax.vmap(any_bad)(jnp.stack([outputs[tensor] for tensor in tensors]))


def _inner_runs(node: Node) -> int:
    """How often the busiest code in a node runs in one run of its body. A `while_loop` is long."""
    inside = (inner for body in node.bodies for inner in body.nodes if not inner.is_library_call)
    return max((_length(inner) * _inner_runs(inner) for inner in inside), default=1)


def _length(node: Node) -> int:
    if not isinstance(node.inner, Loop):
        return 1
    return node.inner.length if isinstance(node.inner.length, int) else _MANY_ITERATIONS


def _floats_in(node: Node) -> list[Tensor]:
    """The tensors inside a node that can be NaN or inf, apart from those in libraries' calls.

    All are tested, wanted or not, so that one program serves every search.
    """
    nodes = (inner for body in node.bodies for inner in walk(body, libraries=False))
    return [tensor for inner in nodes for tensor in inner.outputs if is_inexact(tensor.dtype)]
