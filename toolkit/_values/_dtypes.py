"""Which kinds of numbers a dtype holds."""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np

from .._compat import DType


@functools.cache
def is_inexact(dtype: DType) -> bool:
    """Whether values of this dtype can be NaN or infinite."""
    return dtype is not None and jnp.issubdtype(dtype, np.inexact)


@functools.cache
def is_numeric(dtype: DType) -> bool:
    """Whether this is a dtype of numbers or booleans, and not of PRNG keys or the like."""
    return dtype is not None and (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)


def as_real(array: np.ndarray) -> np.ndarray:
    """As 64-bit floats. A complex number becomes its magnitude, or NaN if either part is."""
    with np.errstate(all="ignore"):
        if np.iscomplexobj(array):
            return np.where(np.isnan(array), np.nan, np.abs(array.astype(np.complex128)))
        return array.astype(np.float64)
