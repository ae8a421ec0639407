"""From a notebook to a running TensorBoard."""

from __future__ import annotations

import contextvars
import importlib.util
import json
import os
import shlex
import sys
import threading
import time
import urllib.parse
from typing import Any

from ..errors import UsageError
from ._storage import EventFile, without_file_scheme
from ._writer_base import BaseWriter, flush_all

_CATCHING_UP = 30.0  # Seconds after a write in which TensorBoard may not have read it yet.
_GAPS = 5.0, 60.0  # The least and the most seconds between reloads, while a cell runs.
_MOST_PINNED = 3
_LATEST_RUNS = 4  # Only these are watched for new steps.
_WAITING = "TensorBoard's curves appear below once summaries have been written."

# Once someone has clicked in the frame, a reload would undo what they did there.
_RELOAD = """<script>(() => {
  const output = document.currentScript?.closest(".jp-OutputArea") ?? document;
  const frame = [...output.querySelectorAll("iframe")].at(-1);
  if (!frame?.src || frame.dataset.used) return;
  const url = new URL(frame.src);
  url.search = new URLSearchParams({ ...Object.fromEntries(url.searchParams), ...QUERY });
  frame.src = url;
  window.addEventListener("blur", () => setTimeout(() => {
    if (document.activeElement === frame) frame.dataset.used = "true";
  }));
})()</script>"""

_reloaders: dict[int, _Reloader] = {}  # By TensorBoard's port.


def tensorboard(logdir: str | os.PathLike[str] | BaseWriter = "runs", *options: str) -> None:
    """Start TensorBoard on a directory, or reuse it, and show it in the notebook.

    The frame reloads as summaries are written, until you click in it.
    `options` are words for its command line, such as `"--port", "6007"`.
    """
    if importlib.util.find_spec("tensorboard") is None:
        raise UsageError("Viewing summaries needs TensorBoard: `pip install tensorboard`.")
    from tensorboard import manager, notebook

    flush_all()
    place = logdir.logdir if isinstance(logdir, BaseWriter) else os.fspath(logdir)
    # Without `reload_multifile`, its Python loader follows only the newest file of each run.
    words = [f"--logdir={without_file_scheme(place)}", "--reload_multifile=true", *options]
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    reloader = _Reloader(shell) if hasattr(shell, "kernel") else None
    path = os.environ.get("PATH", "")  # A kernel's own environment is often not on it.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), path])
    try:
        notebook.start(shlex.join(words))
    finally:
        os.environ["PATH"] = path
    if reloader:
        key = manager.cache_key(os.getcwd(), words, {})
        servers = (server for server in manager.get_all() if server.cache_key == key)
        reloader.start(max(servers, key=lambda server: server.start_time, default=None))


class _Reloader:
    """Reloads TensorBoard's frame when its server has new data, with the loss pinned on top.

    TensorBoard's page asks for data only as it loads, so one that is opened before the loop would
    stay empty. The notebook's page may not ask a server on another port, so a thread here does.
    """

    def __init__(self, shell: Any) -> None:
        from IPython.display import display

        self._shell, self._stopped = shell, threading.Event()
        self._output = display({"text/plain": _WAITING}, raw=True, display_id=True)
        self._shown: object = None
        self._hooks = {"pre_run_cell": self._cell_begins, "post_run_cell": self._cell_ends}

    def start(self, server: Any) -> None:
        """`server` is TensorBoard's description of itself, or None if it did not start."""
        if server is None:
            self._output.update({"text/plain": ""}, raw=True)
            return
        if earlier := _reloaders.get(server.port):
            earlier._stopped.set()
        _reloaders[server.port] = self
        self._address = f"localhost:{server.port}{server.path_prefix}"
        self._started = self._asked = time.monotonic()
        self._cell_begins()
        for event, hook in self._hooks.items():
            self._shell.events.register(event, hook)
        context = contextvars.copy_context()  # It tells the kernel which cell an output is of.
        threading.Thread(target=context.run, args=(self._follow,), daemon=True).start()

    def _cell_begins(self, *_: object) -> None:
        self._began, self._is_running = time.monotonic(), True

    def _cell_ends(self, *_: object) -> None:
        self._is_running = False

    def _is_due(self) -> bool:
        """Whether to ask. A reload takes seconds, so a long loop gets them at growing gaps."""
        if self._asked > max(EventFile.last_added, self._started) + _CATCHING_UP:
            return False
        gap = min(max(self._asked - self._began, _GAPS[0]), _GAPS[1])
        return not (self._is_running and self._shown) or time.monotonic() > self._asked + gap

    def _follow(self) -> None:
        while not self._stopped.wait(1):
            try:
                if self._is_due():
                    self._asked = time.monotonic()
                    self._reload_if_changed()
            except (OSError, ValueError) as error:  # A busy server is asked again.
                if isinstance(getattr(error, "reason", None), ConnectionRefusedError):
                    break
        events = self._shell.events.callbacks  # New lists, as a cell may be going through the old.
        for event, hook in self._hooks.items():
            events[event] = [other for other in events[event] if other != hook]

    def _reload_if_changed(self) -> None:
        tags = self._ask("plugin/timeseries/tags")
        scalars, histograms = (tags[kind]["runTagInfo"] for kind in ("scalars", "histograms"))
        if not (scalars or histograms or tags["images"]["tagRunSampledInfo"]):
            return
        pinned, ends = _leading({tag for found in scalars.values() for tag in found}), []
        for run in self._ask("runs")[-_LATEST_RUNS:]:  # They come in the order of starting.
            plugin, found = (
                ("scalars", scalars) if run in scalars else ("distributions", histograms)
            )
            for tag in _leading(set(found.get(run, ()))):
                ends.append(str(self._ask(f"plugin/{plugin}/{plugin}", run=run, tag=tag)[-1:]))
        if (tags, ends) != self._shown:
            self._shown = tags, ends
            cards = json.dumps([{"plugin": "scalars", "tag": tag} for tag in pinned])
            query = json.dumps({"pinnedCards": cards}).replace("<", r"\u003c")
            self._output.update({"text/html": _RELOAD.replace("QUERY", query)}, raw=True)

    def _ask(self, route: str, **query: str) -> Any:
        from urllib import request

        url = f"http://{self._address}/data/{route}?{urllib.parse.urlencode(query)}"
        with request.build_opener(request.ProxyHandler({})).open(url, timeout=30) as reply:
            return json.load(reply)


def _leading(tags: set[str]) -> list[str]:
    """The curves to show first: those that are called a loss or, with none, any."""
    losses = [tag for tag in tags if "loss" in tag.lower()]
    return sorted(losses or tags, key=lambda tag: (len(tag), tag))[:_MOST_PINNED]
