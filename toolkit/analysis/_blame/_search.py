"""Choosing the results to start from, and the one cause to blame, across steps too."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ..._compat import Value
from ..._source import statement_at
from ..._values import NON_FINITE, close, is_deleted, is_inexact
from ...errors import NoHistoryError, UnavailableError
from ...graph import CONSTANT, INPUT, Missing, Node, Sources, Tensor, ancestors
from ...replay import Choice, Recording, Replay, available, first_bad_step, runs
from . import _conditions, _non_finite
from ._backtrack import Backtrack
from ._checks import failed_check
from ._compiled_only import narrow
from ._conditions import Condition
from ._elements import only, to_host
from ._trail import Cause, Hop, Kind, Position, Suspects

_NO_HISTORY = (
    "It was captured, or made by code that leaves no history, such as NumPy's or a function "
    "compiled ahead of time. For the latter, use the jitted function itself."
)
_FROM_HOST = (
    "It reached JAX as a plain number, which this line does not spell out. Python or NumPy may "
    "have computed it, or read it from an earlier array."
)
_THROUGH_HOST = "the bad value went through the host, and is only taken to be that of `{}`"
_LET_GO = (
    "it was already bad when this step began, and history let go of the steps before, to stay "
    "within its budgets. To find the first, raise `history=` or `disk=` and run it again"
)
_SPELLED_OUT = re.compile(r"(?<![a-z])(nan|n?inf)\b", re.IGNORECASE)
_MOST_LEADS = 5  # How often in a row the walk may begin again from a flag.


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """The cause to blame, the step that holds it, and what else the explanation needs."""

    recording: Recording
    replay: Replay
    cause: Cause
    mask: Cause | None = None  # For an infinity that turned into NaN: where it was written.
    later: tuple[Finding, ...] = ()  # The later steps that were given the bad value.
    problem: str | None = None  # Why the walk could not be made.
    choice: Condition | None = None  # Why the written value, or else the `mask`, got through.
    is_check: bool = False  # Whether the walk began at a check that failed.
    message: str | None = None  # That check's own words.
    doubt: str | None = None  # What was guessed on the way, apart from any `Hop.guess`.

    @property
    def is_harmless(self) -> bool:
        return _non_finite.is_harmless(self.cause)

    @property
    def is_placeholder(self) -> bool:
        """Whether the user wrote or gave the bad value, and no arithmetic was done on it."""
        return not (self.problem or self.later) and _non_finite.is_placeholder(self.cause)

    @property
    def is_nan(self) -> bool:
        return bool(np.isnan(self.cause.hop.value))

    @property
    def is_fault(self) -> bool:
        """Whether arithmetic went wrong or was given NaN, as against a choice or a bound."""
        given_nan = self.cause.kind == Kind.INPUT and self.is_nan
        return given_nan or self.cause.kind in (Kind.MADE, Kind.TURNED)


class Search:
    """The search in one step. It starts another for an earlier step that made a bad input."""

    def __init__(self, recording: Recording, replay: Replay | None = None) -> None:
        graph = recording.graph
        self._recording, self._graph = recording, graph
        self._replay = replay or Replay(graph.body, graph.arguments or (), None, recording.results)
        self._let_go: set[Tensor] = set()  # Bad inputs, made by steps that history no longer has.

    def of_run(self) -> Finding | None:
        """What to blame for a failed check, or else for the results. None when all is well."""
        if failed := failed_check(Position(self._replay), self._recording):
            return self._of_check(*failed)
        return self._of_results(slice(None)) if self._recording.error is None else None

    def of_flag(self, flag: Tensor, mask: np.ndarray, message: str) -> Finding:
        """What to blame for some elements of a flag, on which Python then raised with `message`."""
        return self._of_check(Position(self._replay), flag, message, mask)

    def of_tensor(self, tensor: Tensor, choice: Choice, mask: np.ndarray) -> Finding | None:
        """What to blame for some elements of a tensor, in the first run in which any is bad."""
        for numbers, _ in runs(self._replay, tensor, choice):
            position = Position(self._replay).down_to(tensor, numbers)
            if excerpt := position.excerpt(tensor):
                available(tensor.name, excerpt)
            worst = NON_FINITE.worst_elements(np.where(mask, position.array(tensor), 0))
            if finding := self._of_elements(position, tensor, Suspects(worst)):
                return finding
        return None

    def passes_infinity_through(self, slot: int) -> bool:
        """Whether a result's only bad elements are infinities that come straight from an input."""
        finding = self._of_results(slice(slot, slot + 1))
        return finding is not None and _non_finite.is_carried_infinity(finding.cause)

    def _finding(
        self, cause: Cause, mask: Cause | None = None, problem: str | None = None
    ) -> Finding:
        doubt = _LET_GO if cause.hop.tensor in self._let_go else self._recording.doubt
        return Finding(self._recording, self._replay, cause, mask, problem=problem, doubt=doubt)

    def _of_check(
        self, position: Position, flag: Tensor, message: str | None, mask: np.ndarray | None = None
    ) -> Finding:
        array = position.array(flag)
        suspects = Suspects(array if mask is None else mask)
        itself = Cause(Kind.COMPARED, position, suspects.hop(position, flag, array))
        try:
            finding = self._of_elements(position, flag, suspects) or self._finding(itself)
            finding = self._first_attempt(finding) or finding
        except UnavailableError as error:
            finding = self._finding(itself, problem=str(error))
        return dataclasses.replace(finding, is_check=True, message=message)

    def _first_attempt(self, finding: Finding) -> Finding | None:
        """The same line's fault before a loop that only tried again, as NumPyro's does."""
        place = finding.cause.kind, finding.cause.node.frame
        for lead in _conditions.first_verdicts(finding.cause) if place[0] < Kind.COMPARED else ():
            other = self._of_elements(*lead)
            if other and (other.cause.kind, other.cause.node.frame) == place:
                return other
        return None

    def _of_results(self, slots: slice) -> Finding | None:
        """The first real fault. With none, a walk that got stuck, or else a harmless infinity."""
        fallback = None
        for tensor, array in self._bad_results(slots):
            read = self._read_by_host(array) if tensor.node.op == CONSTANT else None
            finding = self._of_result(read or tensor, array)
            if read:
                finding = dataclasses.replace(finding, doubt=_THROUGH_HOST.format(read.node.name))
            if not finding.is_harmless and not finding.problem:
                return finding
            if not fallback or (fallback.is_harmless and not finding.is_harmless):
                fallback = finding
        return fallback

    def _of_result(self, tensor: Tensor, array: np.ndarray) -> Finding:
        top, suspects = Position(self._replay), Suspects(NON_FINITE.worst_elements(array))
        try:
            finding = self._of_elements(top, tensor, suspects)
            if finding and finding.cause.kind == Kind.INPUT and tensor.node.op == CONSTANT:
                return dataclasses.replace(finding, problem=_NO_HISTORY)
            if finding and finding.cause.kind == Kind.MADE:
                there = Search(finding.recording, finding.replay)
                return there._behind_a_loops_test(finding.cause) or finding
            return finding or self._finding(narrow(top, suspects.hop(top, tensor, array)))
        except UnavailableError as error:
            hop = suspects.over(suspects.mask, tensor.node).hop(top, tensor, array)
            stuck = self._finding(Cause(Kind.MADE, top, hop), problem=str(error))
            return self._behind_callbacks(hop) or stuck

    def _of_elements(
        self, position: Position, tensor: Tensor, suspects: Suspects, leads: int = _MOST_LEADS
    ) -> Finding | None:
        """What to blame for some elements of a tensor, or None when the replay has them finite."""
        causes = Backtrack(position, tensor, suspects).causes
        if is_inexact(tensor.dtype):
            causes = [cause for cause in causes if cause.kind != Kind.COMPARED]
        inputs = [cause for cause in causes if cause.node.op == INPUT and cause.kind == Kind.INPUT]
        meant = []
        for cause in sorted(inputs, key=lambda cause: not np.isnan(cause.hop.value)):
            if (earlier := self._earlier(cause)) is None:
                continue
            if _non_finite.is_mask(earlier.cause, cause):
                meant.append(cause)
            elif not self._prepares_data(earlier):
                return dataclasses.replace(earlier, later=(*earlier.later, self._finding(cause)))
        causes = [dataclasses.replace(c, kind=Kind.WRITTEN) if c in meant else c for c in causes]
        causes.sort(key=lambda cause: cause.kind)
        if not causes:
            return None
        mask = next((cause for cause in causes if cause.kind == Kind.WRITTEN), None)
        finding = self._finding(self._prefer_derivative(causes), mask)
        with contextlib.suppress(UnavailableError):
            finding = self._behind_flags(finding, leads - 1) if leads else finding
        return self._behind_the_host(finding, leads - 1) if leads else finding

    def _behind_flags(self, finding: Finding, leads: int) -> Finding:
        """The fault behind a comparison or a value that was chosen, or else why it was chosen."""
        cause = finding.cause
        if cause.kind == Kind.COMPARED:
            return self._behind_a_comparison(finding, leads) if cause.node.inputs else finding
        written = finding.mask if cause.kind == Kind.TURNED else cause
        is_chosen = written and (written.kind == Kind.WRITTEN or written.node.op == "select_n")
        if not (written and is_chosen and (chosen := _conditions.chooser(written))):
            return finding
        node, lead = chosen
        other = self._of_elements(*lead, leads)
        is_for_flag = not all(is_inexact(hop.tensor.dtype) for hop in cause.hop.path())
        if other and (other.is_fault or (other.is_nan and is_for_flag)):
            return other
        test = other.cause if other and other.cause.kind == Kind.COMPARED else None
        return dataclasses.replace(finding, choice=Condition(node, test))

    def _behind_a_comparison(self, finding: Finding, leads: int) -> Finding:
        cause = finding.cause
        found = itertools.chain(_conditions.infinite_operands(cause), _conditions.refusals(cause))
        for other in filter(None, (self._of_elements(*lead, leads) for lead in found)):
            if other.is_fault or other.is_nan:
                return other
        for loop, lead in _conditions.going_on(cause):
            if (test := self._of_elements(*lead, leads)) and (test.is_fault or test.is_nan):
                return test
            if test and (choice := Condition(loop, test.cause)).is_numeric:
                return dataclasses.replace(finding, choice=choice)
        return finding

    def _behind_the_host(self, finding: Finding, leads: int) -> Finding:
        """A constant that is not in the source may be a tensor that Python read and gave back."""
        cause, is_number = finding.cause, finding.cause.kind == Kind.WRITTEN
        if cause.node.op != CONSTANT or finding.choice or (is_number and self._is_in_source(cause)):
            return finding
        top, outermost = Position(self._replay), [*cause.node.enclosing(), cause.node][0]
        earlier = itertools.takewhile(lambda node: node is not outermost, self._graph.body.nodes)
        read = [t for node in earlier if node.inputs for t in node.outputs if t.traced_until]
        for tensor in (tensor for tensor in reversed(read) if is_inexact(tensor.dtype)):
            with contextlib.suppress(UnavailableError):
                suspects = Suspects(_non_finite.bad_elements(top.array(tensor)), cause.hop)
                if (other := self._of_elements(top, tensor, suspects, leads)) and other.is_fault:
                    return dataclasses.replace(other, doubt=_THROUGH_HOST.format(tensor.node.name))
        return dataclasses.replace(finding, problem=_FROM_HOST) if is_number else finding

    def _is_in_source(self, cause: Cause) -> bool:
        """Whether a constant is a library's, or a line on its stack spells out NaN or inf."""
        if any(outer.is_library_call for outer in cause.node.enclosing()):
            return True
        sources = Sources(self._graph)
        texts = (statement_at(sources.lines(file), line) for file, line, _ in cause.node.stack)
        return any(not text or _SPELLED_OUT.search(text) for text in texts)

    def _prefer_derivative(self, causes: Sequence[Cause]) -> Cause:
        """The first cause, unless the loss discards it and the same line's derivative fails too."""
        best = causes[0]
        if best.kind == Kind.MADE and best.hop.tensor.phase == "forward":
            for other in causes[1:]:
                same = other.kind == best.kind and other.node.frame == best.node.frame
                if same and loss_is_finite(self._replay):
                    return other
        return best

    def _earlier(self, cause: Cause) -> Finding | None:
        """The cause in the step at which an input's element went bad, or else its array did."""
        tensor, index = cause.hop.tensor, cause.hop.index

        def went_bad(element: tuple[int, ...] | None = None) -> Recording | None:
            try:
                return first_bad_step(self._recording, tensor, NON_FINITE, element)
            except NoHistoryError:
                self._let_go.add(tensor)
                return None

        if math.prod(tensor.shape) > 1 and (recording := went_bad(index)):
            alone = Search(dataclasses.replace(recording, timeline=None))
            top, suspects = Position(alone._replay), Suspects(only(index, tensor.shape))
            with contextlib.suppress(UnavailableError):
                finding = alone._of_elements(top, recording.graph.outputs[0], suspects)
                if finding and finding.cause.kind == Kind.MADE:  # It did not merely spread.
                    return finding
        recording = went_bad()
        return Search(recording)._of_results(slice(1)) if recording else None

    def _prepares_data(self, earlier: Finding) -> bool:
        """Whether code outside this step only passed a bad value on, which makes it a bad batch."""
        if earlier.cause.kind not in (Kind.INPUT, Kind.WRITTEN) or earlier.later:
            return False
        path = [hop.tensor for hop in earlier.cause.hop.path() if hop.tensor.node.inputs]
        lines = {node.frame for node in self._graph.nodes if node.inputs}
        return all(tensor.phase != "backward" and tensor.node.frame not in lines for tensor in path)

    def _behind_a_loops_test(self, cause: Cause) -> Finding | None:
        """What made a NaN that ended an earlier `while_loop`, and left its results unfinished."""
        tensors = [cause.hop.tensor]
        for position in cause.position.outward():
            for node in ancestors(position.replay.body.nodes, tensors):
                tested = _conditions.tested_carry(node) if node is not tensors[0].node else ()
                for tensor in (tensor for tensor in tested if is_inexact(tensor.dtype)):
                    if (nan := np.asarray(np.isnan(position.array(tensor)))).any():
                        return self._of_elements(position, tensor, Suspects(nan, cause.hop, node))
            tensors = list(position.node.outputs) if position.node else []
        return None

    def _behind_callbacks(self, result: Hop) -> Finding | None:
        """What spoiled an operand of a callback that the result needs, and that cannot be rerun."""
        needed = ancestors(self._graph.body.nodes, [result.tensor])
        for node in (node for node in needed if node.is_callback):
            for operand in (tensor for tensor in node.inputs if is_inexact(tensor.dtype)):
                suspects = Suspects(np.ones(operand.shape, bool), result, node)
                with contextlib.suppress(UnavailableError):
                    if finding := self._of_elements(Position(self._replay), operand, suspects):
                        return finding
        return None

    def _bad_results(self, slots: slice) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Those of the forward pass first, since its faults spoil the gradients too. Then NaN.

        A number that came through the host is last, as its tensor can only be guessed.
        """
        found: list[tuple[tuple[bool, bool, bool, int], Tensor, Value]] = []
        order = _order(self._graph.body.nodes)
        for tensor, value in list(zip(self._graph.outputs, self._recording.results))[slots]:
            if not is_inexact(tensor.dtype):
                continue
            if isinstance(value, Missing) or is_deleted(value):
                value = self._replay.value(tensor)
            if count := NON_FINITE.count(to_host(value)):
                after_backward, place = order[tensor.node]
                rank = tensor.node.op == CONSTANT, after_backward, not count.nan, place
                found.append((rank, tensor, value))
        found.sort(key=lambda entry: entry[0])
        return ((tensor, to_host(value)) for _, tensor, value in found)

    def _read_by_host(self, array: np.ndarray) -> Tensor | None:
        """The tensor behind a result such as `float(loss)`: the last that has the same values."""
        nodes = reversed(self._graph.body.nodes)
        for tensor in (tensor for node in nodes if node.inputs for tensor in node.outputs):
            if is_inexact(tensor.dtype) and tensor.shape == array.shape:
                with contextlib.suppress(UnavailableError):
                    if close(to_host(self._replay.value(tensor)), array, 1e-5, 1e-8).all():
                        return tensor
        return None


def loss_is_finite(replay: Replay) -> bool:
    """Whether the run differentiated something, and all that it differentiated was finite."""
    losses = {t.loss for node in replay.body.nodes for t in node.outputs if t.loss}
    try:
        values = [replay.value(loss) for loss in losses if not loss.node.parent]
    except UnavailableError:
        return False
    return bool(values) and not any(NON_FINITE.count(to_host(value)) for value in values)


def _order(nodes: Sequence[Node]) -> dict[Node, tuple[bool, int]]:
    """For each node, whether it depends on derivative code, and its place among `nodes`."""
    order: dict[Node, tuple[bool, int]] = {}
    for place, node in enumerate(nodes):
        late = node.phase == "backward" or any(order[tensor.node][0] for tensor in node.inputs)
        order[node] = late, place
    return order
