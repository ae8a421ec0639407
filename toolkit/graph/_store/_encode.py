"""Parameters, types, pytrees and arrays as JSON. An object with one key is a tagged value."""

from __future__ import annotations

import enum
import functools
import inspect
import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import export
from jax.extend import core

from ..._compat import Aval, DType, Jaxpr, Value, jaxprs, primitives, shapes
from ..._compat.pretend_mesh import PretendMesh
from .._ir import Missing
from ._archive import MOST_DEPTH, Json, too_large
from ._saved import Described, SavedJaxpr, describe

_class_names = functools.cache(lambda: {kind: name for name, kind in primitives.classes().items()})
_SHARED_BYTES = 64  # Equal arrays up to this size are stored once.


class RowTable(list[Json]):
    """Rows that are stored once, and referred to by position."""

    def __init__(self) -> None:
        self._positions: dict[Hashable, int] = {}

    def position(self, key: Hashable, make: Callable[[], Json]) -> int:
        if key not in self._positions:
            self.append(make())
            self._positions[key] = len(self) - 1
        return self._positions[key]


class Encoder:
    """`program` turns a jaxpr or a `SavedJaxpr` into the number of a body."""

    def __init__(self, program: Callable[[Jaxpr | SavedJaxpr], int]) -> None:
        self._program = program
        self.types, self.arrays = RowTable(), RowTable()
        self.pieces: list[Value] = []  # The data behind `arrays`, in order.
        self._alive: list[Value] = []  # What is known by its `id`.

    def value(self, x: Any, depth: int = 0) -> Json:
        if depth > MOST_DEPTH:
            raise too_large("A parameter", f"{MOST_DEPTH} levels of nesting")

        def each(items: Iterable[object]) -> list[Json]:
            return [self.value(item, depth + 1) for item in items]

        if name := _class_names().get(type(x)):
            if isinstance(x, enum.Enum):
                return {"enum": [name, x.name]}
            fields = list(inspect.signature(type(x)).parameters)
            return {"record": [name, dict(zip(fields, each(getattr(x, f) for f in fields)))]}
        if isinstance(x, np.generic):
            x = x.item()
        if isinstance(x, enum.Enum):  # A later release's choice of method, so leave it open.
            return None
        if x is None or isinstance(x, bool | int | str):
            return x
        if isinstance(x, float):
            return x if math.isfinite(x) else {"float": str(float(x))}
        if impl := primitives.key_impl_name(x):
            return {"dtype" if hasattr(x, "itemsize") else "generator": impl}
        if isinstance(x, jax.P):
            return {"spec": each(part if isinstance(part, str | tuple) else None for part in x)}
        if isinstance(x, jax.sharding.Mesh | jax.sharding.AbstractMesh | PretendMesh):
            return {"mesh": each(x.shape.items())}
        if isinstance(x, jax.sharding.Sharding):
            return None
        if isinstance(x, tuple | list):
            return each(x)
        if isinstance(x, set | frozenset):
            return {"set": each(sorted(x, key=str))}
        if isinstance(x, np.dtype) or (isinstance(x, type) and hasattr(x, "dtype")):
            return {"dtype": np.dtype(x).name}
        if export.is_symbolic_dim(x):
            return {"size": [str(x), shapes.constraints(x)]}
        if isinstance(x, SavedJaxpr) or jaxprs.is_jaxpr(x):
            return {"program": self._program(x)}
        if isinstance(x, core.Primitive) and x.name in primitives.by_name():
            return {"primitive": x.name}
        return {"text": describe(x)}

    def fixed(self, leaves: Mapping[int, object], given: Container[int]) -> Json:
        """Leaves of pytrees that are not tensors. A string that was `given` may be a password."""
        rows: list[Json] = []
        for i, x in leaves.items():
            plain = type(x) in (bool, int, float) or (type(x) is str and i not in given)
            rows.append([i, self.value(x if plain else Described(describe(x)))])
        return rows

    def tensor_type(self, aval: Aval) -> int:
        def make() -> Json:
            if hasattr(aval, "inner_aval"):
                return {"ref": self.tensor_type(aval.inner_aval)}
            if not hasattr(aval, "dtype"):
                return None  # A token.
            weak = bool(getattr(aval, "weak_type", False))
            return [self._dtype(aval.dtype), self.value(aval.shape), weak]

        return self.types.position(aval, make)

    def _dtype(self, dtype: DType) -> str:
        if dtype == jax.dtypes.float0:
            return "float0"
        return primitives.key_impl_name(dtype) or np.dtype(dtype).name

    def sharding(self, sharding: object) -> Json:
        if isinstance(sharding, jax.NamedSharding) and sharding.mesh.size > 1:
            return self.value((sharding.mesh, sharding.spec))
        return None

    def array(self, x: Value, aval: Aval) -> int | str:
        """The number of an array, or why there is none."""
        if isinstance(x, Missing):
            return x.reason
        if isinstance(x, jax.core.Tracer) or not hasattr(aval, "dtype"):
            return "it had no value when it was saved."
        try:
            x = x[...] if isinstance(x, jaxprs.Ref) else x
            if isinstance(x, jax.Array):
                x.block_until_ready()
        except RuntimeError as error:  # It was deleted, or its program failed.
            return f"it could not be read when the run was saved: {error}"
        self._alive.append(x)
        key: Hashable = id(x), aval.dtype
        if not isinstance(x, jax.Array):
            x = np.asarray(x, aval.dtype)
            key = (x.dtype, x.shape, x.tobytes()) if x.nbytes <= _SHARED_BYTES else key
        return self.arrays.position(key, lambda: self._array(x))

    def _array(self, x: Value) -> Json:
        row: dict[str, Json] = {"dtype": self._dtype(x.dtype)}
        if sharding := self.sharding(getattr(x, "sharding", None)):
            row["sharding"] = sharding
        if primitives.key_impl_name(x.dtype):
            x = jax.random.key_data(x)
        row["shape"] = list(x.shape)
        if getattr(x, "is_fully_addressable", True) or x.is_fully_replicated:
            self.pieces += [x] if x.dtype != jax.dtypes.float0 else []
            return row
        pieces = {
            tuple(part.indices(size)[:2] for part, size in zip(shard.index, x.shape)): shard.data
            for shard in x.addressable_shards
        }
        self.pieces += pieces.values()
        return row | {"pieces": self.value(list(pieces))}
