"""Turning the Python code behind a node into data, where tracing can."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import jax

from ..._compat import Function, Jaxpr, Params, Value, jaxprs, primitives
from ..._compat.meshes import Manual
from .._build import Recorder
from .._interpret import apply_node
from .._ir import Body, Branch, Node, Tensor, is_float, walk
from ._loaded_ops import PORTABLE, LoadedPrimitive

_expansions: weakref.WeakKeyDictionary[Node, Body | None] = weakref.WeakKeyDictionary()


def is_lost(node: Node) -> bool:
    """Whether nothing that a file can hold computes this very node."""
    if isinstance(node.primitive, LoadedPrimitive):
        return node.primitive.lost
    return _is_foreign(node) and expansion(node) is None


def is_conditional_callback(node: Node) -> bool:
    """Whether it is a callback in a branch, like the one by which `equinox.error_if` raises."""
    in_branch = any(isinstance(outer.inner, Branch) for outer in node.enclosing())
    return in_branch and node.op.endswith("_callback")


def needs_code(node: Node) -> bool:
    """Whether a node cannot run from a file, because it is lost or something in it is."""
    if is_lost(node):
        return not is_conditional_callback(node)
    bodies = filter(None, (*node.bodies, expansion(node)))
    return any(needs_code(inner) for body in bodies for inner in body.nodes)


def _is_print(node: Node) -> bool:
    """Whether it only has an effect outside the program, which a loaded graph leaves out."""
    return not node.outputs and node.op != "addupdate"


def _is_foreign(node: Node) -> bool:
    """Whether its primitive cannot be found again by name, as a library's own or a callback."""
    if node.inner or node.primitive is None or _is_print(node):
        return False
    if "tree" in node.params and node.op in PORTABLE:
        return primitives.ref_index(node.params["tree"]) is None
    return node.op not in PORTABLE and primitives.by_name().get(node.op) is not node.primitive


def expansion(node: Node) -> Body | None:
    """What a library's own primitive computes, if it is written in JAX."""
    if isinstance(node.primitive, LoadedPrimitive):
        return None if node.inner else node.primitive.body
    if not _is_foreign(node) or node.effectful:
        return None
    if node not in _expansions:
        body = _traced(node, primitives.expansion(node.primitive, node.params), node.inputs)
        if body and not _can_replace(body, node):
            body = None
        _expansions[node] = body
    return _expansions[node]


def _can_replace(body: Body, node: Node) -> bool:
    """Whether a body gives the node's types, and does not merely bind its primitive again."""
    again = any(n.primitive is node.primitive and n.params == node.params for n in walk(body))
    return not again and [t.type for t in body.results] == [t.type for t in node.outputs]


def pullback(node: Node) -> Body | None:
    """A custom rule: from the inputs and the outputs' cotangents, those of the inputs."""
    if isinstance(node.primitive, LoadedPrimitive):
        return node.primitive.pullback
    count, consts = len(node.inputs), node.params.get("num_consts", 0)
    floats = [i for i, tensor in enumerate(node.inputs) if is_float(tensor)]

    def pull(*args: Value) -> Sequence[Value]:
        def forward(*values: Value) -> list[Value]:
            new = {i: value for i, value in zip(floats, values) if i >= consts}
            results = apply_node(node, [new.get(i, x) for i, x in enumerate(args[:count])])
            return [x for x, tensor in zip(results, node.outputs) if is_float(tensor)]

        return jax.vjp(forward, *(args[i] for i in floats))[1](list(args[count:]))

    return _traced(node, pull, [*node.inputs, *filter(is_float, node.outputs)])


def _traced(node: Node, fn: Function, inputs: Sequence[Tensor]) -> Body | None:
    try:
        avals = [jaxprs.ShapedArray(t.shape, t.dtype, weak_type=t.aval.weak_type) for t in inputs]
        with node.context.manager:
            return body_of(jax.make_jaxpr(fn)(*avals))
    except Exception:  # It is somebody's Python, which need not be traceable.
        return None


def body_of(jaxpr: Jaxpr) -> Body:
    recorder = Recorder()
    inputs = [recorder.input("x", var.aval) for var in jaxprs.open_jaxpr(jaxpr)[0].invars]
    results = recorder.operation(jaxpr, inputs)
    return recorder.finish(results, None).body


def params_of(node: Node) -> Params:
    """The parameters worth keeping. Those of loops, branches and calls are in `node.inner`."""
    if isinstance(node.primitive, LoadedPrimitive):
        return node.params
    if node.op == "shard_map":
        manual, params = Manual.of(node.params), node.params
        specs = {name: params[name] for name in ("in_specs", "out_specs")}
        return {"mesh": manual.mesh, "manual_axes": frozenset(manual.axes), **specs}
    if node.inner or _is_print(node) or _is_foreign(node):
        return {k: v for k, v in node.params.items() if k in ("name", "branches_platforms")}
    return (
        {"index": primitives.ref_index(node.params["tree"])}
        if "tree" in node.params
        else node.params
    )
