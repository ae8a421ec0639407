"""Hiding what an earlier run wrote from some step on, without changing its files.

TensorBoard has two loaders. The Python one drops later points when it reads a restart event. The
default one, in Rust, ignores restarts: it drops a tag's later points when it reads an earlier step
of that tag. So each tag also gets a value at that step, of a kind that neither loader shows.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import SummaryMetadata


def purging_events(files: Iterable[IO[bytes]], step: int) -> Iterator[Event]:
    """The events that hide the points of `files` from `step` on, in both loaders."""
    from tensorboardX.proto.event_pb2 import Event, SessionLog

    now, purged = time.time(), set[str]()
    metadata: dict[str, SummaryMetadata] = {}
    for file in files:
        for event in _events(file):
            for value in event.summary.value:
                if value.HasField("metadata"):
                    metadata.setdefault(value.tag, value.metadata)
                if event.step < step or value.tag in purged:
                    continue
                purged.add(value.tag)
                # A tag's first value settles its kind, and the earlier files may be deleted one
                # day. So one real point comes first, which the next event hides with the rest.
                if value.tag in metadata:
                    value.metadata.CopyFrom(metadata[value.tag])
                yield Event(wall_time=event.wall_time, step=event.step, summary={"value": [value]})
                blank = {"tag": value.tag, "obsolete_old_style_histogram": b""}
                yield Event(wall_time=now, step=step, summary={"value": [blank]})
    for _ in range(2):  # The first start that TensorBoard reads is no restart.
        yield Event(wall_time=now, step=step, session_log=SessionLog(status=SessionLog.START))


def has_values(files: Iterable[IO[bytes]]) -> bool:
    """Whether some event files hold a summary."""
    return any(event.summary.value for file in files for event in _events(file))


def _events(file: IO[bytes]) -> Iterator[Event]:
    """The events of a file, up to the first damaged record, such as a kill may leave."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    while len(header := file.read(12)) == 12:
        length, checksum = struct.unpack("<QI", header)
        if checksum != masked_crc32c(header[:8]):
            return
        data = file.read(length)
        if file.read(4) != struct.pack("<I", masked_crc32c(data)):
            return
        yield Event.FromString(data)
