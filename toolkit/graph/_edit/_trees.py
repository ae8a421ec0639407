"""An edit of a name that holds a pytree, as an edit of each of its leaves."""

from __future__ import annotations

import functools

import jax

from ..._compat import PyTree, Value, jaxprs
from ...errors import UsageError
from .._capture import trace
from .._graph import Graph
from .._interpret import PureBody, evaluate
from .._ir import Loop, Tensor
from .._lookup import Tree
from ._change import Change, takes_iteration


def changes_of(graph: Graph, name: str, change: Change | PyTree) -> dict[Tensor, Change]:
    """The change of each tensor that a name holds."""
    found = graph.find(name)
    if isinstance(found, Tensor):
        return {found: change}
    tensors, structure = jax.tree.flatten(graph.unflatten(found, lambda tensor: tensor))
    if isinstance(change, bool | int | float | complex):
        return dict.fromkeys(tensors, change)
    given: object = jax.tree.structure(change)
    if callable(change) and given != structure:  # A model is callable, too.
        return _leaf_by_leaf(found, tensors, structure, change)
    _check_structure(found, structure, jax.tree.structure(change), "is")
    return dict(zip(tensors, jax.tree.leaves(change)))


def _check_structure(
    tree: Tree, wanted: jax.tree_util.PyTreeDef, given: jax.tree_util.PyTreeDef, verb: str
) -> None:
    if given != wanted:
        raise UsageError(
            f"{tree.name} has the structure {wanted!s:.300}, but its edit {verb} {given!s:.300}. "
            f"To change one leaf, name it, as in {next(iter(tree.named()))}."
        )


def _leaf_by_leaf(
    tree: Tree, tensors: list[Tensor], structure: jax.tree_util.PyTreeDef, change: PyTree
) -> dict[Tensor, Change]:
    """The leaves may be computed far apart, so each new one can depend only on its own old one."""
    in_loop = all(any(isinstance(n.inner, Loop) for n in t.node.enclosing()) for t in tensors)
    counted = takes_iteration(tensors[0], change, in_loop)

    def flat(iteration: Value, *leaves: Value) -> list[Value]:
        new = change(structure.unflatten(leaves), **{"iteration": iteration} if counted else {})
        _check_structure(tree, structure, jax.tree.structure(new), "returned")
        return jax.tree.leaves(new)

    specs = jaxprs.specs_of([tensor.aval for tensor in tensors])
    traced = trace(flat, jax.ShapeDtypeStruct((), "int32"), *specs)
    body, (number, *olds) = PureBody.of(traced.body), traced.inputs
    results, parts = list[Tensor | None](traced.outputs), dict[Tensor, PureBody]()
    numbers: dict[Tensor, Change] = {}
    for position, value in traced.fixed_results.items():
        results.insert(position, None)
        if not isinstance(value, bool | int | float | complex):
            raise UsageError(f"The edit of {tree.name} returned a leaf of {type(value).__name__}.")
        numbers[tensors[position]] = value
    for tensor, old, result in zip(tensors, olds, results):
        if result is None or result is old:
            continue
        part = body.pruned([result])
        if not part.parameters.keys() <= {number, old}:
            raise UsageError(
                f"The edit of {tree.name} makes {tensor.name} from other leaves. Each new leaf may "
                "depend only on its old value, as with `jax.tree.map`."
            )
        if parts.setdefault(tensor, part).structure_key is not part.structure_key:
            raise UsageError(f"{tree.name} holds {tensor.name} twice, with different edits.")
    apply = _with_iteration if counted else _applied
    return numbers | {t: functools.partial(apply, part, number) for t, part in parts.items()}


def _with_iteration(part: PureBody, number: Tensor, old: Value, iteration: Value) -> Value:
    return evaluate(part, [iteration if t is number else old for t in part.parameters])[0][0]


def _applied(part: PureBody, number: Tensor, old: Value) -> Value:
    return _with_iteration(part, number, old, None)
