"""What kind of operation each primitive is: the facts that several analyses share.

Blame, the profiler and lazy mode each keep a table of their own rules. They ask here for the
families that those rules apply to, so that a new primitive is classified once.
"""

from __future__ import annotations

import enum

from ._ir import IDENTITY, Node


class Trait(enum.Flag):
    """A family of primitives. Test for one with `in`, and for any of several with `&`."""

    # These compute no new number.
    COPIES = enum.auto()  # The result is the operand.
    PLACES = enum.auto()  # The same array, with other devices, another sharding or another layout.
    RESHAPES = enum.auto()  # The same elements in another shape.
    TRANSPOSES = enum.auto()
    BROADCASTS = enum.auto()
    INDEXES = enum.auto()  # It reads part of its first operand. Any others are indices.
    UPDATES = enum.auto()  # It overwrites part of its first operand.
    REARRANGES = enum.auto()  # It joins, splits, pads, repeats or reverses arrays.
    SELECTS = enum.auto()  # Its first operand says which of the others each element comes from.

    CASTS = enum.auto()
    ELEMENTWISE = enum.auto()  # Each element depends only on the operands' elements at its index.
    TRANSCENDENTAL = enum.auto()  # Elementwise, and far slower than arithmetic.
    FLAT = enum.auto()  # Its derivative is zero.
    ADDS = enum.auto()  # A sum or difference of two arrays.
    BILINEAR = enum.auto()  # Linear in each of two operands.
    REDUCES = enum.auto()  # It combines the elements along some axes.
    ACCUMULATES = enum.auto()  # A running reduction along one axis.
    SCATTERS = enum.auto()  # It overwrites, or combines with, the elements at an array of indices.
    COLLECTIVE = enum.auto()  # It communicates between the shards of a `shard_map`.
    ALL_REDUCES = enum.auto()  # A collective that gives each shard the sum or extreme of them all.

    # These hold jaxprs. A node of one has a body or is inlined, so only their names have traits.
    INLINED = enum.auto()  # A call that means no more than its body does.
    CUSTOM_RULE = enum.auto()  # A call with a derivative of its own.
    CONTROL_FLOW = enum.auto()

    SHAPES = RESHAPES | TRANSPOSES | BROADCASTS  # Every element is kept, and none is changed.
    MOVES = COPIES | PLACES | SHAPES | INDEXES | UPDATES | REARRANGES


_FAMILIES = {
    Trait.COPIES: f"{IDENTITY} copy name",
    Trait.PLACES: "device_put layout_constraint pvary reshard sharding_constraint",
    Trait.RESHAPES: "reshape squeeze",
    Trait.TRANSPOSES: "transpose",
    Trait.BROADCASTS: "broadcast_in_dim",
    Trait.INDEXES: "dynamic_slice gather slice",
    Trait.UPDATES: "dynamic_update_slice scatter",
    Trait.REARRANGES: "concatenate pad rev split stack tile unstack",
    Trait.SELECTS: "select_n",
    Trait.CASTS: "convert_element_type",
    Trait.ELEMENTWISE: """
        abs add add_any and ceil clamp clz complex conj convert_element_type copy div eq eq_to floor
        fma fmuladd ge gt imag integer_pow is_finite layout_constraint le le_to lt lt_to max min mul
        name ne neg nextafter not one_minus_square or pbroadcast polynomial population_count pvary
        random_gamma random_gamma_grad real reduce_precision rem reshard round select_n
        sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign square stage
        stop_gradient sub xor""",
    Trait.ELEMENTWISE | Trait.TRANSCENDENTAL: """
        acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
        cbrt cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 igamma igamma_grad_a
        igammac lgamma log log1p log2 log2p1 logistic polygamma pow regularized_incomplete_beta
        rsqrt sin sinh sinpi sqrt tan tanh tanpi zeta""",
    Trait.FLAT: "ceil floor round sign stop_gradient",
    Trait.ADDS: "add add_any sub",
    Trait.BILINEAR: "conv_general_dilated dot_general mul",
    Trait.REDUCES: """
        argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
        reduce_xor""",
    Trait.ACCUMULATES: "cumlogsumexp cummax cummin cumprod cumsum",
    Trait.SCATTERS: "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub",
    Trait.COLLECTIVE: "all_gather all_gather_invariant all_to_all ppermute reduce_scatter",
    Trait.COLLECTIVE | Trait.ALL_REDUCES: "pmax pmin psum psum_invariant unreduced_psum",
    Trait.INLINED: "call closed_call eval_jaxpr remat2",
    Trait.CUSTOM_RULE: "custom_jvp_call custom_vjp_call",
    Trait.CONTROL_FLOW: "cond scan while",
}
_NONE = Trait(0)


def _by_op() -> dict[str, Trait]:
    table: dict[str, Trait] = {}
    for family, ops in _FAMILIES.items():
        for op in ops.split():
            table[op] = table.get(op, _NONE) | family
    return table


_TRAITS = _by_op()


def traits(op: Node | str) -> Trait:
    """The families of a node, or of the primitive with this name.

    A node with a body is in none: the `op` of a library's call is only its function's name.
    """
    if isinstance(op, str):
        return _TRAITS.get(op, _NONE)
    return _NONE if op.inner else _TRAITS.get(op.op, _NONE)


def ops_with(families: Trait) -> frozenset[str]:
    """The primitives in any of these families, for a table of rules or a test in a hot loop."""
    return frozenset(op for op, found in _TRAITS.items() if found & families)
