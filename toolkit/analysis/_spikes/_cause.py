"""`SpikeCause`: the answer of the search, and some phrases for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Literal

import numpy as np

from ..._display import Curve, listing
from ...graph import Tensor
from ._code import StepCode

CauseKind = Literal[
    "rows",
    "scale",
    "repeat",
    "drift",
    "setting",
    "code",
    "optimizer",
    "overshoot",
    "ascent",
    "growth",
]


@dataclasses.dataclass(frozen=True, eq=False)
class SpikeCause:
    """What lies behind a spike. It has a `kind` only if an edit that removes it cured the spike."""

    kind: CauseKind | None
    step: int
    code: StepCode  # Of a step near that one, whose graph has `tensor`.
    tensor: Tensor
    reason: str
    test: str = ""  # The edit, and the loss with it.
    repair: str = ""
    examples: tuple[int, ...] | None = None  # The rows of the batch that are at fault.
    index: tuple[int, ...] = ()  # An element of one of them.
    axis: int = 0  # Of those rows in the tensor.
    evidence: tuple[str, Curve] | None = None  # What is plotted, and its values.
    edited: Curve | None = None  # The loss with the edit.


def names(tensors: Iterable[Tensor]) -> str:
    """Such as "`a`, `b` and 3 more"."""
    return listing([f"`{t.node.name if len(t.node.outputs) == 1 else t.name}`" for t in tensors], 3)


def times(ratio: float) -> str:
    """Such as "12 times" or "1/40 of"."""
    rounded = float(f"{max(ratio, 1 / ratio) if ratio else np.inf:.3g}")
    words = f"{rounded:,g}" if rounded < 1e6 else f"{rounded:.2g}"
    return f"{words} times" if ratio >= 1 else f"1/{words} of"
