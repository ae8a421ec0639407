"""The numbers that a run's steps gave, such as the loss. The log has them, so none is replayed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ... import runtime
from ..._display import Mark
from ...analysis import Spike, find_spikes
from ...errors import ToolkitError
from ...graph import Graph, Tensor, variable_of
from ._finding import Finder, Sought
from ._same import counterparts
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
    return found.tensor.loss is found.tensor or found.name.rpartition("/")[2] == "loss"


def logged_numbers(
    timeline: runtime.RunSteps, reader: runtime.StepReader, finder: Finder
) -> list[Sought]:
    """Those that were asked about, then the losses, and then the rest. The state is left out."""
    found: dict[str, Sought] = {}
    asked: dict[str, bool] = {}
    for part in finder.kinds:
        graph, addresses = reader.graph(part), reader.results(part)
        own = {place.address_in(part.step) for place in timeline.asked.places}
        carried = _carried(timeline, reader, part)
        known = {
            same
            for x in found.values()
            if x.part.line == part.line
            for same in counterparts(x.graph, [x.tensor], graph).values()
        }
        for tensor in reader.held(part):
            if tensor in known or tensor.shape or reader.logged(part, tensor) is None:
                continue
            name, is_asked = _short_name(graph, tensor), addresses[tensor] in own
            if part.line and (scope := reader.scope_of(part.line)) != name:
                name = f"{scope}/{name}"
            number = Sought(name, part, graph, tensor)
            is_wanted = tensor not in carried or (is_asked and len(own) == 1)
            if (is_wanted or tensor.loss is tensor) and name not in found:
                found[name], asked[name] = number, is_asked
    return sorted(
        found.values(), key=lambda x: (not asked[x.name], bool(x.part.line), not is_loss(x))
    )


def _carried(
    timeline: runtime.RunSteps, reader: runtime.StepReader, part: runtime.StepPart
) -> set[Tensor]:
    """The results that the same line reads in the next step, such as a count or a running total."""
    for step in part.step, part.step - 1:
        if 0 <= step < len(timeline) - 1:
            own = (
                [part]
                if step == part.step
                else [x for x in reader.parts(step) if x.line == part.line]
            )
            read = {
                at for x in reader.parts(step + 1) if x.line == part.line for at in reader.reads(x)
            }
            for other in own:
                tensors = [
                    t for t, at in reader.results(other).items() if at in read and not t.shape
                ]
                return set(counterparts(reader.graph(other), tensors, reader.graph(part)).values())
    return set()


def _short_name(graph: Graph, tensor: Tensor) -> str:
    """`loss` for `train_step/loss:0`, if that finds it."""
    for name in _names(graph, tensor):
        with contextlib.suppress(ToolkitError):
            if graph.tensor(name) is tensor:
                return name
    return tensor.name


def _names(graph: Graph, tensor: Tensor) -> Iterator[str]:
    names = [tensor.name.removesuffix(":0")] * bool(variable_of(tensor.node) or tensor.label)
    names += [name for name, aliased in graph.aliases.items() if aliased is tensor]
    names += [n for tree in graph.trees.values() for n, t in tree.named().items() if t is tensor]
    for name in (*names, tensor.node.name):
        if not (leaf := name.rpartition("/")[2]).isdigit():
            yield leaf
        yield name
