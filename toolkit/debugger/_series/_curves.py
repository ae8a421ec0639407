"""The numbers that a run's steps gave, such as the loss. The log has them, so none is replayed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ... import runtime
from ..._display import Mark
from ...analysis import Spike, counterparts, find_spikes, is_loss_name
from ...errors import ToolkitError
from ...graph import Graph, Tensor, variable_of
from ._finding import Finder, Sought
from ._series import Series


class RunCurve(NamedTuple):
    series: Series  # One number a step.
    is_loss: bool  # Whether the step differentiated it, or it goes by that name.
    spikes: list[Spike]

    @classmethod
    def of(cls, series: Series, is_loss: bool) -> RunCurve:
        return cls(series, is_loss, find_spikes(series.values, series.steps, is_loss=is_loss))


def marks_of(spikes: list[Spike]) -> list[Mark]:
    words = {"spike": "a spike to", "dip": "a dip to", "growth": "it starts to grow, up to"}
    return [Mark(x.step, f"{words[x.kind]} {x.value:.4g}, from {x.usual:.4g}") for x in spikes]


def is_loss(found: Sought) -> bool:
    return found.tensor.loss is found.tensor or is_loss_name(found.name)


def logged_numbers(
    timeline: runtime.RunSteps, reader: runtime.StepReader, finder: Finder
) -> list[Sought]:
    """Those that were asked about, then the losses, and then the rest.

    The state is left out, such as a count, and so is a number with no name that another is made of.
    """
    found: dict[str, Sought] = {}
    asked: dict[str, bool] = {}
    for part in finder.kinds:
        graph, addresses = reader.graph(part), reader.results(part)
        own = {place.address_in(part.step) for place in timeline.asked.places}
        carried, read = _read_on(timeline, reader, part)
        known = {
            same
            for x in found.values()
            if x.part.line == part.line
            for same in counterparts(x.graph, [x.tensor], graph).values()
        }
        for tensor in reader.held(part):
            if tensor in known or tensor.shape or not tensor.node.inputs:
                continue
            if reader.logged(part, tensor) is None:
                continue
            name, is_asked = short_name(graph, tensor), addresses[tensor] in own
            if part.line and (scope := reader.scope_of(part.line)) != name:
                name = f"{scope}/{name}"
            number = Sought(name, part, graph, tensor)
            is_read = tensor in read or tensor in graph.readers
            is_passing = tensor in carried or (is_read and not any(_own_names(graph, tensor)))
            is_wanted = not is_passing or (is_asked and len(own) == 1)
            if (is_wanted or tensor.loss is tensor) and name not in found:
                found[name], asked[name] = number, is_asked
    return sorted(
        found.values(), key=lambda x: (not asked[x.name], bool(x.part.line), not is_loss(x))
    )


def _read_on(
    timeline: runtime.RunSteps, reader: runtime.StepReader, part: runtime.StepPart
) -> tuple[set[Tensor], set[Tensor]]:
    """The numbers that the same line reads in the next step, and those that any line reads."""
    step = min(part.step, len(timeline) - 2)
    own = [part] if step == part.step else [x for x in reader.parts(step) if x.line == part.line]
    if not own:
        read = _reads(reader, part.step)
        return set(), {t for t, at in reader.results(part).items() if at in read}
    numbers = {t: at for t, at in reader.results(own[-1]).items() if not t.shape}
    same = counterparts(reader.graph(own[-1]), list(numbers), reader.graph(part))
    carried = _reads(reader, step + 1, part.line)
    read = _reads(reader, step) | _reads(reader, step + 1)
    addresses = {twin: numbers[tensor] for tensor, twin in same.items()}
    return (
        {tensor for tensor, at in addresses.items() if at in carried},
        {tensor for tensor, at in addresses.items() if at in read},
    )


def _reads(reader: runtime.StepReader, step: int, line: str | None = None) -> set[int]:
    return {at for x in reader.parts(step) if line in (None, x.line) for at in reader.reads(x)}


def short_name(graph: Graph, tensor: Tensor) -> str:
    """`loss` for `train_step/loss:0`, if that finds it."""
    for name in _names(graph, tensor):
        with contextlib.suppress(ToolkitError):
            if graph.tensor(name) is tensor:
                return name
    return tensor.name


def _own_names(graph: Graph, tensor: Tensor) -> list[str]:
    names = [tensor.name.removesuffix(":0")] * bool(variable_of(tensor.node) or tensor.label)
    names += [name for name, aliased in graph.aliases.items() if aliased is tensor]
    trees = (tree for name, tree in graph.trees.items() if name not in graph.scopes)
    return names + [name for tree in trees for name, t in tree.named().items() if t is tensor]


def _names(graph: Graph, tensor: Tensor) -> Iterator[str]:
    for name in (*_own_names(graph, tensor), tensor.node.name):
        if not (leaf := name.rpartition("/")[2]).isdigit():
            yield leaf
        yield name
