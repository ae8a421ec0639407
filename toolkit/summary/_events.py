"""Turning values that have reached the host into the events of one run."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, SupportsFloat

import numpy as np

from . import _histogram
from ._held_values import HostStep
from ._storage import Outbox

if TYPE_CHECKING:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary


def fenced(text: str) -> str:
    """Markdown that shows `text` exactly as it is."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


class RunEvents:
    """Writes the events of one TensorBoard run. Only the holder of its outbox's lock calls it."""

    def __init__(self, outbox: Outbox, path: str) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._outbox, self._path, self._event = outbox, path, Event
        self._kinds: dict[str, str] = {}
        self._events: dict[tuple[str, str], tuple[Event, Summary.Value]] = {}
        self._bad: dict[str, bool] = {}  # For tags that were ever not finite: are they now?

    def event(self, time: float, **fields: object) -> None:
        self._outbox.file(self._path).add(self._event(wall_time=time, **fields))

    def _series(
        self, kind: str, tag: str, step: HostStep, time: float
    ) -> tuple[Event, Summary.Value]:
        """A series' event, moved on to this step and time, and its one value."""
        if (found := self._events.get((kind, tag))) is None:
            name = tag
            while self._kinds.setdefault(name, kind) != kind:  # TensorBoard has one kind to a tag.
                name = f"{name}/{kind}"
            event = self._event()
            found = self._events[kind, tag] = event, event.summary.value.add(tag=name)
        found[0].wall_time = time
        if step is not None:  # Going back to step 0 would make TensorBoard drop the series so far.
            found[0].step = int(step)
        return found

    def value(self, kind: str, tag: str, step: HostStep, time: float, **fields: object) -> int:
        """Write one value of a series, and return the step that it got."""
        last, named = self._series(kind, tag, step, time)
        self.event(time, step=last.step, summary={"value": [{"tag": named.tag, **fields}]})
        return last.step

    def summary(self, kind: str, summary: Summary, step: HostStep, time: float) -> None:
        """Write what one of tensorboardX's encoders made."""
        for value in summary.value:
            self.value(kind, value.tag, step, time, tensor=value.tensor, metadata=value.metadata)

    def text(self, tag: str, text: str, step: HostStep, time: float) -> None:
        from tensorboardX import summary

        self.summary("text", summary.text(tag, text), step, time)

    def scalar(
        self,
        tag: str,
        value: SupportsFloat,
        step: HostStep,
        time: float,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        event, point = self._series("scalar", tag, step, time)
        point.simple_value = number = float(value)
        if metadata and not point.HasField("metadata"):
            point.MergeFrom(type(point)(metadata=metadata))
        self._outbox.file(self._path).add(event)
        if not math.isfinite(number):
            self._report(tag, f"is {number}", event.step, time)
        elif tag in self._bad:
            self._bad[tag] = False

    def histogram(
        self,
        tag: str,
        value: np.ndarray | _histogram.Counts,
        step: HostStep,
        time: float,
        bins: _histogram.Bins,
        max_bins: int | None,
    ) -> None:
        proto, (nan, below, above) = _histogram.encode(value, bins, max_bins)
        step = self.value("histogram", tag, step, time, histo=proto)
        if bad := nan + below + above:
            self._report(tag, f"has {nan} NaN, {below} -inf and {above} +inf", step, time)
        if tag in self._bad:
            self._bad[tag] = bad > 0
            self.scalar(f"non_finite/{tag}", bad, step, time)

    def _report(self, tag: str, news: str, step: int, time: float) -> None:
        """Charts sample long series, so say in words where one stops being finite."""
        if not self._bad.get(tag):
            self.text(f"non_finite/{tag}", fenced(f"{tag} {news} at step {step}."), step, time)
        self._bad[tag] = True

    def hparams(self, settings: Mapping[str, object], time: float) -> None:
        from tensorboardX import summary

        # Without an experiment's summary, TensorBoard takes its columns from all the runs.
        for part in summary.hparams(settings, {})[1:]:
            (value,) = part.value
            self.value("hparams", value.tag, 0, time, metadata=value.metadata)

    def curve(self, tag: str, rows: Sequence[np.ndarray], step: HostStep, time: float) -> None:
        """A precision-recall curve: four rows of counts, then precision and recall."""
        from tensorboardX import summary

        found = summary.pr_curve_raw(tag, *rows, num_thresholds=len(rows[0]))
        self.summary("pr_curve", found, step, time)
