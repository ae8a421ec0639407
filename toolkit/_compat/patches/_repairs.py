"""The rows that mend a rule of an older JAX, in a `with row.applied():` block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.interpreters import ad

from .. import jaxprs, tracing
from ..aliases import Function, Params, Primitive, PyTree, Value
from ._patching import Need
from ._table import row


@row(Need.TEMPORARY, "jax._src.interpreters.ad:fancy_transposes[scan]", fixed_in=(0, 11))
def zeros_through_scan(_: None, original: Function) -> Function:
    """`scan` hands its body a symbolic zero that has the shape of the stacked result."""

    def transpose(cotangents: Sequence[Value], /, *args: PyTree, **params: Any) -> PyTree:
        for_body = [
            ad.Zero(ct.aval.update(shape=aval.shape, sharding=aval.sharding))
            if type(ct) is ad.Zero and getattr(ct.aval, "ndim", 0) > getattr(aval, "ndim", 0)
            else ct
            for ct, aval in zip(cotangents, params["jaxpr"].out_avals)
        ]
        return original(for_body, *args, **params)

    return transpose


@row(Need.TEMPORARY, "jax._src.core:Primitive._true_bind", fixed_in=(0, 10))
def converted_operands(convert: Function, original: Function) -> Function:
    """`bind` passes on its operands without the conversion that is registered for their class."""

    def bind(primitive: Primitive, /, *args: PyTree, **params: Any) -> PyTree:
        return original(primitive, *map(convert, args), **params)

    return bind


@row(Need.TEMPORARY, "jax.interpreters.ad:primitive_transposes[custom_lin]", fixed_in=(0, 12))
def backward_rule_lines(is_wanted: Callable[[str], bool], original: Function) -> Function:
    """A backward rule in a wanted file keeps its own lines, and not that of the forward call."""

    def transpose(*args: PyTree, bwd: Any, **params: Any) -> PyTree:
        with source_info_util.user_context(None):  # It puts the context back afterwards.
            if (file := bwd.debug_info.func_filename) and is_wanted(file):
                names = source_info_util.current_name_stack()
                tracing.source.context = source_info_util.SourceInfo(None, names)
            return original(*args, bwd=bwd, **params)

    return transpose


@row(
    Need.TEMPORARY,
    "jax._src.interpreters.partial_eval:custom_staging_rules[jit]",
    fixed_in=(0, 12, 2),
)
def nested_compiler_options(_: None, original: Function) -> Function:
    """A `jit` that has `compiler_options` can be traced."""

    def stage(*args: PyTree, **params: Params) -> PyTree:
        return original(*args, **jaxprs.without_compiler_options(params))

    return stage
