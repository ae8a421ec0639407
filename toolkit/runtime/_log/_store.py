"""The arrays that the step log keeps, on their way from a device to the host and then to disk.

While the user still holds an array, keeping it costs only a reference. It is copied to the host
when it is about to be donated, or when nothing else refers to it, so nothing piles up on a device.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..._compat import DType, Value, jaxprs
from ..._source import warn_at_caller
from ..._values import reading
from ...graph import Missing
from . import _bytes
from ._births import Birth, birth_of
from ._disk import PAGE, Extent, SpillFile, default_budget

DEFAULT_BUDGET = 512 << 20
BYTES_PER_SECOND = 1e9  # What a checkpoint is expected to cost, before one has been measured.
OVERHEAD = 700  # Bytes of Python objects for each array.
LARGER_BUDGET = (
    "Pass larger budgets, as in `lazy(history=4 << 30, disk=64 << 30)` or "
    "`%lazy on --history 4GB --disk 64GB`, and run it again."
)
LET_GO = Missing(f"history let it go, to stay within its budgets. {LARGER_BUDGET}")
_TOO_LARGE = Missing(f"it did not fit in the history budget. {LARGER_BUDGET}")
_DELETED = Missing(
    "it was donated or deleted after lazy mode had finished with it. "
    "Make that call in lazy mode, which keeps a copy."
)
_SWEEPS_WHILE_NEW = 4  # An array that the user holds for longer is looked at less often.
_MOST_UNREADY_BYTES = 1 << 20  # Past this, the host waits for arrays that only the log holds.


class Budgets(NamedTuple):
    host: int = DEFAULT_BUDGET
    disk: int | None = None  # None is the default, which depends on what is free.


class NumpyKind(NamedTuple):
    """The type of NumPy data."""

    shape: tuple[int, ...]
    dtype: DType


class Kept:
    """One array. It lies in `array`, `data` or `extent`, unless it is `lost`."""

    __slots__ = (
        "age",
        "array",
        "birth",
        "data",
        "extent",
        "is_ref",
        "kind",
        "lost",
        "nbytes",
        "readers",
    )
    birth: Birth  # Set when `array` goes.

    def __init__(
        self,
        array: Value,
        data: bytes | None,
        kind: NumpyKind | _bytes.ArrayKind | None,
        nbytes: int,
    ) -> None:
        self.array, self.data, self.kind, self.nbytes = array, data, kind, nbytes
        self.extent: Extent | None = None
        self.lost: Missing | None = None
        self.is_ref = False
        self.age = self.readers = 0  # In sweeps, and in finished stretches.


class ArrayStore:
    def __init__(self) -> None:
        self.budgets = Budgets()
        self.nbytes = 0  # Of the elements that are in the host's memory.
        self.count = 0
        self.taken = 0  # The bytes that have ever come to the host or to disk.
        self.on_device: dict[int, Kept] = {}  # By the `id` of the array.
        self.new: list[Kept] = []  # Those of them that the user may soon drop.
        self.new_bytes = 0
        self.on_host: dict[Kept, None] = {}  # Oldest first.
        self.file = SpillFile()
        self._alike: dict[bytes, Kept] = {}  # NumPy data, by a sample of its bytes.
        self._default_disk: int | None = None
        self._disk_failed: Budgets | None = None

    def keep(self, value: Value) -> Kept:
        """An array, a ref or NumPy data, as it is now. What comes again is kept once."""
        if isinstance(value, jax.Ref):
            with jaxprs.eagerly():
                kept = self.keep_array(value[...])
            kept.is_ref = True
            return kept
        if isinstance(value, np.ndarray):
            return self.keep_numpy(value, NumpyKind(value.shape, value.dtype))
        if isinstance(value, jax.Array):
            return self.keep_array(value)
        self.count += 1
        return Kept(value, None, None, 0)  # Such as a token.

    def keep_array(self, array: jax.Array) -> Kept:
        if (kept := self.on_device.get(id(array))) is None:
            nbytes = array.size * array.dtype.itemsize
            kept = self.on_device[id(array)] = Kept(array, None, None, nbytes)
            self.new.append(kept)
            self.new_bytes += nbytes
            self.count += 1
        return kept

    def keep_numpy(self, array: np.ndarray, kind: NumpyKind) -> Kept:
        data = array.tobytes()
        sample = data[:: len(data) >> 6 | 1]
        if (kept := self._alike.get(sample)) and kept.data == data and kept.kind == kind:
            return kept
        kept = self._alike[sample] = Kept(None, data, kind, len(data))
        self.on_host[kept] = None
        self.nbytes += len(data)
        self.taken += len(data) + OVERHEAD
        self.count += 1
        return kept

    def copy(self, array: jax.Array, to_disk: bool) -> Kept:
        """A copy that is taken at once, and holds nothing on a device. It may be `lost`."""
        kept = Kept(array, None, None, array.size * array.dtype.itemsize)
        self.count += 1
        taken = self.taken
        with reading():
            self._read(kept, to_disk)
        kept.array, self.taken = None, taken  # No step brought it, so it ends no stretch.
        return kept

    def value(self, kept: Kept) -> Value:
        """The array, on the devices that it came from, or `Missing`."""
        if (value := kept.array) is None:
            if (data := self.data(kept)) is None:
                return kept.lost
            if isinstance(kind := kept.kind, NumpyKind):
                array = np.frombuffer(data, kind.dtype).reshape(kind.shape)
                return array.astype(jax.dtypes.canonicalize_dtype(kind.dtype), copy=False)
            assert kind
            with reading():
                value = _bytes.from_bytes(kind, data)
        elif isinstance(value, jax.Array) and value.is_deleted():
            return _DELETED
        with jaxprs.eagerly():
            return jax.new_ref(value) if kept.is_ref else value

    def data(self, kept: Kept) -> bytes | None:
        return self.file.read(kept.extent) if kept.extent else kept.data

    def orphans(self, everywhere: bool) -> list[Kept]:
        """The arrays that nothing else holds, and that are ready or too large to leave waiting."""
        looked, self.new, self.new_bytes = self.new, [], 0
        found, unready = [], 0
        for kept in list(self.on_device.values()) if everywhere else looked:
            if kept.array is None:
                continue
            if sys.getrefcount(kept.array) > 2:
                if kept.age >= _SWEEPS_WHILE_NEW:
                    continue
                kept.age += 1
            else:
                is_ready = _bytes.is_ready(kept.array)
                unready += kept.nbytes * (not is_ready)
                if is_ready or unready > _MOST_UNREADY_BYTES:
                    found.append(kept)
                    continue
            self.new.append(kept)
            self.new_bytes += kept.nbytes
        return found

    def move_to_host(self, arrays: Sequence[Kept]) -> float:
        """Take arrays off their devices. It returns the seconds that the copying took.

        Waiting for them to be computed is not part of that, since the device is busy meanwhile.
        """
        live = [kept for kept in arrays if not kept.array.is_deleted()]
        with reading():
            _bytes.start_reading([kept.array for kept in live])
            start = time.perf_counter()
            for kept in live:
                self._read(kept)
        for kept in arrays:
            del self.on_device[id(kept.array)]
            kept.birth, kept.array = birth_of(kept.array), None
            if kept.data is None and kept.extent is None:
                kept.lost = kept.lost or _DELETED
        return time.perf_counter() - start

    def _read(self, kept: Kept, to_disk: bool = False) -> None:
        fits = not to_disk and self.nbytes + kept.nbytes <= self.budgets.host
        if not fits and kept.nbytes > self.disk_room:
            kept.lost = _TOO_LARGE
            return
        try:
            kept.kind, chunks = _bytes.to_bytes(kept.array)
        except RuntimeError as error:  # The user meets it when they read a result.
            kept.lost = Missing(f"computing it failed: {error}")
            return
        self.taken += kept.nbytes + OVERHEAD
        if fits:
            kept.data = b"".join(chunks)
            self.on_host[kept] = None
            self.nbytes += len(kept.data)
        elif not self._write(kept, chunks):
            kept.lost = _TOO_LARGE

    @property
    def disk_budget(self) -> int:
        if self._disk_failed is self.budgets:
            return self.file.nbytes
        if self.budgets.disk is not None:
            return self.budgets.disk
        if self._default_disk is None:
            try:
                self._default_disk = default_budget()
            except OSError:
                return PAGE << 20  # The first write fails, and gives the notice.
        return self._default_disk

    @property
    def disk_room(self) -> int:
        return self.disk_budget - self.file.nbytes - PAGE

    def spill(self, nbytes: int) -> None:
        """Move the oldest data to disk, until `nbytes` are freed or there is no more room."""
        goal = self.nbytes - nbytes
        for kept in list(self.on_host):
            if self.nbytes <= goal or kept.nbytes > self.disk_room:
                return
            assert kept.data is not None
            if self._write(kept, [kept.data]):
                self._drop_data(kept)

    def _write(self, kept: Kept, chunks: Iterable[bytes | memoryview]) -> bool:
        try:
            kept.extent = self.file.write(chunks)
        except OSError as error:
            self._disk_failed = self.budgets
            warn_at_caller(
                f"History can no longer spill to disk: {error}. Your program goes on, and old "
                "steps are let go. Set TMPDIR to a directory that has room, or pass `disk=0`.",
                RuntimeWarning,
            )
        return kept.extent is not None

    def _drop_data(self, kept: Kept) -> None:
        if (data := kept.data) is not None:
            kept.data = None
            self.on_host.pop(kept, None)
            self.nbytes -= len(data)
            if self._alike.get(sample := data[:: len(data) >> 6 | 1]) is kept:
                del self._alike[sample]

    def drop(self, kept: Kept) -> None:
        if kept.lost is not LET_GO:
            self._drop_data(kept)
            self.on_device.pop(id(kept.array), None)
            kept.array, kept.extent, kept.lost = None, None, LET_GO
            self.count -= 1
