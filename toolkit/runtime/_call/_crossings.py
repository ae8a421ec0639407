"""Where values pass between JAX and Python during one recorded call.

In `x / float(x.max())`, and in `w * (1 - t)` for a float `t`, the graph has a plain number where
the program has a dependence, so a gradient would miss a term. What Python computed cannot be seen.
What can be seen is when it got a value, and when it next gave JAX one that may be made from it.

A JAX array can be made off the record too: on another thread, or by a function compiled ahead of
time. So one that did not exist before the call may depend on all that was computed before its use.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.backend import backends

from ..._compat import Value
from ...graph import CONSTANT, Graph, Node, Tensor, is_float, set_fields
from .._array import address, force, is_lazy
from .._instructions import Instruction
from .._recall import Assembly, computed_numbers, float_inputs, mark_gaps
from .._record import Session
from .._segment import Segment


class Crossings:
    """The arrays whose numbers Python has had, each with the count of operations before that."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._read: dict[Any, int] = {}
        self._shared: dict[Any, int] = {}
        self._used: dict[Any, int] = {}
        live = (x for backend in backends().values() for x in backend.live_arrays())
        session.independent = {id(x): weakref.ref(x) for x in live}

    def read(self, x: Value) -> None:
        """Note that Python has the numbers of `x`."""
        self._read.setdefault(address(x), self._session.recorded)
        if is_lazy(x):  # `materialize` hands out the array behind it.
            self._session.independent.pop(id(x._real), None)

    def use(self, x: Value) -> None:
        """Note that Python has its value, if only as a flag, through which no gradient goes."""
        self._used.setdefault(address(x), self._session.recorded)

    def share(self, x: Value) -> None:
        """Note that NumPy has them, in a followed array, which `np.asarray` can take them from."""
        self._shared.setdefault(address(x), self._session.recorded)

    def mark(
        self,
        graph: Graph,
        assembly: Assembly,
        segments: Iterable[Segment],
        floats: Iterable[Value],
        jitted: bool,
    ) -> None:
        """Set `traced_until` and `read_after`. `floats` are arguments, hidden by a `jit`."""
        if not jitted:
            self._mark_unrecorded(graph, assembly)
        given = {address(x): tensor for x in floats if (tensor := assembly.find(x))}
        if not (given or self._read or self._shared or self._used):
            return
        order = {node: i for i, node in enumerate(graph.body.nodes)}
        latest = graph.inputs[-1] if graph.inputs else None
        # For each operation that takes in a value: its position, and the last tensor before it.
        numbers: list[tuple[int, Tensor | None]] = []
        arrays: list[tuple[int, Tensor | None]] = []
        every: list[tuple[int, Tensor | None]] = []
        uploads = set(self._session.uploads)
        for position, segment, instruction in _instructions(segments):
            every.append((position, before := latest))
            made = [before, *(assembly.at((segment, slot)) for slot in instruction.slots)]
            kept = (t for t in made if t and t.node in order)  # A constant may have been folded.
            latest = max(kept, key=lambda t: order[t.node], default=None)
            start, end = (order[t.node] + 1 if t else 0 for t in (before, latest))
            # A function that JAX traced may have captured such a value.
            captures = not jitted and instruction.op.contents.users_code
            holds_array = captures and any(map(_holds_numpy, graph.body.nodes[start:end]))
            takes_array = any(isinstance(x, np.ndarray) for x in float_inputs(segment, instruction))
            computed = computed_numbers(segment, instruction, position - segment.start)
            if holds_array or takes_array or position in uploads:
                arrays.append((position, before))
                numbers.append((position, before))
            elif captures or any(id(x) not in given for x in computed):
                numbers.append((position, before))
        if any(tensor.node.op == CONSTANT for tensor in graph.outputs):
            arrays.append((self._session.recorded, latest))
            numbers.append((self._session.recorded, latest))
        read = {**dict.fromkeys(given, 0), **self._read}
        used = {**self._used, **self._read}
        marks = [(self._shared, arrays, "traced_until"), (read, numbers, "traced_until")]
        for had, entries, field in *marks, (used, every, "read_after"):
            positions = [position for position, _ in entries]
            for key, since in had.items():
                at = bisect.bisect_left(positions, since)
                if (tensor := assembly.at(key)) and at < len(entries):
                    ends = filter(None, (entries[at][1], getattr(tensor, field)))
                    until = min(ends, key=lambda t: order[t.node], default=None)
                    set_fields(tensor, **{field: until})
        for tensor in given.values():  # A static argument of `jit` is written into the jaxpr.
            if not graph.readers.get(tensor):
                set_fields(tensor, **{"traced_until" if jitted else "read_after": tensor})

    def _mark_unrecorded(self, graph: Graph, assembly: Assembly) -> None:
        values = dict(zip(graph.inputs, graph.arguments or ()))

        def is_unrecorded(tensor: Tensor) -> bool:
            if stored := tensor.node.stored:
                x = None if tensor.node.repeats else force(stored[0])
            else:
                x = values[tensor] if tensor in assembly.sources else None
            return isinstance(x, jax.Array) and not self._session.is_independent(x)

        mark_gaps(graph, is_unrecorded)


def _instructions(segments: Iterable[Segment]) -> Iterator[tuple[int, Segment, Instruction]]:
    for segment in segments:
        for position, instruction in enumerate(segment.instructions, segment.start):
            yield position, segment, instruction


def _holds_numpy(node: Node) -> bool:
    if node.op == CONSTANT and node.stored and node.outputs[0].shape:
        return is_float(node.outputs[0]) and not isinstance(node.stored[0], jax.Array)
    return any(_holds_numpy(part) for body in node.bodies for part in body.nodes)
