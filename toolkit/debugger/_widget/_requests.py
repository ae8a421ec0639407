"""The debugger widget's side in the kernel: it joins the panes, and runs commands."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
import shlex
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..._cache import Cache
from ..._display import STYLE, Document, Plot, Row, Table, Text, counted, plain, to_html
from ..._values import is_inexact
from ...analysis import counterparts
from ...errors import ToolkitError, UsageError
from ...graph import Graph, Node, Tensor
from ...viz import Picture, node_health
from ...viz.widgets import SCRIPTS, STATIC_NOTE, Backend, Handler, Reply, Viewer, Widget
from .. import _commands
from .._base import BaseDebugger, Start
from .._commands import COMMANDS, SavedNote, find_command, find_sliced
from .._diagnosis import Diagnosis
from .._links import as_numbers, exact, source_link
from . import _node_pane, _time_axis
from ._list_pane import TensorList
from ._value_pane import ValuePane

PAGE_ROWS = 100
_KEPT_OUTPUTS = 20
_STATIC_ROWS = 15
_WEB = pathlib.Path(__file__).with_name("web")
_SCRIPTS = [
    _WEB / f"{name}.js"
    for name in ("health", "list", "plots", "steps", "value", "console", "debugger")
]


def widget(debugger: BaseDebugger, start: Start, preface: Document | None = None) -> Widget:
    """With a `preface`, the widget shows that, and opens beneath it at the press of a button."""
    return page_for(DebuggerBackend(debugger, start, preface))


def page_for(backend: Backend) -> Widget:
    return Widget(backend, (*SCRIPTS, *_SCRIPTS), STYLE)


class Panes:
    """What a view knows about one step. It stays on that step even if the debugger moves on.

    `epoch` is the number by which the page knows it.
    """

    def __init__(self, debugger: BaseDebugger, epoch: int) -> None:
        self.debugger, self.recording, self.epoch = debugger, debugger.recording, epoch
        self.graph, self.sources = self.recording.graph, debugger.sources
        self.list = TensorList(self.graph, debugger.replay)
        self.value = ValuePane(self.graph, debugger.replay)
        self.source = _node_pane.SourcePane(self.graph, self.sources)

    def draw_around(self, name: str | None) -> None:
        """Draw a large graph round a tensor or, given none, as an overview."""
        picture = Picture(self.graph, self.sources, health=node_health(self.list.scan))
        if name and len(self.graph.nodes) > picture.max_boxes:
            picture.look_at([self.graph.node(name)])
        self.viewer = Viewer(picture)

    def find(self, name: str) -> Node | Tensor:
        """The tensor that a name selects, or its node if that has no outputs."""
        node, slot = self.graph.directory.find(name)
        return node.outputs[slot or 0] if node.outputs else node

    def selection(self, *wanted: str | None) -> str | None:
        """The first of these names that the step has, or else a result, a scalar if it can."""
        for name in filter(None, wanted):
            with contextlib.suppress(ToolkitError):
                self.graph.node(name)
                return name
        losses = [t for t in self.graph.outputs if not t.shape and is_inexact(t.dtype)]
        parts: list[Node | Tensor] = [*losses, *self.graph.outputs, *self.graph.nodes[-1:]]
        return exact(parts[0]) if parts else None

    def title(self) -> str:
        step, tensors = self.recording.step, counted(len(self.list.tensors), "tensor")
        return tensors if step is None else f"Step {step:,} · {tensors}"


class _Plotted(NamedTuple):
    graph: Graph
    tensor: Tensor
    options: tuple[str, str]  # The slice and the reduction.
    document: Document


def _structure_of(graph: Graph) -> Graph:
    """To be kept past its step, a graph must let go of that step's arrays."""
    return dataclasses.replace(graph, arguments=None)


class DebuggerBackend:
    """One view of a debugger. It is on the debugger's step, or on an earlier one that `why` named.

    Only `open` changes the step that the panes answer for, so the page always knows which it is.
    """

    panes: Panes

    def __init__(self, debugger: BaseDebugger, start: Start, preface: Document | None) -> None:
        self._debugger, self._start, self._preface = debugger, start, preface
        self._steps: list[Panes] = []  # The debugger's own, and then the earlier one, if any.
        self._lock = threading.Lock()  # Commands and other requests run in threads of their own.
        self._outputs = Cache[int, Document](_KEPT_OUTPUTS)
        self._selected: tuple[str, Graph, Tensor] | None = None
        self._series: _Plotted | None = None

    def fork(self) -> DebuggerBackend:
        return DebuggerBackend(self._debugger, self._start, self._preface)

    def _step(self, epoch: int | None = None) -> Panes:
        """The step with that number, or else the debugger's own, which `run` may have moved."""
        with self._lock:
            if not self._steps or self._steps[0].recording is not self._debugger.recording:
                self._steps = [self._new_panes(self._debugger)]
            return next((panes for panes in self._steps if panes.epoch == epoch), self._steps[0])

    def _new_panes(self, debugger: BaseDebugger) -> Panes:
        return Panes(debugger, self._steps[-1].epoch + 1 if self._steps else 0)

    def _keep_earlier(self, debugger: BaseDebugger) -> Panes:
        debugger.filters, debugger.budget = self._debugger.filters, self._debugger.budget
        with self._lock:
            self._steps[1:] = [self._new_panes(debugger)]
            return self._steps[1]

    def epoch(self) -> int:
        """The step that the page should be on."""
        return self._step(self.panes.epoch).epoch

    def handlers(self) -> Mapping[str, Handler]:
        def late(path: str) -> Callable[..., object]:  # The panes may be replaced while it waits.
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
            "first_bad": Handler(late("value.first_bad"), "values", yields=True),
            "scan": Handler(lambda: len(self.panes.list.scan()), "values"),
            "health": Handler(late("list.health"), "values", yields=True),
            "strip": Handler(lambda width: _time_axis.strip(self._debugger, width), "steps"),
            "series": Handler(self.series, "steps"),
            "step": Handler(self.step, "values"),
            "command": Handler(self.command, "values", newest_only=False),
        }

    def open(self, name: str | None = None, epoch: int | None = None) -> Reply:
        """Move the panes to a step, and say where to start: on `name`, if that step has it too."""
        panes, start = self._step(epoch), self._start
        name = name and self._counterpart(name, panes)
        is_chosen, name = bool(name or start.name), panes.selection(name, start.name)
        panes.draw_around(name if is_chosen else None)
        self.panes, error = panes, panes.recording.error
        problems = [f"The run raised {type(error).__name__}: {error}"] if error else []
        problems += [
            f"This step is in doubt: {doubt}." for doubt in [panes.recording.doubt] if doubt
        ]
        if start.step not in (None, panes.recording.step):
            problems += [f"The diagnosis is of step {start.step:,}, and the panes show another."]
            start = Start()
        return {
            "title": panes.title(),
            "epoch": panes.epoch,
            "kept": [kept.epoch for kept in self._steps],
            "name": name,
            "problem": "\n".join(problems),
            "step": panes.recording.step,
            "axis": _time_axis.axis(self._debugger),
            **start.place(),
        }

    def _counterpart(self, name: str, panes: Panes) -> str:
        """The name, in another step, of what the page has selected. Its number may differ there."""
        if self._selected and self._selected[0] == name:
            _, graph, tensor = self._selected
            if same := counterparts(graph, [tensor], panes.graph).get(tensor):
                return exact(same)
        return name

    def step(self, number: int) -> Reply:
        """Move the debugger. The page then opens the step that the reply names."""
        if self._debugger.recording.step != number:
            self._debugger.command(f"step {number:d}")
        self._start = Start()  # A diagnosis that it opened with has been left on purpose.
        return {"epoch": self._step().epoch}

    def series(self, name: str, slice: str, reduce: str, width: int, height: int) -> Reply:
        """The "Over steps" view of a tensor. The latest is kept, for when the step changes."""
        panes, cut = self.panes, slice.strip().removeprefix("[").removesuffix("]")
        tensor, document = panes.graph.tensor(name), None
        if self._series and self._series.options == (cut, reduce) and panes.debugger.across:
            same = counterparts(self._series.graph, [self._series.tensor], panes.graph)
            document = self._series.document if tensor in same.values() else None
        if document is None:
            words = ["plot", f"{name}[{cut}]" if cut else name, *["-r", reduce] * bool(reduce)]
            document = panes.debugger.command(shlex.join(words))
            document = Document(document.title, document.blocks)
            if panes.debugger.across:
                self._series = _Plotted(_structure_of(panes.graph), tensor, (cut, reduce), document)
        plots = [dataclasses.replace(x, height=height) for x in _time_axis.plots_in(document)]
        notes = [plain(block) for block in document.blocks if isinstance(block, Row)]
        return {"svg": _time_axis.drawing(plots, width), "note": " ".join(notes)}

    def node(self, name: str) -> Reply:
        panes = self.panes
        if (epoch := self.epoch()) != panes.epoch:
            return {"epoch": epoch}
        part = panes.find(name)
        node, tensor = (part.node, part) if isinstance(part, Tensor) else (part, None)
        self._selected = (exact(part), _structure_of(panes.graph), tensor) if tensor else None
        sharding = tensor and getattr(tensor.sharding, "spec", None)
        facts = [node.op, tensor and tensor.type, node.phase, node.device, sharding]
        return {
            "epoch": epoch,
            "name": exact(part),
            "title": part.name,
            "tensor": tensor is not None,
            "facts": " · ".join(dict.fromkeys(str(fact) for fact in facts if fact)),
            "html": to_html(_node_pane.connections(panes.graph, part)),
            "source": panes.source.around(node),
        }

    def complete(self, line: str) -> Reply:
        """The words for the end of a line, and the part of the line that stays."""
        words = self.panes.debugger.complete(line)
        return {
            "words": words,
            "head": line[: _commands.split(line + "\0")[-1].start] if words else line,
        }

    def command(self, line: str) -> Reply:
        """The first page of a command's output, and the step and tensor that it is about."""
        first, *_ = _commands.split(line) or _commands.split("help")
        advances = COMMANDS.get(first.text) in (COMMANDS["run"], COMMANDS["step"])
        panes = self._step(None if advances else self.panes.epoch)
        document = panes.debugger.command(line)
        found = document.data
        if isinstance(found, Diagnosis) and found.debugger is not panes.debugger:
            panes = self._keep_earlier(found.debugger)
            note = Text("The panes have moved to that earlier step. ← goes back.", "dim")
            saved = [row for row in document.blocks if isinstance(row, SavedNote)]
            document = Document(document.title, [Row(note), *found.document.blocks, *saved])
        elif isinstance(found, BaseDebugger):
            panes = self._keep_earlier(found)
            note = Text("The panes have moved to the edited run. ← goes back.", "dim")
            document = Document(document.title, [Row(note), *document.blocks])
        number = max(self._outputs, default=0) + 1
        self._outputs.put(number, Document(document.title, document.blocks))  # Without its arrays.
        epoch = self._step(panes.epoch).epoch
        return self.page(number, 0) | self.subject(line, found) | {"epoch": epoch}

    def subject(self, line: str, data: object = None) -> Reply:
        """The tensor, iteration and slice that a command is about, if any, without running it."""
        if isinstance(data, Diagnosis):
            cause = data.start
            return {"name": cause.name, **cause.place()}
        reply: Reply = {}
        if isinstance(data, Picture):
            reply = {"focus": list(map(exact, data.focus)), "radius": data.radius}
        with contextlib.suppress(ToolkitError):
            first, *words = _commands.split(line) or _commands.split("help")
            command = find_command(first.text)
            if command.arguments and command.arguments[0].kind in ("node", "input"):
                given = command.parse(_commands.redirection(command, words)[0])
                name = given.get("to") or given[command.arguments[0].name] or ""
                *_, cut = find_sliced(self._step(self.panes.epoch).graph, name)
                shows_values = "number" in given  # Then no slice means all of it.
                reply |= {
                    "name": name if cut is None else name.removesuffix(f"[{cut}]"),
                    "slice": cut or ("" if shows_values else None),
                    "iteration": as_numbers(given.get("number")),
                    "shard": as_numbers(given.get("shard")),
                    "gradient": (given["of"] or "") if command is COMMANDS["grad"] else None,
                }
        return reply

    def page(self, output: int, start: int) -> Reply:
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
        panes = Panes(self._debugger, 0)
        tensors, blocks, end = panes.list.tensors, list[Row | Table | Plot](), 0
        if name := panes.selection(self._start.name):
            node, part = panes.graph.node(name), panes.find(name)
            title = part.name if len(node.outputs) > 1 else node.name
            blocks += [Row(Text(title, "strong"), f" = {node.op}")]
            if frame := node.frame:
                text = self._debugger.sources.line(frame.file, frame.line).strip()[:200]
                blocks += [Row(source_link(self._debugger, frame), "  ", Text(text, "code"))]
            blocks += [
                *_node_pane.connections(panes.graph, part).page(0, _STATIC_ROWS).blocks,
                Row(),
            ]
            end = next((i + 1 for i, tensor in enumerate(tensors) if tensor.node is node), 0)
        shown = tensors[max(0, end - _STATIC_ROWS) :][:_STATIC_ROWS]
        rows = [
            [t.name, t.node.op, t.type, source_link(self._debugger, t.node.frame)] for t in shown
        ]
        blocks += [Table(["Tensor", "Op", "Type", "Line"], rows), Row(Text(STATIC_NOTE, "dim"))]
        return Document(f"Debugger: {panes.title()}", blocks)

    def close(self) -> None:
        self._debugger.release()
