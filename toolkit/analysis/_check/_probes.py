"""Testing the values that all the rules ask about, in one pass over a run."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._compat import Value
from ..._progress import report
from ..._values import is_spread, on_accelerator, to_numpy
from ...errors import UnavailableError
from ...graph import Excerpt, Loop, Missing, Node, PureNode, Shards, Tap, Tensor, evaluate_node
from ...replay import Choice, Replay, available, renumber
from ._flow import Flow, scope

Key = TypeVar("Key")

_SMALL = 1 << 16  # An array of fewer bytes is quicker to read than a test of it is to compile.

# A function of NumPy or `jax.numpy`, whichever suits where the values are, and then the values.
ValueTest = Callable[..., Value]


class Sighting(NamedTuple):
    """One run of the body that holds a probe's tensors."""

    run: Replay
    choice: Choice

    def fetch(self, *tensors: Tensor) -> list[Value]:
        """Tensors of that body, or of any body inside it."""
        found = dict(stream(self.run, tensors, keep=True))
        return [available(tensor.name, found[tensor]) for tensor in tensors]

    def values(self, *tensors: Tensor) -> list[np.ndarray]:
        """The same, on the host."""
        return list(map(to_numpy, self.fetch(*tensors)))


@dataclasses.dataclass(eq=False)
class Probe:
    """Some tensors of one body, and a test of their values. `sightings` says where it held.

    In a loop it looks at the first two iterations and the last or, if `thorough`, at all of them.
    With no test, each run that it looks at is a sighting.
    """

    tensors: Sequence[Tensor]
    test: ValueTest | None = None
    thorough: bool = False
    sightings: list[Sighting] = dataclasses.field(default_factory=list)
    missing: str | None = None  # Why its values could not be had.


def observe(flow: Flow, replay: Replay, probes: Sequence[Probe]) -> None:
    """Fill in the sightings of each probe."""
    _ProbePass(flow, probes).visit(Sighting(replay, {}), None, thorough=True)


def stream(
    run: Replay, tensors: Iterable[Tensor], keep: bool = False
) -> Iterator[tuple[Tensor, Value]]:
    """Tensors with their values, or with `Missing`. In a body they are those of its first run."""
    wanted: set[Tensor] = set()
    inner = collections.defaultdict[Node, list[Tensor]](list)
    for tensor in tensors:
        if holder := _holder(run, tensor.node):
            inner[holder].append(tensor)
        else:
            wanted.add(tensor)
    groups = {node: node.inputs for node in inner} | {tensor: (tensor,) for tensor in wanted}
    own = run.stream((t for group in groups.values() for t in group), None if keep else ())
    for key, values in _completed(groups, own):
        if isinstance(key, Tensor):
            yield key, _plain(run, values[0])
            continue
        try:
            _keep(run, key.inputs, values)
            child = run.enter(key)
        except UnavailableError as error:
            yield from ((tensor, Missing(str(error))) for tensor in inner[key])
        else:
            yield from stream(child, inner[key], keep)


def _holder(run: Replay, node: Node) -> Node | None:
    """The node of this run's own body that has `node` inside it."""
    return next((outer for outer in node.enclosing() if outer in run.pure.of_node), None)


def _plain(run: Replay, value: Value) -> Value:
    if isinstance(value, Excerpt):
        return Missing("the saved run holds only a part of it.")
    return value if isinstance(value, Missing) else run.context.pick(value)


def _keep(run: Replay, tensors: Sequence[Tensor], values: Sequence[Value]) -> None:
    for tensor, value in zip(tensors, values):
        run.keep(tensor, value)


def _completed(
    groups: Mapping[Key, Sequence[Tensor]], values: Iterable[tuple[Tensor, Value]]
) -> Iterator[tuple[Key, list[Value]]]:
    """Each group as soon as all its values have come. A value is let go after its last group."""
    waiting = collections.defaultdict[Tensor, list[Key]](list)
    for key, tensors in groups.items():
        for tensor in dict.fromkeys(tensors):
            waiting[tensor].append(key)
    yield from ((key, []) for key, tensors in groups.items() if not tensors)
    have = collections.defaultdict[Key, dict[Tensor, Value]](dict)
    sizes = {key: len(set(tensors)) for key, tensors in groups.items()}
    for tensor, value in values:
        for key in waiting.pop(tensor, ()):
            have[key][tensor] = value
            if len(have[key]) == sizes[key]:
                found = have.pop(key)
                yield key, [found[t] for t in groups[key]]


def holds(test: ValueTest, values: Sequence[Value]) -> bool:
    """Whether any element passes a test. A large array is tested on its accelerator."""
    xp: ModuleType = np
    if any(is_spread(x) or (on_accelerator(x) and x.nbytes > _SMALL) for x in values):
        xp = jnp
    else:
        values = list(map(to_numpy, values))
    return bool(xp.any(test(xp, *values)))


class _ProbePass:
    def __init__(self, flow: Flow, probes: Sequence[Probe]) -> None:
        self._flow, self._total, self._done = flow, len(probes), set[Probe]()
        self._own = collections.defaultdict[Node | None, list[Probe]](list)  # By their scope.
        self._within = collections.defaultdict[Node, list[Probe]](list)  # At any depth.
        self._children = collections.defaultdict[Node | None, dict[Node, None]](dict)
        self._programs: dict[Node, object] = {}  # The key of each loop's compiled search.
        for probe in probes:
            outer = scope(probe.tensors[0].node)
            self._own[outer].append(probe)
            while outer:
                self._within[outer].append(probe)
                self._children[scope(outer)][outer] = None
                outer = scope(outer)

    def visit(self, at: Sighting, holder: Node | None, thorough: bool) -> None:
        """Apply the probes of one run of a body, and go into its loops and branches."""
        run, members = at.run, set(at.run.body.nodes)

        def is_here(node: Node) -> bool:  # And not in another branch, or in the loop's test.
            return node in members or not members.isdisjoint(node.enclosing())

        groups: dict[Probe | Node, Sequence[Tensor]] = {
            **{p: p.tensors for p in self._own[holder] if is_here(p.tensors[0].node)},
            **{node: node.inputs for node in self._children[holder] if is_here(node)},
        }
        for key, values in _completed(groups, stream(run, [t for g in groups.values() for t in g])):
            if not run.context.shard and isinstance(key, Node) and key in members:
                _keep(run, key.inputs, values)
            if isinstance(key, Probe):
                self._apply(key, at, values)
                continue
            try:
                self._descend(at, key, thorough)
            except UnavailableError as error:
                for probe in self._within[key]:
                    probe.missing = str(error)

    def _apply(self, probe: Probe, at: Sighting, values: Sequence[Value]) -> None:
        self._done.add(probe)
        report("Checking", len(self._done), self._total)
        if missing := next((x for x in values if isinstance(x, Missing)), None):
            probe.missing = missing.reason
        elif probe.test is None or holds(probe.test, values):
            probe.sightings.append(at)
            if not at.run.context.shard:
                _keep(at.run, probe.tensors, values)

    def _descend(self, at: Sighting, node: Node, thorough: bool) -> None:
        run = at.run
        while call := _holder(run, node):
            run = run.enter(call)
        if not isinstance(node.inner, Loop | Shards):
            self.visit(Sighting(run.enter(node), at.choice), node, thorough)
            return
        count = run.iterations(node)
        numbers = dict.fromkeys(range(count), thorough)
        if isinstance(node.inner, Loop) and count > 3:
            numbers = dict.fromkeys([0, 1, count - 1], False)
            if thorough and (probes := [p for p in self._within[node] if p.thorough]):
                numbers |= dict.fromkeys(self._first_sightings(run, node, probes, count), True)
        for number in sorted(numbers):
            choice = {**at.choice, node: renumber(node, number)}
            self.visit(Sighting(run.enter(node, number), choice), node, numbers[number])

    def _first_sightings(
        self, run: Replay, node: Node, probes: Sequence[Probe], count: int
    ) -> Iterator[int]:
        """The first iteration in which each test holds, from one compiled run of the loop."""
        pure = run.pure.of_node[node]
        args = run.fetch(pure.inputs)
        key = self._programs.setdefault(node, object())
        program = functools.partial(_flags_until, self._flow, pure, probes)

        @functools.cache
        def flags(last: int) -> np.ndarray:
            found = run.context.launch(key, program, args, last, node=node)
            return to_numpy(run.context.pick(found))

        for i in np.flatnonzero(flags(count)):
            yield bisect.bisect_left(range(count), True, key=lambda last: bool(flags(last)[i]))


class Watching(Tap):
    """A tap that acts on groups of tensors, each as soon as its last tensor is computed."""

    def __init__(self, flow: Flow, groups: Sequence[Sequence[Tensor]]) -> None:
        super().__init__(tensor for group in groups for tensor in group)
        self._groups, self._values = groups, dict[Tensor, Value]()
        self.ends = collections.defaultdict[Tensor, list[int]](list)
        for i, group in enumerate(groups):
            self.ends[max(group, key=lambda t: (flow.position[t.node], t.slot))].append(i)

    def completed(self, tensor: Tensor, value: Value) -> Iterator[tuple[int, list[Value]]]:
        """Note a value, and give each group that it completes, by number, with its values."""
        self._values[tensor] = value
        for i in self.ends.get(tensor, ()):
            if all(t in self._values for t in self._groups[i]):
                yield i, [jnp.asarray(self._values[t]) for t in self._groups[i]]


class _FlagProbes(Watching):
    folds = True

    def __init__(self, flow: Flow, probes: Sequence[Probe], last: Value) -> None:
        super().__init__(flow, [probe.tensors for probe in probes])
        self._probes, self._last = probes, last

    def __call__(
        self, tensor: Tensor, value: Value, iteration: tuple[Value, ...]
    ) -> tuple[Value, Value]:
        flag = jnp.zeros(1, bool)
        for i, values in self.completed(tensor, value):
            test = self._probes[i].test
            assert test
            flag |= jnp.any(test(jnp, *values)) & (iteration[0] <= self._last)
        return value, flag


def _flags_until(
    flow: Flow, pure: PureNode, probes: Sequence[Probe], args: Sequence[Value], last: Value
) -> jax.Array:
    tap = _FlagProbes(flow, probes, last)
    flags = evaluate_node(pure, args, tap)[1]
    return jnp.concatenate([flags.get(tensor, np.zeros(1, bool)) for tensor in tap.ends])
