"""From a notebook to a running TensorBoard."""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys

from ..errors import UsageError
from ._storage import without_file_scheme
from ._writer_base import BaseWriter, flush_all


def tensorboard(logdir: str | os.PathLike[str] | BaseWriter = "runs", *options: str) -> None:
    """Start TensorBoard on a directory, or reuse it, and show it in the notebook.

    `options` are words for its command line, such as `"--port", "6007"`.
    """
    if importlib.util.find_spec("tensorboard") is None:
        raise UsageError("Viewing summaries needs TensorBoard: `pip install tensorboard`.")
    from tensorboard import notebook

    flush_all()
    place = logdir.logdir if isinstance(logdir, BaseWriter) else os.fspath(logdir)
    # Without `reload_multifile`, its Python loader follows only the newest file of each run.
    words = [f"--logdir={without_file_scheme(place)}", "--reload_multifile=true", *options]
    path = os.environ.get("PATH", "")  # A kernel's own environment is often not on it.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), path])
    try:
        notebook.start(shlex.join(words))
    finally:
        os.environ["PATH"] = path
