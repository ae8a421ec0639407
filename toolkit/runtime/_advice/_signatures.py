"""What `jit` keys its caches on, in a form that holds no array and can be compared in words."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._compat import config, jaxprs, jit_calls
from ...graph import describe_type

_DEEPEST = 8  # Levels of a static value that are looked into.
_PLAIN = bool, int, float, complex, str, bytes, type(None), enum.Enum, np.generic, np.dtype, type


class MissCause(NamedTuple):
    what: str
    remedy: str


class _Static(NamedTuple):
    """One part of a static value. Only a plain one, such as a number, has a `text`."""

    kind: str
    text: str | None
    key: Hashable
    by_identity: bool = False


class _Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: object
    weak: bool
    sharding: object  # The part of it that is in the type.


class Signature(NamedTuple):
    """Each part goes by its path, such as `state.params['w']`."""

    statics: Mapping[str, _Static]
    fields: Mapping[str, _Static]  # What the pytrees hold besides their leaves.
    types: Mapping[str, _Type]
    settings: Hashable

    @classmethod
    def of(cls, call: jit_calls.CacheMiss) -> Signature:
        statics = {path: x for pair in call.static.items() for path, x in _parts(*pair)}
        fields: dict[str, _Static] = {}
        for name, tree in call.dynamic.items():
            for i, (kind, data) in enumerate(_nodes(jax.tree.structure(tree))):
                parts = _parts(f"{name}\0{kind.__name__}\0{i}", data)
                fields.update(parts)
        types = {path: _type_of(leaf) for path, leaf in _leaves(call)}
        return cls(statics, fields, types, config.trace_context())

    def distance(self, other: Signature) -> int:
        """How many parts differ."""
        parts = zip(self[:3], other[:3])
        return sum(len(_changed(*pair)) for pair in parts) + (self.settings != other.settings)


def _leaves(call: jit_calls.CacheMiss) -> Iterator[tuple[str, Any]]:
    for name, tree in call.dynamic.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            yield name + jax.tree_util.keystr(path), leaf


def _nodes(tree: Any) -> Iterator[tuple[type, object]]:
    if node := tree.node_data():
        yield node
        for child in tree.children():
            yield from _nodes(child)


def _type_of(leaf: object) -> _Type:
    aval = jaxprs.typeof(jit_calls.unbatched(leaf))
    spec = getattr(getattr(aval, "sharding", None), "spec", None)
    shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", type(aval).__name__)
    return _Type(shape, dtype, getattr(aval, "weak_type", False), spec if any(spec or ()) else None)


def _parts(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, _Static]]:
    kind = type(value)
    if isinstance(value, _PLAIN):
        yield path, _Static(kind.__name__, f"{value!r:.40}", repr(value))
        return
    if (members := _members(value) if depth < _DEEPEST else None) is not None:
        yield path, _Static(kind.__name__, None, len(members))
        for key, member in members.items():
            yield from _parts(path + key, member, depth + 1)
        return
    by_identity = kind.__eq__ is object.__eq__
    try:
        hashed = hash(value)
    except TypeError:
        hashed = None
    yield path, _Static(kind.__name__, None, hashed, by_identity)


def _members(value: Any) -> dict[str, object] | None:
    """The members of a value that is compared by them."""
    if isinstance(value, tuple | list):
        names = [f".{name}" for name in getattr(value, "_fields", ())]
        return dict(zip(names or (f"[{i}]" for i in range(len(value))), value))
    if type(value).__eq__ is object.__eq__:
        return None
    if isinstance(value, Mapping):
        return {f"[{key!r}]": member for key, member in value.items()}
    if dataclasses.is_dataclass(value):
        compared = (field.name for field in dataclasses.fields(value) if field.compare)
        return {f".{name}": getattr(value, name, None) for name in compared}
    return None


def _changed(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [path for path in {**new, **old} if old.get(path) != new.get(path)]


def difference(old: Signature, new: Signature) -> MissCause:
    """Why a call with `new` could not use what was compiled for `old`."""
    if paths := _changed(old.statics, new.statics):
        subject = f"the static argument `{paths[0]}`"
        return _static_cause(subject, old.statics.get(paths[0]), new.statics.get(paths[0]), paths)
    if odd := [path for path in _changed(old.types, new.types) if _in_one(path, old, new)]:
        what = f"`{odd[0]}` is {'new' if odd[0] in new.types else 'gone'} among its arguments"
        return MissCause(what + _others(odd), "Pass pytrees of one structure.")
    if paths := _changed(old.types, new.types):
        return _type_cause(old.types[paths[0]], new.types[paths[0]], paths)
    if paths := _changed(old.fields, new.fields):
        name, kind, _ = paths[0].split("\0", 2)
        subject = f"a static field of the {kind} in `{name}`"
        return _static_cause(subject, old.fields.get(paths[0]), new.fields.get(paths[0]), paths)
    return MissCause(
        "a JAX setting changed, such as x64, the matmul precision or the mesh", "Set it once."
    )


def _in_one(path: str, old: Signature, new: Signature) -> bool:
    return (path in old.types) != (path in new.types)


def _others(paths: list[str]) -> str:
    return f" (and {len(paths) - 1:,} more changed)" * (len(paths) > 1)


def _static_cause(
    subject: str, was: _Static | None, now: _Static | None, paths: list[str]
) -> MissCause:
    remedy = "Pass what varies as an array, and not as a static value."
    if was is None or now is None:
        what = "was left out" if was else "was given"
    elif was.text and now.text:
        what = f"went from {was.text} to {now.text}"
    elif was.kind != now.kind:
        what = f"went from {was.text or was.kind} to {now.text or now.kind}"
    elif now.by_identity:
        what = f"is a new {now.kind} object, which equals no other"
        remedy = "Make it once, or use a type that compares by value, such as a frozen dataclass."
    else:
        what = f"is another {now.kind}"
    return MissCause(f"{subject} {what}{_others(paths)}", remedy)


def _type_cause(was: _Type, now: _Type, paths: list[str]) -> MissCause:
    before, after = (
        "weak " * (x.weak and was.weak != now.weak)
        + describe_type(x)
        + f" sharded as {x.sharding}" * (was.sharding != now.sharding and x.sharding is not None)
        for x in (was, now)
    )
    remedy = (
        "Pad the arrays to a few fixed shapes."
        if was.shape != now.shape
        else "Give it one type from the start, as `jnp.asarray(x, dtype)` does."
    )
    return MissCause(f"`{paths[0]}` went from {before} to {after}{_others(paths)}", remedy)


Placement = Mapping[str, object]  # The sharding of each argument that is committed, by its path.


def placement_of(call: jit_calls.CacheMiss) -> Placement | None:
    """None under a transformation, which hides the arrays."""
    arrays = {path: getattr(x, "_real", x) for path, x in _leaves(call)}
    if any(x is None or isinstance(x, jax.core.Tracer) for x in arrays.values()):
        return None
    return {path: x.sharding for path, x in arrays.items() if getattr(x, "committed", False)}


def move(old: Placement, new: Placement) -> MissCause:
    paths = _changed(old, new)
    before, after = (_place(placement.get(paths[0])) for placement in (old, new))
    return MissCause(
        f"`{paths[0]}` went from {before} to {after}{_others(paths)}",
        "Place it with `jax.device_put` from the start.",
    )


def _place(sharding: Any) -> str:
    if sharding is None:
        return "uncommitted"
    if hasattr(sharding, "spec"):
        return f"sharded as {sharding.spec} on {dict(sharding.mesh.shape)}"
    return f"committed to {', '.join(sorted(map(str, sharding.device_set))):.60}"
