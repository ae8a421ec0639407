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
from typing import Any

from ..errors import StorageError, UsageError

_PART_BYTES = 1 << 20  # An object cannot grow, so each flush uploads the last part again.


class Folder:
    """A log directory. Paths are relative to it, and written with `/`."""

    def __init__(self, logdir: str, options: Mapping[str, Any]) -> None:
        self.logdir = logdir
        self.bucket: Any = None
        if "://" not in logdir:
            self.root = os.path.abspath(os.path.expanduser(logdir))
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

    def write(self, path: str, data: bytes) -> None:
        with self.explaining():
            if self.bucket:
                self.bucket.pipe_file(f"{self.root}/{path}", data)
            else:
                with self.open(path, "wb") as file:
                    file.write(data)

    def open(self, path: str, mode: str, buffering: int = -1) -> Any:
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

    def __init__(self, folder: Folder, run: str, suffix: str, purge_step: int | None) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import masked_crc32c

        self._folder, self._run, self._suffix, self._checksum = folder, run, suffix, masked_crc32c
        self._version = Event(wall_time=time.time(), file_version="brain.Event:2")
        self._unsent, self._unsynced = bytearray(), False
        self._start_part()
        if purge_step is not None:
            start = SessionLog(status=SessionLog.START)
            for _ in range(2):  # TensorBoard takes the first start that it reads for no restart.
                self.add(Event(wall_time=time.time(), step=purge_step, session_log=start))

    def _start_part(self) -> None:
        """TensorBoard reads a run's files in the order of their names, which must also differ."""
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        unique = f"{seconds}.{nanoseconds:09}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
        self._path = f"{self._run}/events.out.tfevents.{unique}{self._suffix}".lstrip("/")
        self._uploaded = b""
        self.add(self._version)

    def add(self, event: Any) -> None:
        data = event.SerializeToString()
        footer = struct.pack("<I", self._checksum(data))
        self._unsent += _header(len(data), self._checksum) + data + footer

    def push(self, sync: bool) -> None:
        if self._folder.bucket:
            self._upload()
        elif self._unsent or (sync and self._unsynced):
            # Opening it each time survives a user who deletes the directory to start afresh.
            with self._folder.explaining(), self._folder.open(self._path, "ab", 0) as file:
                while self._unsent:  # A full disk takes part of a record, and the rest later.
                    del self._unsent[: file.write(self._unsent)]
                if sync:
                    os.fsync(file.fileno())
            self._unsynced = not sync

    def _upload(self) -> None:
        if not self._unsent:
            return
        if len(self._uploaded) > _PART_BYTES:
            waiting, self._unsent = self._unsent, bytearray()
            self._start_part()
            self._unsent += waiting
        self._folder.write(self._path, whole := self._uploaded + self._unsent)
        self._uploaded = whole
        self._unsent.clear()


@functools.lru_cache(maxsize=1024)
def _header(length: int, checksum: Callable[[bytes], int]) -> bytes:
    size = struct.pack("<Q", length)
    return size + struct.pack("<I", checksum(size))
