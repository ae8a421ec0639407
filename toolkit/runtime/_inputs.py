"""Taking values from outside into a pending trace: arrays, NumPy data and Python's numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._compat import tracing
from .._source import Holder, Seen
from ._array import LazyArray, force
from ._ops import Op
from ._pattern import index_of, input_operand, scalar_operand
from ._segment import Segment
from ._sites import CallSite

NUMBERS = int, float, complex
_SMALL_INTS = range(-(2**31), 2**31)


def admit(segment: Segment, x: Any, aval: Any, site: CallSite) -> int:
    """The operand that stands for `x`."""
    if type(x) is LazyArray:
        value, link = force(x), (x._segment, x._slot)
    elif isinstance(x, jax.Array):
        value, link = x, None
    elif aval.shape:
        return _snapshot(segment, x, aval, site)
    elif type(x) is int and x in _SMALL_INTS and aval.dtype.itemsize >= 4:
        return add_scalar(segment, x)
    else:
        with np.errstate(over="ignore"):
            return add_scalar(segment, np.array(x, aval.dtype))
    if (operand := segment.operands.get(id(value))) is not None:
        return operand
    if isinstance(value, tracing.Tracer):
        raise tracing.escaped_tracer_error(value)
    if value.is_deleted():
        raise RuntimeError(f"Array has been deleted with shape={aval.str_short()}.")
    operand = _add_input(segment, value, link, _holder(segment, x, site))
    if value.committed:
        segment.shardings.append((operand, value.sharding))
        segment.places[operand] = place_of(value.sharding)
    segment.operands[id(value)] = operand
    return operand


def add_scalar(segment: Segment, value: Any) -> int:
    segment.scalars.append(value)
    return scalar_operand(len(segment.scalars) - 1)


def _holder(segment: Segment, x: Any, site: CallSite) -> Holder | None:
    nth = segment.reads[site] = segment.reads.get(site, -1) + 1
    holder = segment.session.names.find(x, site, nth, Seen())
    segment.carriers += site.holders[nth]
    return holder


def _add_input(segment: Segment, value: Any, link: Any, holder: Holder | None) -> int:
    segment.note_bytes(value.size * value.dtype.itemsize)
    segment.inputs += (value,)
    segment.links += (link,)
    segment.holders += (holder,)
    return input_operand(len(segment.inputs) - 1)


def add_arguments(segment: Segment, args: Sequence[Any], values: Any, site: CallSite) -> list[int]:
    """The operands of a call that runs as it is, which may have thousands."""
    operands, find, variables = [], segment.session.names.find, Seen()
    inputs, links, holders = segment.inputs, segment.links, segment.holders
    for nth, (x, value) in enumerate(zip(args, values)):
        if type(x) is not LazyArray and isinstance(x, NUMBERS):
            operands.append(add_scalar(segment, value))
            continue
        inputs.append(value)
        links.append((x._segment, x._slot) if type(x) is LazyArray else None)
        holders.append(find(x, site, nth, variables))
        operands.append(-2 * len(inputs))
    return operands


def _snapshot(segment: Segment, x: Any, aval: Any, site: CallSite) -> int:
    """A private copy of NumPy data, which is shared when the same array is used again unchanged."""
    copy = np.array(x, aval.dtype, order="C")
    data = copy.reshape(-1).view(np.uint8)
    holder = _holder(segment, x, site)
    key = copy.shape, copy.dtype, data[:64].tobytes(), holder and id(holder.value(Seen()))
    if (operand := segment.operands.get(key)) is not None:
        earlier = segment.inputs[index_of(operand)]
        if np.array_equal(earlier.reshape(-1).view(np.uint8), data):
            return operand
    operand = segment.operands[key] = _add_input(segment, copy, None, holder)
    return operand


def place_of(sharding: Any) -> Any:
    """A device for an array that is simply on one, and otherwise a tuple of devices."""
    devices = tuple(sharding._device_assignment)
    return devices[0] if type(sharding) is tracing.OneDevice else devices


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
