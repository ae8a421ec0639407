"""Running Graphviz in another process, where it can be timed out and interrupted."""

from __future__ import annotations

import contextlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import time

from .. import _progress
from ..errors import LayoutError

TIMEOUT = 20.0

_SCRIPT = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""


def _command(format: str) -> list[str]:
    if importlib.util.find_spec("pygraphviz"):  # Its wheel carries the Graphviz library.
        return [sys.executable, "-P", "-c", _SCRIPT, format]
    if dot := shutil.which("dot"):
        return [dot, f"-T{format}"]
    raise LayoutError("Drawing needs Graphviz. Install it with `pip install 'pygraphviz>=2'`.")


def lay_out(source: str, format: str = "svg", timeout: float = TIMEOUT) -> bytes:
    """A drawing of DOT source."""
    deadline, pipe = time.monotonic() + timeout, subprocess.PIPE
    with tempfile.TemporaryFile() as file:
        file.write(source.encode())
        file.seek(0)
        with subprocess.Popen(_command(format), stdin=file, stdout=pipe, stderr=pipe) as process:
            try:
                while time.monotonic() < deadline:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        drawn, said = process.communicate(timeout=0.1)
                        break
                    _progress.report("Laying out the graph")
                else:
                    raise LayoutError(
                        f"Layout was stopped after {timeout:g} s. Close some scopes, lower "
                        "max_boxes, focus on one node, or give a longer timeout."
                    )
            finally:
                process.kill()
    if process.returncode:
        last = said.decode(errors="replace").strip().rpartition("\n")[2]
        raise LayoutError(f"Graphviz failed with status {process.returncode}. {last}")
    return drawn
