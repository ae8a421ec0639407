"""Advancing a loop that yields once a step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from .. import runtime
from ..errors import UsageError
from ._health import has_inf_or_nan


class FinishedError(UsageError):
    """The loop has no more steps."""


class Stepper:
    """A generator, and how far it has come."""

    def __init__(self, steps: Iterator[Any]) -> None:
        self._steps = steps
        self.taken = 0
        self.went_bad = False  # In the last step that was recorded.

    def record(self) -> runtime.Recording:
        """Take one step."""
        yielded, recording = runtime.record(lambda: next(self._steps))
        self.taken += 1
        self.went_bad = any(has_inf_or_nan(None, x) for x in jax.tree.leaves(yielded))
        return dataclasses.replace(recording, step=self.taken - 1)
