"""Handing remembered steps to the graph's recorder."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ..._compat import config, jaxprs, tracing
from ..._source import CallStack, is_copy_of
from ...graph import (
    CONSTANT,
    Graph,
    Missing,
    Recorder,
    SourceInfo,
    Tensor,
    is_float,
    set_fields,
    walk,
)
from .._array import address, is_lazy
from .._call_sites import CallSite
from .._compile import Failure, run_each
from .._history import LEFT_BUDGET, unbox
from .._instructions import Instruction, index_of, is_scalar
from .._segment import Derivative, Segment, Shown, Step
from .._state import RUNTIME

_BACKWARD = "transpose", "jvp"


def positions(step: Step) -> Iterator[tuple[Segment, range]]:
    """The instructions of a step that history still has."""
    for segment in step.segments:
        if segment.kept:
            yield (
                segment,
                range(
                    max(step.start - segment.start, 0), min(step.end - segment.start, segment.size)
                ),
            )


def value_of(segment: Segment, operand: int) -> Any:
    """An operand's value or `Missing`. A result that nobody kept is computed again."""
    if not segment.kept:
        return Missing(f"the step that made it has left history. {LEFT_BUDGET}")
    if is_scalar(operand):
        aval = segment.pattern.operand_types[operand]  # type: ignore[union-attr]
        return _scalar(segment, operand, aval)
    if operand < 0:
        return unbox(segment.inputs[index_of(operand)])
    inputs = list(map(unbox, segment.inputs))
    with config.configured(segment.settings):
        value = run_each(
            segment.instructions,
            {operand},
            inputs,
            segment.scalars,
            bool(segment.places),
            RUNTIME.totals,
        )[operand]
    if isinstance(value, Failure):
        return next((x for x in inputs if isinstance(x, Missing)), Missing(str(value.error)))
    return value


class Assembly:
    """The operations of some steps, as tensors of one recorder."""

    def __init__(self, scalars_as_inputs: bool = False) -> None:
        self._tensors: dict[Any, Tensor] = {}  # By segment and slot, or by an input's `id`.
        find = self._tensors.get  # Reaching it through `self` would make a cycle.
        self.recorder = Recorder(lambda x: find(address(x)) or find(id(x)))
        self.sources: dict[Tensor, tuple[Segment, int]] = {}  # The operand behind each input.
        self._origins: dict[tuple[Segment, int], SourceInfo] = {}
        self._on_host: list[tuple[Any, Tensor]] = []
        self._scalars_as_inputs = scalars_as_inputs
        self._origin = functools.cache(self._origin_of)

    def argument(self, name: str, x: Any, value: Any) -> None:
        """Make `x`, whose value was `value`, an input of the graph ahead of any use.

        The array behind a lazy `x` is not the argument: the function may have captured that one.
        """
        tensor = self.recorder.input(name, jaxprs.typeof(x), value)
        note_sharding(tensor, value)
        self._tensors.setdefault(address(x), tensor)
        if not is_lazy(x):
            self._tensors.setdefault(id(value), tensor)
        if isinstance(x, np.ndarray):
            self._on_host.append((value, tensor))

    def find(self, x: Any) -> Tensor | None:
        return self._tensors.get(address(x))

    def at(self, where: Any) -> Tensor | None:
        """The tensor of the array that had this `address`."""
        return self._tensors.get(where)

    def tensor(self, result: tuple[Segment, int]) -> Tensor:
        return self._tensors[result]

    def add(self, steps: Iterable[Step]) -> None:
        segments: dict[Segment, Sequence[Instruction]] = {}
        for step in steps:
            for segment, span in positions(step):
                instructions = segments[segment] = segments.get(segment) or segment.instructions
                for at in span:
                    self._instruction(
                        segment, instructions[at], *segment.trail[2 * at : 2 * at + 2]
                    )
        find = self._tensors.get
        for loss, pairs in (note for segment in segments for note in segment.notes):
            for tensor, cotangent in ((find(a), find(b)) for a, b in pairs):
                if tensor and cotangent and (target := find(loss)):
                    self.recorder.link(tensor, target, cotangent)

    def history(self, results: Sequence[Tensor], structure: PyTreeDef, backward: bool) -> Graph:
        """The graph of what `results` need. It lacks earlier writes to the refs that it takes."""
        graph = self.recorder.finish(results, structure, prune=True, backward=backward)
        mark_gaps(graph, lambda tensor: tensor.is_ref)
        return graph

    def _instruction(
        self, segment: Segment, instruction: Instruction, site: CallSite, detail: Any
    ) -> None:
        op, operands, slots = instruction
        jaxpr, options = op.jaxpr, dict[str, Any]()
        if isinstance(detail, Shown):
            jaxpr, detail = detail.jaxpr(), detail.context
        if isinstance(detail, Derivative):
            origin = self._origins.get(detail) or self._origin(site, None, segment.session.entry)
            origin = origin._replace(transforms=(*origin.transforms, *_BACKWARD))
            if forward := self._tensors.get(detail):
                options = {"differentiates": forward.node, "recomputed": op.recomputed}
        else:
            origin = self._origin(site, detail, segment.session.entry)
        typed = zip(operands, op.ins, op.parameter_names)
        inputs = [self._operand(segment, o, aval, name, origin) for o, aval, name in typed]
        results = self.recorder.operation(
            jaxpr,
            inputs,
            origin,
            stored=segment.stored and list(map(unbox, segment.stored)),
            pending=segment.pending is not None and not segment.pending.direct,
            device=_device_name(
                segment.places.get(slots.start) or config.default_device(segment.settings)
            ),
            **options,
        )
        for slot, tensor in zip(slots, results):
            self._tensors[segment, slot], self._origins[segment, slot] = tensor, origin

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
        self, segment: Segment, operand: int, aval: Any, parameter: str, origin: SourceInfo
    ) -> Tensor:
        """An input is named after the variable that held it or, failing that, the `parameter`."""
        if is_scalar(operand):
            value, given = _scalar(segment, operand, aval), segment.scalars[index_of(operand)]
            if (argument := self._tensors.get(id(given))) and argument.aval == aval:
                return argument
            if not self._scalars_as_inputs:
                return self.recorder.constant(value, aval, origin)
            return self._input((segment, operand), "scalar", aval, value, segment, operand)
        if operand >= 0:
            key: Any = segment, operand
            name = holder.name if (holder := segment.carried.get(operand)) else parameter
            return self._tensors.get(key) or self._input(
                key, name, aval, value_of(segment, operand), *key
            )
        index = index_of(operand)
        value = unbox(segment.inputs[index])
        key = segment.links[index] or (
            (segment, operand) if isinstance(value, Missing) else id(value)
        )
        if key not in self._tensors and isinstance(key, int):
            copies = [tensor for original, tensor in self._on_host if is_copy_of(original, value)]
            if len(copies) == 1:
                return self._tensors.setdefault(key, copies[0])
        name = holder.name if (holder := segment.holders[index]) else parameter
        return self._tensors.get(key) or self._input(key, name, aval, value, segment, operand)

    def _input(
        self, key: Any, name: str, aval: Any, value: Any, segment: Segment, operand: int
    ) -> Tensor:
        committed = getattr(value, "committed", False)
        device = _device_name(tracing.devices_of(value.sharding)) if committed else None
        tensor = self._tensors[key] = self.recorder.input(
            name or "input", aval, value, device=device
        )
        self.sources[tensor] = segment, operand
        note_sharding(tensor, value)
        return tensor


def mark_gaps(graph: Graph, is_gap: Callable[[Tensor], bool]) -> None:
    """Note that some inputs and constants may depend on all that came before their first use."""
    order = {node: i for i, node in enumerate(graph.body.nodes)}
    unseen = {tensor for tensor in graph.inputs if is_float(tensor) and is_gap(tensor)}
    earlier: list[Tensor] = []
    for node in graph.body.nodes:
        parts = node, *(part for body in node.bodies for part in walk(body))
        constants = (part.outputs[0] for part in parts if part.op == CONSTANT)
        if any(is_float(t) and is_gap(t) for t in constants) or unseen.intersection(node.inputs):
            for tensor in earlier:
                ends = filter(None, (tensor.traced_until, earlier[-1]))
                set_fields(tensor, traced_until=min(ends, key=lambda t: order[t.node]))
            earlier = []
            unseen.difference_update(node.inputs)
        earlier += node.outputs


def note_sharding(tensor: Tensor, value: Any) -> None:
    if isinstance(value, jax.Array) and len(value.sharding.device_set) > 1:
        set_fields(tensor, sharding=value.sharding)


def _scalar(segment: Segment, operand: int, aval: Any) -> Any:
    return np.array(segment.scalars[index_of(operand)], aval.dtype)


def _device_name(place: Any) -> str:
    devices: Sequence[Any] = place if isinstance(place, tuple) else (place,)
    return f"{devices[0].platform}:{','.join(str(device.id) for device in devices)}"
