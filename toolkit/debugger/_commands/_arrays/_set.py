"""`set`: the same run, with one tensor changed."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from ...._compat import Value, jaxprs
from ...._display import Cell, Document, Row, Table, Text, counted
from ...._progress import report
from ...._values import is_numeric, to_numpy
from ....errors import UnavailableError, UsageError
from ....graph import Loop, Tensor, describe_type, is_array
from ....replay import count_runs, loops_around
from ..._base import BaseDebugger
from ..._links import exact, tensor_link
from .._parsing import Argument, Index, Option, command, integer, read_index
from .._shared import find_tensor
from ._expression import evaluated

_MOST_ROWS = 12


@command(
    "set",
    Argument("name", "A tensor, or a slice: x:1[0, :5]."),
    Argument("expression", "Python for its new value, as in `ev`.", "expression"),
    Option("-n", "--number", "Change only this iteration of the innermost loop.", "K", integer),
)
def set_tensor(debugger: BaseDebugger, name: str, expression: str, number: int | None) -> Document:
    """Change a tensor or a slice of it, and go on with the run as it would then have been.

    In the expression, `old` is what is replaced, and in a loop `iteration` is the loop's number.
    The run that you came from stays as it is.
    """
    tensor, cut = find_tensor(debugger.graph, name)
    index = () if cut is None else read_index(cut, tensor.shape)
    place = tensor.name + ("" if cut is None else f"[{cut}]")
    only = None if number is None else _iteration(debugger, tensor, number)

    def change(whole: Value, iteration: Value = None) -> Value:
        def value_of(text: str) -> Value:
            other, part = find_tensor(debugger.graph, text)
            with jaxprs.eagerly():
                value = whole if other is tensor else debugger.value(exact(other))
            return value if part is None else value[read_index(part, value.shape)]

        counter = {} if iteration is None else {"iteration": iteration}
        value = evaluated(expression, value_of, old=whole[index], **counter)
        new = _assigned(place, whole, index, value)
        return new if only is None else jnp.where(iteration == only, new, whole)

    other = debugger.edit(tensor, change)
    during = "" if only is None else f", in iteration {only}"
    return Document(f"Set {place} to {expression}{during}", _effects(debugger, other), other)


def _iteration(debugger: BaseDebugger, tensor: Tensor, number: int) -> int:
    """The iteration that -n picks, counted from the start."""
    if not (loops := loops_around(tensor.node)):
        raise UsageError(f"{tensor.name} is inside no loop, so -n picks none of its values.")
    count = count_runs(debugger.replay, tensor, loops[-1], {})
    is_fixed = isinstance(loop := loops[-1].inner, Loop) and not loop.test
    if number < -count or (is_fixed and number >= count):
        raise UsageError(
            f"There is no iteration {number}: {loops[-1].name} has {count:,}, counted from 0."
        )
    return number if number >= 0 else count + number


def _assigned(place: str, whole: Value, index: Index, value: Value) -> Value:
    """As NumPy's `whole[index] = value`, except that no fraction is silently dropped."""
    if not is_numeric(whole.dtype) and not index:
        return value
    if isinstance(value, list | tuple):
        value = jnp.asarray(value)
    if not (is_array(value) or isinstance(value, int | float | complex)):
        raise UsageError(f"The new value of {place} is {type(value).__name__}, not an array.")
    old, new = whole[index], jnp.asarray(value)
    mismatch = f"{place} is {describe_type(old)}, but its new value is {describe_type(new)}."
    if _generality(new) > _generality(old):
        raise UsageError(f"{mismatch} Convert it with `.astype('{old.dtype}')`.")
    sizes = zip(reversed(new.shape), reversed(old.shape))
    if new.ndim > old.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise UsageError(f"{mismatch} It must broadcast to the shape that it replaces.")
    new = jnp.broadcast_to(new.astype(old.dtype), old.shape)
    return whole.at[index].set(new) if index else new


def _generality(array: jax.Array) -> int:
    kinds: list[type] = [jnp.integer, jnp.floating, jnp.complexfloating]
    return next((i for i, kind in enumerate(kinds) if jnp.issubdtype(array.dtype, kind)), -1)


def _effects(before: BaseDebugger, after: BaseDebugger) -> list[Row | Table]:
    """How the results changed: the scalars first, and then the others, the most changed first."""
    pairs = dict(zip(after.graph.outputs, before.graph.outputs))
    found: list[tuple[bool, float, list[Cell]]] = []
    for done, (new, old) in enumerate(pairs.items()):
        report("Running the edit", done, len(pairs))
        if not is_numeric(new.dtype):
            continue
        try:
            x, y = to_numpy(before.replay.value(old)), to_numpy(after.replay.value(new))
        except UnavailableError as error:
            found.append((True, np.inf, [tensor_link(new), new.type, Text(str(error), "dim")]))
            continue
        if (differs := (x != y) & ((x == x) | (y == y))).any():
            with np.errstate(all="ignore"):
                size = float(np.abs(y[differs].astype(complex) - x[differs].astype(complex)).max())
            change = f"by up to {size:.3g}" if np.isfinite(size) else "to or from NaN or inf"
            how = f"{counted(int(differs.sum()), 'element')}, {change}"
            row: list[Cell] = [
                tensor_link(new),
                new.type,
                how if x.ndim else f"from {x!s} to {y!s}",
            ]
            found.append((not x.ndim, np.nan_to_num(size, nan=np.inf), row))
    if not found:
        return [Row("No result of the run changes.")]
    rows = [row for *_, row in sorted(found, key=lambda entry: entry[:2], reverse=True)]
    blocks: list[Row | Table] = [Table(("Result", "Type", "Change"), rows[:_MOST_ROWS])]
    if more := len(rows[_MOST_ROWS:]):
        blocks.append(Row(Text(f"... and {counted(more, 'more result')}.", "dim")))
    return blocks
