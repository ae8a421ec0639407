"""A training loop that is a `scan` or a `while_loop`, with its iterations for steps."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..._progress import report
from ..._values import to_numpy
from ...errors import NoHistoryError, UsageError
from ...graph import IDENTITY, Body, Call, Loop, Node, PureBody, Tensor, is_float, walk
from ...replay import Recording, Replay, loops_around, value_at
from ._code import downstream, trained
from ._steps import Moment, OpenStep, TrainingSteps

_QUICK_BYTES = 1 << 32  # A loop that computes no more than this is quick to run again.


def scanned_loss(body: Body, alone: bool) -> Tensor | None:
    """The loss in the body of a loop that carries the weights, if there is such a loop.

    If this graph is `alone` and has no gradient, any scalar that a `scan` stacks will do.
    """
    losses = dict.fromkeys(t.loss for node in walk(body) for t in node.outputs if t.loss)
    for loss in reversed(losses):
        for node in reversed(loops_around(loss.node)):
            if _updates_weights(node, loss) and (found := _scalar_in(node, loss)):
                return found
    scans = (node for node in reversed(body.nodes) if isinstance(node.inner, Loop))
    return next(filter(None, map(_scalar_in, scans)), None) if alone and not losses else None


def _loop(node: Node) -> Loop:
    assert isinstance(node.inner, Loop)
    return node.inner


def _carried(node: Node) -> dict[Tensor, Tensor]:
    loop = _loop(node)
    parameters = loop.body.parameters[loop.consts : loop.consts + loop.carries]
    return {p.outputs[0]: result for p, result in zip(parameters, loop.body.results)}


def _updates_weights(node: Node, loss: Tensor) -> bool:
    body, path = _loop(node).body, [*loss.node.enclosing(), loss.node]
    learned = trained(body)
    state = (tensor for tensor, result in _carried(node).items() if result in learned)
    reached = downstream(PureBody.of(body), state)
    is_plain = all(isinstance(outer.inner, Loop | Call) for outer in node.enclosing())
    return is_plain and any(t in reached for t in path[path.index(node) + 1].outputs)


def _scalar_in(node: Node, loss: Tensor | None = None) -> Tensor | None:
    """The loss or, if that lies deeper or there is none, the first scalar that the loop stacks."""
    if loss and loss.node.parent is node:
        return loss
    stacked = _loop(node).body.results[_loop(node).carries :]
    return next((tensor for tensor in stacked if is_float(tensor) and not tensor.shape), None)


class _OneCall:
    """The iterations that one step of the run made, of nested loops too."""

    def __init__(self, recording: Recording) -> None:
        graph, self.recording = recording.graph, recording
        self.replay = Replay(graph.body, graph.arguments or (), recorded=recording.results)
        if (loss := scanned_loss(graph.body, alone=True)) is None:
            raise NoHistoryError(f"Step {recording.step} has no training loop, as the others do.")
        self.loss, self.path = loss, loss.node.enclosing()
        self._entered: tuple[tuple[int, ...], Replay] | None = None

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        sizes, replay = [], self.replay
        for node in self.path:
            sizes += [replay.iterations(node)] if isinstance(node.inner, Loop) else []
            replay = replay.enter(node)
        return tuple(sizes)

    def iterations(self, index: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(index, self.shape)))

    def enter(self, index: int) -> Replay:
        *outer, last = self.iterations(index)
        if self._entered is None or self._entered[0] != tuple(outer):
            replay, numbers = self.replay, iter(outer)
            for node in self.path[:-1]:
                replay = replay.enter(node, next(numbers) if isinstance(node.inner, Loop) else 0)
            self._entered = tuple(outer), replay
        return self._entered[1].enter(self.path[-1], last)

    def losses(self, replay: bool) -> np.ndarray | None:
        """As the run gave them, if they are among its results."""
        stacked = self._stacked()
        if stacked and (recorded := self.replay.as_recorded(stacked)) is not None:
            return to_numpy(recorded).ravel()
        body = _loop(self.path[-1]).body
        work = sum(t.nbytes for node in body.nodes[len(body.parameters) :] for t in node.outputs)
        lengths = [_loop(node).length or math.inf for node in loops_around(self.loss.node)]
        if not replay and work * math.prod(lengths) > _QUICK_BYTES:
            return None
        return to_numpy(value_at(self.replay, stacked or self.loss, {})).ravel()

    def _stacked(self) -> Tensor | None:
        tensor = self.loss
        for node in reversed(self.path):
            first = node.inner.carries if isinstance(node.inner, Loop) else 0
            results = list(map(_unnamed, node.bodies[-1].results))
            if _unnamed(tensor) not in results[first:]:
                return None
            tensor = node.outputs[results.index(_unnamed(tensor), first)]
        return tensor


def _unnamed(tensor: Tensor) -> Tensor:
    while tensor.node.op == IDENTITY:
        tensor = tensor.node.inputs[tensor.slot]
    return tensor


class ScanSteps(TrainingSteps):
    """The iterations of the loop in each of a run's `steps`, such as its epochs, end to end."""

    word = "iteration"

    def __init__(self, recording: Callable[[int], Recording], steps: Sequence[int]) -> None:
        super().__init__()
        self._call = functools.lru_cache(3)(lambda i: _OneCall(recording(steps[i])))
        self._steps, self._starts = steps, [0]
        self._shapes: list[tuple[int, ...]] = []
        self._losses: list[np.ndarray] = []
        last = self._call(len(steps) - 1)
        trains = any(t.loss for node in walk(_loop(last.path[-1]).body) for t in node.outputs)
        self.name, self.is_loss = self._named(last.loss, trains)

    def _count(self) -> int:
        self.curve()
        return self._starts[-1]

    def curve(self, replay: bool = True) -> tuple[np.ndarray, np.ndarray]:
        for i in range(len(self._losses), len(self._steps)):
            report("Reading the loss", i, len(self._steps))
            call = self._call(i)
            if (not replay and len(self._steps) > 1) or (losses := call.losses(replay)) is None:
                return np.zeros(0, int), np.zeros(0)
            self._losses.append(losses.astype(np.float64))
            self._shapes.append(call.shape)
            self._starts.append(self._starts[-1] + len(losses))
        return np.arange(self._starts[-1]), np.concatenate(self._losses)

    def has(self, number: int) -> bool:
        return 0 <= number < self._count()

    def _locate(self, number: int) -> tuple[int, int]:
        i = bisect.bisect(self._starts, number) - 1
        return i, number - self._starts[i]

    def open(self, number: int, state: bool = True) -> OpenStep:
        i, index = self._locate(number)
        call = self._call(i)
        node = call.path[-1]
        body = before = _loop(node).body
        carried = _carried(node)
        if i and not index:  # The call before handed its carry on, in a graph of its own.
            earlier = self._call(i - 1).path[-1]
            carried, before = dict(zip(carried, _carried(earlier).values())), _loop(earlier).body
        code, links = self._code(body, call.loss, carried, before)
        tensors = [tensor for tensor in code.pure.parameters if state or tensor not in links]
        self.doubt = self.doubt or call.recording.doubt
        return OpenStep(number, code, dict(zip(tensors, call.enter(index).fetch(tensors))), links)

    def moment(self, number: int) -> Moment:
        i, index = self._locate(number)
        return Moment(self._steps[i], tuple(map(int, np.unravel_index(index, self._shapes[i]))))

    def recording(self, number: int) -> Recording:
        return self._call(self._locate(number)[0]).recording

    def numbers(self, step: int) -> range:
        if len(self._steps) == 1:
            return super().numbers(step)
        self.curve()
        return range(*self._starts[self._steps.index(step) :][:2])

    def user_number(self, number: int) -> int:
        return number if len(self._steps) == 1 else self.moment(number).step

    def number(self, step: object) -> int:
        """An iteration's number from 0, given one that may count from the end."""
        count = self._count()
        if isinstance(step, bool) or not isinstance(step, int | np.integer):
            raise UsageError(f"A step is a whole number, such as 150 or -1, and not {step!r:.60}.")
        if not -count <= step < count:
            raise NoHistoryError(f"There is no iteration {step}: the loop has {count:,}, from 0.")
        return int(step) % count

    def when(self, number: int) -> str:
        if len(self._steps) == 1:
            return super().when(number)
        step, iterations = self.moment(number)
        return f"iteration {','.join(map(str, iterations))} of step {step:,}"
