"""`intervene`: a function with some of its tensors changed, and others brought out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp

from ..._compat import Function, PyTree, Value
from ..._source import warn_at_caller
from ...errors import ArgumentTypeError, UnavailableError, UsageError
from .._capture import trace_call
from .._choose import Patterns, compiled_patterns, find_all, named_tensors
from .._edges import counts_backwards
from .._graph import Graph
from .._interpret import Tap, evaluate
from .._ir import Branch, Loop, Node, Shards, Tensor, is_float
from ._change import Change
from ._edit import edited
from ._trees import changes_of


def intervene(
    fn: Function, edits: Mapping[str, Change] | None = None, collect: Patterns | None = None
) -> Callable[..., tuple[PyTree, dict[str, jax.Array]]]:
    """`fn` with some of its tensors changed, as a function that returns `(result, collected)`.

    `edits` maps a tensor's name to an array, a number, or a function of the old value. A function
    with a parameter `iteration` also gets that of the innermost loop. `collect` is a regular
    expression or a list of them, and `collected` has the value of each tensor that they find,
    after the edits, with a leading axis for each loop around it.

    Each call traces `fn`, as `jax.vmap` would, so the result works under any transformation. Put
    `jax.jit` around it to trace once.
    """
    if not callable(fn):
        raise ArgumentTypeError(f"`intervene` takes a function, not {type(fn).__name__}.")
    if not isinstance(edits, Mapping | None):
        raise ArgumentTypeError(
            f"`edits` is a dict such as {{'h': lambda h: h * 0}}, not {type(edits).__name__}."
        )
    changes = dict(edits or {})
    patterns = [] if collect is None else compiled_patterns(collect)

    def intervened(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, dict[str, jax.Array]]:
        graph = trace_call(fn, args, kwargs, integers=False)
        leaves = enumerate(jax.tree.leaves((args, kwargs)))
        arguments = tuple(x for i, x in leaves if i not in graph.fixed_arguments)
        return _run(dataclasses.replace(graph, arguments=arguments), changes, patterns)

    # Not all that `wraps` copies: the attributes of a jitted function or a model are its own.
    return functools.update_wrapper(intervened, fn, ("__name__", "__doc__"), ())


def _run(
    graph: Graph, changes: Mapping[str, Change], patterns: Patterns
) -> tuple[PyTree, dict[str, jax.Array]]:
    wanted = _stackable(find_all(graph, patterns)) if patterns else {}
    without_rule: Iterable[Node] = ()
    if changes:
        graph, without_rule, _ = edited(graph, _by_tensor(graph, changes))
        named = named_tensors(graph)
        wanted = {name: named.get(name) or graph.tensor(name) for name in wanted}
    tap = _Collector(wanted.values(), without_rule)
    results, found = evaluate(graph.body, graph.arguments or (), tap=tap)
    results = [
        jnp.asarray(x) if t.dtype != jax.dtypes.float0 and not t.is_ref else x
        for t, x in zip(graph.outputs, results)
    ]
    for position, value in graph.fixed_results.items():
        results.insert(position, value)
    for name, tensor in wanted.items():
        if found.get(tensor) is None:
            raise UnavailableError(
                f"{name} cannot be collected: a callback would have to run twice."
            )
    collected = {name: _as_counted(tensor, found[tensor]) for name, tensor in wanted.items()}
    return jax.tree.unflatten(graph.out_tree, results), collected


def _by_tensor(graph: Graph, changes: Mapping[str, Change]) -> dict[Tensor, Change]:
    names, found = dict[Tensor, str](), dict[Tensor, Change]()
    for name, change in changes.items():
        found |= (own := changes_of(graph, name, change))
        for tensor in own:
            if (earlier := names.setdefault(tensor, name)) != name:
                raise UsageError(f"{earlier!r} and {name!r} are the same tensor. Give it one edit.")
    return found


def _stackable(found: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those tensors that have a fixed number of values. It warns of the others, or raises."""
    obstacles = {name: _obstacle(tensor) for name, tensor in found.items()}
    kept = {name: found[name] for name, obstacle in obstacles.items() if not obstacle}
    if left := [name for name in found if name not in kept]:
        others = f" (and {len(left) - 1} more)" * (len(left) > 1)
        message = f"{left[0]}{others} cannot be collected, as {obstacles[left[0]]}"
        if not kept:
            raise UsageError(message)
        warn_at_caller(message)
    return kept


def _obstacle(tensor: Tensor) -> str | None:
    for outer in tensor.node.enclosing():
        if isinstance(outer.inner, Branch) or (isinstance(outer.inner, Loop) and outer.inner.test):
            return (
                f"it is inside {outer.name}, so it has no fixed number of values. Collect the "
                f"outputs of {outer.name}, or read it with `debug(fn, *args).value`."
            )
    return "it is a ref. Collect an array that is read from it." if tensor.is_ref else None


def _as_counted(tensor: Tensor, stacked: Value) -> jax.Array:
    """Rows as `scan` stacks them, put in the order in which the debugger numbers iterations."""
    around = [n for n in tensor.node.enclosing() if isinstance(n.inner, Loop | Shards)]
    axes = [axis for axis, node in enumerate(around) if counts_backwards(node)]
    return jnp.flip(stacked, axes) if axes else jnp.asarray(stacked)


class _Collector(Tap):
    """Reads the collected tensors, and stops derivatives where an edit has outdated their rule."""

    keeps_rules = True

    def __init__(self, collected: Iterable[Tensor], without_rule: Iterable[Node]) -> None:
        self._outdated = {t for node in without_rule for t in node.outputs if is_float(t)}
        super().__init__([*collected, *self._outdated])

    def __call__(
        self, tensor: Tensor, value: Value, iteration: tuple[Value, ...]
    ) -> tuple[Value, Value | None]:
        value = _underivable(tensor.node.name, value) if tensor in self._outdated else value
        return value, value


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _underivable(call: str, value: Value) -> Value:
    return value


@_underivable.defjvp
def _refuse(call: str, primals: tuple[Value], tangents: tuple[Value]) -> tuple[Value, Value]:
    raise UnavailableError(
        f"An edit inside {call} cannot be differentiated: its custom derivative is that of the "
        f"function as it was written. Edit an operand or the result of {call} instead."
    )
