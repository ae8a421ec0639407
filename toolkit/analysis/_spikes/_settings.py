"""A setting, such as a learning rate or a temperature, that jumped or went too far."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..._display import Curve
from ...graph import Tensor, is_float, variable_of
from ._cause import SpikeCause, names
from ._code import Values
from ._inquiry import MOST_TRIES, Inquiry
from ._steps import OpenStep


class Settings:
    """The single numbers that the steps up to a spike were given."""

    def __init__(self, inquiry: Inquiry) -> None:
        self.inquiry, code = inquiry, inquiry.code
        later = inquiry.spread(inquiry.spike.step, inquiry.step.number, 16)
        self.numbers = np.array(sorted({*range(inquiry.first, inquiry.spike.step + 1), *later}))
        rows = []
        for number in self.numbers.tolist():
            step = inquiry.without_state(number)
            rows.append([step.value_like(tensor, code) for tensor in code.settings])
        table = np.array(
            [[np.nan if x is None or x.ndim else x for x in row] for row in rows], float
        )
        # Un-jitted code is given one Python number many times over.
        self.groups: dict[bytes, tuple[np.ndarray, list[Tensor]]] = {}
        for tensor, values in zip(code.settings, table.T):
            if np.isfinite(values).all() and np.ptp(values):
                self.groups.setdefault(np.abs(values).tobytes(), (values, []))[1].append(tensor)

    def jumps(self) -> Iterator[SpikeCause]:
        """One that changed in a single step far more than it had been changing."""
        suspects = []
        for values, tensors in self.groups.values():
            moves = np.abs(np.diff(values))
            is_large = moves > 0.3 * np.maximum(np.abs(values[1:]), np.abs(values[:-1]))
            is_new = moves > 5 * np.append(np.inf, np.maximum.accumulate(moves)[:-1])
            found = np.flatnonzero(is_large & is_new & (np.diff(self.numbers) == 1))
            suspects += [(at, values, tensors) for at in found.tolist()]
        for at, values, tensors in sorted(suspects, key=lambda x: -x[0])[:MOST_TRIES]:
            verb = "jumps" if abs(values[at + 1]) > abs(values[at]) else "drops"
            when = self.inquiry.when(self.numbers[at + 1])
            change = f"{verb} from {values[at]:.3g} to {values[at + 1]:.3g} at {when}"
            yield from self._held(tensors, values, at, at + 1, change)

    def drifts(self) -> Iterator[SpikeCause]:
        """One that kept changing, as a learning rate does in a warm-up that goes too far."""
        when, numbers = self.inquiry.when, self.numbers
        for values, tensors in itertools.islice(self.groups.values(), 2 * MOST_TRIES):
            at = int(np.argmax(np.abs(values) >= np.abs(values[-1]) / 4))
            first, last = np.abs(values[[at, -1]])
            is_forward = tensors[0] in self.inquiry.code.forward
            if not is_float(tensors[0]) or max(first, last) < 1.15 * min(first, last):
                continue
            if is_forward or (last > first and self._is_rate(tensors, at, len(values) - 1)):
                change = (
                    f"{'rises' if last > first else 'falls'} from {values[at]:.3g} at "
                    f"{when(numbers[at])} to {values[-1]:.3g} at {when(numbers[-1])}"
                )
                onset = int(np.searchsorted(numbers, self.inquiry.spike.step))
                yield from self._held(tensors, values, at, onset, change)

    def _fixed(self, step: OpenStep, tensors: Sequence[Tensor], at: int) -> Values:
        """What a step would be given, had these stayed as they were."""
        code, then = self.inquiry.code, self.inquiry.without_state(int(self.numbers[at]))
        twins = ((code.twin(t, step.code), then.value_like(t, code)) for t in tensors)
        return step.given({t: x for t, x in twins if t and t in step.code.fed and x is not None})

    def _is_rate(self, tensors: Sequence[Tensor], at: int, later: int) -> bool:
        """Whether the update to the weights is in proportion to these numbers."""
        inquiry, number = self.inquiry, int(self.numbers[later])
        number -= not inquiry.steps.has(number + 1)
        if tensors[0] in inquiry.code.forward or number == self.numbers[at]:
            return False
        step = inquiry.steps.open(number)
        pair = step, inquiry.without_state(self.numbers[at])
        now, then = (x.value_like(tensors[0], inquiry.code) for x in pair)
        own, held = (inquiry.update_norm(step, x) for x in ({}, self._fixed(step, tensors, at)))
        if now is None or then is None:
            return False
        return bool(abs(own * then - held * now) < abs(own * then) / 20)

    def _held(
        self, tensors: list[Tensor], values: np.ndarray, at: int, step: int, change: str
    ) -> Iterator[SpikeCause]:
        """The cause, if it cures the spike to hold these at the value that they had `at`."""
        inquiry, tensor, start = self.inquiry, tensors[0], int(self.numbers[at])
        if not (rerun := inquiry.cures(start, lambda x, _: self._fixed(x, tensors, at))):
            return
        what = "A number from Python" if _is_unnamed(tensor) else names([tensor])
        repair = "Look at the schedule that gives it."
        if is_rate := self._is_rate(tensors, at, step):
            is_named = variable_of(tensor.node) and not _is_unnamed(tensor)
            what = f"The learning rate, {what}," if is_named else "The learning rate"
            repair = "Look at the schedule, and at the count of steps that it is given."
        test = f"With it held at {values[at]:.3g}, {inquiry.outcome(rerun)}."
        title = "the learning rate" if is_rate else tensor.node.name
        if _is_unnamed(tensor):
            tensor = inquiry.code.readers[tensor][0].outputs[0]
        yield SpikeCause(
            "setting",
            int(self.numbers[step]),
            inquiry.code,
            tensor,
            f"{what} {change}.",
            test,
            repair,
            evidence=(title, Curve("", self.numbers, values)),
            edited=rerun.curve,
        )


def _is_unnamed(tensor: Tensor) -> bool:
    return not tensor.node.inputs and tensor.node.name.rstrip("_0123456789") == "scalar"
