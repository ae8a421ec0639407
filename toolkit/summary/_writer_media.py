"""`SummaryWriter`'s methods for images, sound, curves, meshes and embeddings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from .._compat import PyTree
from ..errors import UsageError
from . import _media
from ._embedding import write_embedding
from ._held_values import Array, HostStep, Step, as_array, tagged_leaves
from ._writer_base import BaseWriter, batched, checked_tag

_MOST_THRESHOLDS = 127  # tensorboardX's limit.


class MediaWriter(BaseWriter):
    """The methods of `SummaryWriter` that log more than numbers and text."""

    def _series(
        self,
        kind: str,
        tag: str,
        encode: Callable[..., Mapping[str, object]],
        arrays: Sequence[Array],
        step: Step,
        walltime: float | None,
    ) -> None:
        """Log the summary whose fields are `encode(*arrays)`."""

        def write(step: HostStep, time: float, *arrays: np.ndarray) -> None:
            self._run().value(kind, tag, step, time, **encode(*arrays))

        self._log(checked_tag(tag), write, arrays, step, walltime)

    @batched
    def _images(
        self,
        tag: str,
        tree: PyTree,
        step: Step,
        walltime: float | None,
        given: str | None,
        leading: str,
    ) -> None:
        for name, array in tagged_leaves(checked_tag(tag), tree).items():
            encode = functools.partial(
                _media.image, axes=_media.layout(array.shape, given, leading)
            )
            self._series("image", name, encode, [array], step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: PyTree,
        global_step: Step = None,
        walltime: float | None = None,
        dataformats: str | None = None,
        *,
        step: Step = None,
    ) -> None:
        """An image: integers up to 255, or other numbers up to 1. NaN and inf show as magenta.

        `dataformats`, such as "HWC" or "CHW", is needed only when the shape could be either.
        """
        step = step if global_step is None else global_step
        self._images(tag, img_tensor, step, walltime, dataformats, "")

    def add_images(
        self,
        tag: str,
        img_tensor: PyTree,
        global_step: Step = None,
        walltime: float | None = None,
        dataformats: str | None = None,
    ) -> None:
        """A batch or a list of images, in a grid."""
        if isinstance(img_tensor, list):
            img_tensor = as_array(img_tensor, repr(tag))
            dataformats = dataformats and "N" + dataformats.upper().removeprefix("N")
        self._images(tag, img_tensor, global_step, walltime, dataformats, "N")

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: PyTree,
        box_tensor: ArrayLike,
        global_step: Step = None,
        walltime: float | None = None,
        dataformats: str | None = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        """An image with rectangles, each a row of left, top, right and bottom."""
        image, boxes = as_array(img_tensor, repr(tag)), as_array(box_tensor, "`box_tensor`")
        labels = [labels] if isinstance(labels, str) else labels and list(labels)
        if boxes.shape[1:] != (4,) or (labels and len(labels) != len(boxes)):
            raise UsageError(f"Boxes have the shape [n, 4] and n labels, not {list(boxes.shape)}.")
        axes = _media.layout(image.shape, dataformats)
        encode = functools.partial(_media.image, axes=axes, labels=labels or None)
        self._series("image", tag, encode, [image, boxes], global_step, walltime)

    def add_figure(
        self,
        tag: str,
        figure: object,
        global_step: Step = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """A matplotlib figure, or a list of them."""
        from tensorboardX.utils import figure_to_image

        images = figure_to_image(figure if isinstance(figure, list) else [figure], close)
        self._images(tag, images, global_step, walltime, "NCHW", "N")

    def add_video(
        self,
        tag: str,
        vid_tensor: ArrayLike,
        global_step: Step = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str | None = None,
    ) -> None:
        """A batch of clips, such as NTHWC, as an animated image."""
        clips = as_array(vid_tensor, repr(tag))
        axes = _media.layout(clips.shape, dataformats, "NT")
        encode = functools.partial(_media.video, axes=axes, fps=fps)
        self._series("image", tag, encode, [clips], global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: ArrayLike,
        global_step: Step = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Sound between -1 and 1, or as int16, with one or two channels."""
        _media.check_sound((samples := as_array(snd_tensor, repr(tag))).shape)
        encode = functools.partial(_media.sound, rate=sample_rate)
        self._series("audio", tag, encode, [samples], global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: ArrayLike,
        predictions: ArrayLike,
        global_step: Step = None,
        num_thresholds: int = _MOST_THRESHOLDS,
        weights: ArrayLike | None = None,
        walltime: float | None = None,
    ) -> None:
        """A precision-recall curve, from true labels and probabilities."""
        given = labels, predictions, 1.0 if weights is None else weights
        arrays = [as_array(x, repr(tag)) for x in given]
        if arrays[0].size != arrays[1].size or arrays[2].size not in (1, arrays[0].size):
            raise UsageError(f"{tag!r} needs one prediction, and one weight, for each label.")

        def write(step: HostStep, time: float, *arrays: np.ndarray) -> None:
            from tensorboardX.summary import compute_curve

            labels, predictions, weights = (x.astype(np.float64).ravel() for x in arrays)
            count = min(num_thresholds, _MOST_THRESHOLDS)
            rows = compute_curve(labels, np.nan_to_num(predictions).clip(0, 1), count, weights)
            self._run().curve(tag, rows, step, time)

        self._log(checked_tag(tag), write, arrays, global_step, walltime)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: ArrayLike,
        false_positive_counts: ArrayLike,
        true_negative_counts: ArrayLike,
        false_negative_counts: ArrayLike,
        precision: ArrayLike,
        recall: ArrayLike,
        global_step: Step = None,
        num_thresholds: int = _MOST_THRESHOLDS,
        weights: ArrayLike | None = None,
        walltime: float | None = None,
    ) -> None:
        """A precision-recall curve that is already counted, with an element for each threshold."""
        positives = true_positive_counts, false_positive_counts
        given = *positives, true_negative_counts, false_negative_counts, precision, recall
        arrays = [as_array(x, repr(tag)) for x in given]
        if {x.shape for x in arrays} != {(arrays[0].size,)}:
            raise UsageError(f"The six arrays of {tag!r} must be vectors of one length.")

        def write(step: HostStep, time: float, *rows: np.ndarray) -> None:
            self._run().curve(tag, [row.astype(np.float64) for row in rows], step, time)

        self._log(checked_tag(tag), write, arrays, global_step, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: ArrayLike,
        colors: ArrayLike | None = None,
        faces: ArrayLike | None = None,
        config_dict: Mapping[str, object] | None = None,
        global_step: Step = None,
        walltime: float | None = None,
    ) -> None:
        """A batch of point clouds or meshes. Each array has the shape [batch, n, 3]."""
        arrays = [x if x is None else as_array(x, repr(tag)) for x in (vertices, colors, faces)]
        if any(x is not None and x.shape[2:] != (3,) for x in arrays):
            raise UsageError(f"Each array of {tag!r} must have the shape [batch, n, 3].")

        def write(step: HostStep, time: float, *arrays: np.ndarray | None) -> None:
            from tensorboardX.summary import mesh

            floats = (x if x is None else x.astype(np.float32) for x in arrays)
            self._run().summary("mesh", mesh(tag, *floats, config_dict), step, time)

        self._log(checked_tag(tag), write, arrays, global_step, walltime)

    def add_embedding(
        self,
        mat: ArrayLike,
        metadata: Sequence[object] | Array | None = None,
        label_img: ArrayLike | None = None,
        global_step: Step = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
        dataformats: str | None = None,
    ) -> None:
        """Points for the projector, each with an optional label, row of labels or image."""
        points = as_array(mat, "`mat`")
        images = None if label_img is None else as_array(label_img, "`label_img`")
        if points.ndim != 2 or not points.size:
            raise UsageError(f"`mat` has one row for each point, not the shape {points.shape}.")
        if any(x is not None and len(x) != len(points) for x in (metadata, images)):
            raise UsageError(f"There are {len(points)} points, so give as many labels or images.")
        axes = "" if images is None else _media.layout(images.shape, dataformats, "N")
        numbers = metadata if isinstance(metadata, jax.Array) else None
        words = None if metadata is None or numbers is not None else np.array(metadata, object)
        header = list(metadata_header or ())

        def write(
            step: HostStep,
            time: float,
            points: np.ndarray,
            numbers: np.ndarray | None,
            images: np.ndarray | None,
        ) -> None:
            labels = words if numbers is None else numbers
            images = None if images is None else _media.pixels(images, axes)
            write_embedding(
                self._outbox.folder, tag, int(step or 0), points, labels, header, images
            )

        self._log(checked_tag(tag), write, [points, numbers, images], global_step, None)
