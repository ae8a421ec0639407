"""Getting images, video and sound into the form that tensorboardX's encoders take."""

from __future__ import annotations

import io

import numpy as np

from ..errors import UsageError

_CHANNELS = (1, 3, 4)
_NOT_FINITE = (255, 0, 255)  # Magenta.


def layout(shape: tuple[int, ...], given: str | None, leading: str = "") -> str:
    """The meaning of each axis, such as "NHWC". `leading` are the axes before one image's."""
    image = shape[len(leading) :]
    if given is not None:
        found = [given.upper()]
    elif len(image) == 3:
        ends = {"HWC": image[2], "CHW": image[0]}
        found = [leading + axes for axes, channels in ends.items() if channels in _CHANNELS]
    else:
        found = [leading + "HW"] if len(image) == 2 else []
    if len(found) > 1:
        raise UsageError(
            f"An array of shape {shape} could have its channels last or first. "
            f"Say which with dataformats={found[0]!r} or dataformats={found[1]!r}."
        )
    axes = found[0] if found else ""
    sizes = dict(zip(axes, shape))
    if not (
        len(axes) == len(sizes) == len(shape)
        and {*"HW"} <= sizes.keys() <= {*"NHWC", *leading}
        and sizes.get("C", 1) in _CHANNELS
        and all(shape)
    ):
        raise UsageError(
            f"An array of shape {shape} is not laid out as {given or leading + 'HWC'}, with 1, 3 "
            "or 4 channels. `add_image` takes one image, and `add_images` a batch."
        )
    return axes


def pixels(array: np.ndarray, axes: str, wanted: str = "NHWC") -> np.ndarray:
    """Colour bytes, with the `wanted` axes. Integers run to 255, and other numbers to 1."""
    absent = "".join(axis for axis in wanted if axis not in axes)
    array = array.reshape(array.shape + (1,) * len(absent))
    array = array.transpose([(axes + absent).index(axis) for axis in wanted])
    if array.shape[-1] == 1:
        array = array.repeat(3, axis=-1)
    if array.dtype == np.uint8:
        return array
    x = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float32)
    scale = 1 if "int" in array.dtype.name else 255
    found = (np.nan_to_num(x).clip(0, 255 / scale) * scale).round().astype(np.uint8)
    found[~np.isfinite(x).all(axis=-1)] = (*_NOT_FINITE, 255)[: found.shape[-1]]
    return found


def grid(images: np.ndarray, columns: int = 8) -> np.ndarray:
    """Images laid out as NHWC, side by side in one."""
    from tensorboardX.utils import make_grid

    return make_grid(images.transpose(0, 3, 1, 2), columns).transpose(1, 2, 0)


def image(
    array: np.ndarray, boxes: np.ndarray | None = None, *, axes: str, **options: object
) -> dict[str, object]:
    from tensorboardX.summary import make_image

    return {"image": make_image(grid(pixels(array, axes)), rois=boxes, **options)}


def video(array: np.ndarray, *, axes: str, fps: float) -> dict[str, object]:
    from PIL import Image

    first, *rest = (Image.fromarray(grid(frame)) for frame in pixels(array, axes, "TNHWC"))
    first.save(
        gif := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0
    )
    fields = {"height": first.height, "width": first.width, "colorspace": 3}
    return {"image": {**fields, "encoded_image_string": gif.getvalue()}}


def check_sound(shape: tuple[int, ...]) -> None:
    if not (all(shape) and (len(shape) == 1 or (len(shape) == 2 and min(shape) <= 2))):
        raise UsageError(f"Sound has the shape [frames] or [frames, 1 or 2], not {list(shape)}.")


def sound(array: np.ndarray, *, rate: int) -> dict[str, object]:
    from tensorboardX.summary import audio

    full = np.iinfo(np.int16).max if array.dtype == np.int16 else 1
    samples = np.nan_to_num(array.real.astype(np.float32) / full).clip(-1, 1)
    samples = samples.T if samples.shape[-1] > 2 else samples
    return {"audio": audio("", samples, rate).value[0].audio}
