"""Following bad elements into a `shard_map` and between its shards, and naming a shard."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from ..._compat import Device
from ..._compat.meshes import Manual
from ..._values import is_spread
from ...graph import Node, Trait, traits
from ._element_rules import Reads
from ._trail import Cause, Follow, Hop, Position, SuspectMap, Suspects


class Shard(NamedTuple):
    """One of the distinct parts of a sharded tensor, or of the runs of a `shard_map`'s body."""

    number: int
    total: int
    device: Device

    def __str__(self) -> str:
        process = f" of process {self.device.process_index}" * (jax.process_count() > 1)
        device = f"{self.device.platform}:{self.device.id}"
        return f"shard {self.number} of {self.total}, on {device}{process}"


def shard_of(cause: Cause) -> Shard | None:
    """The shard that holds the bad element, when its tensor is split between devices."""
    value = cause.position.replay.fetch([cause.hop.tensor])[0]
    if not is_spread(value):
        return None
    # In a `shard_map`, a value's first axes are shards.
    index = cause.position.shards or cause.hop.index
    holders: dict[tuple[range, ...], Device] = {}
    for device, parts in value.sharding.devices_indices_map(value.shape).items():
        spans = tuple(range(size)[part] for size, part in zip(value.shape, parts))
        holders.setdefault(spans[: len(index)], device)
    ordered = sorted(holders, key=lambda spans: [span.start for span in spans])
    number = next(
        n for n, spans in enumerate(ordered) if all(map(range.__contains__, spans, index))
    )
    return Shard(number, len(ordered), holders[ordered[number]]) if len(ordered) > 1 else None


def through_shard_map(
    position: Position, node: Node, given: SuspectMap[int], follow: Follow
) -> SuspectMap[int]:
    """The suspects of a `shard_map`'s operands, by way of the first shard that has any."""
    for shard in range(Manual.of(node.params).size):
        local = SuspectMap[int]()
        for slot, suspects in given.items():
            block = _block(node, node.params["out_specs"][slot], suspects.mask.shape, shard)
            local.add(slot, suspects.over(suspects.mask[block]))
        if local:
            inside = position.enter(node, shard)
            return out_of_shard(inside, follow(inside, local))
    return SuspectMap()


def out_of_shard(inside: Position, given: SuspectMap[int]) -> SuspectMap[int]:
    """The suspects of a `shard_map`'s operands, given those of one shard's parameters."""
    node, leaving = inside.node, SuspectMap[int]()
    assert node
    for i, suspects in given.items():
        mask = np.zeros(node.inputs[i].shape, bool)
        mask[_block(node, node.params["in_specs"][i], mask.shape, inside.number)] = suspects.mask
        leaving.add(i, suspects.over(mask))
    return leaving


def across_shards(position: Position, hop: Hop, suspects: Suspects) -> tuple[Reads, bool]:
    """What a collective reads. This moves `position` to a shard that sent something bad."""
    node, slot = hop.tensor.node, hop.tensor.slot
    exact = Trait.ALL_REDUCES in traits(node) or node.op == "ppermute"
    mask = suspects.mask if exact else np.ones(node.inputs[slot].shape, bool)
    mapped = position.shard_maps[-1]
    senders = _senders(node, mapped)
    sent = position.on_all_shards(node.inputs[slot])[position.shards[:-1]]
    for test in np.isnan, np.isinf:
        for sender in senders:
            if (test(sent[sender]) & mask).any():
                position.move(mapped, sender)
                return {slot: mask}, exact
    return {slot: mask}, exact


def _senders(node: Node, mapped: Position) -> list[int]:
    """The shards whose operands this shard's result is made from."""
    assert mapped.node
    manual = Manual.of(mapped.node.params)
    names = node.params.get("axes", node.params.get("axis_name"))
    names = [n for n in (names if isinstance(names, tuple) else [names]) if n in manual.axes]
    numbers = np.arange(manual.size).reshape([manual.mesh.shape[axis] for axis in manual.axes])
    numbers = np.moveaxis(numbers, [manual.axes.index(n) for n in names], range(len(names)))
    groups = numbers.reshape(np.prod(numbers.shape[: len(names)], dtype=int), -1).T.tolist()
    group = next(group for group in groups if mapped.number in group)
    if node.op == "ppermute":
        return [group[i] for i, j in node.params["perm"] if group[j] == mapped.number]
    return group


def _block(
    node: Node, spec: PartitionSpec, shape: tuple[int, ...], shard: int
) -> tuple[slice, ...]:
    """The part of an array that a shard has, under a `PartitionSpec`."""
    manual, block = Manual.of(node.params), []
    sizes = manual.mesh.shape
    place = dict(zip(manual.axes, np.unravel_index(shard, [sizes[a] for a in manual.axes])))
    for size, names in zip(shape, spec):
        start = 0
        for name in names if isinstance(names, tuple) else [names]:
            if name in place:
                size //= sizes[name]
                start += place[name] * size
        block.append(slice(start, start + size))
    return tuple(block)
