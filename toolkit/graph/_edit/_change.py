"""What a user gives as an edit: an array, a number, or a function of the old value."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.errors import ConcretizationTypeError, TracerArrayConversionError

from ..._compat import Function, Value, jaxprs
from ...errors import ArgumentTypeError, UsageError
from .._ir import Loop, Node, Tensor, describe_type
from .._run import is_array

Change: TypeAlias = jax.typing.ArrayLike | Callable[..., jax.typing.ArrayLike]


def as_function(tensor: Tensor, change: Change) -> tuple[Function, list[Node]]:
    """A function of the old value and of the iterations of some loops, and those loops."""
    loops = [node for node in tensor.node.enclosing() if isinstance(node.inner, Loop)]
    if callable(change):
        counted = takes_iteration(tensor, change, bool(loops))

        def apply(old: Value, *numbers: Value) -> Value:
            # A `while_loop` under `vmap` counts for each example, and the unfinished ones agree.
            options = {"iteration": jnp.max(numbers[0])} if counted else {}
            try:
                return _checked(tensor, change(old, **options), "returned")
            except (ConcretizationTypeError, TracerArrayConversionError) as error:
                raise UsageError(
                    f"The edit of {tensor.name} needs a concrete value, but it is traced, as under "
                    "`jax.jit`. Use `jax.numpy` for NumPy, and `jnp.where` for `if`."
                ) from error

        return apply, loops[-1:] if counted else []
    lengths = [node.inner.length for node in loops if isinstance(node.inner, Loop)]
    if loops and getattr(change, "shape", None) == (*lengths, *tensor.shape):
        return lambda _, *numbers: _checked(tensor, jnp.asarray(change)[numbers], "is"), loops
    return lambda _: _checked(tensor, change, "is"), []


def takes_iteration(tensor: Tensor, change: Function, in_loop: bool) -> bool:
    try:
        parameter = inspect.signature(change).parameters.get("iteration")
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return False
    if parameter and not in_loop and parameter.default is parameter.empty:
        raise UsageError(
            f"The edit of {tensor.name} takes `iteration`, but that tensor is in no `scan` or "
            "`while_loop`. Each turn of a Python loop makes a tensor with a name of its own."
        )
    return parameter is not None and in_loop


def _checked(tensor: Tensor, value: Value, verb: str) -> Value:
    """The new value, in the tensor's own type. A Python number fills the whole tensor."""
    if not (is_array(value) or isinstance(value, bool | int | float | complex)):
        hint = "" if verb == "returned" else " Give an array, or a function of the old value."
        raise ArgumentTypeError(
            f"The edit of {tensor.name} {verb} {type(value).__name__}, not an array of "
            f"{tensor.type}.{hint}"
        )
    aval = jaxprs.typeof(value)
    is_number = aval.weak_type or isinstance(value, bool)
    mismatch = f"{tensor.name} is {tensor.type}, but its edit {verb} {describe_type(aval)}."
    if aval.shape != tensor.shape and (aval.shape or not is_number):
        raise UsageError(
            f"{mismatch} An edit keeps the shape. To change a part, write "
            "`lambda old: old.at[index].set(new)`, and to fill the whole, `jnp.broadcast_to`."
        )
    if aval.dtype != tensor.dtype:
        is_key = jnp.issubdtype(tensor.dtype, jax.dtypes.extended)
        if is_key or not is_number or jnp.result_type(value, tensor.dtype) != tensor.dtype:
            how = "" if is_key else f" Convert it with `.astype('{tensor.dtype}')`."
            raise ArgumentTypeError(f"{mismatch} An edit keeps the dtype.{how}")
        value = jax.lax.convert_element_type(value, tensor.dtype)
    return jaxprs.with_weak_type(jnp.broadcast_to(value, tensor.shape), tensor.aval)
