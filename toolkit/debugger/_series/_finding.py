"""From a name, a pattern or a debugger's tensor to what is read in each step."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import jax

from ... import runtime
from ...analysis import counterparts, loss_for, original
from ...errors import (
    ArgumentTypeError,
    NoHistoryError,
    ToolkitError,
    UnavailableError,
    UnknownNameError,
    UsageError,
)
from ...graph import GRADIENTS, Graph, Tensor, find_all
from ...replay import Recording

_MOST_KINDS = 24  # Of parts that are looked through. A static argument may make each step its own.

Name = str | re.Pattern[str]


class Sought(NamedTuple):
    """A tensor, in one part of one step, that stands for the same one in all the others."""

    name: str
    part: runtime.StepPart
    graph: Graph
    tensor: Tensor
    is_gradient: bool = False  # Whether the gradient with respect to it is wanted instead.


class Named(NamedTuple):
    """What a name means in one graph."""

    tensors: dict[str, Tensor]
    is_group: bool
    gradients: frozenset[str] = frozenset()  # The names that mean the gradient of their tensor.


class Finder:
    def __init__(self, timeline: runtime.RunSteps, reader: runtime.StepReader) -> None:
        self._timeline, self._reader = timeline, reader

    @functools.cached_property
    def kinds(self) -> list[runtime.StepPart]:
        """One part for each graph that the run's steps have, the updates first and latest first."""
        found: dict[object, runtime.StepPart] = {}
        for step in self._timeline.varied():
            if len(found) < _MOST_KINDS:
                for part in self._reader.parts(step):
                    found.setdefault((part.line, part.structure), part)
        for part in sorted(found.values(), key=lambda part: (-part.step, part.pieces[0][0])):
            if part.line:  # Lines that begin alike are numbered in their order in the loop.
                self._reader.scope_of(part.line)
        return sorted(found.values(), key=lambda part: bool(part.line))

    @functools.cached_property
    def _last(self) -> Recording:
        """The graph whose names the user knows: that of `run[-1]`."""
        if not (ranges := self._timeline.ranges()):
            raise NoHistoryError(
                "Every step of this run was let go, so only its logged numbers are left. "
                "Give lazy mode a larger `history` or `disk`."
            )
        return self._timeline.recording(ranges[-1][-1], values=False)

    def find(self, name: Name, recording: Recording | None = None) -> tuple[list[Sought], bool]:
        """The tensors that a name or else a pattern means, and whether it may mean several.

        It is looked for in `recording`, and then in the rest of the run.
        """
        recording, errors = recording or self._last, list[ToolkitError]()
        for search in _by_name, _by_pattern:
            try:
                named = search(recording.graph, name)
            except UnknownNameError as error:
                errors.append(error)
            else:
                return self.follow(recording, named.tensors, named.gradients), named.is_group
            if _is_ambiguous(recording.graph, name) and search is _by_name:
                continue
            for part, graph, scope, rest in self._elsewhere(name):
                with contextlib.suppress(UnknownNameError):
                    named = search(graph, rest)
                    pairs = named.tensors.items()
                    found = [
                        Sought(scope + n, part, graph, t, n in named.gradients) for n, t in pairs
                    ]
                    return found, named.is_group
        raise errors[_looks_like_pattern(name)]

    def _elsewhere(self, name: Name) -> Iterator[tuple[runtime.StepPart, Graph, str, Name]]:
        """Each other graph, with the name in it. `val/loss` is the `loss` of the line `val = …`."""
        for part in self.kinds:
            scope = f"{self._reader.scope_of(part.line)}/" if part.line else ""
            if scope and isinstance(name, str) and name.startswith(scope):
                yield part, self._reader.graph(part), scope, name.removeprefix(scope)
        for part in self.kinds:
            yield part, self._reader.graph(part), "", name

    def follow(
        self, recording: Recording, tensors: dict[str, Tensor], gradients: Container[str] = ()
    ) -> list[Sought]:
        """The same tensors as these of one step's recording."""
        assert recording.step is not None
        self._timeline.require(recording.step)
        addresses = getattr(recording.timeline, "results", {})
        parts, found = self._reader.parts(recording.step), dict[str, Sought]()
        for is_exact in True, False:
            for part in parts:
                if not (left := {n: t for n, t in tensors.items() if n not in found}):
                    break
                graph = self._reader.graph(part)
                if is_exact:
                    at = {address: t for t, address in self._reader.results(part).items()}
                    same = {t: at[addresses[t]] for t in left.values() if addresses.get(t) in at}
                else:
                    same = counterparts(recording.graph, left.values(), graph)
                found |= {
                    name: Sought(name, part, graph, same[tensor], name in gradients)
                    for name, tensor in left.items()
                    if tensor in same
                }
        if lost := [name for name in tensors if name not in found]:
            raise UnavailableError(
                f"{lost[0]} cannot be followed from step to step. It is a constant, or was "
                "computed outside the loop, or has no name to be found by. Try `toolkit.name`."
            )
        return [found[name] for name in tensors]


def find_in(graph: Graph, name: Name) -> Named:
    try:
        return _by_name(graph, name)
    except UnknownNameError:
        if _looks_like_pattern(name) or _is_ambiguous(graph, name):
            return _by_pattern(graph, name)
        raise


def find_each(graph: Graph, names: Name | Sequence[Name]) -> Named:
    found = [find_in(graph, name) for name in listed_names(names)]
    tensors = {name: tensor for named in found for name, tensor in named.tensors.items()}
    gradients = frozenset(name for named in found for name in named.gradients)
    return Named(tensors, found[0].is_group or isinstance(names, list | tuple), gradients)


def listed_names(names: Name | Sequence[Name]) -> list[Name]:
    found = list(names) if isinstance(names, list | tuple) else [names]
    for name in found:
        if not isinstance(name, str | re.Pattern):
            kind = "an array" if isinstance(name, jax.Array) else f"{name!r:.60}"
            raise ArgumentTypeError(
                f"A series is of a name such as 'loss', a pattern or a list of them, not {kind}."
            )
    if not found:
        raise UsageError("The list of names is empty. Give at least one, such as 'loss'.")
    return found  # type: ignore[return-value]


def _is_ambiguous(graph: Graph, name: Name) -> bool:
    """Whether several tensors end in this name, so that it is meant as a pattern."""
    if not isinstance(name, str):
        return False
    with contextlib.suppress(ToolkitError):
        return len(_by_pattern(graph, name).tensors) > 1
    return False


def _by_name(graph: Graph, name: Name) -> Named:
    if not isinstance(name, str):
        raise UnknownNameError(name.pattern)
    if name.startswith(GRADIENTS) and not re.search(r":[0-9]+$", name):
        with contextlib.suppress(UnknownNameError):
            of = _by_name(graph, name.removeprefix(GRADIENTS))
            tensors = {GRADIENTS + n: original(tensor) for n, tensor in of.tensors.items()}
            return Named(tensors, of.is_group, frozenset(tensors))
    try:
        found = graph.find(name)
    except UnknownNameError:
        if name != "loss" or not any(tensor.loss for tensor in graph.inputs):
            raise
        found = loss_for(graph, None)  # A library such as Keras gives it no name.
    return Named({name: found}, False) if isinstance(found, Tensor) else Named(found.named(), True)


def _by_pattern(graph: Graph, name: Name) -> Named:
    """A plain word must match in full, so that a slip is not taken for the start of a name."""
    return Named(find_all(graph, name if _looks_like_pattern(name) else f"{name}$"), True)


def _looks_like_pattern(name: Name) -> bool:
    return not isinstance(name, str) or bool(re.search(r"[*+?|[({\\$]", name))
