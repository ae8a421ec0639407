"""Handing remembered steps to the graph's recorder."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ..._compat import Aval, Device, Value, config, jaxprs, tracing
from ..._source import CallStack, is_copy_of
from ..._values import is_deleted
from ...graph import (
    CONSTANT,
    Graph,
    Missing,
    Node,
    Recorder,
    SourceInfo,
    Tensor,
    is_float,
    set_fields,
)
from .._array import address, is_lazy
from .._call_sites import CallSite
from .._copies import whole
from .._instructions import Instruction, index_of, is_scalar
from .._log import Kept, NumpyKind, Replayer
from .._op import VJP
from .._segment import Address, Derivative, Segment, Shown

_DELETED = Missing(
    "it was donated or deleted after lazy mode had finished with it. "
    "Make that call in lazy mode, which keeps a copy."
)

Copies = Mapping[int, tuple[Value, Value]]  # Each deleted array and its copy, by the array's `id`.


class Replayed(NamedTuple):
    """Stands for the value at an address in the step log, until it has been computed again."""

    address: int


def undeleted(copies: Copies, value: Value) -> Value:
    if not is_deleted(value):
        return value
    return whole(copies[id(value)][1]) if id(value) in copies else _DELETED


def resolve(items: Sequence[object], replayer: Replayer, verify: bool = True) -> list[Value]:
    """`items`, with the value of each `Replayed` and each `Kept`."""
    results = iter(replayer.values([x.address for x in items if type(x) is Replayed], verify))
    return [
        next(results) if type(x) is Replayed else replayer.value(x) if type(x) is Kept else x
        for x in items
    ]


def with_arguments(graph: Graph, values: Sequence[Value]) -> Graph:
    for tensor, value in zip(graph.inputs, values):
        _note_place(tensor, value)
    return dataclasses.replace(graph, arguments=tuple(values))


class Assembly:
    """The operations of some steps, as tensors of one recorder."""

    def __init__(self, scalars_as_inputs: bool = False) -> None:
        self._tensors: dict[Hashable, Tensor] = {}  # By address.
        find = self._tensors.get  # Reaching it through `self` would make a cycle.
        self.recorder = Recorder(lambda x: find(address(x)) or find(id(x)))
        self.sources: dict[Tensor, tuple[Segment, int]] = {}  # The operand behind each input.
        self._origins: dict[Address, SourceInfo] = {}
        self._copies: Copies = {}
        self._on_host: list[tuple[Value, Tensor]] = []
        self._scalars_as_inputs = scalars_as_inputs
        self._origin = functools.cache(self._origin_of)

    def argument(self, name: str, x: Value, value: Value, recorded: Value) -> None:
        """Make `x`, whose value was `value`, an input of the graph ahead of any use.

        The graph holds `recorded`, which is that value or a copy of it.
        The array behind a lazy `x` is not the argument: the function may have captured that one.
        """
        tensor = self.recorder.input(name, jaxprs.typeof(x), recorded)
        note_sharding(tensor, recorded)
        self._tensors.setdefault(address(x), tensor)
        if not is_lazy(x):
            self._tensors.setdefault(id(value), tensor)
        if isinstance(x, np.ndarray):
            self._on_host.append((value, tensor))

    def find(self, x: Value) -> Tensor | None:
        return self._tensors.get(address(x))

    def at(self, where: Hashable) -> Tensor | None:
        """The tensor of the array that had this `address`."""
        return self._tensors.get(where)

    def results(self) -> dict[Tensor, Address]:
        """The address of each tensor that an instruction gave."""
        return {self._tensors[address]: address for address in self._origins}

    def addresses(self) -> dict[Tensor, int]:
        """Those of `results` that are in the step log."""
        return {tensor: at for tensor, at in self.results().items() if isinstance(at, int)}

    def add_segments(self, segments: Sequence[Segment], copies: Copies) -> None:
        self._copies = copies
        self.add([(segment, range(segment.size)) for segment in segments])

    def add(self, parts: Iterable[tuple[Segment, range]]) -> None:
        segments: list[Segment] = []
        for segment, span in parts:
            segments.append(segment)
            for at, instruction in zip(span, segment.instructions[span.start : span.stop]):
                self._instruction(segment, instruction, *segment.trail[2 * at : 2 * at + 2])
            later = (slot for x in segment.instructions[span.stop :] for slot in x.operands)
            alive = (segment.address(slot) for slot in {*segment.held, *later} if slot >= 0)
            self.recorder.note_alive(list(filter(None, map(self._tensors.get, alive))))
        find = self._tensors.get
        for loss, pairs in (note for segment in segments for note in segment.notes):
            for tensor, cotangent in ((find(a), find(b)) for a, b in pairs):
                if tensor and cotangent and (target := find(loss)):
                    self.recorder.link(tensor, target, cotangent)

    def history(
        self, results: Sequence[Tensor], structure: PyTreeDef, backward: bool, prune: bool = True
    ) -> Graph:
        """The graph of what `results` need. It lacks earlier writes to the refs that it takes."""
        graph = self.recorder.finish(results, structure, prune=prune, backward=backward)
        mark_gaps(graph, lambda tensor: tensor.is_ref)
        return graph

    def _instruction(
        self, segment: Segment, instruction: Instruction, site: CallSite, detail: Any
    ) -> None:
        op, operands, slots = instruction
        jaxpr, options = op.jaxpr, dict[str, Any]()
        if isinstance(detail, Shown):
            is_general = self._scalars_as_inputs and detail.has_numbers
            jaxpr, detail = jaxpr if is_general else detail.jaxpr(), detail.context
        if isinstance(detail, Derivative):
            origin = self._origins.get(detail.primal) or self._origin(site, None, segment.entry)
            origin = origin._replace(transforms=(*origin.transforms, *(op.transforms or VJP)))
            if forward := self._tensors.get(detail.primal):
                options = {"differentiates": forward.node, "recomputed": op.recomputed}
        else:
            origin = self._origin(site, detail, segment.entry)
        typed = zip(operands, op.ins, op.parameter_names)
        inputs = [self._operand(segment, o, aval, name, origin) for o, aval, name in typed]
        results = self.recorder.operation(
            jaxpr,
            inputs,
            origin,
            stored=segment.stored and [undeleted(self._copies, x) for x in segment.stored],
            pending=segment.is_pending,
            device=_device_name(
                segment.places.get(slots.start) or config.default_device(segment.settings)
            ),
            **options,
        )
        for slot, tensor in zip(slots, results):
            self._tensors[made := segment.address(slot)], self._origins[made] = tensor, origin

    @staticmethod  # A bound method in the cache would be a cycle that holds every input.
    def _origin_of(site: CallSite, context: Any, entry: CallSite) -> SourceInfo:
        """The stack from the frame that entered lazy mode. JAX may know a better one."""
        stack, traced = site.stack, CallStack.traced(context and context.traceback)
        depth = entry.stack.shared_depth(stack)
        if traced.frames and traced.frames[0].code is stack.frames[0].code:
            stack, traced = traced, CallStack.of(())
        names = jaxprs.name_stack(context.name_stack) if context else ((), ())
        return SourceInfo(CallStack.of(stack.frames[depth:]), *names, traced)

    def _operand(
        self, segment: Segment, operand: int, aval: Aval, parameter: str, origin: SourceInfo
    ) -> Tensor:
        """An input is named after the variable that held it or, failing that, the `parameter`."""
        if is_scalar(operand):
            value, given = _scalar(segment, operand, aval), segment.scalars[index_of(operand)]
            if (argument := self._tensors.get(id(given))) and argument.aval == aval:
                return argument
            if not self._scalars_as_inputs:
                return self.recorder.constant(value, aval, origin)
            name = parameter or "scalar"
            return self._input((segment, operand), name, aval, value, segment, operand)
        if operand >= 0:
            key: Any = segment.address(operand)
            name = holder.name if (holder := segment.carried.get(operand)) else parameter
            return self._tensors.get(key) or self._input(
                key, name, aval, Replayed(key), segment, operand
            )
        index = index_of(operand)
        key, value = input_key(segment, index), undeleted(self._copies, segment.inputs[index])
        if key not in self._tensors and self._on_host and not segment.links[index]:
            copies = [tensor for original, tensor in self._on_host if is_copy_of(original, value)]
            if len(copies) == 1:
                return self._tensors.setdefault(key, copies[0])
        name = holder.name if (holder := segment.holders[index]) else parameter
        return self._tensors.get(key) or self._input(key, name, aval, value, segment, operand)

    def _input(
        self, key: Hashable, name: str, aval: Aval, value: Value, segment: Segment, operand: int
    ) -> Tensor:
        tensor = self._tensors[key] = self.recorder.input(name or "input", aval, value)
        self.sources[tensor] = segment, operand
        _note_place(tensor, value)
        return tensor


def input_key(segment: Segment, index: int) -> Hashable:
    """What an input shares with every other use of its array."""
    value = segment.inputs[index]
    if link := segment.links[index]:
        return link
    if isinstance(value, Missing):
        return segment, "input", index
    if type(value) is Kept and type(value.kind) is NumpyKind:  # Equal data is kept once.
        return id(value), holder.name if (holder := segment.holders[index]) else (segment, index)
    return id(value.array if type(value) is Kept and value.array is not None else value)


def _note_place(tensor: Tensor, value: Value) -> None:
    if getattr(value, "committed", False):
        set_fields(tensor.node, device=_device_name(tracing.devices_of(value.sharding)))
    note_sharding(tensor, value)


def mark_gaps(graph: Graph, is_gap: Callable[[Tensor], bool]) -> None:
    """Note that some inputs and constants may depend on all that came before their first use."""
    order = {node: i for i, node in enumerate(graph.body.nodes)}
    unseen = {tensor for tensor in graph.inputs if is_float(tensor) and is_gap(tensor)}
    earlier: list[Tensor] = []
    for node in graph.body.nodes:
        constants = (part.outputs[0] for part in node.parts() if part.op == CONSTANT)
        if any(is_float(t) and is_gap(t) for t in constants) or unseen.intersection(node.inputs):
            for tensor in earlier:
                end_trace(tensor, earlier[-1], order)
            earlier = []
            unseen.difference_update(node.inputs)
        earlier += node.outputs


def end_trace(tensor: Tensor, until: Tensor, order: Mapping[Node, int]) -> None:
    """Set `traced_until`, unless it is earlier already."""
    ends = filter(None, (tensor.traced_until, until))
    set_fields(tensor, traced_until=min(ends, key=lambda t: order[t.node]))


def note_sharding(tensor: Tensor, value: Value) -> None:
    if isinstance(value, jax.Array) and len(value.sharding.device_set) > 1:
        set_fields(tensor, sharding=value.sharding)


def _scalar(segment: Segment, operand: int, aval: Aval) -> np.ndarray:
    return np.array(segment.scalars[index_of(operand)], aval.dtype)


def _device_name(place: Device | tuple[Device, ...]) -> str:
    devices = place if isinstance(place, tuple) else (place,)
    return f"{devices[0].platform}:{','.join(str(device.id) for device in devices)}"
