"""The IPython magics. Each reads its line and calls the Python API."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from IPython.core import error as ipython_error
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.display import display

from .. import debugger, runtime, summary, viz
from .._source import CELL_MAGIC
from ..errors import NoHistoryError, ToolkitError, UsageError
from ..graph import Graph
from ._fields import Variables
from ._line import (
    Parser,
    byte_count,
    filled_command,
    is_command,
    is_for_ipython,
    take_expression,
    take_step,
)
from ._timeit import waiting_timers
from ._user_code import look_at, run_source

__tracebackhide__ = True  # An error in the user's code shows the user's frames.


def _plain_errors(magic: Callable[..., object]) -> Callable[..., object]:
    """IPython shows its own usage errors as one line, with no traceback."""

    @functools.wraps(magic)
    def wrapper(*args: object, **kwargs: object) -> object:
        try:
            return magic(*args, **kwargs)
        except ToolkitError as error:
            raise _MagicError(str(error)) from None

    return wrapper


class _MagicError(ToolkitError, ipython_error.UsageError):
    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@magics_class
class ToolkitMagics(Magics):
    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._options: dict[str, Any] | None = None  # For `lazy`, while `%lazy on` holds.
        self._cell = contextlib.ExitStack()
        self._running = 0  # How many cells are running. One can run another.
        self._debugger: debugger.Debugger | None = None
        self._summaries = contextlib.ExitStack()
        self._undo = contextlib.ExitStack()
        self._ipythons_history: Callable[..., object] | None = shell.find_line_magic("history")

    def attach(self) -> None:
        for event, callback in ("pre_run_cell", self._before), ("post_run_cell", self._after):
            self.shell.events.register(event, callback)
            self._undo.callback(self.shell.events.unregister, event, callback)
        self.shell.register_magics(self)
        self._undo.enter_context(waiting_timers(self.shell))

    def detach(self) -> None:
        self._cell.close()
        self._summaries.close()
        self._undo.close()
        manager = self.shell.magics_manager
        for kind, table in self.magics.items():
            for name in table:
                manager.magics[kind].pop(name, None)
        if self._ipythons_history:
            manager.magics["line"]["history"] = self._ipythons_history
        manager.registry.pop(type(self).__name__, None)
        self.shell.configurables[:] = [c for c in self.shell.configurables if c is not self]
        self._debugger = None
        viz.close_widgets()
        runtime.reset()

    def _before(self, *_: object) -> None:
        self._running += 1
        if self._running == 1:
            self._switch(self._options)

    def _after(self, *_: object) -> None:
        self._running = max(self._running - 1, 0)
        if not self._running:
            self._cell.close()
            try:
                summary.flush_all()
            except ToolkitError as error:  # IPython would show a traceback of its own code.
                print(error, file=sys.stderr)

    def _switch(self, options: dict[str, Any] | None) -> None:
        self._options = None
        self._cell.close()
        if options is not None:
            self._cell.enter_context(runtime.lazy_cell(**options))
        self._options = options

    def _variables(self, local_ns: Variables | None) -> Variables:
        return {**self.shell.user_ns, **(local_ns or {})}

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @_plain_errors
    def lazy(self, line: str, cell: str | None = None, local_ns: Variables | None = None) -> object:
        """Record plain JAX code, run it fused, and remember how each array was made.

        %lazy on [OPTIONS]    for this cell and all later ones
        %lazy off
        %lazy                 show the state, and explain cuts and compiles
        %%lazy [OPTIONS]      for one cell

        --device D        a name such as cpu:1 or GPU:0
        --history SIZE    the memory that history may hold, such as 2GB. 0 turns it off.
        --disk SIZE       what it may spill to a private file. 0 writes nothing.

        The end of a cell launches what is pending.
        """
        parser = Parser("lazy")
        parser.add_argument("state", nargs="?", choices=("on", "off"), type=str.lower)
        parser.add_argument("--device", metavar="D")
        parser.add_argument("--history", metavar="SIZE", type=byte_count)
        parser.add_argument("--disk", metavar="SIZE", type=byte_count)
        given = parser.read(line, self._variables(local_ns))
        options = {
            "device": given.device and runtime.find_device(given.device),
            "history": given.history,
            "disk": given.disk,
        }
        if cell is not None:
            if given.state:
                raise UsageError(f"`%%lazy` is for one cell. Did you mean `%lazy {given.state}`?")
            with runtime.lazy_cell(**options):
                return run_source(self.shell, f"{CELL_MAGIC}lazy {line}".strip() + f"\n{cell}")
        if given.state is None and not line.strip():
            return runtime.metrics().document(
                f"Lazy mode is {'off' if self._options is None else 'on'}"
            )
        self._switch(None if given.state == "off" else options)
        return None

    @line_magic
    def barrier(self, line: str) -> None:
        """Run what is pending, and end the step."""
        runtime.barrier()

    @no_var_expand
    @line_cell_magic
    @_plain_errors
    def graph(self, line: str, cell: str | None = None) -> object:
        """Draw how a value was computed.

        %graph EXPR    such as `%graph loss`, or `%graph model(x)`
        %%graph        the value of the cell's last line

        The expression is evaluated in lazy mode, whether or not that was on.
        """
        return look_at(self.shell, "graph", line, cell, _graph_of)

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @_plain_errors
    def dbg(self, line: str, cell: str | None = None, local_ns: Variables | None = None) -> object:
        """Open the debugger on how a value was computed, or run one of its commands.

        %dbg EXPR             such as `%dbg loss`
        %dbg --step N EXPR    the same in any step of its run, where -1 is the last
        %%dbg                 the value of the cell's last line
        %dbg                  after an error, the arrays of the frames that failed
        %dbg COMMAND          such as `%dbg li -r x:1`, on the debugger that was opened last

        `%dbg help` lists the commands.
        """
        if cell is None and is_command(line.strip(), self.shell.user_ns, bool(self._debugger)):
            if self._debugger is None:
                raise UsageError("No debugger is open. Open one first, as in `%dbg loss`.")
            document = self._debugger.command(filled_command(line, self._variables(local_ns)))
            if isinstance(document.data, debugger.Debugger):  # `set` goes on with the edited run.
                self._debugger = document.data
            return document
        step, line = take_step(line, self._variables(local_ns))
        value, self._debugger = look_at(
            self.shell, "dbg", line, cell, lambda v: (v, _debugger_of(v, step))
        )
        # A returned debugger would stay in `Out`, with its tensors.
        display(value.widget() if isinstance(value, debugger.Diagnosis) else self._debugger)
        return None

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @_plain_errors
    def why(self, line: str, cell: str | None = None, local_ns: Variables | None = None) -> object:
        """Name the line, the element and the step that made a value NaN or infinite, or spike.

        %why EXPR             such as `%why loss`
        %why --step N EXPR    what made the spike in that step of its run
        %%why                 the value of the cell's last line
        %why                  after an error, the arrays of the frames that failed

        Afterwards `%dbg COMMAND` works on the step that went bad.
        """
        step, line = take_step(line, self._variables(local_ns))
        if step is not None and not (line.strip() or cell):
            raise UsageError(f"Name a result of the run too, as in `%why --step {step} loss`.")
        value, diagnosis = look_at(
            self.shell, "why", line, cell, lambda v: (v, _diagnosis_of(v, step))
        )
        if diagnosis is None:
            print(_no_diagnosis(value, step, line.strip() if cell is None else "EXPR"))
        else:
            self._debugger = _debugger_of(diagnosis)
        return diagnosis

    @no_var_expand
    @line_magic
    @_plain_errors
    def history(self, line: str) -> object:
        """Show the curves of the run that computed a value, with its spikes and NaNs marked.

        %history EXPR    such as `%history loss`. A click in a curve opens that step.

        With no argument, with a flag, or with ranges of cells, it is IPython's own `%history`.
        """
        if self._ipythons_history and is_for_ipython(line):
            return self._ipythons_history(self.shell.var_expand(line, depth=4))
        return look_at(self.shell, "history", line, None, _history_of)

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @_plain_errors
    def check(
        self, line: str, cell: str | None = None, local_ns: Variables | None = None
    ) -> object:
        """Find the faults that raise nothing, in the step that computed a value.

        %check [--ignore NAMES] EXPR    such as `%check loss`
        %check --step N EXPR            the same in any step of its run
        %%check [--ignore NAMES]        the value of the cell's last line

        NAMES are rules or tensors, with commas between. `%dbg check --list` lists the rules.
        Afterwards `%dbg COMMAND` works on that step.
        """
        ignore: list[str] = []
        step, line = take_step(line, self._variables(local_ns))
        while option := re.match(r"\s*--ignore(?:=|\s+)(\S+)", line):
            ignore, line = [*ignore, *option[1].split(",")], line[option.end() :]
        if step is None:
            step, line = take_step(line, self._variables(local_ns))
        if line.lstrip().startswith("--"):
            raise UsageError(
                "The options are `--step N` and `--ignore NAMES`: `%check --ignore key-reuse loss`."
            )
        options: dict[str, Any] = {"ignore": ignore} | ({} if step is None else {"step": step})
        report = look_at(self.shell, "check", line, cell, lambda v: debugger.check(v, **options))
        self._debugger = _debugger_of(report.debugger)
        return report

    @no_var_expand
    @needs_local_scope
    @line_magic
    @_plain_errors
    def summaries(self, line: str, local_ns: Variables | None = None) -> None:
        """Write tensors to TensorBoard by name, with no change to the loop.

        %summaries LOGDIR [--tensors RE] [--every N] [--show]
        %summaries LOGDIR [--tensors RE] [--every N] [--show] --of EXPR
        %summaries off

        RE matches a tensor's name, scope or tail, or else its start. Scalars become curves,
        and the rest histograms. It switches lazy mode on. With --of, it instead writes
        the run that computed EXPR, as if it had been on.
        --show opens TensorBoard below the cell. `runs/lr_{lr}` takes the value of `lr`.
        """
        parser = Parser("summaries")
        parser.add_argument("logdir", metavar="LOGDIR|off")
        parser.add_argument("--tensors", metavar="RE")
        parser.add_argument("--every", metavar="N", type=int, default=1)
        parser.add_argument("--show", action="store_true")
        parser.add_argument("--of", metavar="EXPR")
        line, of = take_expression(line, "--of", ("--tensors", "--every", "--show"))
        given = parser.read(line, self._variables(local_ns))
        if of is not None:
            if given.logdir == "off" or not of:
                raise UsageError("Give a directory and a value, as in `%summaries runs --of loss`.")
            run = look_at(self.shell, "summaries", of, None, _history_of)
            run.to_tensorboard(given.logdir, given.tensors, given.every)
            return summary.tensorboard(given.logdir) if given.show else None
        if given.logdir == "off":
            self._summaries.close()
            return
        # A mistake in the line must be found while the earlier logger is still running.
        logger = summary.Summaries(given.logdir, given.tensors, given.every)
        self._summaries.close()
        self._summaries.callback(logger.start().close)
        if self._options is None:
            self._switch({})
        if given.show:
            summary.tensorboard(given.logdir)

    @no_var_expand
    @needs_local_scope
    @line_magic
    @_plain_errors
    def devices(self, line: str, local_ns: Variables | None = None) -> object:
        """List the devices, and which one is in use.

        %devices --cpus N    first split the CPU into N devices, before JAX has run anything
        """
        parser = Parser("devices")
        parser.add_argument("--cpus", metavar="N", type=int)
        return runtime.devices(parser.read(line, self._variables(local_ns)).cpus)


def _graph_of(value: object) -> Graph:
    if isinstance(value, debugger.Debugger):
        return value.graph
    return value if isinstance(value, Graph) else runtime.graph_of(value)


def _debugger_of(value: object, step: int | None = None) -> debugger.Debugger:
    if step is not None:
        return debugger.debug(value, step=step)
    if isinstance(value, debugger.Diagnosis | debugger.Alarm):
        value = value.debugger
    return value if isinstance(value, debugger.Debugger) else debugger.debug(value)


def _history_of(value: object) -> debugger.History:
    return value if isinstance(value, debugger.History) else debugger.history(value)


def _diagnosis_of(value: object, step: int | None) -> debugger.Diagnosis | None:
    if step is not None or isinstance(value, debugger.History):
        return _history_of(value).why(step)
    return value.why() if isinstance(value, debugger.Debugger) else debugger.why(value)


def _no_diagnosis(value: object, step: int | None, source: str) -> str:
    if step is not None:
        return f"Nothing is unusual in step {step:,}: the loss and its tensors are as before."
    if isinstance(value, debugger.History):
        return "Nothing is wrong: the run has no NaN or inf, no spike, and does not diverge."
    if isinstance(value, BaseException):
        return "The frames of that error hold no NaN or inf. `%dbg` opens their arrays."
    spikes = []
    with contextlib.suppress(NoHistoryError):
        spikes = debugger.history(value).spikes()
    if not spikes:
        return "Nothing is wrong: there is no NaN or inf in it."
    lines = (f"{words} Try `%why --step {at} {source}`." for at, words in spikes)
    return "\n".join(["There is no NaN or inf in it, but look at the loss of its run:", *lines])


def load(shell: Any) -> None:
    unload(shell)
    ToolkitMagics(shell).attach()


def unload(shell: Any) -> None:
    if (magics := shell.magics_manager.registry.get(ToolkitMagics.__name__)) is not None:
        magics.detach()
