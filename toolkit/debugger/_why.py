"""Asking the blame search about a debugger's run: its results, or any one tensor."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from types import EllipsisType

import numpy as np

from .._values import IndexPart, is_inexact
from ..analysis import Search
from ..graph import Tensor
from ..replay import Iteration, choose, replaying
from ._base import BaseDebugger
from ._diagnosis import Diagnosis, diagnose

Part = tuple[IndexPart, ...] | EllipsisType


def why_run(debugger: BaseDebugger, message: str | None = None) -> Diagnosis | None:
    """The diagnosis of a run's failed check, or else of its results.

    With a `message`, Python has raised an error about those results, which says so.
    """
    with looking():
        finding = Search(debugger.recording, debugger.replay).of_run()
        if finding and message:
            finding = dataclasses.replace(finding, is_check=True, message=message)
        return diagnose(finding, debugger) if finding else None


def why_tensor(
    debugger: BaseDebugger, tensor: Tensor, iteration: Iteration = None, part: Part = ...
) -> Diagnosis | None:
    """The diagnosis of any tensor, or of the `part` that an index picks, in its first bad run."""
    if not is_inexact(tensor.dtype):
        return None
    mask = np.zeros(tensor.shape, bool)
    mask[part] = True
    with looking():
        search = Search(debugger.recording, debugger.replay)
        finding = search.of_tensor(tensor, choose(tensor, iteration), mask)
        return diagnose(finding, debugger) if finding else None


def why_flag(debugger: BaseDebugger, flag: Tensor, mask: np.ndarray, message: str) -> Diagnosis:
    """The diagnosis of some elements of a flag, on which Python raised an error."""
    with looking():
        finding = Search(debugger.recording, debugger.replay).of_flag(flag, mask, message)
        return diagnose(finding, debugger)


def passes_infinity_through(debugger: BaseDebugger, slot: int) -> bool:
    """Whether a result's only bad elements are infinities that it takes straight from an input."""
    with looking():
        return Search(debugger.recording, debugger.replay).passes_infinity_through(slot)


@contextlib.contextmanager
def looking() -> Iterator[None]:
    with replaying(), np.errstate(all="ignore"):
        yield
