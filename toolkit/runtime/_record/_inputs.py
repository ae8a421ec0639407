"""Taking values from outside into a pending segment: arrays, NumPy data and Python's numbers."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from ..._compat import Aval, Value, tracing
from ..._source import Holder, Seen
from .._array import LazyArray, force, link_to
from .._call_sites import CallSite
from .._instructions import index_of, input_operand, scalar_operand
from .._op import Op
from .._segment import Address, Segment
from ._input_names import InputNames
from ._pending import PendingSegment

NUMBERS = int, float, complex
ON_HOST = np.ndarray, np.generic, *NUMBERS
_SMALL_INTS = range(-(2**31), 2**31)


def admit(pending: PendingSegment, names: InputNames, x: Value, aval: Aval, site: CallSite) -> int:
    """The operand that stands for `x`."""
    segment = pending.segment
    if type(x) is LazyArray or (not isinstance(x, ON_HOST) and isinstance(x, jax.Array)):
        value, link = force(x), link_to(x)
    elif aval.shape:
        return _snapshot(pending, names, x, aval, site)
    elif isinstance(x, float) and -3e38 < x < 3e38 and aval.dtype.itemsize >= 4:
        return add_scalar(segment, np.array(x, aval.dtype))
    elif type(x) is int and x in _SMALL_INTS and aval.dtype.itemsize >= 4:
        return add_scalar(segment, x)
    else:
        with np.errstate(over="ignore"):
            return add_scalar(segment, np.array(x, aval.dtype))
    operand = pending.operands.get(id(value))
    if operand is not None and segment.links[index_of(operand)] == link:
        return operand
    if isinstance(value, tracing.Tracer):
        raise tracing.escaped_tracer_error(value)
    if value.is_deleted():
        raise RuntimeError(f"Array has been deleted with shape={aval.str_short()}.")
    operand = _add_input(pending, value, link, _holder(pending, names, x, site))
    if value.committed:
        pending.shardings.append((operand, value.sharding))
        segment.places[operand] = tracing.devices_of(value.sharding)
    pending.operands[id(value)] = operand
    return operand


def add_scalar(segment: Segment, value: Value) -> int:
    segment.scalars.append(value)
    return scalar_operand(len(segment.scalars) - 1)


def _holder(pending: PendingSegment, names: InputNames, x: Value, site: CallSite) -> Holder | None:
    nth = pending.reads[site] = pending.reads.get(site, -1) + 1
    holder = names.find(x, site, nth, Seen(site.readers))
    pending.carriers += site.holders[nth]
    return holder


def _add_input(
    pending: PendingSegment, value: Value, link: Address | None, holder: Holder | None
) -> int:
    segment = pending.segment
    pending.note_bytes(value.size * value.dtype.itemsize)
    segment.inputs += (value,)
    segment.links += (link,)
    segment.holders += (holder,)
    return input_operand(len(segment.inputs) - 1)


def add_arguments(
    segment: Segment,
    names: InputNames,
    args: Sequence[Value],
    values: Sequence[Value],
    site: CallSite,
) -> list[int]:
    """The operands of a call that runs as it is, which may have thousands."""
    operands, find, variables = [], names.find, Seen(site.readers)
    inputs, links, holders = segment.inputs, segment.links, segment.holders
    for nth, (x, value) in enumerate(zip(args, values)):
        if type(x) is not LazyArray and isinstance(x, NUMBERS):
            operands.append(add_scalar(segment, value))
            continue
        if isinstance(value, tracing.Tracer):
            raise tracing.escaped_tracer_error(value)
        inputs.append(value)
        links.append(link_to(x))
        holders.append(find(x, site, nth, variables))
        operands.append(-2 * len(inputs))
    return operands


def _snapshot(
    pending: PendingSegment, names: InputNames, x: Value, aval: Aval, site: CallSite
) -> int:
    """A private copy of NumPy data, which is shared when the same array is used again unchanged."""
    holder, copy = _holder(pending, names, x, site), np.array(x, aval.dtype, order="C")
    data = copy.reshape(-1).view(np.uint8)
    original = holder and id(holder.value(Seen(site.readers)))
    key = copy.shape, copy.dtype, data[:64].tobytes(), original
    if (operand := pending.operands.get(key)) is not None:
        earlier = pending.segment.inputs[index_of(operand)]
        if np.array_equal(earlier.reshape(-1).view(np.uint8), data):
            return operand
    operand = pending.operands[key] = _add_input(pending, copy, None, holder)
    return operand


def place_results(segment: Segment, op: Op, operands: Sequence[int], first: int) -> bool:
    """Note where an operation's results go. False if its operands' devices conflict."""
    places, place = segment.places, op.place
    for operand in operands:
        if (other := places.get(operand)) is not None:
            if place is not None and other != place:
                return False
            place = other
    if place is not None:
        places.update(dict.fromkeys(range(first, first + len(op.outs)), place))
    return True
