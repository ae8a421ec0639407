"""`stats`: the size of each layer's output and of each weight, in one table."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .... import runtime
from ...._compat import Value
from ...._display import Cell, Document, Link, Table, Text
from ...._progress import report
from ...._values import as_real, to_numpy
from ....analysis import counterparts, loss_for
from ....errors import NoHistoryError, UnavailableError, UsageError
from ....graph import INPUT, Graph, Missing, Tensor, is_float, overview, stacked_layers, upstream
from ....profile import parameters_of
from ....replay import Memory, Recording, Replay, collect_together, value_at
from ..._base import BaseDebugger
from ..._links import exact
from .._parsing import Option, Pattern, command, integer, pattern
from .._shared import departure_rows
from ._grad import Loss, Size, each_gradient

_ADDING = "add", "sub", "convert_element_type"
_COLUMNS = {
    "name": "Tensor",
    "kind": "Kind",
    "size": "Size",
    "rms": "RMS",
    "largest": "Largest",
    "zeros": "Zeros",
    "gradient": "Gradient RMS",
    "update": "Update/weight",
}
_CHANGES = {
    f"{key}_change": f"Δ {key}" for key in ("rms", "largest", "zeros", "gradient", "update")
}


class Stats(NamedTuple):
    """One row. A number that is not known is None."""

    name: str
    kind: str
    size: int  # The number of elements.
    rms: float | None  # These two are of the finite elements.
    largest: float | None
    zeros: float | None
    gradient: float | None
    update: float | None
    bad: int  # Elements of it, or of its gradient, that are NaN or infinite.
    runs: tuple[str, ...]  # The command that prints it.

    def change(self, key: str, earlier: Stats | None) -> float | None:
        """The difference in the share of zeros, and for the others the ratio."""
        now, then = getattr(self, key), earlier and getattr(earlier, key)
        if now is None or then is None:
            return None
        return now - then if key == "zeros" else now / then if then else math.inf if now else 1.0


@command(
    "stats",
    Option("-s", "--sort", "The column to sort by.", "COLUMN", choices=(*_COLUMNS, *_CHANGES)),
    Option("-r", "--reverse", "Sort the other way."),
    Option("", "--since", "Add the change since this step. -10 is ten steps back.", "N", integer),
    Option("-t", "--tensors", "List only the rows that match.", "RE", pattern),
)
def stats(
    debugger: BaseDebugger, sort: str | None, reverse: bool, since: int | None, tensors: Pattern
) -> Document:
    """Give a row for each layer and each weight: its size, its gradient, and its update.

    Size is the number of elements. Update/weight is the RMS of this step's change to a weight, over
    that of the weight. Each layer of a scan has a row. Numbers sort from the largest down.
    """
    recording, earlier = debugger.recording, dict[str, Stats]()
    if since is None and sort in _CHANGES:
        raise UsageError(f"Sorting by {sort} needs a step to compare with, as in `--since 0`.")
    if since is not None:
        if recording.timeline is None or recording.step is None:
            raise UsageError("--since needs a run with steps, and this debugger is on none.")
        recording.timeline.require(since := since + recording.step if since < 0 else since)
        other = recording.timeline.recording(since)
        replay = Replay(other.graph.body, other.graph.arguments or (), Memory(debugger.budget))
        earlier = {row.name: row for row in _rows(other, replay, tensors)}
    columns = _COLUMNS | (_CHANGES if since is not None else {})
    rows = {row.name: row for row in _rows(recording, debugger.replay, tensors)}
    if not rows:
        what = f"matches {tensors.pattern!r:.80}" if tensors else "has a name"
        raise UsageError(
            f"No layer, weight or variable of this step {what}. `lt` lists its tensors."
        )
    data = {
        name: {key: getattr(row, key) for key in _COLUMNS}
        | {
            k: row.change(k.removesuffix("_change"), earlier.get(name))
            for k in columns
            if k in _CHANGES
        }
        for name, row in rows.items()
    }
    order = sorted(data, key=lambda n: _rank(sort, data[n][sort], rows[n])) if sort else list(data)
    data = {name: data[name] for name in (order[::-1] if reverse else order)}
    kept = [*(("--since", str(since)) if since is not None else ())]
    kept += [f"--tensors={tensors.pattern}"] if tensors else []
    header = [
        Link(words, ("stats", *kept, "-s", key, *["-r"] * (key == sort and not reverse)))
        for key, words in columns.items()
    ]
    table = Table([*header, ""], [list(_cells(rows[name], row)) for name, row in data.items()])
    title = "Layers and weights" + (f" in step {recording.step:,}" if debugger.across else "")
    title += f", and their change since step {since:,}" if since is not None else ""
    return Document(title, [table, *departure_rows(debugger)], data)


def _rank(key: str, value: float | str | None, row: Stats) -> tuple[int, float | str]:
    """NaN comes first and the unknown last. A change counts by its size, up or down."""
    if isinstance(value, str):
        return 0, value
    if value is None:
        return 2, 0
    if key in _CHANGES:
        value = abs(value) if key == "zeros_change" else abs(math.log(value)) if value else math.inf
    return (0, 0) if row.bad and key != "size" else (1, -value)


def _cells(row: Stats, numbers: dict[str, float | str | None]) -> Iterator[Cell]:
    forms = {"size": "{:,}", "zeros": "{:.0%}", "zeros_change": "{:+.0%}", "kind": "{}"}
    yield Link(row.name, row.runs)
    for key, value in list(numbers.items())[1:]:
        form = forms.get(key, "{:.3g}x" if key in _CHANGES else "{:.2e}")
        is_new = key in _CHANGES and value == math.inf
        yield "" if value is None else "was 0" if is_new else form.format(value)
    yield Text(f"{row.bad:,} NaN or inf" if row.bad else "", "bad")


def _listed(graph: Graph, weights: list[Tensor]) -> dict[str, tuple[str, Tensor]]:
    """The layers' outputs and the variables that lead to the loss, and then the weights."""
    derived, found = set[Tensor](), dict[str, tuple[str, Tensor]]()
    for node in graph.nodes:  # What is computed from a gradient is the optimizer's.
        if node.phase == "backward" or not derived.isdisjoint(node.inputs):
            derived.update(node.outputs)
    fed = set(weights)
    for node in graph.body.nodes:
        if not fed.isdisjoint(node.inputs):
            fed.update(node.outputs)
    if losses := dict.fromkeys(t.loss for t in weights if t.loss and not t.loss.node.parent):
        fed.intersection_update(upstream(losses, lambda tensor: tensor.node.inputs))
    for entry in overview(graph):
        tensor, name = entry.tensors[0], entry.name.removesuffix(":0")
        outermost = (tensor.node.enclosing() or [tensor.node])[0]
        is_forward = tensor not in derived and outermost.phase == "forward" == tensor.phase
        is_layer = is_forward and (not weights or not fed.isdisjoint(outermost.outputs))
        if is_layer and not entry.is_tree and is_float(tensor) and tensor.node.op != INPUT:
            found[name] = entry.kind or "module", tensor
    return found | {tensor.node.name: ("weight", tensor) for tensor in weights}


def _rows(recording: Recording, replay: Replay, pattern: Pattern) -> Iterator[Stats]:
    graph = recording.graph
    weights = [t for t in graph.inputs if t.cotangent] or parameters_of(graph, None)
    listed = {n: x for n, x in _listed(graph, weights).items() if not pattern or pattern.search(n)}
    tensors = list(dict.fromkeys(tensor for _, tensor in listed.values()))
    layers = stacked_layers(graph)
    stacks = {tensor: layers.get(tensor, 0) for tensor in tensors}
    slopes: dict[Tensor, list[Size]] = {}
    losses: dict[Tensor, list[Tensor]] = {}
    for tensor in tensors:
        with contextlib.suppress(UsageError):  # There is no loss, or it could be one of several.
            losses.setdefault(loss_for(graph, tensor), []).append(tensor)
    for loss, group in losses.items():
        for tensor, gradient in each_gradient(graph, replay, group, Loss(loss)):
            slopes[tensor] = _sizes(gradient, stacks[tensor])
    updated = _updated(recording, replay, [tensor for tensor in weights if tensor in stacks])
    collect_together(replay, tensors)
    for done, (name, (kind, tensor)) in enumerate(listed.items()):
        report("Measuring layers", done, len(listed))
        count, runs = stacks[tensor], ("pt", exact(tensor))
        try:
            value = to_numpy(value_at(replay, tensor, {}))
        except UnavailableError:
            yield Stats(name, kind, math.prod(tensor.shape), *[None] * 5, 0, runs)  # type: ignore[call-arg, arg-type]
            continue
        new = updated.get(tensor)
        moves = [] if new is None else _sizes(_difference(to_numpy(new), value), count)
        for i, size in enumerate(_sizes(value, count)):
            slope = slopes[tensor][i] if tensor in slopes else None
            ratio = moves[i].rms / size.rms if moves and size.rms else None
            part = ("pt", f"{exact(tensor)}[{i}]") if kind == "weight" else (*runs, "-n", str(i))
            yield Stats(
                f"{name}[{i}]" if count else name,
                kind,
                value.size // (count or 1),
                size.rms,
                size.largest,
                size.zeros,
                slope.rms if slope else None,
                ratio,
                size.bad or (slope.bad if slope else 0),
                part if count else runs,
            )


def _difference(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return new - old if np.iscomplexobj(old) else as_real(new) - as_real(old)


def _sizes(value: Value, layers: int) -> list[Size]:
    return list(map(Size.of, to_numpy(value))) if layers else [Size.of(value)]


def _updated(recording: Recording, replay: Replay, weights: list[Tensor]) -> dict[Tensor, Value]:
    """The weights as this step left them, where that is known."""
    timeline, step = recording.timeline, recording.step
    if not isinstance(timeline, runtime.RunSteps) or step is None or len(timeline) == 1:
        return {
            old: replay.value(new) for old, new in _results_for(recording.graph, weights).items()
        }
    found: dict[Tensor, Value] = {}
    with contextlib.suppress(NoHistoryError):
        if step + 1 == len(timeline):
            found = dict(zip(weights, timeline.carried_on(step, weights)))
        else:
            graph = timeline.recording(step + 1).graph
            given = dict(zip(graph.inputs, graph.arguments or ()))
            same = counterparts(recording.graph, weights, graph)
            found = {old: given[new] for old, new in same.items() if new in given}
    return {t: x for t, x in found.items() if not isinstance(x, Missing) and x.shape == t.shape}


def _results_for(graph: Graph, weights: list[Tensor]) -> dict[Tensor, Tensor]:
    """With no next step to tell by: the one result that is a weight plus or minus something."""
    found: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in weights}
    for result in dict.fromkeys(graph.outputs):
        terms = upstream([result], lambda t: t.node.inputs if t.node.op in _ADDING else ())
        for weight in found.keys() & terms.keys():
            found[weight] += [result] * (
                result.shape == weight.shape and result.phase != "backward"
            )
    return {weight: results[0] for weight, results in found.items() if len(results) == 1}
