"""A profile as documents."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .._display import Document, Row, Table, Text, amount, size_text
from .._source import cell_label
from ..graph import Tensor
from ._cost import Cost, Sizes

if TYPE_CHECKING:
    from ._profile import Profile


def report(profile: Profile, rows: int) -> Document:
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
        ["Parameters", f"{profile.parameter_count:,}"],
    ]
    lines = profile.by_line()
    labels = {file: cell_label(file) or os.path.basename(file) for file, _ in lines if file}
    if len(set(labels.values())) < len(labels):
        labels = {file: file for file in labels}
    places = {f"{labels[f]}:{n}" if f else "(none)": cost for (f, n), cost in lines.items()}
    live = [[t.name, t.type, size_text(n)] for t, n in itertools.islice(peak.tensors.items(), rows)]
    blocks = [
        Table([], totals),
        *(Row(Text(note, "dim")) for note in profile.notes),
        *table("Scope", {name or "(top level)": c for name, c in profile.by_scope().items()}),
        *table("Line", places),
        *table("Node", profile.by_node()),
        Row(),
        Table(["Live at the peak", "Type", "Bytes"], live),
        *more(len(peak.tensors)),
    ]
    return Document("Cost of one run, counted from shapes, with no fusion", blocks, profile)


def model_summary(profile: Profile, sizes: Sizes) -> Document:
    layers: defaultdict[str, list[Tensor]] = defaultdict(list)
    for tensor in profile.parameters:
        layers[tensor.node.name.rpartition("/")[0] or tensor.node.name].append(tensor)
    counts = {name: sum(profile.parameters[t] for t in layer) for name, layer in layers.items()}
    cells = [
        [
            name,
            ", ".join(f"{t.node.name.rpartition('/')[2]} {t.type}" for t in layer),
            f"{counts[name]:,}",
            size_text(sum(map(sizes.nbytes, layer))),
        ]
        for name, layer in layers.items()
    ]
    nbytes = size_text(sum(map(sizes.nbytes, profile.parameters)))
    advice = "No input looks like a parameter. Say which are: `graph.profile(parameters='w|b')`."
    block = Table(["Layer", "Tensors", "Parameters", "Bytes"], cells) if cells else Row(advice)
    return Document(f"{profile.parameter_count:,} parameters, in {nbytes}", [block], counts)
