"""A view as a `graphviz.Digraph`. Ids are generated, and users' words appear only escaped."""

from __future__ import annotations

import html
from collections.abc import Collection, Mapping
from typing import Any

import graphviz

from .._display import picture_views
from ..graph import Node
from . import _labels
from ._layout import lay_out
from ._outline import Group
from ._paint import HUES, Tint, phase_of
from ._view import Box, Cluster, Edge, Stub, View

_FONT = "Helvetica,Arial,sans-serif"
_LAYERS = ("scope", "repeat", "copies")
_INK, _DIM, _LINE = "#1f2430", "#5c6470", "#8a919c"  # The page's styles find text by these.


class Digraph(graphviz.Digraph):
    """One that a notebook can show, and `pipe` can draw, with no `dot` program installed."""

    def pipe(self, format: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if args or self.engine != "dot" or kwargs.keys() - {"encoding"}:
            return super().pipe(format, *args, **kwargs)
        drawn = lay_out(self.source, format or self.format)
        return drawn.decode(encoding) if (encoding := kwargs.get("encoding")) else drawn

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        views = super()._repr_mimebundle_(*args, **kwargs)
        return views | (picture_views(svg, "Graph") if (svg := views.get("image/svg+xml")) else {})


_FEW_BOXES = 12  # An overview with more has no room for the types on its edges.


def to_digraph(view: View, tints: Mapping[Box, Tint], marked: Collection[Node] = ()) -> Digraph:
    ranksep, height = ("0.17", "0.26") if view.is_overview else ("0.2", "0.3")
    dot = Digraph(
        graph_attr=_text(10, _DIM, nodesep="0.22", ranksep=ranksep, pad="0.15", tooltip=" ")
        | {"newrank": "true"},
        node_attr=_text(11, _INK, shape="box", height=height, width="0.5", margin="0.09,0.03"),
        edge_attr=_text(9, _DIM, color=_LINE, arrowsize="0.55", tooltip=" "),
    )
    stubs = {stub.target: stub for stub in view.stubs}
    sources = {edge.source for edge in view.edges}
    bold = set(map(view.showing, marked))
    graphs = {view.root: dot} | {cluster: _cluster(cluster) for cluster in view.clusters}
    for cluster in (*reversed(view.clusters), view.root):  # Each is whole before it is added.
        graph = graphs[cluster]
        for item in cluster.items:
            if isinstance(item, Cluster):
                graph.subgraph(graphs[item])
                continue
            graph.node(item.id, **_box(item, view, tints[item], item not in sources, item in bold))
            if stub := stubs.get(item):
                graph.node(stub.id, **_stub(stub))
    is_bare = view.is_overview and len(view.boxes) > _FEW_BOXES
    for edge in view.edges:
        dot.edge(edge.source.id, edge.target.id, **_edge(edge, is_bare))
    for stub in view.stubs:
        dot.edge(stub.id, stub.target.id, id=f"{stub.id}-{stub.target.id}", style="dotted")
    return dot


def _text(size: int, ink: str, **more: str) -> dict[str, str]:
    return {"fontname": _FONT, "fontsize": str(size), "fontcolor": ink, **more}


def _plain(*lines: str) -> str:
    """Lines for a quoted attribute, in which Graphviz would read escapes and entities."""
    return graphviz.nohtml("\\n".join(graphviz.escape(x.replace("&", "&amp;")) for x in lines))


def _markup(text: str) -> str:
    return html.escape(text).replace("\\", "\\\\")


def _over_white(tint: Tint) -> str:
    channels = (255 - round((255 - x) * tint.strength) for x in bytes.fromhex(tint.hue[1:]))
    return "#" + bytes(channels).hex()


def _box(box: Box, view: View, tint: Tint, last: bool, bold: bool) -> dict[str, str]:
    phase, closed = phase_of(box), isinstance(box.part, Group)
    title = _markup("∂ " * (phase == "backward") + _labels.title(box)) or " "
    gives = _labels.types(box.node.outputs) if last and box.node else ""
    facts = [_labels.summary(box, view)] if view.is_overview else [_labels.detail(box), gives]
    detail = " · ".join(filter(None, [*facts, _labels.short(tint.note)]))
    label = f"<b>{title}</b>" if isinstance(box.part, Group) and box.part.kind in _LAYERS else title
    if closed:
        label += f'<font color="{_DIM}">  +</font>'
    lines = [label, f'<font point-size="9" color="{_DIM}">{_markup(detail)}</font>']
    cells = [f"<td>{line}</td>" for line in lines[: 1 + bool(detail)]]
    rows = (
        "<tr>" + ('<td width="4"></td>' if view.is_overview else "</tr><tr>").join(cells) + "</tr>"
    )
    styles = ["filled", *["rounded"] * (phase != "backward"), *["dashed"] * _labels.is_pending(box)]
    return {
        "label": f'<<table border="0" cellpadding="0" cellspacing="2">{rows}</table>>',
        "id": box.id,
        "class": "box",
        "tooltip": _plain(*_labels.tooltip(box)),
        "style": ",".join(styles),
        "color": tint.hue,
        "fillcolor": _over_white(tint),
        "penwidth": "2.5" if bold else "1",
    }


def _stub(stub: Stub) -> dict[str, str]:
    return _text(9, _DIM, shape="plaintext", height="0", margin="0.02", id=stub.id) | {
        "label": _plain(_labels.origins(stub)),
        "class": "stub",
        "tooltip": _plain(*(_labels.short(tensor.name, 200) for tensor in stub.tensors[:12])),
    }


def _cluster(cluster: Cluster) -> Digraph:
    group = cluster.group
    made_up = group.kind in ("statement", "range", "copies", "repeat")
    return Digraph(
        f"cluster_{cluster.id}",
        graph_attr={
            "id": cluster.id,
            "label": _plain(_labels.heading(cluster)),
            "tooltip": _plain(_labels.short(group.path or group.label, 300)),
            "labeljust": "l",
            "style": "rounded,filled" + ",dotted" * made_up,
            "color": HUES["plain"],
            "fillcolor": HUES["plain"] + "10",
            "penwidth": "1.6" if group.owner else "0.6",
        },
    )


def _edge(edge: Edge, is_bare: bool) -> dict[str, str]:
    look = {"id": f"{edge.source.id}-{edge.target.id}"}
    if edge.carried:
        return look | {"style": "dashed", "constraint": "false", "xlabel": "next"}
    lines = [] if is_bare else [_labels.types(edge.tensors)]
    if moved := _labels.transfer(edge):
        lines.append(moved)
        look |= {"penwidth": "2.2", "color": _INK, "class": "transfer"}
    label = {"label": _plain(*(f" {line} " for line in lines))} if lines else {}
    return look | label | {"weight": "3"}
