"""`Profile`: the costs of a graph, as data and as a report."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax

from .._compat import jaxprs
from .._display import Document, Row, Table, Text, amount, size_text
from .._progress import shown
from .._source import cell_label
from ..errors import ToolkitError, UnavailableError, UsageError
from ..graph import Graph, Node, Tensor, walk
from ..replay import Replay
from ._cost import Cost, Sizes, cost_of, has_rule
from ._model import model_summary, parameters_of
from ._peak_memory import Peak, origin_of, peak_of
from ._run_counts import RunCounts

Key = TypeVar("Key", bound=Hashable)
_MEASURES = ("flops", "transcendentals", "bytes")


class Profile:
    """What one run of a graph costs, counted from its shapes. Printed or shown, it is a report.

    `sizes` gives the values of symbolic sizes. `parameters` is a regular expression for the inputs
    that are the model's parameters, which are otherwise told by their names and gradients.
    """

    def __init__(
        self,
        graph: Graph,
        sizes: Mapping[str, int] | None = None,
        parameters: str | None = None,
        replay: Replay | None = None,
    ) -> None:
        self.graph, self._sizes = graph, Sizes(dict(sizes or {}))
        if not all(type(size) is int and size >= 0 for size in self._sizes.values.values()):
            raise UsageError(f"`sizes` maps symbols to whole numbers, not as in {sizes!r:.80}.")
        runs = RunCounts(graph.body, self._sizes, replay)
        self.runs: Mapping[Node, int] = +runs.counts
        self.notes = [f"{node.name} {note}." for node, note in runs.notes.items()]
        self.costs: dict[Node, Cost] = {}  # Over all of a node's runs, with those of its bodies.
        for node in walk(graph.body):
            within = (self.costs[child] for body in node.bodies for child in body.nodes)
            own = Cost() if node.inner else cost_of(node, self._sizes) * runs.counts[node]
            self.costs[node] = sum(within, own)
        if unknown := sorted({n.op for n in self.runs if not (n.inner or has_rule(n))}):
            self.notes.append(
                f"With no rule, these count one FLOP an element: {', '.join(unknown)}."
            )
        self.total = sum((self.costs[node] for node in graph.body.nodes), Cost())
        found = parameters_of(graph, parameters)
        self.parameters: dict[Tensor, int] = {t: math.prod(self._sizes.shape(t)) for t in found}

    @property
    def flops(self) -> int:
        return self.total.flops

    @property
    def bytes(self) -> int:
        return self.total.bytes

    @property
    def parameter_count(self) -> int:
        return sum(self.parameters.values())

    @functools.cached_property
    def peak(self) -> Peak:
        """The most memory that is live at once, with no fusion and no donation."""
        return peak_of(self.graph.body, self._sizes, self.runs)

    def __getitem__(self, name: str) -> Cost:
        """The cost of a node, or of a scope."""
        inside = (self.graph.directory.scope(name) or name.rstrip("/")) + "/"
        scope = self._grouped(lambda node: node.name.startswith(inside)).get(True)
        return scope or self.costs[self.graph.node(name)]

    def by_node(self) -> dict[str, Cost]:
        """Like the other groupings, it has the costliest first and adds up to the total."""
        return self._grouped(lambda node: node.name)

    def by_op(self) -> dict[str, Cost]:
        return self._grouped(lambda node: node.op)

    def by_phase(self) -> dict[str, Cost]:
        return self._grouped(lambda node: node.phase)

    def by_scope(self, depth: int | None = None) -> dict[str, Cost]:
        """By each node's scope, or the first `depth` parts of it. The top level is "".

        Derivative code counts under `gradients/` and the scope of the node that it differentiates.
        """

        def scope(node: Node) -> str:
            forward = node.differentiates
            name = f"gradients/{forward.name}" if forward else node.name
            return "/".join(name.split("/")[:-1][:depth])

        return self._grouped(scope)

    def by_line(self) -> dict[tuple[str | None, int | None], Cost]:
        """By the user's file and line. Derivative code counts for its forward line."""
        return self._grouped(lambda node: (node.file, node.line))

    def _grouped(self, key: Callable[[Node], Key]) -> dict[Key, Cost]:
        found: defaultdict[Key, Cost] = defaultdict(Cost)
        for node in self.graph.nodes:
            whole = not node.inner or node.is_library_call
            if whole and self.costs[node] != Cost():
                found[key(node)] += self.costs[node]
        return dict(sorted(found.items(), key=lambda item: (-item[1].flops, -item[1].bytes)))

    def xla(self) -> Cost:
        """XLA's own analysis, after it has simplified and fused the graph. This compiles it.

        XLA counts a loop's body once, and a LAPACK call as nothing.
        """
        found = self._compiled.cost_analysis() or {}
        keys = "flops", "transcendentals", "bytes accessed"
        return Cost(*(max(round(found.get(key, 0)), 0) for key in keys))

    def xla_peak(self) -> int:
        """The bytes that XLA sets aside for the graph, once compiled for the default device.

        They are those of the inputs, the results and the temporaries, with nothing donated.
        """
        if (found := self._compiled.memory_analysis()) is None:
            raise UnavailableError("XLA gives no analysis of memory for this device.")
        given = found.argument_size_in_bytes + found.output_size_in_bytes
        return int(given - found.alias_size_in_bytes + found.temp_size_in_bytes)

    @functools.cached_property
    def _compiled(self) -> jax.stages.Compiled:
        specs = [jax.ShapeDtypeStruct(self._sizes.shape(t), t.dtype) for t in self.graph.inputs]
        with jaxprs.eagerly():
            return self.graph.compiled.lower(*specs).compile()

    def model_summary(self) -> Document:
        """The parameters, layer by layer."""
        return model_summary(self.parameters, self._sizes)

    def report(self, rows: int = 10, xla: bool = True) -> Document:
        """The totals, and the costliest scopes, lines, nodes and tensors.

        With `xla` it compiles the graph, to show XLA's peak memory too.
        """
        with shown():
            return _report(self, rows, xla)

    def to_graphviz(self, by: str = "flops", **options: Any) -> Any:
        """The graph coloured by "flops", "transcendentals" or "bytes"."""
        return self.graph.to_graphviz(cost=self._measure(by), **options)

    def widget(self, by: str = "flops", **options: Any) -> Any:
        """The interactive viewer, coloured in the same way."""
        return self.graph.widget(cost=self._measure(by), **options)

    def _measure(self, by: str) -> dict[Node, int]:
        if by not in _MEASURES:
            raise UsageError(f"`by` is one of {', '.join(_MEASURES)}, not {by!r:.80}.")
        return {node: getattr(cost, by) for node, cost in self.costs.items()}

    def __repr__(self) -> str:
        return str(self.report())

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def _xla_peak(profile: Profile) -> str:
    try:
        return size_text(profile.xla_peak())
    except (ToolkitError, RuntimeError, TypeError, ValueError) as error:
        return f"not known, as the graph does not compile here: {str(error).splitlines()[0]:.200}"


def _report(profile: Profile, rows: int, xla: bool) -> Document:
    total, peak = profile.total, profile.peak

    def table(title: str, costs: Mapping[str, Cost]) -> list[Row | Table]:
        cells = [
            [name, amount(c.flops), f"{c.flops / (total.flops or 1):.1%}", size_text(c.bytes)]
            for name, c in itertools.islice(costs.items(), rows)
        ]
        return [Row(), Table([title, "FLOPs", "Share", "Bytes"], cells), *more(len(costs))]

    def more(count: int) -> list[Row]:
        return [Row(Text(f"… and {count - rows:,} more", "dim"))] * (count > rows)

    totals = [
        ["FLOPs", amount(total.flops)],
        ["Transcendentals", amount(total.transcendentals)],
        ["Bytes read and written", size_text(total.bytes)],
        [
            "Peak live memory",
            size_text(peak.bytes) + (f", at {peak.node.name}" if peak.node else ""),
        ],
        *([["XLA's peak, with fusion", _xla_peak(profile)]] if xla else []),
        ["Parameters", f"{profile.parameter_count:,}"],
    ]
    lines = profile.by_line()
    labels = {file: cell_label(file) or os.path.basename(file) for file, _ in lines if file}
    if len(set(labels.values())) < len(labels):
        labels = {file: file for file in labels}
    places = {f"{labels[f]}:{n}" if f else "(none)": cost for (f, n), cost in lines.items()}
    live: list[list[str]] = []
    for tensor, size in itertools.islice(peak.tensors.items(), rows):
        name, node = origin_of(tensor)
        place = (
            f"{labels.get(node.file, os.path.basename(node.file))}:{node.line}" if node.file else ""
        )
        live.append([name, tensor.type, size_text(size), place])
    blocks = [
        Table([], totals),
        *(Row(Text(note, "dim")) for note in profile.notes),
        *table("Scope", {name or "(top level)": c for name, c in profile.by_scope().items()}),
        *table("Line", places),
        *table("Node", profile.by_node()),
        Row(),
        Table(["Live at the peak", "Type", "Bytes", "Line"], live),
        *more(len(peak.tensors)),
    ]
    return Document("Cost of one run, counted from shapes, with no fusion", blocks, profile)
