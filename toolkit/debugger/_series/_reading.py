"""Reading some tensors in many steps, in one pass.

A number that the run logged is just looked up. For the rest, the steps are replayed in order, and
one compiled program gives all the tensors of a step, already reduced. The steps at checkpoints go
first, since they need no replay, and make a coarse curve.

That program computes part of each step a second time. So over a long stretch it gives the next
state too, and takes the replay's place. Its rounding may differ from the run's, so its values are
kept only once the next checkpoint has shown that it arrives at the same bits.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ... import runtime
from ..._cache import Cache
from ..._compat import Value
from ..._progress import report
from ..._values import to_numpy
from ...analysis import counterparts, gradients, loss_for
from ...errors import UnavailableError
from ...graph import Graph, Missing, Tensor
from ...replay import Fetcher, Replay, value_at, was_run
from ._finding import Sought
from ._reductions import Reduction

_COARSE = 40  # Points.
_LONG = 200  # Steps in a row, for which it pays to compile the whole step and not just a part.
_MOST_PLANS = 64

Values = dict[str, dict[int, np.ndarray]]  # By name, and then by step.


class _Fetching:
    """How to read the parts that have one graph."""

    def __init__(self, graph: Graph, wanted: Sequence[Sought], reduce: Reduction) -> None:
        self.graph, self._reduce = graph, reduce
        self.tensors: dict[str, Tensor] = {}
        self.unlinked: dict[str, Tensor] = {}  # The run computed no gradient for these.
        for source in dict.fromkeys(x.graph for x in wanted):
            own = [x for x in wanted if x.graph is source]
            same = counterparts(source, [x.tensor for x in own], graph)
            for name, _, _, source_tensor, is_gradient in own:
                tensor = same.get(source_tensor)
                if tensor and not is_gradient:
                    self.tensors[name] = tensor
                elif tensor and tensor.cotangent and tensor is not tensor.loss:
                    self.tensors[name] = tensor.cotangent
                elif tensor:
                    self.unlinked[name] = tensor
        self._fetchers: dict[Hashable, Fetcher] = {}

    def fetcher(
        self, tensors: Sequence[Tensor], results: Callable[[], list[Tensor]] | None
    ) -> Fetcher:
        if (key := (*tensors, bool(results))) not in self._fetchers:
            unique, also = dict.fromkeys(tensors), results() if results else ()
            self._fetchers[key] = Fetcher(self.graph.body, unique, self._reduce, also)
        return self._fetchers[key]


class Reading:
    """`values` fills up as `run` goes."""

    def __init__(
        self,
        timeline: runtime.RunSteps,
        reader: runtime.StepReader,
        wanted: Sequence[Sought],
        reduce: Reduction,
    ) -> None:
        self._timeline, self._wanted, self._reduce = timeline, wanted, reduce
        self._reader = reader.fork()
        self._plans = Cache[Hashable, _Fetching](_MOST_PLANS)
        self._lines = {x.part.line for x in wanted}
        self._carries = False  # Whether the program gives the next state too.
        self._waiting = collections.deque[tuple[int, dict[str, list[Value]]]]()
        self._turning: set[str] = set()  # Those whose line runs several times in a step.
        self._reduced = functools.cache(reduce.over_loops)
        self.values: Values = {x.name: {} for x in wanted}
        self.done: set[int] = set()
        self.doubt: str | None = None

    def run(self, steps: Sequence[int], progressed: Callable[[], None]) -> None:
        """Read these steps, which rise. It calls `progressed` after each."""
        checkpoints = sorted(set(self._timeline.checkpointed()).intersection(steps))
        span = self._long_stretch(steps, checkpoints)
        self._carries = bool(span)

        def read(step: int, carry: bool = False) -> bool:
            report("Reading steps", len(self.done), len(steps))
            is_right = self._read(step, carry)
            self._collect(keep=1)
            progressed()
            return is_right

        for step in checkpoints[:: -(-len(checkpoints) // _COARSE) or 1]:
            read(step)
        for step in steps:
            if span and step == span.start:
                self._carry_through(span, set(checkpoints), read)
            if step not in self.done:
                read(step)
        self._collect(keep=0)

    def _long_stretch(self, steps: Sequence[int], checkpoints: Sequence[int]) -> range:
        """The steps from the first checkpoint to the last, if the program is to carry the state."""
        span = range(checkpoints[0], checkpoints[-1]) if checkpoints else range(0)
        is_long = len(span) >= max(_LONG, 0.75 * len(steps)) and set(steps).issuperset(span)
        computes = any(
            x.is_gradient or x.tensor.node.inputs or x.tensor.node.parent for x in self._wanted
        )
        is_simple = (
            is_long and self._lines == {""} and all(map(self._timeline.has_own_segments, span))
        )
        return span if is_simple and computes else range(0)

    def _carry_through(
        self, span: range, checkpoints: set[int], read: Callable[[int, bool], bool]
    ) -> None:
        proved = span.start
        for step in span:
            proved = step if step in checkpoints else proved
            if not read(step, True):
                self._collect(keep=0)
                self._carries = False
                self.done.difference_update(range(proved, step + 1))
                return

    def _read(self, step: int, carry: bool) -> bool:
        """Start computing a step's values. False if it carried the state, and got that wrong."""
        found, is_right = collections.defaultdict[str, list[Value]](list), True
        for part in self._reader.parts(step):
            if part.line in self._lines:
                values, results = self._read_part(part)
                if carry and results:
                    is_right = self._reader.adopt(part, results)
                for name, value in values.items():
                    found[name].append(value)
        self.doubt = self.doubt or self._reader.doubt
        self._waiting.append((step, found))
        self.done.add(step)
        return is_right

    def _read_part(self, part: runtime.StepPart) -> tuple[dict[str, Value], dict[Tensor, Value]]:
        """The values by name and, if the program carries the state, the part's results."""
        reader, key = self._reader, (part.line, part.structure)
        if (plan := self._plans.get(key)) is None:
            wanted = [x for x in self._wanted if x.part.line == part.line]
            plan = self._plans.put(key, _Fetching(reader.graph(part), wanted, self._reduce))
        values: dict[Tensor, Value] = {}
        for tensor in plan.tensors.values():
            if (number := reader.logged(part, tensor)) is not None:
                value = np.full(tensor.shape, number).astype(tensor.dtype)
                values[tensor] = self._reduced(tensor)(value) if self._reduce.fn else value
        results, slow = dict[Tensor, Value](), list[tuple[str, Tensor]]()
        if rest := [tensor for tensor in plan.tensors.values() if tensor not in values]:
            fetcher = plan.fetcher(rest, (lambda: reader.held(part)) if self._carries else None)
            computed = fetcher.program(*self._arguments(part, fetcher.positions))
            values |= zip(fetcher.tensors, computed)
            results = dict(zip(fetcher.results, computed[len(fetcher.tensors) :]))
            slow = [(name, t) for name, t in plan.tensors.items() if t in fetcher.refused]
        named: dict[str, Value] = {}
        if slow or plan.unlinked:
            graph = plan.graph
            replay = Replay(graph.body, reader.arguments(part, range(len(graph.inputs))))
            for name, tensor in [*slow, *plan.unlinked.items()]:
                if was_run(replay, tensor):
                    value = read_once(graph, replay, tensor, name in plan.unlinked)
                    named[name] = self._reduced(tensor)(value)
        return named | {n: values[t] for n, t in plan.tensors.items() if t in values}, results

    def _arguments(self, part: runtime.StepPart, positions: Sequence[int]) -> list[Value]:
        arguments = self._reader.arguments(part, positions)
        if missing := next((x for x in arguments if isinstance(x, Missing)), None):
            raise UnavailableError(f"Step {part.step:,} cannot be replayed: {missing.reason}")
        return arguments

    def _collect(self, keep: int) -> None:
        """Bring values to the host. The latest stay, so that the device need not wait for it."""
        while len(self._waiting) > keep:
            step, found = self._waiting.popleft()
            for name, turns in found.items():
                arrays = list(map(on_host, turns))
                if len(arrays) > 1 and name not in self._turning:
                    self._turning.add(name)
                    self.values[name] = {s: x[None] for s, x in self.values[name].items()}
                self.values[name][step] = _joined(arrays) if name in self._turning else arrays[0]


def read_once(graph: Graph, replay: Replay, tensor: Tensor, is_gradient: bool) -> Value:
    """A tensor or its gradient, one operation at a time, with an axis for each loop around it."""
    if is_gradient:
        return gradients(graph, replay, [tensor], loss_for(graph, tensor), {})[0]
    return value_at(replay, tensor, {})


def on_host(value: Value) -> np.ndarray:
    """A copy, in a dtype that NumPy's friends know."""
    array = np.array(to_numpy(value))
    is_foreign = array.dtype.isbuiltin == 2  # Such as bfloat16.
    return array.astype(np.float32) if is_foreign else array


def _joined(turns: list[np.ndarray]) -> np.ndarray:
    """With an axis for the turns or, if the last batch is shorter, end to end."""
    with contextlib.suppress(ValueError):
        return np.stack(turns)
    return np.concatenate([x.ravel() for x in turns])
