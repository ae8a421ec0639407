"""The cost of one operation, counted as XLA's cost analysis counts it wherever that does."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._compat import Params, shapes
from .._compat.meshes import Manual
from ..errors import UsageError
from ..graph import CONSTANT, IDENTITY, INPUT, PARAMETER, Node, Shards, Tensor, Trait, ops_with

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Cost:
    """Arithmetic, calls of functions such as `exp`, and bytes read and written with no fusion."""

    flops: int = 0
    transcendentals: int = 0
    bytes: int = 0

    def __add__(self, other: Cost) -> Cost:
        calls = self.transcendentals + other.transcendentals
        return Cost(self.flops + other.flops, calls, self.bytes + other.bytes)

    def __mul__(self, times: int) -> Cost:
        return Cost(self.flops * times, self.transcendentals * times, self.bytes * times)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The values of a graph's symbolic sizes."""

    values: Mapping[str, int]

    def of(self, size: Any) -> int:
        if unknown := sorted(shapes.symbols(size) - self.values.keys()):
            example = ", ".join(f"{symbol!r}: 32" for symbol in unknown)
            raise UsageError(f"Cost depends on the size {size}. Give `sizes={{{example}}}`.")
        return shapes.evaluate(size, self.values)

    def shape(self, tensor: Tensor) -> Shape:
        return tuple(map(self.of, tensor.shape))

    def nbytes(self, tensor: Tensor) -> int:
        return math.prod(self.shape(tensor)) * getattr(tensor.dtype, "itemsize", 0)


def shard_count(node: Node) -> int:
    """How many copies of a node's body run side by side. It is 1 except for a `shard_map`."""
    return Manual.of(node.params).size if isinstance(node.inner, Shards) else 1


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These make no new array, and move no data.
FREE = ops_with(Trait.RESHAPES) | {INPUT, PARAMETER, CONSTANT, IDENTITY}
FREE |= _words("stop_gradient optimization_barrier pvary random_wrap random_unwrap")
_SELECTIONS = ops_with(Trait.INDEXES) | {"get"}  # They read only what they give.
_NO_ARITHMETIC = ops_with(Trait.MOVES) | _words(
    """all_gather all_gather_invariant all_to_all axis_index bitcast_convert_type dim_as_value empty
    empty2 freeze get iota new_ref pbroadcast platform_index ppermute random_seed stage swap"""
)
_TRANSCENDENTALS = ops_with(Trait.TRANSCENDENTAL)
# A gamma sampler is elementwise, but loops for as long as it rejects samples.
_ONE_FLOP = ops_with(Trait.ELEMENTWISE | Trait.ACCUMULATES | Trait.ALL_REDUCES) | {"reduce_scatter"}
_ONE_FLOP -= {"random_gamma", "random_gamma_grad"}
_THREEFRY = 60  # Operations for each 32-bit word: 20 rounds of add, rotate and xor, and the keys.

Rule = Callable[[Params, list[Shape], Shape], float]  # Parameters, inputs, output.


def _dot(params: Params, inputs: list[Shape], output: Shape) -> int:
    return (
        2 * math.prod(output) * math.prod(inputs[0][i] for i in params["dimension_numbers"][0][0])
    )


def _ragged_dot(params: Params, inputs: list[Shape], output: Shape) -> int:
    numbers = params["ragged_dot_dimension_numbers"]
    (_, summed), (_, batch) = numbers.dot_dimension_numbers
    shared = (*summed, *batch, *numbers.rhs_group_dimensions)
    return (
        2 * math.prod(inputs[0]) * math.prod(n for i, n in enumerate(inputs[1]) if i not in shared)
    )


def _convolution(params: Params, inputs: list[Shape], output: Shape) -> int:
    """Products with padding, or with the holes of a dilation, are not counted."""
    lhs, rhs, out = (
        [shape[i] for i in order]
        for shape, order in zip([*inputs, output], params["dimension_numbers"])
    )
    count = 2 * out[0] * out[1] * rhs[1]
    for axis, (size, window, places) in enumerate(zip(lhs[2:], rhs[2:], out[2:])):
        starts = np.arange(places) * params["window_strides"][axis] - params["padding"][axis][0]
        spread = params["lhs_dilation"][axis]
        reads = (starts + tap * params["rhs_dilation"][axis] for tap in range(window))
        count *= sum(
            int(((at >= 0) & (at < size * spread) & (at % spread == 0)).sum()) for at in reads
        )
    return count


def _reduction(params: Params, inputs: list[Shape], output: Shape) -> int:
    return max(math.prod(inputs[0]) - math.prod(output), 0)


def _window(params: Params, inputs: list[Shape], output: Shape) -> int:
    places = min(math.prod(output), math.prod(inputs[0]))
    return places * (math.prod(params["window_dimensions"]) - 1)


def _sort(params: Params, inputs: list[Shape], output: Shape) -> float:
    return math.prod(inputs[0]) * math.log2(max(inputs[0][params.get("dimension", -1)], 2))


def _fft(params: Params, inputs: list[Shape], output: Shape) -> float:
    points = max(math.prod(inputs[0]), math.prod(output))
    length = math.prod(map(max, zip(inputs[0][::-1], output[::-1][: len(params["fft_lengths"])])))
    return 5 * points * math.log2(max(length, 1))


def _power(params: Params, inputs: list[Shape], output: Shape) -> int:
    y = params["y"]
    return math.prod(output) * (max(abs(y).bit_length() + abs(y).bit_count() - 2, 0) + (y < 0))


def _cubic(coefficient: float) -> Rule:
    """A factorization, at its textbook cost for a square matrix."""
    return lambda params, inputs, output: coefficient * math.prod(inputs[0]) * min(inputs[0][-2:])


_RULES: dict[str, Rule] = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _convolution,
    "fft": _fft,
    "integer_pow": _power,
    "polynomial": lambda params, inputs, output: 2 * (len(inputs) - 2) * math.prod(output),
    "triangular_solve": lambda params, inputs, output: inputs[0][-1] * math.prod(output),
    "cholesky": _cubic(1 / 3),
    "lu": _cubic(2 / 3),
    "qr": _cubic(8 / 3),
    "eigh": _cubic(9),
    "svd": _cubic(21),
    "eig": _cubic(25),
    **dict.fromkeys(_words("sort top_k"), _sort),
    **dict.fromkeys(_words("fma fmuladd"), lambda params, inputs, output: 2 * math.prod(output)),
    **dict.fromkeys(ops_with(Trait.REDUCES), _reduction),
    **dict.fromkeys(_words("reduce_window reduce_window_max reduce_window_min"), _window),
    **dict.fromkeys(_words("reduce_window_sum select_and_scatter_add"), _window),
    **dict.fromkeys(
        ops_with(Trait.SCATTERS) - _NO_ARITHMETIC,
        lambda params, inputs, output: math.prod(inputs[2]),
    ),
    **dict.fromkeys(
        _words("random_bits random_fold_in random_split threefry2x32"),
        lambda params, inputs, output: _THREEFRY * math.prod(output),
    ),
}


def has_rule(node: Node) -> bool:
    known = FREE, _NO_ARITHMETIC, _TRANSCENDENTALS, _ONE_FLOP, _RULES
    return not node.outputs or any(node.op in ops for ops in known)


def cost_of(node: Node, sizes: Sizes) -> Cost:
    """One run of a node that has no body. With no rule, it is one FLOP for each element."""
    if node.op in FREE or not node.outputs:
        return Cost()
    written = sum(map(sizes.nbytes, node.outputs))
    moved = written + (written if node.op in _SELECTIONS else sum(map(sizes.nbytes, node.inputs)))
    output = sizes.shape(node.outputs[0])
    same_type = node.op == "convert_element_type" and node.inputs[0].dtype == node.outputs[0].dtype
    if node.op in _NO_ARITHMETIC or same_type:
        return Cost(bytes=moved)
    if node.op in _TRANSCENDENTALS:
        return Cost(0, math.prod(output), moved)
    if rule := _RULES.get(node.op):
        return Cost(round(rule(node.params, list(map(sizes.shape, node.inputs)), output)), 0, moved)
    return Cost(math.prod(output), 0, moved)
