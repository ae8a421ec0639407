"""The reverse of `_encode`. A malformed value raises one of Python's own errors."""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from ..._compat import Aval, DType, Value, jaxprs, primitives
from ..._compat.pretend_mesh import PretendMesh
from .._excerpt import Excerpt
from .._ir import Body, Missing
from ._archive import ALIGNMENT, MOST_DEPTH, too_large
from ._saved import Described, SavedJaxpr

T = TypeVar("T")

_MOST_DEVICES = 256  # An array that was spread over more comes back on one.
_MOST_SHARDS = 1 << 16
_DTYPE = re.compile(r"bool|(u?int|b?float|complex)[0-9]+(_\w+)?")
_SIZE = re.compile(r"(?!.*\^\s*[0-9]{2}).{1,300}")  # A large power would take for ever to parse.


def check(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def typed(value: object, *kinds: type) -> Any:
    check(type(value) in kinds, f"{value!r:.40} is not a {kinds[0].__name__}")
    return value


def row(table: Sequence[T], position: int) -> T:
    check(typed(position, int) >= 0, "a position is negative")
    return table[position]


class Decoder:
    """`parts` are the document and the arrays' bytes of each process's file."""

    def __init__(self, parts: Sequence[tuple[Any, bytes]], body: Callable[[int], Body]) -> None:
        self._body = body
        self._scopes: dict[tuple[str, ...], export.SymbolicScope] = {}
        self._rows = parts[0][0]["arrays"]
        self._pieces: list[dict[tuple[tuple[int, ...], ...], np.ndarray]] = [{} for _ in self._rows]
        self._arrays: dict[tuple[int, bool], Value] = {}
        self.incomplete: set[int] = set()  # Arrays of which some process's part is absent.
        for entry in self._rows:  # Only before JAX starts can it be given more devices.
            self.sharding(entry.get("sharding"))
        for document, data in parts:
            self._index(document["arrays"], data)
        self.types: list[Aval] = []
        for entry in parts[0][0]["types"]:
            self.types.append(self._type(entry))

    def value(self, x: object, depth: int = 0) -> Any:
        if depth > MOST_DEPTH:
            raise too_large("A parameter", f"{MOST_DEPTH} levels of nesting")
        if isinstance(x, list):
            return tuple([self.value(item, depth + 1) for item in x])
        if not isinstance(x, dict):
            return x
        ((tag, data),) = x.items()
        match tag:
            case "enum":
                check(issubclass(kind := primitives.classes()[data[0]], enum.Enum), "not an enum")
                return kind[data[1]]
            case "record":
                fields = {name: self.value(item, depth + 1) for name, item in data[1].items()}
                return primitives.classes()[data[0]](**fields)
            case "float":
                return float(data)
            case "dtype":
                return _dtype(data)
            case "generator":
                return primitives.key_impl(typed(data, str))
            case "spec":
                return jax.P(*self.value(data, depth + 1))
            case "mesh":
                sizes = [typed(size, int) for _, size in data]
                check(min(sizes, default=1) > 0 and math.prod(sizes) <= _MOST_SHARDS, "a bad mesh")
                return PretendMesh(tuple(typed(name, str, int) for name, _ in data), tuple(sizes))
            case "set":
                return frozenset(self.value(data, depth + 1))
            case "size":
                return self._size(data[0], tuple(data[1]))
            case "program":
                return SavedJaxpr(self._body(data))
            case "primitive":
                return primitives.by_name()[data]
            case "text":
                return Described(typed(data, str))
        raise ValueError(f"{tag!r:.40} is no kind of value")

    def _size(self, text: str, constraints: tuple[str, ...]) -> object:
        check(all(map(_SIZE.fullmatch, (text, *constraints))), "a symbolic size is too complex")
        if constraints not in self._scopes:
            self._scopes[constraints] = export.SymbolicScope(constraints)
        (size,) = export.symbolic_shape(text, scope=self._scopes[constraints])
        return size

    def _type(self, entry: Any) -> Aval:
        if entry is None:
            return primitives.token_type()
        if isinstance(entry, dict):
            return jaxprs.AbstractRef(typed(row(self.types, entry["ref"]), jaxprs.ShapedArray))
        dtype, shape, weak = entry
        sizes = self.value(typed(shape, list))
        fits = (export.is_symbolic_dim(n) or 0 <= typed(n, int) < 1 << 62 for n in sizes)
        check(len(sizes) <= 64 and all(fits), "a shape is impossible")
        return jaxprs.ShapedArray(sizes, _dtype(dtype), weak_type=typed(weak, bool))

    def sharding(self, entry: object) -> jax.NamedSharding | None:
        """The same layout over this machine's devices, if it has enough."""
        if entry is None:
            return None
        mesh, spec = self.value(entry)
        count = math.prod(mesh.sizes)
        if count > _MOST_DEVICES or (devices := primitives.devices(count)) is None:
            return None
        grid = np.array(devices).reshape(mesh.sizes)
        return jax.NamedSharding(jax.sharding.Mesh(grid, mesh.axis_names), spec)

    def _index(self, rows: Sequence[Any], data: bytes) -> None:
        start = 0
        for pieces, entry in zip(self._pieces, rows, strict=True):
            shape, dtype = [typed(n, int) for n in entry["shape"]], _dtype(entry["dtype"])
            dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(np.uint32)  # Keys.
            for bounds in entry.get("pieces", [[(0, n) for n in shape]]):
                check(all(0 <= a <= b <= n for (a, b), n in zip(bounds, shape)), "a bad piece")
                sizes = [b - a for a, b in bounds]
                check(math.prod(shape) <= _MOST_SHARDS * math.prod(sizes), "a piece is too small")
                fits = start + math.prod(sizes) * dtype.itemsize <= len(data)
                check(fits, f"arrays.bin has only {len(data):,} bytes")
                piece = np.ndarray(sizes, dtype, data, start)
                start += piece.nbytes + -piece.nbytes % ALIGNMENT
                pieces.setdefault(tuple(map(tuple, bounds)), piece)
        check(start == len(data), f"arrays.bin has {len(data):,} bytes, and should have {start:,}")

    def excerpt(self, entry: Any, aval: Aval) -> Excerpt:
        spans, values = (self._array(entry[key], on_device=False) for key in ("spans", "values"))
        check(spans.dtype.kind == "u" and spans.shape[1:] == (2,), "a bad excerpt")
        edges = np.concatenate([[0], spans.reshape(-1).astype(np.int64), [math.prod(aval.shape)]])
        lengths = np.diff(edges)  # Of what is left out and what is kept, in turn.
        fits = (values.shape, values.dtype) == ((lengths[1::2].sum(),), aval.dtype)
        check(fits and lengths.min() >= 0, "a bad excerpt")
        return Excerpt.of(aval.shape, spans, values, typed(entry["constant_indices"], bool))

    def array(self, position: int | str, aval: Aval, on_device: bool) -> Value:
        if isinstance(position, str):
            return Missing(position)
        if (position, on_device) not in self._arrays:
            self._arrays[position, on_device] = self._array(position, on_device)
        array = self._arrays[position, on_device]
        check((array.shape, array.dtype) == (aval.shape, aval.dtype), "an array has another type")
        return jax.new_ref(jnp.array(array)) if isinstance(aval, jaxprs.AbstractRef) else array

    def _array(self, position: int, on_device: bool) -> Value:
        entry, pieces = row(self._rows, position), self._pieces[position]
        array: Value = next(iter(pieces.values()))
        if "pieces" in entry:
            array = np.full(
                entry["shape"], not jnp.issubdtype(array.dtype, np.integer), array.dtype
            )
            for bounds, piece in pieces.items():
                array[tuple(slice(*ends) for ends in bounds)] = piece
            if sum(piece.size for piece in pieces.values()) < array.size:
                self.incomplete.add(position)
        if impl := primitives.key_impl_name(_dtype(entry["dtype"])):
            array = jax.random.wrap_key_data(array, impl=impl)
        elif not on_device or array.dtype == jax.dtypes.float0:
            return array
        with primitives.settings(True, True):
            return jax.device_put(array, self.sharding(entry.get("sharding")))


@functools.lru_cache(maxsize=256)
def _dtype(name: str) -> DType:
    if name == "float0":
        return jax.dtypes.float0
    return np.dtype(name) if _DTYPE.fullmatch(name) else primitives.key_dtype(name)
