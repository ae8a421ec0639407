"""`SummaryWriter`, with tensorboardX's method names and argument order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .. import runtime
from .._compat import Function, PyTree
from ..errors import ArgumentTypeError, UsageError
from ..graph import Graph, trace
from . import _histogram
from ._events import fenced
from ._graphdef import graph_def
from ._held_values import Array, HostStep, Step, as_array, tagged_leaves
from ._writer_base import batched, checked_tag
from ._writer_media import MediaWriter

_METRICS = (
    "compiles",
    "executions",
    "ops",
    "recording_seconds",
    "compiling_seconds",
    "running_seconds",
)


class SummaryWriter(MediaWriter):
    """Writes summaries for TensorBoard, without TensorFlow.

    Values may be JAX, lazy or NumPy arrays, and so may steps. Logging never waits for a value: it
    is written when it is ready. The methods also work inside `jit`, `scan` and `grad`.
    """

    _settings: tuple[dict[str, object], ...] = ()  # Each set of hyperparameters that was written.

    def add_scalar(
        self,
        tag: str,
        scalar_value: PyTree,
        global_step: Step = None,
        walltime: float | None = None,
        display_name: str = "",
        summary_description: str = "",
        *,
        step: Step = None,
    ) -> None:
        """A point of a curve. A pytree gives one curve for each leaf."""
        tag, step = checked_tag(tag), step if global_step is None else global_step
        if display_name or summary_description:
            metadata = {"display_name": display_name, "summary_description": summary_description}
            self._scalars("", tag, scalar_value, step, walltime, metadata)
        elif not self._log_number(tag, scalar_value, step, walltime):
            self._scalars("", tag, scalar_value, step, walltime)

    def _scalars(
        self,
        run: str,
        tag: str,
        tree: PyTree,
        step: Step,
        walltime: float | None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        leaves = _scalar_leaves(tag, tree)
        tags, target = list(leaves), self._run(run)

        def write(step: HostStep, time: float, *values: np.ndarray) -> None:
            for tag, value in zip(tags, values):
                number = value.item() if isinstance(value, np.ndarray) else value
                if isinstance(number, complex):
                    target.scalar(f"{tag}/real", number.real, step, time, metadata)
                    target.scalar(f"{tag}/imag", number.imag, step, time, metadata)
                else:
                    target.scalar(tag, number, step, time, metadata)

        self._log(tag, write, list(leaves.values()), step, walltime)

    @batched
    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, PyTree],
        global_step: Step = None,
        walltime: float | None = None,
    ) -> None:
        """Several curves in one chart. Each becomes a run under this one, as in tensorboardX."""
        for path, value in _scalar_leaves(checked_tag(main_tag), tag_scalar_dict).items():
            self._scalars(_run_path(path), main_tag, value, global_step, walltime)

    @batched
    def add_histogram(
        self,
        tag: str,
        values: PyTree,
        global_step: Step = None,
        bins: ArrayLike = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
        *,
        step: Step = None,
    ) -> None:
        """A histogram of the finite values, for each leaf. `non_finite/TAG` counts the rest."""
        bins, step = _histogram.parse_bins(bins), step if global_step is None else global_step
        reduce = functools.partial(_histogram.reduce, bins=bins)
        for name, array in tagged_leaves(checked_tag(tag), values).items():
            parts = {name: array}
            if jnp.iscomplexobj(array):
                parts = {f"{name}/real": array.real, f"{name}/imag": array.imag}
            for part_name, part in parts.items():

                def write(
                    step: HostStep,
                    time: float,
                    value: np.ndarray | _histogram.Counts,
                    tag: str = part_name,
                ) -> None:
                    self._run().histogram(tag, value, step, time, bins, max_bins)

                self._log(part_name, write, [part], step, walltime, reduce)

    def add_histogram_raw(
        self,
        tag: str,
        min: ArrayLike,
        max: ArrayLike,
        num: ArrayLike,
        sum: ArrayLike,
        sum_squares: ArrayLike,
        bucket_limits: ArrayLike,
        bucket_counts: ArrayLike,
        global_step: Step = None,
        walltime: float | None = None,
    ) -> None:
        """A histogram that is already counted. `bucket_limits` are the right-hand edges."""
        given = min, max, num, sum, sum_squares, bucket_limits, bucket_counts
        arrays = [as_array(x, repr(tag)) for x in given]
        if arrays[-1].shape != arrays[-2].shape:
            raise UsageError(f"{tag!r} needs as many `bucket_limits` as `bucket_counts`.")

        def encode(*arrays: np.ndarray) -> dict[str, object]:
            from tensorboardX.summary import histogram_raw

            return {"histo": histogram_raw("", *(x.tolist() for x in arrays)).value[0].histo}

        self._series("histogram", tag, encode, arrays, global_step, walltime)

    def add_text(
        self,
        tag: str,
        text_string: str,
        global_step: Step = None,
        walltime: float | None = None,
        *,
        step: Step = None,
    ) -> None:
        """Text, which TensorBoard reads as Markdown."""
        if not isinstance(text_string, str):
            raise ArgumentTypeError(f"The text of {tag!r} must be a string. Try `str(value)`.")
        write = functools.partial(self._run().text, checked_tag(tag), text_string)
        self._log(tag, write, [], step if global_step is None else global_step, walltime)

    @batched
    def add_hparams(
        self,
        hparam_dict: PyTree,
        metric_dict: Mapping[str, PyTree] | None = None,
        name: str | None = None,
        global_step: Step = None,
    ) -> None:
        """The settings of this run, or of the run `name` under it, and its final metrics.

        A run has one set, so a different set with no name goes to `hparams_1`, `hparams_2`, ….
        """
        settings = _flat_settings(hparam_dict)
        if name is None:
            if settings not in self._settings:
                self._settings += (settings,)
            index = self._settings.index(settings)
            name = f"hparams_{index}" if index else ""
        run = self._run(path := _run_path(name))
        self._log("hparams", lambda _, time: run.hparams(settings, time), [], None, None)
        for tag, value in (metric_dict or {}).items():
            self._scalars(path, checked_tag(tag), value, global_step, None)

    def add_graph(self, model: Graph | Function | PyTree, input_to_model: PyTree = ()) -> None:
        """Show a `Graph`, the graph of lazy arrays, or that of a function for these inputs."""
        graph, inputs = getattr(model, "graph", model), input_to_model  # A `Debugger` has one.
        if not isinstance(graph, Graph):
            if not callable(model):
                graph = runtime.graph_of(model)
            else:
                graph = trace(model, *(inputs if isinstance(inputs, tuple) else (inputs,)))
        data, run = graph_def(graph).SerializeToString(), self._run()
        self._log("graph", lambda _, time: run.event(time, graph_def=data), [], None, None)

    def add_metrics(self, global_step: Step = None, tag: str = "lazy") -> None:
        """Lazy mode's running totals, as curves under `tag`."""
        metrics = runtime.metrics()
        self.add_scalar(tag, {name: getattr(metrics, name) for name in _METRICS}, global_step)

    def add_diagnosis(self, diagnosis: object, global_step: Step = None, tag: str = "why") -> None:
        """What `why` found, as text, by default at the step that it blames."""
        text = "The result is finite." if diagnosis is None else str(diagnosis)
        step = getattr(diagnosis, "step", None) if global_step is None else global_step
        self.add_text(tag, fenced(text), step)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[object]]]) -> None:
        """Charts of several curves: `{category: {title: ["Multiline" or "Margin", tags]}}`."""
        from tensorboardX.summary import custom_scalars

        write = functools.partial(self._run().summary, "layout", custom_scalars(layout))
        self._log("layout", write, [], None, None)

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Margin", tags]}})


def _scalar_leaves(tag: str, tree: PyTree) -> dict[str, Array]:
    leaves = tagged_leaves(tag, tree)
    for name, leaf in leaves.items():
        if leaf.size != 1:
            raise UsageError(
                f"{name!r} has the shape {leaf.shape}, but a scalar is one number. "
                "Log its `.mean()`, or use `add_histogram`."
            )
    return leaves


def _run_path(name: str) -> str:
    """A directory for a run that stays under the writer's own, and differs for each name."""
    parts = name.replace("%", "%25").replace("\\", "%5C").split("/") if name else []
    return "/".join("%" + part if part in ("", ".", "..") else part for part in parts)


def _flat_settings(settings: Any, prefix: str = "") -> dict[str, object]:
    """Nested settings as the numbers, booleans and strings that TensorBoard takes."""
    if dataclasses.is_dataclass(settings) and not isinstance(settings, type):
        settings = {f.name: getattr(settings, f.name) for f in dataclasses.fields(settings)}
    if hasattr(settings, "items"):
        parts = (_flat_settings(value, f"{prefix}{key}/") for key, value in settings.items())
        return {key: value for part in parts for key, value in part.items()}
    if not prefix:
        raise ArgumentTypeError(f"Hyperparameters are a dict or a dataclass, not {settings!r:.60}.")
    if getattr(settings, "shape", None) == ():
        settings = settings.item()
    if not isinstance(settings, bool | int | float | str):
        settings = getattr(settings, "__name__", None) or str(settings)
    return {prefix[:-1]: settings}
