"""Writing chosen tensors of a run's steps. Live and late logging both come here."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .. import runtime
from .._cache import Cache
from .._compat import Value
from .._values import is_key, reading
from ..graph import INPUT, Graph, Missing, Tensor, named_tensors, stacked_layers
from ..replay import Fetcher
from ._chooser import Chooser
from ._writer import SummaryWriter

_MOST_PLANS = 64

Warn = Callable[[str, str], None]  # Given a message, and a key under which it is said only once.


class _Plan(NamedTuple):
    """What to write for the parts of one structure."""

    graph: Graph
    tags: dict[str, Tensor]
    fetchers: dict[frozenset[Tensor], Fetcher]  # By the tensors that were not logged as it ran.
    layers: dict[Tensor, int]  # Each of these is written whole, and layer by layer.
    repeats: dict[Tensor, list[Tensor]]  # Each of these is written as its mean with those.

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.tags.values(), *itertools.chain(*self.repeats.values())]


class StepLogger:
    """The summaries of one run."""

    def __init__(self, reader: runtime.StepReader, chooser: Chooser, warn: Warn) -> None:
        self.reader, self._chooser, self._warn = reader, chooser, warn
        self.replays = False  # Whether some tensor has had to be computed again.
        self.graph: Graph | None = None  # Of the update.
        self._plans = Cache[Hashable, _Plan](_MOST_PLANS)
        self._owners: dict[str, str] = {}  # For each tag, the line whose tensor it is.

    def values(self, parts: Sequence[runtime.StepPart]) -> dict[str, Value]:
        """The chosen tensors of one step, by tag.

        A line that ran several times, as in a validation loop, gives the mean of its numbers, and
        all the elements of its arrays.
        """
        found = collections.defaultdict[str, list[Value]](list)
        with reading():
            for part in parts:
                plan = self._plans.get((part.line, part.structure)) or self._plan(part)
                for tag, value in self._fetch(plan, part).items():
                    found[tag].append(value)
            return {tag: _joined(values) for tag, values in found.items()}

    def _plan(self, part: runtime.StepPart) -> _Plan:
        graph = self.reader.graph(part)
        tensors = _without_inputs(named_tensors(graph)) if part.line else named_tensors(graph)
        if not part.line:
            self.graph = graph
            self._owners = dict.fromkeys(tensors, "") | self._owners
        tags = {}
        for name, tensor in self._chooser.choose(graph, tensors).items():
            if self._owners.setdefault(name, part.line) == part.line:
                tags[name] = tensor
            elif part.line and tensor.node.op != INPUT:  # A validation's `loss`, not its weights.
                tags[f"{self.reader.scope_of(part.line)}/{name}"] = tensor
        numbers = {tensor for tensor in tags.values() if not tensor.shape}
        repeats = {t: later for t, later in self.reader.repeats(part).items() if t in numbers}
        merged = set().union(*repeats.values())
        tags = {tag: tensor for tag, tensor in tags.items() if tensor not in merged}
        plan = _Plan(graph, tags, {}, stacked_layers(graph), repeats)
        return self._plans.put((part.line, part.structure), plan)

    def _fetch(self, plan: _Plan, part: runtime.StepPart) -> dict[str, Value]:
        values: dict[Tensor, Value] = {}
        for tensor in plan.tensors:
            if (number := self.reader.logged(part, tensor)) is not None:
                values[tensor] = np.float64(number)
        if wanted := frozenset(plan.tensors).difference(values):
            self.replays = True
            values |= self._computed(plan, part, wanted)
        for first, later in plan.repeats.items():
            parts = [values.pop(tensor, None) for tensor in (first, *later)]
            if all(x is not None for x in parts):
                values[first] = _joined(parts)
        found = {tag: values[tensor] for tag, tensor in plan.tags.items() if tensor in values}
        for tag in [tag for tag in found if plan.tags[tag] in plan.layers]:
            found |= {f"{tag}/layer_{i}": layer for i, layer in enumerate(found[tag])}
        return found

    def _computed(
        self, plan: _Plan, part: runtime.StepPart, wanted: frozenset[Tensor]
    ) -> dict[Tensor, Value]:
        if (fetcher := plan.fetchers.get(wanted)) is None:
            ordered = [tensor for tensor in plan.tensors if tensor in wanted]
            fetcher = plan.fetchers[wanted] = Fetcher(plan.graph.body, ordered)
            for tag, tensor in plan.tags.items():
                if reason := fetcher.refused.get(tensor):
                    self._warn(f"{tag} is not written: {reason}.", reason)
        needed = self.reader.arguments(part, fetcher.positions)
        if missing := next((x for x in needed if isinstance(x, Missing)), None):
            self._warn(f"Step {part.step} is not written: {missing.reason}", missing.reason)
            return {}
        if doubt := self.reader.doubt:
            self._warn(f"The summaries of step {part.step} are in doubt: {doubt}.", "doubt")
        try:
            return dict(zip(fetcher.tensors, fetcher.program(*needed)))
        except (ValueError, RuntimeError) as error:  # The user's loop matters more than its log.
            self._warn(f"Step {part.step} is not written: {error}", type(error).__name__)
            return {}


def _without_inputs(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What a line such as `total += loss` computes. Its `total` is the new one, in every step."""
    inputs = {name for name, tensor in tensors.items() if tensor.node.op == INPUT}
    stems = ((re.sub(r"_1$", "", name), name) for name in tensors if name not in inputs)
    return {stem if stem in inputs else name: tensors[name] for stem, name in stems}


def _is_scalar(value: Value) -> bool:
    return value.size == 1 and not is_key(value)


def _joined(values: list[Value]) -> Value:
    if len(values) == 1 or is_key(values[0]):
        return values[-1]
    if all(map(_is_scalar, values)):
        return np.mean([np.asarray(value, float).item() for value in values])
    return jnp.concatenate([jnp.ravel(value) for value in values])


def write(writer: SummaryWriter, values: dict[str, Value], step: int) -> None:
    with writer._outbox.batch():
        for tag, value in values.items():
            (writer.add_scalar if _is_scalar(value) else writer.add_histogram)(tag, value, step)
