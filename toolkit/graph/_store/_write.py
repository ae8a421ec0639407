"""Runs as a document of flat tables."""

from __future__ import annotations

import functools
import linecache
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from ..._compat import jaxprs, primitives
from .._graph import Graph
from .._ir import Body, Branch, Call, Loop, Node, Tensor, walk
from .._source import is_user_file
from . import _archive, _portable, _trees
from ._encode import Encoder, Table
from ._operations import Operation
from ._saved import Program, Run, Saved

_CONTEXT_LINES = 10  # Of the user's source, on each side of a line that made a node.


def write(
    path: _archive.Path, saved: Saved, stored: Mapping[Node, Sequence[Any]] | None = None
) -> None:
    """Save runs, with the outputs that are `stored` for nodes that cannot run without code."""
    with jaxprs.eagerly(), jax.transfer_guard("allow"):
        writer = _Writer(stored or {})
        document = writer.document(saved)
        _archive.pack(path, document, writer.encoder.pieces)
    if writer.lost:
        kept = [node for node in writer.lost if writer.has_results(node)]
        notes = {
            "their results are saved instead": kept,
            "what depends on them will be unavailable": [n for n in writer.lost if n not in kept],
        }
        for note, nodes in notes.items():
            if names := ", ".join(f"{node.name} ({node.op})" for node in nodes[:5]):
                more = f" and {len(nodes) - 5} more" * (len(nodes) > 5)
                message = f"{path} cannot hold the Python code behind {names}{more}, so {note}."
                warnings.warn(message, stacklevel=4)


def save(graph: Graph, path: _archive.Path) -> None:
    kept = graph.sources
    lines_of = linecache.getlines if kept is None else lambda file: kept.get(file, ())
    write(path, Saved([Run(graph)], excerpts([graph], lines_of)))


def unstorable(graph: Graph) -> list[Node]:
    """The nodes of the graph's own body that need code which a file cannot hold."""
    return [
        top
        for top in graph.body.nodes
        if any(map(_portable.is_lost, [top, *(n for body in top.bodies for n in walk(body))]))
    ]


def excerpts(
    graphs: Iterable[Graph], lines_of: Callable[[str], Sequence[str]]
) -> dict[str, list[str]]:
    """The source around each line that made a node. The rest of each file stays private."""
    wanted: defaultdict[str, set[int]] = defaultdict(set)
    stacks = {node.stack for graph in graphs for node in walk(graph.body)}
    for file, line, _ in {frame for stack in stacks for frame in stack}:
        around = _CONTEXT_LINES * is_user_file(file)
        wanted[file].update(range((line or 0) - around, (line or 0) + around + 1))
    return {
        file: [text.rstrip("\r\n") * (n in numbers) for n, text in enumerate(lines_of(file), 1)]
        for file, numbers in sorted(wanted.items())
    }


class _Writer:
    def __init__(self, stored: Mapping[Node, Sequence[Any]]) -> None:
        self._stored = stored
        self.encoder = Encoder(self._program)
        self.lost: list[Node] = []
        self._numbers: dict[Node, int] = {}
        self._rows: list[dict[str, Any]] = []
        self._bodies, self._frames, self._stacks = Table(), Table(), Table()
        self._programs: dict[Any, Body] = {}
        self._depth, self._in_rule = 0, False

    def document(self, saved: Saved) -> dict[str, Any]:
        runs = [self._run(run) for run in saved.runs]
        for node, row in zip(self._numbers, self._rows):
            self._link(node, row)
        return {
            "jax": jax.__version__,
            "runs": runs,
            "nodes": self._rows,
            "bodies": self._bodies,
            "types": self.encoder.types,
            "arrays": self.encoder.arrays,
            "stacks": self._stacks,
            "frames": self._frames,
            "sources": {
                file: {str(n): text for n, text in enumerate(lines, 1) if text}
                for file, lines in saved.sources.items()
            },
            "labels": dict(saved.labels),
        }

    def has_results(self, node: Node) -> bool:
        while node.stored is None and node not in self._stored and node.parent:
            node = node.parent
        return any(map(_portable.is_value, self._stored.get(node) or node.stored or ()))

    def _run(self, run: Run) -> dict[str, Any]:
        graph = run.graph
        return {
            "body": self._body(graph.body),
            "in_tree": _trees.encode(graph.in_tree),
            "out_tree": _trees.encode(graph.out_tree),
            "aliases": {
                name: self._tensor(t)
                for name, t in graph.aliases.items()
                if t.node in self._numbers
            },
            "fixed_arguments": self.encoder.fixed(graph.fixed_arguments),
            "fixed_results": self.encoder.fixed(graph.fixed_results),
            "dropped": dict(graph.dropped),
            "arguments": self._values(graph.arguments, graph.inputs),
            "results": self._values(run.results, graph.outputs),
            "step": run.step,
            "error": run.error,
            "gone_bad": list(run.gone_bad.items()),
        }

    def _values(self, values: Sequence[Any] | None, tensors: Sequence[Tensor]) -> Any:
        if values is None:
            return None
        return [self.encoder.array(x, tensor.aval) for x, tensor in zip(values, tensors)]

    def _tensor(self, tensor: Tensor) -> Any:
        return (
            [self._numbers[tensor.node], tensor.slot] if tensor.slot else self._numbers[tensor.node]
        )

    def _body(self, body: Body) -> int:
        def make() -> dict[str, Any]:
            self._depth += 1
            if self._depth > _archive.MOST_DEPTH:
                raise _archive.too_large("The graph", f"{_archive.MOST_DEPTH} levels of nesting")
            nodes = [self._node(node) for node in body.nodes]
            self._depth -= 1
            results = list(map(self._tensor, body.results))
            return {"parameters": len(body.parameters), "nodes": nodes, "results": results}

        return self._bodies.position(body, make)

    def _program(self, program: Any) -> int:
        if isinstance(program, Program):
            return self._body(program.body)
        if program not in self._programs:
            self._programs[program] = _portable.body_of(program)
        return self._body(self._programs[program])

    def _node(self, node: Node) -> int:
        if len(self._rows) >= _archive.MOST_NODES:
            raise _archive.too_large("The graph", f"{_archive.MOST_NODES:,} nodes")
        row = {
            "op": node.op,
            "name": node.name,
            "inputs": list(map(self._tensor, node.inputs)),
            "types": [self.encoder.tensor_type(tensor.aval) for tensor in node.outputs],
            "stack": self._stacks.position(node.stack, lambda: self._stack(node)),
            "params": {k: self.encoder.value(v) for k, v in _portable.params_of(node).items()},
            "phase": node.phase != "forward" and node.phase,
            "effectful": node.effectful,
            "from_rule": node.from_rule,
            "device": node.device,
            "stored": self._values(self._stored.get(node, node.stored), node.outputs),
            "old_threefry": not primitives.threefry_partitionable(node.context),
            **self._inner(node),
            **self._code(node),
        }
        self._numbers[node] = len(self._rows)
        self._rows.append({k: v for k, v in row.items() if v or type(v) in (int, str)})
        return self._numbers[node]

    def _stack(self, node: Node) -> list[int]:
        """Elsewhere, this machine's standard library would be taken for the user's code."""
        packages = {"site-packages", "dist-packages"}
        kept = (f for f in node.stack if is_user_file(f.file) or packages & {*f.file.split(os.sep)})
        return [self._frames.position(frame, functools.partial(list, frame)) for frame in kept]

    def _inner(self, node: Node) -> dict[str, Any]:
        inner, bodies = node.inner, [self._body(body) for body in node.bodies]
        if isinstance(inner, Call):
            return {"call": {"body": bodies[0], "library": inner.library}}
        if isinstance(inner, Loop):
            counts = {name: getattr(inner, name) for name in ("test_consts", "consts", "carries")}
            course = {"length": self.encoder.value(inner.length), "reverse": bool(inner.reverse)}
            return {"loop": {"bodies": bodies, **counts, **course}}
        return {"branches": bodies} if isinstance(inner, Branch) else {}

    def _code(self, node: Node) -> dict[str, Any]:
        """What stands in for Python code: an operation's own, and its derivative's."""
        if _portable.is_lost(node):
            self.lost += [node] * (not self._in_rule)
            return {"lost": True}
        found: dict[str, Any] = {}
        if body := _portable.expansion(node):
            found["expansion"] = self._body(body)
        if body or _portable.has_rule(node):
            found["custom"] = True
            loaded = isinstance(node.primitive, Operation)
            if (loaded or not self._in_rule) and (pullback := _portable.pullback(node)):
                outer, self._in_rule = self._in_rule, True  # A rule often calls its own function.
                found["pullback"] = self._body(pullback)
                self._in_rule = outer
        return found

    def _link(self, node: Node, row: dict[str, Any]) -> None:
        """References that may point to later nodes."""
        for field, other in ("differentiates", node.differentiates), ("repeats", node.repeats):
            if other in self._numbers:
                row[field] = self._numbers[other]
        for tensor in node.outputs:
            links = {"loss": tensor.loss, "cotangent": tensor.cotangent}
            facts = {k: self._tensor(t) for k, t in links.items() if t and t.node in self._numbers}
            if tensor.phase != node.phase:
                facts["phase"] = tensor.phase
            if sharding := self.encoder.sharding(tensor.sharding):
                facts["sharding"] = sharding
            if facts:
                row.setdefault("outputs", []).append({"slot": tensor.slot, **facts})
