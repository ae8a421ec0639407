"""The debugger widget's side in the kernel: it joins the panes, and runs commands."""

from __future__ import annotations

import contextlib
import pathlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..._display import STYLE, Document, Row, Table, Text, to_html
from ...errors import ToolkitError, UsageError
from ...graph import Node, Tensor, is_inexact
from ...viz import Picture
from ...viz.widgets import SCRIPTS, STATIC_NOTE, Handler, Viewer, Widget
from .. import _parse
from .._commands import counted, exact, source_link
from .._commands._registry import find_command
from .._replay._locate import Iteration
from . import _node
from ._pictures import node_health
from ._tensors import TensorList
from ._values import ValuePane

if TYPE_CHECKING:
    from .._debugger import Debugger

PAGE_ROWS = 100
_KEPT_OUTPUTS = 20
_STATIC_ROWS = 15
_WEB = pathlib.Path(__file__).with_name("web")
_SCRIPTS = [
    _WEB / f"{name}.js" for name in ("health", "list", "plots", "value", "console", "debugger")
]


def widget(
    debugger: Debugger,
    select: str | Tensor | None,
    iteration: Iteration,
    preface: Document | None = None,
) -> Widget:
    """With a `preface`, the widget shows that, and opens beneath it at the press of a button."""
    session = Session(debugger, select, iteration, preface)
    return Widget(session, (*SCRIPTS, *_SCRIPTS), STYLE)


class Panes:
    """What the widget knows about one step. It stays on that step until the page opens another."""

    def __init__(self, debugger: Debugger, centre: Node | None) -> None:
        self.graph = debugger.graph
        self.list = TensorList(self.graph, debugger.replay)
        self.value = ValuePane(self.graph, debugger.replay)
        self.source = _node.SourcePane(self.graph, debugger.sources)
        picture = Picture(self.graph, debugger.sources, health=node_health(self.list.scan))
        if centre and len(self.graph.nodes) > picture.max_boxes:
            picture.look_at([centre])
        self.viewer = Viewer(picture)


class Session:
    def __init__(
        self,
        debugger: Debugger,
        select: str | Tensor | None,
        iteration: Iteration,
        preface: Document | None,
    ) -> None:
        self._debugger, self._preface, self._epoch = debugger, preface, 0
        tensor = (
            select
            if select is None or isinstance(select, Tensor)
            else debugger.graph.tensor(select)
        )
        self._first = exact(tensor) if tensor else None
        self._iteration = _numbers(iteration)
        self._outputs: dict[int, Document] = {}
        self.panes = self._new_panes()

    def _new_panes(self, name: str | None = None) -> Panes:
        start = self._start(name)
        return Panes(self._debugger, self._debugger.graph.node(start) if start else None)

    def epoch(self) -> int:
        """A number that changes when the debugger moves to another step."""
        return self._epoch + (self.panes.graph is not self._debugger.graph)

    def handlers(self) -> Mapping[str, Handler]:
        def late(path: str) -> Callable[..., Any]:  # The panes may be replaced while it waits.
            pane, method = path.split(".")
            return lambda **args: getattr(getattr(self.panes, pane), method)(**args)

        return {
            "preface": Handler(lambda: to_html(self._preface) if self._preface else "", "quick"),
            "open": Handler(self.open, "quick"),
            "epoch": Handler(self.epoch, "quick"),
            "node": Handler(self.node, "quick"),
            "subject": Handler(self.subject, "quick"),
            "rows": Handler(late("list.rows"), "quick"),
            "numbers": Handler(late("value.numbers"), "quick"),
            "complete": Handler(self.complete, "quick"),
            "page": Handler(self.page, "quick"),
            "search": Handler(late("viewer.search"), "quick"),
            "draw": Handler(late("viewer.draw"), "graph"),
            "export": Handler(late("viewer.export"), "graph"),
            "value": Handler(late("value.value"), "values"),
            "scan": Handler(lambda: len(self.panes.list.scan()), "values"),
            "health": Handler(late("list.health"), "values", yields=True),
            "command": Handler(self.command, "values", newest_only=False),
        }

    def _start(self, wanted: str | None = None) -> str | None:
        """What to select: `wanted`, the name given, or else a result, a scalar if there is one."""
        graph = self._debugger.graph
        for name in filter(None, [wanted, self._first]):
            with contextlib.suppress(ToolkitError):
                graph.node(name)
                return name
        losses = [t for t in graph.outputs if not t.shape and is_inexact(t.dtype)]
        parts: list[Node | Tensor] = [*losses, *graph.outputs, *graph.nodes[-1:]]
        return exact(parts[0]) if parts else None

    def _title(self) -> str:
        step = self._debugger.recording.step
        tensors = counted(len(self.panes.list.tensors), "tensor")
        return tensors if step is None else f"Step {step:,} · {tensors}"

    def open(self, name: str | None = None) -> dict[str, Any]:
        """Where to start, staying on `name` if this step has it too."""
        if (epoch := self.epoch()) != self._epoch:
            self.panes, self._epoch = self._new_panes(name), epoch
        error = self._debugger.recording.error
        return {
            "title": self._title(),
            "epoch": self._epoch,
            "name": self._start(name),
            "iteration": self._iteration,
            "problem": f"The run raised {type(error).__name__}: {error}" if error else "",
        }

    def node(self, name: str) -> dict[str, Any]:
        if self.epoch() != self._epoch:
            return {"epoch": self.epoch()}
        node, slot = self.panes.graph.directory.find(name)
        tensor = node.outputs[slot or 0] if node.outputs else None
        sharding = tensor and getattr(tensor.sharding, "spec", None)
        facts = [node.op, tensor and tensor.type, node.phase, node.device, sharding]
        return {
            "epoch": self._epoch,
            "name": exact(tensor or node),
            "title": (tensor or node).name,
            "tensor": tensor is not None,
            "facts": " · ".join(dict.fromkeys(str(fact) for fact in facts if fact)),
            "html": to_html(_node.connections(self.panes.graph, node)),
            "source": self.panes.source.around(node),
        }

    def complete(self, line: str) -> dict[str, Any]:
        """The words for the end of a line, and the part of the line that stays."""
        words = self._debugger.complete(line)
        return {
            "words": words,
            "head": line[: _parse.split(line + "\0")[-1].start] if words else line,
        }

    def command(self, line: str) -> dict[str, Any]:
        """The first page of a command's output, and what it asks the panes to show."""
        document = self._debugger.command(line)
        number = max(self._outputs, default=0) + 1
        self._outputs[number] = Document(document.title, document.blocks)  # Without its arrays.
        self._outputs.pop(number - _KEPT_OUTPUTS, None)
        return self.page(number, 0) | self.subject(line, document.data) | {"epoch": self.epoch()}

    def subject(self, line: str, data: Any = None) -> dict[str, Any]:
        """The tensor, iteration and slice that a command is about, if any, without running it."""
        if isinstance(data, Picture):
            focus = list(map(exact, data.focus))
            return {"focus": focus} | ({"name": focus[-1]} if focus else {})
        with contextlib.suppress(ToolkitError):
            first, *words = _parse.split(line) or _parse.split("help")
            command = find_command(first.text)
            if (name := getattr(data, "tensor", None)) is not None:  # A diagnosis.
                given = {
                    "number": getattr(data, "iteration", None),
                    "index": getattr(data, "index", None),
                }
                name, part = exact(name) if isinstance(name, Tensor) else name, None
            elif command.arguments and command.arguments[0].kind in ("node", "input"):
                given = command.parse(words)
                name, part = _parse.name_and_slice(given[command.arguments[0].name] or "")
            else:
                return {}
            self._debugger.graph.node(name)
            numbers = {"iteration": "number", "shard": "shard", "element": "index"}
            found = {key: _numbers(given.get(option)) for key, option in numbers.items()}
            return {"name": name, "slice": part, **found}
        return {}

    def page(self, output: int, start: int) -> dict[str, Any]:
        if (document := self._outputs.get(output)) is None:
            raise UsageError("That output is no longer kept. Run its command again.")
        return {
            "output": output,
            "html": to_html(document.page(start, PAGE_ROWS)),
            "start": start,
            "rows": PAGE_ROWS,
            "length": document.length,
        }

    def static(self) -> dict[str, str]:
        document = self._preface or self._summary()
        return {"text/plain": str(document), "text/html": document._repr_html_()}

    def _summary(self) -> Document:
        """The selected node and the tensors that lead up to it. It computes nothing."""
        self.open()
        tensors, blocks, end = self.panes.list.tensors, list[Row | Table](), 0
        if name := self._start():
            node = self._debugger.graph.node(name)
            blocks += [Row(Text(node.name, "strong"), f" = {node.op}")]
            if frame := node.frame:
                text = self._debugger.sources.line(frame.file, frame.line).strip()[:200]
                blocks += [Row(source_link(self._debugger, frame), "  ", Text(text, "code"))]
            blocks += [
                *_node.connections(self.panes.graph, node).page(0, _STATIC_ROWS).blocks,
                Row(),
            ]
            end = next((i + 1 for i, tensor in enumerate(tensors) if tensor.node is node), 0)
        shown = tensors[max(0, end - _STATIC_ROWS) :][:_STATIC_ROWS]
        rows = [
            [t.name, t.node.op, t.type, source_link(self._debugger, t.node.frame)] for t in shown
        ]
        blocks += [Table(["Tensor", "Op", "Type", "Line"], rows), Row(Text(STATIC_NOTE, "dim"))]
        return Document(f"Debugger: {self._title()}", blocks)

    def close(self) -> None:
        self._debugger.release()


def _numbers(iteration: Any) -> list[int] | None:
    if iteration is None:
        return None
    return list(map(int, iteration if isinstance(iteration, tuple | list) else [iteration]))
