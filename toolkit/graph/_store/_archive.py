"""The container: a zip file with a JSON document and the bytes of its arrays."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import stat
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, TypeAlias

import numpy as np

from ..._compat import Value
from ...errors import ArgumentTypeError, FileFormatError, StorageError, UsageError

FORMAT, VERSION = "jax-lazy-toolkit", 1
MOST_NODES = 2_000_000
MOST_DEPTH = 64  # Of bodies, and of parameters and pytrees.
MOST_DOCUMENT_BYTES = 256 << 20
_MOST_SHRINKING = 200  # A real document shrinks about 10 times.
_HEADER, _DOCUMENT, _ARRAYS = "format.json", "graph.json", "arrays.bin"
ALIGNMENT = 64

Path = str | os.PathLike[str]
# What is written. What is read may be anything, and is typed so until it has been checked.
Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"


def expanded(path: Path) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"Give the path of a file, not {path!r:.60}.")
    if "://" in (local := os.fspath(path).removeprefix("file://")):
        raise UsageError(f"A saved run is a local file, not {path}. Use a path, and copy it.")
    return os.path.expanduser(local)


def pack(path: Path, document: Json, arrays: Sequence[Value]) -> None:
    """Write the file whole or not at all. Arrays leave their devices one at a time."""
    text = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    if len(text) > MOST_DOCUMENT_BYTES:
        raise too_large("The graph", f"{MOST_DOCUMENT_BYTES >> 20} MiB of JSON")
    shrinks = len(text) / len(zlib.compress(text, 6)) < _MOST_SHRINKING / 2
    target = os.path.realpath(expanded(path))
    draft = os.path.join(os.path.dirname(target), f".{uuid.uuid4().hex}.part")
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with _replacement(draft, target) as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_HEADER, json.dumps({"format": FORMAT, "version": VERSION}))
                archive.writestr(_DOCUMENT, text, zipfile.ZIP_DEFLATED if shrinks else None)
                with archive.open(_ARRAYS, "w", force_zip64=True) as member:
                    for array in arrays:
                        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                        member.write(data.data)
                        member.write(bytes(-data.size % ALIGNMENT))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise StorageError(
            f"Cannot save to {path}: {error.strerror}. Any earlier file there is unchanged."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


@contextlib.contextmanager
def _replacement(draft: str, target: str) -> Iterator[IO[bytes]]:
    """A new file that only those may read who may read `target`, from its first byte on."""
    old = os.stat(target) if os.path.isfile(target) else None
    with open(draft, "xb", opener=functools.partial(os.open, mode=0o600 if old else 0o666)) as file:
        if old:
            mode = stat.S_IMODE(old.st_mode)
            if os.fstat(file.fileno()).st_gid != old.st_gid:
                try:
                    os.chown(draft, -1, old.st_gid)
                except PermissionError:  # The group's rights must not pass to another group.
                    mode &= ~stat.S_IRWXG
            os.chmod(draft, mode)
        yield file


def unpack(path: Path) -> tuple[Any, bytes]:
    """The document and the arrays' bytes. Damage raises whatever `zipfile` or `json` does."""
    try:
        file = open(expanded(path), "rb")  # noqa: SIM115
    except OSError as error:
        raise StorageError(f"Cannot open {path}: {error.strerror}.") from None
    with file:
        foreign = FileFormatError(f"{path} was not written by `graph.save` or `debugger.save`.")
        if _HEADER.encode() not in file.read(100):  # The first member's name.
            raise foreign
        archive, size = zipfile.ZipFile(file), os.fstat(file.fileno()).st_size
        header = json.loads(_member(archive, _HEADER, 1000, path))
        if header["format"] != FORMAT:
            raise foreign
        if header["version"] > VERSION:
            raise FileFormatError(
                f"{path} has format version {header['version']}, and this toolkit reads up to "
                f"{VERSION}. Upgrade toolkit to open it."
            )
        most = min(MOST_DOCUMENT_BYTES, _MOST_SHRINKING * size)
        document = json.loads(_member(archive, _DOCUMENT, most, path))
        return document, _member(archive, _ARRAYS, size, path)


def _member(archive: zipfile.ZipFile, name: str, most: int, path: Path) -> bytes:
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is compressed in an unknown way")
    if entry.file_size > most:
        raise too_large(f"The {name} of {path}", f"{most:,} bytes")
    with archive.open(entry) as member:
        return member.read(entry.file_size)


def too_large(what: str, limit: str) -> FileFormatError:
    return FileFormatError(
        f"{what} is past the limit for a saved run, which is {limit}. "
        "A single step, or a `subgraph`, is smaller."
    )
