"""Event files, in a local directory or a bucket."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import struct
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any

from ...errors import StorageError, UsageError
from ._purge import purging_events

if TYPE_CHECKING:
    from tensorboardX.proto.event_pb2 import Event

_PART_BYTES = 1 << 20  # An object cannot grow, so each flush uploads the last part again.


def without_file_scheme(logdir: str) -> str:
    """A `file://` URL as the plain path that fsspec takes it for, and anything else as it is."""
    return logdir.removeprefix("file://")


class Folder:
    """A log directory. Paths are relative to it, and written with `/`."""

    def __init__(self, logdir: str, options: Mapping[str, object]) -> None:
        self.logdir = logdir
        self.options = options
        self.bucket: Any = None  # An fsspec file system.
        if "://" not in (path := without_file_scheme(logdir)):
            self.root = os.path.abspath(os.path.expanduser(path))
            return
        scheme = logdir.partition("://")[0]
        if scheme == "s3" and "S3_ENDPOINT" in os.environ:  # TensorBoard reads from there too.
            options = {"endpoint_url": os.environ["S3_ENDPOINT"], **options}
        try:
            import fsspec

            self.bucket, self.root = fsspec.url_to_fs(logdir.rstrip("/"), **options)
        except (ImportError, ValueError) as error:
            raise UsageError(
                f"Cannot open {logdir}: {error}. "
                "gs:// needs `pip install gcsfs`, and s3:// needs `pip install s3fs`."
            ) from None

    def read(self, path: str) -> bytes:
        """A file's contents, or nothing if it is absent."""
        with self.explaining(), contextlib.suppress(FileNotFoundError):
            if self.bucket:
                return self.bucket.cat_file(f"{self.root}/{path}")
            with open(f"{self.root}/{path}", "rb") as file:
                return file.read()
        return b""

    def event_files(self, run: str) -> Iterator[IO[bytes]]:
        """The event files of one run, each open in turn, in the order that TensorBoard reads."""
        folder, paths = f"{self.root}/{run}".rstrip("/"), []
        with contextlib.suppress(FileNotFoundError):
            if self.bucket:
                self.bucket.invalidate_cache(folder)
                paths = self.bucket.find(folder, maxdepth=1)
            else:
                paths = [entry.path for entry in os.scandir(folder) if entry.is_file()]
        for path in sorted(path for path in paths if "tfevents" in os.path.basename(path)):
            with (self.bucket.open if self.bucket else open)(path, "rb") as file:
                yield file

    def write(self, path: str, data: bytes) -> None:
        """Replace a file. If that fails, as on a full disk, the old one stays."""
        full = f"{self.root}/{path}"
        with self.explaining():
            if self.bucket:
                self._upload(full, data)
                return
            draft = f"{path}.{uuid.uuid4().hex[:8]}.part"
            try:
                with self.open(draft, "wb") as file:
                    file.write(data)
                os.replace(f"{self.root}/{draft}", full)
            finally:
                with contextlib.suppress(OSError):
                    os.remove(f"{self.root}/{draft}")

    def _upload(self, full: str, data: bytes) -> None:
        try:
            self.bucket.pipe_file(full, data)
        except FileNotFoundError:  # Unlike an object store, a server such as SFTP has directories.
            top = "/" * full.startswith("/") + full.lstrip("/").partition("/")[0]
            if not self.bucket.exists(top):  # `makedirs` would create a bucket.
                raise
            self.bucket.makedirs(full.rpartition("/")[0], exist_ok=True)
            self.bucket.pipe_file(full, data)

    def open(self, path: str, mode: str, buffering: int = -1) -> IO[bytes]:
        os.makedirs(os.path.dirname(full := f"{self.root}/{path}"), exist_ok=True)
        return open(full, mode, buffering)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each bucket library has errors of its own.
            raise StorageError(
                f"Cannot write summaries to {self.logdir}: {error}. Check its space and "
                "permissions. What was logged is kept, and `flush()` tries again."
            ) from error


class EventFile:
    """The events of one run. They wait in memory until `push` succeeds."""

    last_added = 0.0  # When any run was last given an event, by `time.monotonic`.

    def __init__(self, folder: Folder, run: str, suffix: str, purge_step: int | None) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        self._folder, self._run, self._suffix, self._checksum = folder, run, suffix, masked_crc32c
        self._version = Event(wall_time=time.time(), file_version="brain.Event:2")
        self._unsent, self._unsynced = bytearray(), False  # It always holds whole records.
        self._start_part()
        if purge_step is not None:
            with folder.explaining():
                for event in purging_events(folder.event_files(run), purge_step):
                    self.add(event)

    def _start_part(self) -> None:
        """TensorBoard reads a run's files in the order of their names, which must also differ."""
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        unique = f"{seconds}.{nanoseconds:09}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
        self._path = f"{self._run}/events.out.tfevents.{unique}{self._suffix}".lstrip("/")
        self._uploaded = b""
        self._size = 0  # Of the local file, when the last push had succeeded.
        self._unsent[:0] = self._record(self._version)

    def _record(self, event: Event) -> bytes:
        data = event.SerializeToString()
        return _header(len(data), self._checksum) + data + struct.pack("<I", self._checksum(data))

    def add(self, event: Event) -> None:
        self._unsent += self._record(event)
        EventFile.last_added = time.monotonic()

    def push(self, sync: bool) -> None:
        if self._folder.bucket:
            self._upload()
        elif self._unsent or (sync and self._unsynced):
            with self._folder.explaining():
                self._append(sync)

    def _append(self, sync: bool) -> None:
        """The file's own size says where to go on, since a full disk takes part of a record."""
        try:
            size = os.path.getsize(f"{self._folder.root}/{self._path}")
        except FileNotFoundError:
            size = 0
        if size < self._size:  # It was deleted or emptied, and TensorBoard will not reread it.
            self._start_part()
            size = 0
        with self._folder.open(self._path, "ab", 0) as file:
            while (done := size - self._size) < len(self._unsent):
                size += file.write(self._unsent[done : done + _PART_BYTES])
            if sync:
                os.fsync(file.fileno())
        self._size, self._unsynced = size, not sync
        self._unsent.clear()

    def _upload(self) -> None:
        if not self._unsent:
            return
        if len(self._uploaded) > _PART_BYTES:
            self._start_part()
        self._folder.write(self._path, whole := self._uploaded + self._unsent)
        self._uploaded = whole
        self._unsent.clear()


@functools.lru_cache(maxsize=1024)
def _header(length: int, checksum: Callable[[bytes], int]) -> bytes:
    size = struct.pack("<Q", length)
    return size + struct.pack("<I", checksum(size))
