"""Reading the arrays of another program: NumPy's, PyTorch's or any that NumPy can convert."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ..._values import is_numeric, to_numpy
from ...errors import ArgumentTypeError, UsageError
from ...graph import describe_type
from ._precision import BFLOAT16, TF32, epsilon


@dataclasses.dataclass(frozen=True, eq=False)
class Foreign:
    """An array of the other program, under its key."""

    name: str
    array: np.ndarray
    rounding: float  # The epsilon of the coarsest dtype or product of that program up to here.

    @property
    def type(self) -> str:
        return describe_type(self.array)

    def laid_out_as(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """The array in this shape, if only a batch of one or the place of the channels differs."""
        array, wanted = self.array, _without_batch(shape)
        layouts = [array]
        if len(shape) > 2:  # PyTorch has the channels before the image's axes, and JAX after them.
            layouts += [np.moveaxis(array, 1, -1)] if array.ndim > 2 else []
            layouts += [np.moveaxis(array, 0, -1)] if array.ndim == 3 else []
        return next((x.reshape(shape) for x in layouts if _without_batch(x.shape) == wanted), None)


def _without_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_batch(shape[1:]) if shape[:1] == (1,) else shape


def read_arrays(arrays: Mapping[str, object]) -> list[Foreign]:
    """Every array, in order. One of several under a key, as a hook gives them, is `key/0`."""
    found, rounding = [], 0.0
    for key, value in arrays.items():
        if not (leaves := list(_leaves(str(key), value))):
            raise ArgumentTypeError(
                f"{key!r:.80} holds {type(value).__name__}, in which there is no array of numbers."
            )
        for name, array, own in leaves:
            rounding = max(rounding, own)
            found.append(Foreign(name if len(leaves) > 1 else str(key), array, rounding))
    if not found:
        raise UsageError("The dict of arrays is empty, so there is nothing to compare with.")
    return found


def _leaves(name: str, value: object) -> Iterator[tuple[str, np.ndarray, float]]:
    is_numbers = isinstance(value, list) and all(
        isinstance(x, int | float) for x in jax.tree.leaves(value)
    )
    if isinstance(value, Mapping | tuple | list) and not is_numbers:
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}/{key}", part)
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        levels = {"high": TF32, "medium": BFLOAT16}
        products = levels.get(torch.get_float32_matmul_precision(), 0)
        host = value.detach().cpu()
        # NumPy has neither bfloat16 nor the 8-bit floats, which JAX adds under the same names.
        dtype = getattr(jnp, str(host.dtype).removeprefix("torch."))
        is_narrow = host.is_floating_point() and host.element_size() < 4
        array = host.float().numpy().astype(dtype) if is_narrow else host.numpy(force=True)
        yield name, array, max(products, epsilon(array.dtype))
    elif isinstance(value, int | float | complex | list) or hasattr(value, "__array__"):
        try:
            array = to_numpy(value) if isinstance(value, jax.Array) else np.asarray(value)
        except ValueError as error:
            raise UsageError(f"{name!r:.80} is not an array: {error}") from None
        if is_numeric(array.dtype):
            yield name, array, epsilon(array.dtype)
