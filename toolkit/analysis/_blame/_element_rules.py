"""Which elements of its operands an operation reads to compute some elements of a result."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..._compat import Function, Value
from ..._values import NON_FINITE, is_inexact, is_numeric, take
from ...graph import IDENTITY, Node, PureNode, Tensor, Trait, apply_node, ops_with, traits
from ._elements import Index, first, only, to_host, unbroadcast

Reads = dict[int, np.ndarray]  # A mask for each operand that is read, by its position.
Programs = dict[Hashable, Function]  # Kept so that like operations need not compile again.

# Output i is operand i. All but the first three are Equinox's.
SLOTWISE = {IDENTITY, "device_put", "optimization_barrier", "announce_jaxpr", "nonbatchable"}
SLOTWISE |= {"nondifferentiable_backward", "nontraceable"}


@dataclasses.dataclass(frozen=True)
class Question:
    """What do the elements under `mask` of one of a node's outputs read?"""

    node: Node
    slot: int
    mask: np.ndarray
    operand: Callable[[int], np.ndarray]
    programs: Programs

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tensor.shape for tensor in self.node.inputs]


Rule = Callable[[Question], Reads]
_RULES: dict[str, Rule] = {}


def reads(question: Question) -> tuple[Reads, bool]:
    """The answer, and whether it is exact. With no rule, every element might have been read."""
    if rule := _rule_of(question.node):
        try:
            return rule(question), True
        except NotImplementedError:  # JAX has no derivative for this form of the operation.
            pass
    return _everything(question), False


def element_read(
    tensor: Tensor, index: Index, operand: Tensor, value_of: Callable[[Tensor], Value]
) -> Index | None:
    """The element of an operand that one of a result read: a NaN or inf, if it read several.

    None if it read none, or if that is not known.
    """
    inputs = tensor.node.inputs
    array = functools.cache(lambda i: to_host(take(value_of(inputs[i]))))
    found, exact = reads(Question(tensor.node, tensor.slot, only(index, tensor.shape), array, {}))
    masks = {i: mask for i, mask in found.items() if inputs[i] is operand and mask.any()}
    if not (exact and masks):
        return None
    mask = np.logical_or.reduce(list(masks.values()))
    if is_inexact(operand.dtype):
        bad = NON_FINITE.worst_elements(np.where(mask, array(min(masks)), 0))
        mask = bad if bad.any() else mask
    return first(mask)


def _rule_of(node: Node) -> Rule | None:
    return None if node.inner else _RULES.get(node.op)  # A call's `op` is only a function's name.


def _rule(ops: str | Trait) -> Callable[[Rule], Rule]:
    """Give a rule to some primitives, by name or by family. A later rule replaces an earlier."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops.split() if isinstance(ops, str) else ops_with(ops), rule))
        return rule

    return register


@_rule(Trait.ELEMENTWISE)
def _elementwise(q: Question) -> Reads:
    return {i: unbroadcast(q.mask, shape) for i, shape in enumerate(q.shapes)}


def is_elementwise(node: Node) -> bool:
    return _rule_of(node) is _elementwise


@_rule(" ".join(SLOTWISE))
def _slotwise(q: Question) -> Reads:
    return {q.slot: q.mask}


@_rule("select_if_vmap")
def _first_choice(q: Question) -> Reads:
    """Equinox's loops use this. Under `vmap` it has already become a `select_n`."""
    return {1: q.mask}


@_rule("unvmap_all unvmap_any unvmap_max")
def _everything(q: Question) -> Reads:
    return {i: np.broadcast_to(True, shape) for i, shape in enumerate(q.shapes)}


@_rule(Trait.SELECTS)
def _select(q: Question) -> Reads:
    taken = q.operand(0)
    return {i: q.mask & (taken == i - 1) for i in range(1, len(q.shapes))}


@_rule(Trait.BROADCASTS)
def _broadcast(q: Question) -> Reads:
    kept = q.node.params["broadcast_dimensions"]
    mask = np.asarray(q.mask.any(axis=tuple(set(range(q.mask.ndim)) - set(kept))))
    return {0: unbroadcast(mask.transpose(np.argsort(np.argsort(kept))), q.shapes[0])}


@_rule(Trait.RESHAPES)
def _reshape(q: Question) -> Reads:
    order = q.node.params.get("dimensions") if q.node.op == "reshape" else None
    if order is None:
        return {0: q.mask.reshape(q.shapes[0])}
    return {0: q.mask.reshape([q.shapes[0][axis] for axis in order]).transpose(np.argsort(order))}


@_rule(Trait.TRANSPOSES)
def _transpose(q: Question) -> Reads:
    return {0: q.mask.transpose(np.argsort(q.node.params["permutation"]))}


@_rule(Trait.INDEXES | Trait.UPDATES | Trait.SCATTERS | Trait.REARRANGES)
@_rule("conv_general_dilated maybe_set ragged_dot_general reduce_window_sum")
def _linear(q: Question) -> Reads:
    """An element is read where the derivative at all ones is not zero."""
    positions = [i for i, tensor in enumerate(q.node.inputs) if is_inexact(tensor.dtype)]
    if positions:
        return _pull_back(q, {i: np.ones(q.shapes[i]) for i in positions})
    # Flags and codes move as floats would. One that is looked up depends on its indices too.
    found = _pull_back(q, {i: np.ones(q.shapes[i]) for i in _moved_operands(q.node)})
    return _everything(q) | found if Trait.INDEXES in traits(q.node) else found


def _moved_operands(node: Node) -> Sequence[int]:
    """Those that hold data, and not indices."""
    if Trait.REARRANGES in traits(node):
        return range(len(node.inputs))
    if not traits(node) & (Trait.INDEXES | Trait.UPDATES):
        raise NotImplementedError
    return (0, 2) if node.op == "scatter" else (0,)


@_rule("slice")
def _slice(q: Question) -> Reads:
    params, mask = q.node.params, np.zeros(q.shapes[0], bool)
    strides = params["strides"] or [1] * mask.ndim
    mask[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))] = q.mask
    return {0: mask}


@_rule("dynamic_slice")
def _dynamic_slice(q: Question) -> Reads:
    if not is_inexact(q.node.outputs[0].dtype):
        return _linear(q)
    mask = np.zeros(q.shapes[0], bool)
    mask[_window(q, q.mask.shape, 1)] = q.mask
    return {0: mask}


@_rule("dynamic_update_slice")
def _dynamic_update_slice(q: Question) -> Reads:
    window, kept = _window(q, q.shapes[1], 2), np.array(q.mask)
    kept[window] = False
    return {0: kept, 1: np.asarray(q.mask[window])}


def _window(q: Question, sizes: tuple[int, ...], first: int) -> tuple[slice, ...]:
    """The part of the first operand at the indices from operand `first` on, which are clamped."""
    room = np.subtract(q.shapes[0], sizes)
    starts = (min(max(int(q.operand(i)), 0), most) for i, most in enumerate(room, first))
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))


@_rule("concatenate")
def _concatenate(q: Question) -> Reads:
    axis = q.node.params["dimension"]
    ends = np.cumsum([shape[axis] for shape in q.shapes])
    return dict(enumerate(np.split(q.mask, ends[:-1], axis)))


@_rule("stack")
def _stack(q: Question) -> Reads:
    return dict(enumerate(map(np.asarray, np.moveaxis(q.mask, q.node.params["axis"], 0))))


@_rule(Trait.REDUCES)
def _reduce(q: Question) -> Reads:
    axes = tuple(q.node.params["dimensions" if q.node.op == "reduce" else "axes"])
    return {i: _spread(np.expand_dims(q.mask, axes), shape) for i, shape in enumerate(q.shapes)}


@_rule(Trait.ACCUMULATES)
def _cumulative(q: Question) -> Reads:
    axis = q.node.params["axis"]
    flipped = () if q.node.params["reverse"] else (axis,)
    return {0: np.flip(np.logical_or.accumulate(np.flip(q.mask, flipped), axis), flipped)}


@_rule("dot_general")
def _dot(q: Question) -> Reads:
    summed, batch = q.node.params["dimension_numbers"]
    found, start = {}, len(batch[0])
    for side, shape in enumerate(q.shapes[:2]):
        free = [axis for axis in range(len(shape)) if axis not in (*summed[side], *batch[side])]
        own = {*range(len(batch[side])), *range(start, start + len(free))}
        mask = q.mask.any(axis=tuple(set(range(q.mask.ndim)) - own))
        mask = np.reshape(mask, mask.shape + (1,) * len(summed[side]))
        order = np.argsort([*batch[side], *free, *summed[side]])
        found[side] = np.broadcast_to(mask.transpose(order), shape)
        start += len(free)
    return found


@_rule("fft")
def _fft(q: Question) -> Reads:
    axes = tuple(range(-len(q.node.params["fft_lengths"]), 0))
    return {0: np.broadcast_to(q.mask.any(axis=axes, keepdims=True), q.shapes[0])}


@_rule("""
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur
    svd symmetric_product tridiagonal tridiagonal_solve
""")
def _matrixwise(q: Question) -> Reads:
    batch = max(map(len, q.shapes)) - 2
    mask = np.asarray(q.mask.any(axis=tuple(range(batch, q.mask.ndim))))
    return {
        i: _spread(mask.reshape(mask.shape + (1,) * max(len(shape) - batch, 0)), shape)
        for i, shape in enumerate(q.shapes)
    }


@_rule("triangular_solve")
def _triangular_solve(q: Question) -> Reads:
    params = q.node.params
    triangle = np.tri(q.shapes[0][-1], k=-1 if params["unit_diagonal"] else 0, dtype=bool)
    sides = q.mask.any(axis=-2 if params["left_side"] else -1, keepdims=True)
    matrix = _matrixwise(q)[0] & (triangle if params["lower"] else triangle.T)
    return {0: matrix, 1: np.broadcast_to(sides, q.shapes[1])}


@_rule("approx_top_k sort top_k")
def _reordering(q: Question) -> Reads:
    position = q.slot if q.node.op == "sort" else 0
    return _pull_back(q, {position: q.operand(position)})


@_rule("select_and_gather_add select_and_scatter_add")
def _routed(q: Question) -> Reads:
    """The first operand is moved to where the second has its extremes."""
    return _pull_back(q, {0: np.ones(q.shapes[0])})


@_rule("reduce_window_max reduce_window_min")
def _pooling(q: Question) -> Reads:
    sign = 1 if q.node.op == "reduce_window_max" else -1
    values = np.nan_to_num(sign * q.operand(0), nan=3, posinf=2, neginf=-1)
    ranks = np.where(np.isfinite(q.operand(0)), 0, values)
    return _pull_back(q, {0: sign * ranks})


def _spread(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(mask, shape) if shape else np.asarray(mask.any())


def _pull_back(q: Question, at: dict[int, np.ndarray]) -> Reads:
    """Where a cotangent of ones under the mask lands, with these operands replaced."""
    tensor = q.node.outputs[q.slot]
    if not (
        is_inexact(tensor.dtype) or (traits(q.node) & Trait.MOVES and is_numeric(tensor.dtype))
    ):
        raise NotImplementedError
    structure = PureNode(q.node, q.node.inputs, q.node.outputs, 0).structure_key
    key = structure, q.slot, *(operand.dtype for operand in q.node.inputs)
    if key not in q.programs:
        q.programs[key] = jax.jit(functools.partial(_landing, q.node, q.slot))
    fixed = {i: q.operand(i) for i in range(len(q.node.inputs)) if i not in at}
    return jax.tree.map(to_host, q.programs[key](at, fixed, q.mask))


def _landing(
    node: Node, slot: int, at: dict[int, Value], fixed: dict[int, Value], mask: Value
) -> dict[int, Value]:
    def run(at: dict[int, Value]) -> Value:
        args = {**at, **fixed}
        typed = [
            args[i] if i in at and not is_inexact(tensor.dtype) else args[i].astype(tensor.dtype)
            for i, tensor in enumerate(node.inputs)
        ]
        return apply_node(node, typed)[slot]

    result, pull = jax.vjp(run, at)
    return jax.tree.map(lambda x: x != 0, pull(jnp.zeros_like(result) + mask)[0])
