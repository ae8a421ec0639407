"""Runs as a document of flat tables."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import jax

from ..._compat import Jaxpr, Value, jaxprs, primitives
from ..._source import is_installed, is_user_file, warn_at_caller
from .._excerpt import Excerpt
from .._graph import Graph
from .._ir import Body, Branch, Call, Loop, Missing, Node, Shards, Tensor
from . import _archive, _portable, _trees
from ._archive import Json
from ._encode import Encoder, RowTable
from ._loaded_ops import LoadedPrimitive
from ._saved import Run, Saved, SavedJaxpr


def write(
    path: _archive.Path,
    saved: Saved,
    stored: Mapping[Node, Sequence[Value]],
    excerpts: Mapping[Tensor, Excerpt],
) -> None:
    """Save runs. `stored` has the outputs of nodes that cannot run without code, and `excerpts`
    what to keep of some inputs and constants."""
    with jaxprs.eagerly(), jax.transfer_guard("allow"):
        writer = _Writer(stored, excerpts)
        document = writer.document(saved)
        _archive.pack(path, document, writer.encoder.pieces)
    notes = defaultdict[str, list[Node]](list)
    for node in writer.lost:
        if writer.has_results(node):
            notes["their results are saved instead"].append(node)
        elif _portable.is_conditional_callback(node):
            notes["a run that takes their branch will raise an error"].append(node)
        else:
            notes["what depends on them will be unavailable"].append(node)
    for note, nodes in notes.items():
        names = ", ".join(f"{node.name} ({node.op})" for node in nodes[:5])
        more = f" and {len(nodes) - 5} more" * (len(nodes) > 5)
        warn_at_caller(f"{path} cannot hold the Python code behind {names}{more}, so {note}.")


def unstorable(graph: Graph) -> list[Node]:
    """The nodes of the graph's own body that need code which a file cannot hold."""
    return list(filter(_portable.needs_code, graph.body.nodes))


class _Writer:
    def __init__(
        self, stored: Mapping[Node, Sequence[Value]], excerpts: Mapping[Tensor, Excerpt]
    ) -> None:
        self._stored, self._excerpts = stored, excerpts
        self._excerpt_of: dict[Tensor, Excerpt] = {}  # Those too that came from an earlier file.
        self.encoder = Encoder(self._program)
        self.lost: list[Node] = []
        self._numbers: dict[Node, int] = {}
        self._rows: list[dict[str, Json]] = []
        self._bodies, self._frames, self._stacks = RowTable(), RowTable(), RowTable()
        self._programs: dict[Jaxpr, Body] = {}
        self._depth, self._in_rule = 0, False

    def document(self, saved: Saved) -> dict[str, Json]:
        runs = [self._run(run) for run in saved.runs]
        for node, row in zip(self._numbers, self._rows):
            self._link(node, row)
        return {
            "jax": jax.__version__,
            "runs": runs,
            "excerpts": [self._excerpt(*pair) for pair in self._excerpt_of.items()],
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
        """Whether the file holds the outputs of this node, or of the nearest one around it."""
        for holder in node, *reversed(node.enclosing()):
            if (values := self._stored.get(holder, holder.stored)) is not None:
                return not all(isinstance(value, Missing) for value in values)
        return False

    def _run(self, run: Run) -> dict[str, Json]:
        graph = run.graph
        returned = _returned_arguments(graph)
        return {
            "body": self._body(graph.body),
            "in_tree": _trees.encode(graph.in_tree),
            "out_tree": _trees.encode(graph.out_tree),
            "aliases": {
                name: self._tensor(t)
                for name, t in graph.aliases.items()
                if t.node in self._numbers
            },
            "scopes": {path: list(scope) for path, scope in graph.scopes.items()},
            "trees": {
                name: [
                    [list(path), self._tensor(t) if t else None] for path, t in tree.leaves.items()
                ]
                for name, tree in graph.trees.items()
            },
            "fixed_arguments": self.encoder.fixed(graph.fixed_arguments, graph.fixed_arguments),
            "fixed_results": self.encoder.fixed(graph.fixed_results, returned),
            "returned_arguments": list(returned.items()),
            "dropped": dict(graph.dropped),
            "arguments": self._values(graph.arguments, graph.inputs),
            "results": self._values(run.results, graph.outputs),
            "step": run.step,
            "error": run.error,
            "doubt": run.doubt,
            "gone_bad": list(run.gone_bad.items()),
        }

    def _values(self, values: Sequence[Value] | None, tensors: Sequence[Tensor]) -> Json:
        if values is None:
            return None
        pairs = [(tensor, self._excerpts.get(tensor, x)) for x, tensor in zip(values, tensors)]
        self._excerpt_of |= {tensor: x for tensor, x in pairs if isinstance(x, Excerpt)}
        return [self.encoder.array(x, tensor.aval) for tensor, x in pairs]

    def _excerpt(self, tensor: Tensor, excerpt: Excerpt) -> dict[str, Json]:
        return {
            "tensor": self._tensor(tensor),
            "spans": self.encoder.array(excerpt.spans, excerpt.spans),
            "values": self.encoder.array(excerpt.values, excerpt.values),
            "constant_indices": excerpt.constant_indices,
        }

    def _tensor(self, tensor: Tensor) -> Json:
        return (
            [self._numbers[tensor.node], tensor.slot] if tensor.slot else self._numbers[tensor.node]
        )

    def _body(self, body: Body) -> int:
        def make() -> dict[str, Json]:
            self._depth += 1
            if self._depth > _archive.MOST_DEPTH:
                raise _archive.too_large("The graph", f"{_archive.MOST_DEPTH} levels of nesting")
            nodes = [self._node(node) for node in body.nodes]
            self._depth -= 1
            results = list(map(self._tensor, body.results))
            return {"parameters": len(body.parameters), "nodes": nodes, "results": results}

        return self._bodies.position(body, make)

    def _program(self, program: Jaxpr | SavedJaxpr) -> int:
        if isinstance(program, SavedJaxpr):
            return self._body(program.body)
        if program not in self._programs:
            self._programs[program] = _portable.body_of(program)
        return self._body(self._programs[program])

    def _node(self, node: Node) -> int:
        if len(self._rows) >= _archive.MOST_NODES:
            raise _archive.too_large("The graph", f"{_archive.MOST_NODES:,} nodes")
        row: dict[str, Json] = {
            "op": node.op,
            "name": node.name,
            "inputs": list(map(self._tensor, node.inputs)),
            "types": [self.encoder.tensor_type(tensor.aval) for tensor in node.outputs],
            "stack": self._stacks.position(node.stack, lambda: self._stack(node)),
            "params": {k: self.encoder.value(v) for k, v in _portable.params_of(node).items()},
            "phase": node.phase != "forward" and node.phase,
            "effectful": node.effectful,
            "from_rule": node.from_rule,
            "doubt": node.doubt,
            "transforms": list(node.transforms),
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
        kept = (f for f in node.stack if is_user_file(f.file) or is_installed(f.file))
        return [self._frames.position(frame, functools.partial(list, frame)) for frame in kept]

    def _inner(self, node: Node) -> dict[str, Json]:
        inner, bodies = node.inner, [self._body(body) for body in node.bodies]
        if isinstance(inner, Call | Shards):  # The reader tells them apart by `op`.
            return {"call": {"body": bodies[0], "library": node.is_library_call}}
        if isinstance(inner, Loop):
            counts = {name: getattr(inner, name) for name in ("test_consts", "consts", "carries")}
            course = {"length": self.encoder.value(inner.length), "reverse": bool(inner.reverse)}
            return {"loop": {"bodies": bodies, **counts, **course}}
        return {"branches": bodies} if isinstance(inner, Branch) else {}

    def _code(self, node: Node) -> dict[str, Json]:
        """What stands in for Python code: an operation's own, and its derivative's."""
        if _portable.is_lost(node):
            self.lost += [node] * (not self._in_rule)
            return {"lost": True}
        found: dict[str, Json] = {}
        if body := _portable.expansion(node):
            before = len(self.lost)
            found["expansion"] = self._body(body)
            if self.lost[before:] and _portable.needs_code(node):  # Name what the user can see.
                self.lost[before:] = [node]
        if body or node.has_custom_rule:
            found["custom"] = True
            loaded = isinstance(node.primitive, LoadedPrimitive)
            if (loaded or not self._in_rule) and (pullback := _portable.pullback(node)):
                outer, self._in_rule = self._in_rule, True  # A rule often calls its own function.
                found["pullback"] = self._body(pullback)
                self._in_rule = outer
        return found

    def _link(self, node: Node, row: dict[str, Json]) -> None:
        """References that may point to later nodes."""
        for field, other in ("differentiates", node.differentiates), ("repeats", node.repeats):
            if other in self._numbers:
                row[field] = self._numbers[other]
        outputs: list[Json] = []
        for tensor in node.outputs:
            links = {"loss": tensor.loss, "cotangent": tensor.cotangent}
            links |= {"traced_until": tensor.traced_until, "read_after": tensor.read_after}
            facts: dict[str, Json] = {
                k: self._tensor(t) for k, t in links.items() if t and t.node in self._numbers
            }
            if tensor.phase != node.phase:
                facts["phase"] = tensor.phase
            if tensor.label:
                facts["label"] = tensor.label
            if sharding := self.encoder.sharding(tensor.sharding):
                facts["sharding"] = sharding
            if facts:
                outputs.append({"slot": tensor.slot, **facts})
        if outputs:
            row["outputs"] = outputs


def _returned_arguments(graph: Graph) -> Mapping[int, int]:
    """For each fixed result that is a fixed argument, passed through, the position of that."""
    if graph.sources is not None:
        return graph.returned_arguments
    positions = {id(x): i for i, x in graph.fixed_arguments.items()}
    return {i: positions[id(x)] for i, x in graph.fixed_results.items() if id(x) in positions}
