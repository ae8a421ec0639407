"""What the runner prints and saves once the script has ended."""

from __future__ import annotations

import contextlib
import signal
import sys
import warnings
from collections.abc import Mapping

from .. import debugger
from .._compat import tracing
from ..errors import NoHistoryError
from . import _processes
from ._lazy_mode import LazyMode

# Under `jax.distributed`, in seconds. JAX itself waits at exit for those that are still running.
_PATIENCE_AFTER_DYING, _PATIENCE = 10, 60
_LONGEST_ALONE, _LONGEST_TOGETHER = 30, 600


def report(
    lazy_mode: LazyMode,
    variables: Mapping[str, object],
    error: BaseException | None,
    save: str | None,
    check: bool,
) -> None:
    with contextlib.suppress(Exception):  # The script may have closed it.
        sys.stdout.flush()
    status = _status_of(error)
    with warnings.catch_warnings(), contextlib.ExitStack() as limit:
        warnings.simplefilter("default", UserWarning)
        ending = debugger.Ending(error, lazy_mode.latest, variables)
        together = True
        if tracing.is_distributed():
            save = save and _processes.own_part(save)
            state = f"{type(error).__name__} {status} {check} {ending.shared_state()}"
            together = _processes.all_agree(state, _PATIENCE_AFTER_DYING if status else _PATIENCE)
            seconds = _LONGEST_TOGETHER if together else _LONGEST_ALONE
            limit.enter_context(_processes.deadline(seconds, status))
        lazy_mode.close()
        diagnosis = None
        try:
            if together:
                diagnosis = _diagnose(ending)
            elif status:
                _say("toolkit: there is no diagnosis, as the other processes did not end alike.")
        finally:
            if save:
                _save(diagnosis, ending, save)
        if check and together:
            _check(ending)


def _diagnose(ending: debugger.Ending) -> debugger.Diagnosis | None:
    try:
        diagnosis = ending.why()
    except NoHistoryError as error:
        _say(f"toolkit: an array holds NaN, but it cannot be followed back. {error}")
        return None
    if diagnosis:
        _say(f"\n{diagnosis}")
    return diagnosis


def _save(diagnosis: debugger.Diagnosis | None, ending: debugger.Ending, path: str) -> None:
    found = diagnosis.debugger if diagnosis else None
    if not tracing.is_distributed():  # Parts fit together only if all are of the same step.
        found = found or ending.failed_frames()
    if (found := found or ending.last_step()) is None:
        _say("toolkit: nothing was saved, as the script left no computed array.")
        return
    found.save(path)
    if diagnosis or ending.error:
        _say(f"\ntoolkit: saved. `python -m toolkit {path}` opens it.")


def _check(ending: debugger.Ending) -> None:
    if not (arrays := ending.last_arrays()):
        _say("toolkit: nothing was checked, as the script left no computed array.")
    elif findings := debugger.check(arrays):
        _say(f"\n{findings}")


def _status_of(error: BaseException | None) -> int:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else int(error is not None)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
