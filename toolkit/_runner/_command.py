"""The command line of `python -m toolkit run`, and the order in which a run ends."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence

from . import _script
from ._lazy_mode import LazyMode

_TAKE_A_VALUE = "--save", "--summaries"


def run(arguments: Sequence[str]) -> None:
    """Run the script. Whatever it raises is raised again, so Python gives it the same status."""
    options, target = _parse(arguments)
    main, process = _script.new_main(), os.getpid()
    lazy_mode = LazyMode(options.summaries).__enter__()
    error = None
    try:
        if options.is_module:
            _script.run_module(target[0], target[1:])
        else:
            _script.run_script(main, target[0], target[1:])
    except BaseException as raised:
        error = raised
    if error is not None and not isinstance(error, SystemExit):
        _script.print_traceback(error)
    try:
        if lazy_mode.is_on and os.getpid() == process:  # A forked child cannot run XLA.
            from ._report import report

            report(lazy_mode, vars(main), error, options.save, options.check)
        elif options.save and os.getpid() == process:
            print("toolkit: nothing was saved, as JAX was never imported.", file=sys.stderr)
    except (Exception, KeyboardInterrupt) as failure:
        with contextlib.suppress(Exception):  # The script may have closed the stream.
            print(f"toolkit: the diagnosis failed: {failure!r}", file=sys.stderr)
    if error is not None:
        raise error


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our options, and the script or module with its own arguments, which are left untouched."""
    parser = argparse.ArgumentParser(
        "python -m toolkit run",
        usage="%(prog)s [--save FILE] [--check] [--summaries DIR] (SCRIPT | -m MODULE) [ARG ...]",
        description="Run a script in lazy mode. If it dies, or ends with NaN, say why.",
        allow_abbrev=False,
    )
    parser.add_argument("--save", metavar="FILE", help="save the step that went bad, or the last")
    parser.add_argument("--check", action="store_true", help="look for faults that raise nothing")
    parser.add_argument("--summaries", metavar="DIR", help="write the losses for TensorBoard")
    end = 0
    while (
        end < len(arguments) and arguments[end][:1] == "-" and arguments[end][:2] not in ("-", "-m")
    ):
        end += 2 if arguments[end] in _TAKE_A_VALUE else 1
    options = parser.parse_args([word for word in arguments[:end] if word != "--"])
    target = list(arguments[end:])
    options.is_module = bool(target) and target[0].startswith("-m")
    if options.is_module:
        target[:1] = filter(None, [target[0][2:]])
    if not target:
        parser.error("name a script, or a module with -m")
    if options.save is not None:  # The script may change its folder, and may run for days.
        options.save = os.path.abspath(options.save)
        if os.path.isdir(options.save) or not os.access(os.path.dirname(options.save), os.W_OK):
            parser.error(f"--save needs a file in a folder that can be written to: {options.save}")
    if options.summaries and "://" not in options.summaries:
        options.summaries = os.path.abspath(options.summaries)
    return options, target
