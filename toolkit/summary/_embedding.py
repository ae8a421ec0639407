"""The files that TensorBoard's projector reads."""

from __future__ import annotations

import io
import math
import re
import urllib.parse
from collections.abc import Iterable

import numpy as np

from . import _media
from ._storage import Folder

_CONFIG = "projector_config.pbtxt"


def write_embedding(
    folder: Folder,
    tag: str,
    step: int,
    points: np.ndarray,
    labels: np.ndarray | None,
    header: list[str] | None,
    images: np.ndarray | None,
) -> None:
    """Write points, with a label or a row of labels and an image (NHWC, bytes) for each."""
    from google.protobuf.text_encoding import CEscape
    from tensorboardX.summary import make_image

    place = f"{step:05}/{urllib.parse.quote(tag, safe='').replace('.', '%2E')}"
    np.savetxt(table := io.BytesIO(), points.astype(np.float32), "%.9g", "\t")
    folder.write(f"{place}/tensors.tsv", table.getvalue())
    name = f'tensor_name: "{CEscape(tag.encode(), as_utf8=False)}:{step:05}"'
    fields = [name, f'tensor_path: "{place}/tensors.tsv"']
    if labels is not None:
        rows = [row if isinstance(row, list | tuple | np.ndarray) else [row] for row in labels]
        if len(rows[0]) > 1:  # The projector expects a header exactly when there are columns.
            rows.insert(0, header or [f"label_{i}" for i in range(len(rows[0]))])
        folder.write(f"{place}/metadata.tsv", "".join(map(_line, rows)).encode())
        fields.append(f'metadata_path: "{place}/metadata.tsv"')
    if images is not None:
        count, height, width, _ = images.shape
        side = math.ceil(math.sqrt(count))
        square = np.pad(images, [(0, side * side - count), (0, 0), (0, 0), (0, 0)])
        sprite = make_image(_media.grid(square, side)).encoded_image_string
        folder.write(f"{place}/sprite.png", sprite)
        sizes = f"single_image_dim: {width} single_image_dim: {height}"
        fields.append(f'sprite {{ image_path: "{place}/sprite.png" {sizes} }}')
    others = [
        line
        for line in folder.read(_CONFIG).decode().splitlines()
        if not line.startswith(f"embeddings {{ {name} ")
    ]
    folder.write(_CONFIG, "\n".join([*others, f"embeddings {{ {' '.join(fields)} }}\n"]).encode())


def _line(cells: Iterable[object]) -> str:
    """The projector has no escapes, and skips blank lines."""
    texts = (re.sub(r"[\t\r\n]", lambda m: repr(m[0])[1:-1], str(cell)) for cell in cells)
    return "\t".join(text if text.strip() else repr(text) for text in texts) + "\n"
