"""Building and taking apart `Leaves`: a value's tensors by path, with None for one not known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..._ir import Tensor
from ..._lookup import Leaves


def tensors_of(leaves: Leaves | None) -> set[Tensor]:
    return {tensor for tensor in leaves.values() if tensor} if leaves else set()


def keys_of(leaves: Leaves) -> set[str | int | None]:
    return {path[0] if path else None for path in leaves}


def only(tensors: Sequence[Tensor]) -> Leaves | None:
    return {(): tensors[0]} if len(tensors) == 1 else None


def in_order(tensors: Iterable[Tensor]) -> Leaves:
    return {(i,): tensor for i, tensor in enumerate(tensors)}


def tree_of(tensors: Sequence[Tensor]) -> Leaves:
    return only(tensors) or in_order(tensors)


def joined(parts: dict[str, Leaves | None]) -> Leaves | None:
    found = {(k, *p): t for k, part in parts.items() for p, t in (part or {(): None}).items()}
    return found if any(found.values()) else None


def collected(rows: Iterable[Leaves | None]) -> Leaves | None:
    """A comprehension's elements. Nested ones run together, as Python 3.12 inlines them."""
    elements: list[Leaves] = []
    for row in filter(None, rows):
        keys = dict.fromkeys(path[0] for path in row if path and isinstance(path[0], int))
        elements += [under(row, key) or {} for key in keys] or [row]
    return {(i, *path): t for i, row in enumerate(elements) for path, t in row.items()} or None


def under(leaves: Leaves | None, key: str | int) -> Leaves | None:
    found = {path[1:]: t for path, t in (leaves or {}).items() if path[:1] == (key,)}
    return found if any(found.values()) else None


def unpacked(leaves: Leaves | None, index: int, count: int | None) -> Leaves | None:
    """One element of a tuple. Fields and bare leaves go by position, if there are as many."""
    if not (keys := list(dict.fromkeys(path[0] for path in leaves or () if path))):
        return leaves if count == 1 else None
    if all(isinstance(key, str) and key.isdigit() for key in keys):
        fits = count is None or all(int(key) < count for key in keys)
        return under(leaves, str(index)) if fits else None
    return under(leaves, keys[index]) if len(keys) == count else None
