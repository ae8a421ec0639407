"""`name`: a name of the user's choice for a tensor."""

from typing import TypeVar

from jax.ad_checkpoint import checkpoint_name

T = TypeVar("T")


def name(value: T, name: str) -> T:
    """Return `value`, named."""
    return checkpoint_name(value, name)
