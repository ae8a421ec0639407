"""`Ending`: what a script or a test left behind when it ended, for the runner and for pytest."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import jax

from .. import runtime
from .._compat import tracing
from ..errors import NoHistoryError, UsageError
from . import _post_mortem
from ._asking import computed, why, why_among
from ._debug import debug
from ._debugger import Debugger
from ._diagnosis import Diagnosis


class Ending:
    """The arrays in the failed frames and in some variables, and those that were computed last.

    The last are there even if no variable holds them now. Make it inside `latest`'s block.
    """

    def __init__(
        self,
        error: BaseException | None,
        latest: runtime.Latest,
        variables: Mapping[str, object] | None = None,
    ) -> None:
        succeeded = isinstance(error, SystemExit) and error.code in (None, 0)
        self.error = None if succeeded else error
        named = _post_mortem.arrays_of(error) if error else {}
        for variable, value in (variables or {}).items():
            named |= {n: x for n, x in _post_mortem.held_arrays(variable, value) if n not in named}
        self._named = {name: x for name, x in named.items() if runtime.has_history(x)}
        runtime.cut("the program ended")
        self._bad_numbers, self._last = latest.bad_numbers(), latest.results()

    def why(self) -> Diagnosis | None:
        """The diagnosis of the error, or else of a NaN that was computed."""
        died = isinstance(self.error, Exception | SystemExit)
        with contextlib.suppress(NoHistoryError):  # The frames may hold NaN that was only read in.
            if died and (found := why(self.error)):
                return found
        any_infinity = self.error is not None and _post_mortem.mentions_bad_values(self.error)
        arrays = [*self._named.values(), *self._bad_numbers, *self._last]
        return why_among(arrays, infinities=died, any_infinity=any_infinity)

    def failed_frames(self) -> Debugger | None:
        with contextlib.suppress(UsageError):
            if isinstance(self.error, Exception):
                return debug(self.error)
        return None

    def last_arrays(self) -> list[jax.Array]:
        """Those that stand for the last step. Processes may end with work of their own."""
        named = computed(self._named.values())
        return (named or self._last) if tracing.is_distributed() else (self._last or named)

    def last_step(self) -> Debugger | None:
        with contextlib.suppress(NoHistoryError):
            return Debugger(runtime.recall(self.last_arrays()))
        return None

    def shared_state(self) -> list[str]:
        """What all processes must have in common, to read the arrays that span them together."""
        arrays = *self._named.items(), *enumerate(self._last)
        shared = [(name, x) for name, x in arrays if not x.is_fully_addressable]
        return [f"{len(self._bad_numbers)} bad", *(f"{n} {x.dtype}{x.shape}" for n, x in shared)]
