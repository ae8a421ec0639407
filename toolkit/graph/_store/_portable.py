"""Turning the Python code behind a node into data, where tracing can."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from ..._compat import jaxprs, primitives
from ..._compat.meshes import Manual
from .._build import Recorder
from .._ir import Body, Branch, Call, Missing, Node, Tensor, is_float, walk
from .._interpret import apply_node
from ._operations import PORTABLE, Operation

_expansions: weakref.WeakKeyDictionary[Node, Body | None] = weakref.WeakKeyDictionary()


def is_value(value: Any) -> bool:
    return not isinstance(value, Missing)


def is_lost(node: Node) -> bool:
    """Whether nothing that a file can hold computes this very node."""
    if isinstance(node.primitive, Operation):
        return node.primitive.lost
    return _is_foreign(node) and expansion(node) is None


def is_conditional_callback(node: Node) -> bool:
    """Whether it is a callback in a branch, like the one by which `equinox.error_if` raises."""
    outer = node.parent
    while outer and not isinstance(outer.inner, Branch):
        outer = outer.parent
    return outer is not None and node.op.endswith("_callback")


def needs_code(node: Node) -> bool:
    """Whether a node cannot run from a file, because it is lost or something in it is."""
    if is_lost(node):
        return not is_conditional_callback(node)
    bodies = filter(None, (*node.bodies, expansion(node)))
    return any(needs_code(inner) for body in bodies for inner in body.nodes)


def has_rule(node: Node) -> bool:
    """Whether the derivative of a call is not that of its body."""
    if not isinstance(node.inner, Call) or node.primitive is None:
        return False
    return node.primitive.name.startswith("custom_")


def _is_foreign(node: Node) -> bool:
    if node.inner or node.primitive is None or (not node.outputs and node.op != "addupdate"):
        return False
    if "tree" in node.params and node.op in PORTABLE:
        return _index(node.params["tree"]) is None
    return node.op not in PORTABLE and primitives.by_name().get(node.op) is not node.primitive


def expansion(node: Node) -> Body | None:
    """What a library's own primitive computes, if it is written in JAX."""
    if isinstance(node.primitive, Operation):
        return None if node.inner else node.primitive.body
    if not _is_foreign(node) or node.effectful:
        return None
    if node not in _expansions:
        body = _traced(node, primitives.expansion(node.primitive, node.params), node.inputs)
        if body and (
            any(
                inner.primitive is node.primitive and inner.params == node.params
                for inner in walk(body)
            )
            or [t.type for t in body.results] != [t.type for t in node.outputs]
        ):
            body = None
        _expansions[node] = body
    return _expansions[node]


def pullback(node: Node) -> Body | None:
    """A custom rule: from the inputs and the outputs' cotangents, those of the inputs."""
    if isinstance(node.primitive, Operation):
        return node.primitive.pullback
    count, consts = len(node.inputs), node.params.get("num_consts", 0)
    moving = [i for i, tensor in enumerate(node.inputs) if is_float(tensor)]

    def pull(*args: Any) -> Sequence[Any]:
        def forward(*values: Any) -> list[Any]:
            new = {i: value for i, value in zip(moving, values) if i >= consts}
            results = apply_node(node, [new.get(i, x) for i, x in enumerate(args[:count])])
            return [x for x, tensor in zip(results, node.outputs) if is_float(tensor)]

        return jax.vjp(forward, *(args[i] for i in moving))[1](list(args[count:]))

    return _traced(node, pull, [*node.inputs, *filter(is_float, node.outputs)])


def _traced(node: Node, fn: Callable[..., Any], inputs: Sequence[Tensor]) -> Body | None:
    try:
        avals = [jaxprs.ShapedArray(t.shape, t.dtype, weak_type=t.aval.weak_type) for t in inputs]
        with node.context.manager:
            return body_of(jax.make_jaxpr(fn)(*avals))
    except Exception:  # It is somebody's Python, which need not be traceable.
        return None


def body_of(jaxpr: Any) -> Body:
    recorder = Recorder()
    inputs = [recorder.input("x", var.aval) for var in jaxprs.open_jaxpr(jaxpr)[0].invars]
    results = recorder.operation(jaxpr, inputs)
    return recorder.finish(results, None).body


def params_of(node: Node) -> Mapping[str, Any]:
    """The parameters worth keeping. Those of loops, branches and calls are in `node.inner`."""
    if isinstance(node.primitive, Operation):
        return node.params
    if node.op == "shard_map":
        manual, params = Manual.of(node.params), node.params
        specs = {name: params[name] for name in ("in_specs", "out_specs")}
        return {"mesh": manual.mesh, "manual_axes": frozenset(manual.axes), **specs}
    is_print = not node.outputs and node.op != "addupdate"  # It will do nothing with its text.
    if node.inner or is_print or _is_foreign(node):
        return {k: v for k, v in node.params.items() if k in ("name", "branches_platforms")}
    return {"index": _index(node.params["tree"])} if "tree" in node.params else node.params


def _index(tree: Any) -> tuple[Any, ...] | None:
    """A ref's index as plain data, unless it is a view of a view."""
    views = tree.unflatten([("at", i) for i in range(tree.num_leaves)])
    if len(views) > 1 or not all(hasattr(view, "indices") for view in views):
        return None
    parts = views[0].indices if views else ()
    return tuple((p.start, p.size, p.stride) if primitives.is_ref_slice(p) else p for p in parts)
