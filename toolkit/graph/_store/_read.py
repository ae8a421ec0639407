"""Runs from a document, in one pass, trusting nothing in it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import export

from ..._compat import Value, jaxprs
from ..._compat.meshes import Manual
from ..._source import Frame, warn_at_caller
from ...errors import FileFormatError, ToolkitError, UsageError
from .._excerpt import Excerpt
from .._graph import Graph
from .._ir import (
    CONSTANT,
    IDENTITY,
    INPUT,
    PARAMETER,
    Body,
    Branch,
    Call,
    Inner,
    Loop,
    Node,
    Shards,
    Tensor,
    new_node,
    set_fields,
)
from .._lookup import Scope, Tree, TreePath
from . import _archive, _portable, _trees
from ._decode import Decoder, check, row, typed
from ._loaded_ops import LoadedPrimitive, SavedSettings
from ._saved import Run, Saved

_PHASES = {phase: phase for phase in ("input", "forward", "backward")}
_MOST_LINES = 10_000_000  # Of all sources, blank ones included.
_WIDE = {"float64", "int64", "uint64", "complex128"}


def read(paths: Sequence[_archive.Path]) -> Saved:
    """What one file holds, or the files that several processes saved of the same run."""
    parts = []
    for path in paths:
        with _explaining(path):
            parts.append(_archive.unpack(path))
            if _outline(parts[-1][0]) != _outline(parts[0][0]):
                raise UsageError(
                    f"{path} and {paths[0]} are not parts of one run. Load each alone."
                )
    with _explaining(paths[0]), jaxprs.eagerly(), jax.transfer_guard("allow"):
        reader = _Reader(parts)
        saved = reader.saved()
    if reader.partial:
        advice = "For the whole run, give `load` the file of every process."
        warn_at_caller(f"This run is incomplete: {_made_up(reader.partial)}. {advice}")
    return saved


def _made_up(names: Sequence[str]) -> str:
    return (
        f"other processes held parts of {', '.join(names[:5])}. Ones (for integers, zeros) stand "
        "in for those, so what is computed from them is not what the run computed"
    )


def _outline(document: Any) -> object:
    steps = [run["step"] for run in document["runs"]]
    return steps, document["types"], document["bodies"], len(document["arrays"])


@contextlib.contextmanager
def _explaining(path: _archive.Path) -> Iterator[None]:
    try:
        yield
    except ToolkitError:
        raise
    except RecursionError:
        raise _archive.too_large(str(path), f"{_archive.MOST_DEPTH} levels of nesting") from None
    except Exception as error:  # Damage can show in zipfile, zlib, json, NumPy or JAX.
        raise FileFormatError(
            f"{path} is truncated or damaged ({type(error).__name__}: {error!s:.200}). "
            "Copy or save it again."
        ) from None


class _Reader:
    def __init__(self, parts: Sequence[tuple[Any, bytes]]) -> None:
        self._document = document = parts[0][0]
        if len(document["nodes"]) > _archive.MOST_NODES:
            raise _archive.too_large("The graph", f"{_archive.MOST_NODES:,} nodes")
        self._decoder = Decoder(parts, self._body)
        self._x64 = any(str(getattr(t, "dtype", "")) in _WIDE for t in self._decoder.types)
        frames = [
            Frame(typed(f, str), typed(n, int), typed(g, str)) for f, n, g in document["frames"]
        ]
        self._stacks = [tuple(row(frames, i) for i in stack) for stack in document["stacks"]]
        self._nodes: list[Node] = []
        self._bodies: dict[int, Body] = {}
        self._depths: dict[Node | Body, int] = {}
        self._deepest = 0  # Of the bodies of the node that is being read.
        self._placed: set[Node | Body] = set()
        self._excerpts: dict[Tensor, Excerpt] = {}
        self.partial: list[str] = []

    def saved(self) -> Saved:
        document = self._document
        for entry in document["nodes"]:
            self._nodes.append(self._node(entry))
        for node, entry in zip(self._nodes, document["nodes"]):
            self._link(node, entry)
        for entry in document.get("excerpts", ()):
            tensor = self._tensor(entry["tensor"])
            self._excerpts[tensor] = excerpt = self._decoder.excerpt(entry, tensor.aval)
            if tensor.node.op == CONSTANT:
                set_fields(tensor.node, stored=(excerpt,))
        sources, room = {}, _MOST_LINES
        for file, lines in document["sources"].items():
            count = max(0, *map(int, lines), 0)
            check((room := room - count) >= 0, "the sources are too long")
            sources[file] = [typed(lines.get(str(n + 1), ""), str) for n in range(count)]
        runs = [self._run(entry, i, sources) for i, entry in enumerate(document["runs"])]
        check(runs, "it holds no graph")
        labels = {file: typed(label, str) for file, label in document["labels"].items()}
        return Saved(runs, sources, labels)

    def _run(self, entry: Any, position: int, sources: Mapping[str, Sequence[str]]) -> Run:
        body = self._own(entry["body"])
        inputs = [node.outputs[0] for node in body.parameters]
        trees = _trees.decode(entry["in_tree"]), _trees.decode(entry["out_tree"])
        fixed = [dict(self._decoder.value(entry[f"fixed_{of}"])) for of in ("arguments", "results")]
        for tree, others, tensors in zip(trees, fixed, (inputs, body.results)):
            check(len({*range(tree.num_leaves)} - others.keys()) == len(tensors), "a bad pytree")
            check(tree.num_leaves == len(others) + len(tensors), "a bad pytree")
        check(len(trees[0].children()) == 2, "a bad pytree")
        aliases = {name: self._tensor(tensor) for name, tensor in entry["aliases"].items()}
        dropped = {name: typed(owner, str) for name, owner in entry["dropped"].items()}
        arguments = self._values(entry["arguments"], inputs, on_device=True)
        arguments = arguments and tuple(map(self._excerpts.get, inputs, arguments))
        returned = dict(entry.get("returned_arguments", ()))
        check(all(typed(i, int) in fixed[0] for i in returned.values()), "a bad pytree")
        known = zip(inputs, entry["arguments"] or ())
        partial = [t.node.name for t, i in known if i in self._decoder.incomplete]
        self.partial += partial
        gone_bad = {typed(i, int): typed(run, int) for i, run in entry["gone_bad"]}
        check(
            all(position < i < len(self._document["runs"]) for i in gone_bad.values()), "a bad link"
        )
        graph = Graph(
            body, *trees, aliases, arguments, fixed[0], fixed[1], dropped, sources, returned
        )
        return Run(
            dataclasses.replace(graph, scopes=_scopes(entry), trees=self._trees(entry)),
            self._values(entry["results"], body.results, on_device=True),
            typed(entry["step"], int, type(None)),
            typed(entry["error"], str, type(None)),
            gone_bad,
            _made_up(partial) if partial else typed(entry.get("doubt"), str, type(None)),
        )

    def _trees(self, entry: Any) -> dict[str, Tree]:
        """A file from before these were kept has none, as it has no `_scopes`."""
        trees = {
            name: Tree(name, {_path(p): None if t is None else self._tensor(t) for p, t in leaves})
            for name, leaves in entry.get("trees", {}).items()
        }
        check(all(tree.tensors for tree in trees.values()), "an empty tree")
        return trees

    def _values(
        self, positions: Sequence[int | str] | None, tensors: Sequence[Tensor], on_device: bool
    ) -> tuple[Value, ...] | None:
        if positions is None:
            return None
        pairs = zip(positions, tensors, strict=True)
        return tuple(self._decoder.array(i, tensor.aval, on_device) for i, tensor in pairs)

    def _tensor(self, entry: Any) -> Tensor:
        node, slot = entry if isinstance(entry, list) else (entry, 0)
        return row(row(self._nodes, node).outputs, slot)

    def _body(self, position: int) -> Body:
        """A body whose nodes have all been read."""
        if position not in self._bodies:
            entry, seen = row(self._document["bodies"], position), set[Node]()
            nodes, count = [row(self._nodes, i) for i in entry["nodes"]], entry["parameters"]
            for i, node in enumerate(nodes):
                check(node not in self._placed, "a node is in two places")
                check(all(t.node in seen for t in node.inputs), "a node reads outside its body")
                check((node.op in (INPUT, PARAMETER)) == (i < count), "parameters come first")
                seen.add(node)
                self._placed.add(node)
            results = tuple(map(self._tensor, entry["results"]))
            check(0 <= count <= len(nodes) and all(t.node in seen for t in results), "a bad body")
            body = self._bodies[position] = Body(tuple(nodes[:count]), tuple(nodes), results)
            self._depths[body] = 1 + max(map(self._depths.__getitem__, nodes), default=0)
            if self._depths[body] > _archive.MOST_DEPTH:
                raise _archive.too_large("The graph", f"{_archive.MOST_DEPTH} levels of nesting")
        self._deepest = max(self._deepest, self._depths[self._bodies[position]])
        return self._bodies[position]

    def _own(self, position: int) -> Body:
        check((body := self._body(position)) not in self._placed, "a body has two owners")
        self._placed.add(body)
        return body

    def _node(self, entry: Any) -> Node:
        self._deepest, op = 0, typed(entry["op"], str)
        inner = self._inner(entry)
        node = new_node(
            op,
            list(map(self._tensor, entry.get("inputs", ()))),
            [row(self._decoder.types, i) for i in entry.get("types", ())],
            name=typed(entry["name"], str),
            params={k: self._decoder.value(v) for k, v in entry.get("params", {}).items()},
            primitive=self._operation(entry, inner),
            context=SavedSettings(self._x64, not entry.get("old_threefry")),
            inner=inner,
            stack=row(self._stacks, entry["stack"]),
            phase=_PHASES[entry.get("phase", "forward")],
            effectful=typed(entry.get("effectful", False), bool),
            from_rule=typed(entry.get("from_rule", False), bool),
            doubt=typed(entry.get("doubt"), str, type(None)),
            transforms=tuple(typed(word, str) for word in entry.get("transforms", ())),
            device=typed(entry.get("device"), str, type(None)),
        )
        set_fields(node, stored=self._values(entry.get("stored"), node.outputs, on_device=False))
        _check_joints(node)
        self._depths[node] = self._deepest
        return node

    def _inner(self, entry: Any) -> Inner | None:
        if call := entry.get("call"):
            body, library = self._own(call["body"]), typed(call["library"], bool)
            return Shards(body) if entry["op"] == "shard_map" else Call(body, library)
        if loop := entry.get("loop"):
            *tests, body = map(self._own, loop["bodies"])
            counts = {key: typed(loop[key], int) for key in ("test_consts", "consts", "carries")}
            length = self._decoder.value(loop["length"])
            counted = export.is_symbolic_dim(length) or (type(length) is int and length >= 0)
            check(min(counts.values()) >= 0 and len(tests) == (not counted), "a bad loop")
            reverse = typed(loop["reverse"], bool)
            return Loop(body, next(iter(tests), None), **counts, length=length, reverse=reverse)
        return Branch(tuple(map(self._own, entry["branches"]))) if entry.get("branches") else None

    def _operation(self, entry: Any, inner: Any) -> LoadedPrimitive | None:
        op, release = entry["op"], typed(self._document["jax"], str)
        if entry.get("custom"):
            pullback = self._body(entry["pullback"]) if "pullback" in entry else None
            body = inner.body if inner else self._body(entry["expansion"])
            return LoadedPrimitive("custom_vjp_call" if inner else op, release, body, pullback)
        if op == "shard_map":
            return LoadedPrimitive(op, release, inner.body)
        if inner or op in (INPUT, PARAMETER, CONSTANT, IDENTITY):
            return None
        return LoadedPrimitive(
            op, release, lost=bool(entry.get("lost")), silent="types" not in entry
        )

    def _link(self, node: Node, entry: Any) -> None:
        if node.primitive and node.primitive.lost and _portable.is_conditional_callback(node):
            types = tuple(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in node.outputs)
            set_fields(node, primitive=dataclasses.replace(node.primitive, deferred=types))
        for field in entry.keys() & {"differentiates", "repeats"}:
            set_fields(node, **{field: row(self._nodes, entry[field])})
        for facts in entry.get("outputs", ()):
            set_fields(
                row(node.outputs, facts["slot"]),
                phase=_PHASES[facts.get("phase", node.phase)],
                label=typed(facts.get("label"), str, type(None)),
                sharding=self._decoder.sharding(facts.get("sharding")),
                **{
                    key: self._tensor(facts[key])
                    for key in facts.keys() & {"loss", "cotangent", "traced_until", "read_after"}
                },
            )


def _scopes(entry: Any) -> dict[str, Scope]:
    return {
        path: Scope(typed(label, str), _words(others), typed(module, str, type(None)))
        for path, (label, others, module) in entry.get("scopes", {}).items()
    }


def _words(entry: Any) -> tuple[str, ...]:
    return tuple(typed(word, str) for word in entry)


def _path(entry: Any) -> TreePath:
    return tuple(typed(key, str, int) for key in entry)


def _check_joints(node: Node) -> None:
    """That a node takes and gives as many tensors as its kind and its bodies say."""
    inner, inputs, outputs = node.inner, len(node.inputs), len(node.outputs)
    expected = [(inputs - isinstance(inner, Branch), outputs)] * len(node.bodies)
    if isinstance(inner, Loop):
        check(inner.test_consts + inner.consts + inner.carries <= inputs, "a bad loop")
        tests = [(inner.test_consts + inner.carries, 1)] if inner.test else []
        expected = [*tests, (inputs - inner.test_consts, outputs)]
    found = [(len(body.parameters), len(body.results)) for body in node.bodies]
    check(found == expected, f"{node.name:.80} does not fit its body")
    if node.op in (INPUT, PARAMETER, CONSTANT):
        check((inputs, outputs) == (0, 1) and (node.op != CONSTANT or node.stored), "a bad leaf")
    check(node.op != IDENTITY or inputs == outputs, "a bad name")
    if node.op == "shard_map":
        specs = len(node.params["in_specs"]), len(node.params["out_specs"])
        check(Manual.of(node.params).size and specs == (inputs, outputs), "a bad shard_map")
