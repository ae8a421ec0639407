"""The steps of a run as the search reads them, whether Python or a `scan` made the loop."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._compat import Value
from ..._values import to_numpy
from ...errors import UnavailableError
from ...graph import Body, Missing, Tensor, evaluate, variable_of
from ...replay import Recording, Replay, available
from .._blame import label
from ._code import StepCode, Values, downstream, trained
from ._curve import is_loss_name

_NOT_READ = Missing("the state was not read.")


class OpenStep:
    """One step's code and inputs. `links` gives the tensor that made each array of its state."""

    def __init__(
        self, number: int, code: StepCode, inputs: Values, links: Mapping[Tensor, Tensor]
    ) -> None:
        self.number, self.code, self.links = number, code, links
        self.state = {tensor: inputs[tensor] for tensor in code.state if tensor in inputs}
        self._known, self._is_prepared = inputs, False

    @functools.cached_property
    def replay(self) -> Replay:
        pure = self.code.pure
        replay = Replay(self.code.body, [self._known.get(t, _NOT_READ) for t in pure.parameters])
        replay.pure = pure
        return replay

    def values(self, tensors: Sequence[Tensor]) -> list[Value]:
        """Inputs, or tensors that are computed without the state. One may be `Missing`."""
        if not self._is_prepared and not self._known.keys() >= {*tensors}:
            self._is_prepared = True
            with contextlib.suppress(UnavailableError):  # The replay then finds what can be had.
                self._known.update(self.code.prepare(self._known))
        if others := [tensor for tensor in tensors if tensor not in self._known]:
            self._known.update(zip(others, self.replay.fetch(others)))
        return [self._known[tensor] for tensor in tensors]

    def given(self, changes: Mapping[Tensor, Value] | None = None) -> Values:
        """What its code is given, or would be with `changes` to some tensors that are fed."""
        code = self.code
        found = dict(zip(code.given, self.values(code.given)))
        if not changes:
            return found
        changed = downstream(code.pure, changes)
        if stale := [t for t in code.given if t in changed and t not in changes]:
            known = {t for t in code.fed if t in changes or t not in changed}
            part = code.pure.pruned(stale, known)
            args = [changes[t] if t in changes else self.values([t])[0] for t in part.parameters]
            args = [available(t.name, x) for t, x in zip(part.parameters, args)]
            found.update(zip(stale, evaluate(part, args, effects=False)[0]))
        return found | {tensor: changes[tensor] for tensor in found if tensor in changes}

    def value_like(self, tensor: Tensor, code: StepCode) -> np.ndarray | None:
        """This step's value of what is fed as `tensor` to another step's `code`."""
        twin = code.twin(tensor, self.code)
        if twin is None or twin in self.code.learned or twin.dtype != tensor.dtype:
            return None
        (value,) = self.values([twin])
        return None if isinstance(value, Missing) else to_numpy(value)

    def loss(self, values: Mapping[Tensor, Value]) -> float:
        """The loss, with `values` in place of some of its state and of what it is given."""
        (loss,) = self.code.run([self.code.loss], {**self.state, **self.given(), **values})
        return float(loss)


class Moment(NamedTuple):
    """Where a step lies: in one step of the run, and in an iteration of each of some loops."""

    step: int
    iterations: tuple[int, ...] = ()


class TrainingSteps(abc.ABC):
    """The updates of one state, numbered from 0, and the scalar that is to be explained."""

    word = "step"  # What the user calls one.
    name: str  # Of that scalar.
    is_loss: bool
    is_all_that_was_asked = False  # If so, a NaN that the user means would be in its curve.
    doubt: str | None = None  # How a replay differed from the run, if one did.

    def __init__(self) -> None:
        self._codes: dict[Hashable, StepCode] = {}
        self._trained = functools.cache(trained)

    @abc.abstractmethod
    def curve(self, replay: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The steps that have the scalar, and its values. Without `replay`, only if quick."""

    @abc.abstractmethod
    def has(self, number: int) -> bool:
        """Whether a step can be opened."""

    @abc.abstractmethod
    def open(self, number: int, state: bool = True) -> OpenStep:
        """It is quickest in order. It raises `NoHistoryError` for a step that was let go."""

    @abc.abstractmethod
    def moment(self, number: int) -> Moment: ...

    @abc.abstractmethod
    def recording(self, number: int) -> Recording:
        """The graph in which the user can look at a step."""

    def share_fed(self, number: int) -> float:
        """The rows of a step's batch, as a share of those of the step before."""
        return 1.0

    def numbers(self, step: int) -> range:
        """The steps that the user means by one number."""
        return range(step, step + 1)

    def user_number(self, number: int) -> int:
        """The other way round."""
        return number

    def when(self, number: int) -> str:
        return f"{self.word} {number:,}"

    @staticmethod
    def _named(scalar: Tensor, is_minimised: bool, held_as: str | None = None) -> tuple[str, bool]:
        """Its name, and whether it is a loss."""
        name = variable_of(scalar.node) or held_as or ("loss" if is_minimised else label(scalar))
        return name, is_minimised or is_loss_name(name)

    def _code(
        self, body: Body, loss: Tensor, carried: Mapping[Tensor, Tensor], before: Body
    ) -> tuple[StepCode, dict[Tensor, Tensor]]:
        """A step's code and links, given which tensor of the body `before` each input is."""
        learned: Container[Tensor] = self._trained(before)
        links = {tensor: source for tensor, source in carried.items() if source in learned}
        if (key := (body, frozenset(links))) not in self._codes:
            self._codes[key] = StepCode(body, loss, links)
        return self._codes[key], links
