"""The IPython magics. Each reads its line and calls the Python API."""

from __future__ import annotations

import argparse
import ast
import builtins
import contextlib
import difflib
import functools
import itertools
import keyword
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
from IPython.core import error as ipython_error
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
from ..debugger import split
from ..errors import ToolkitError, UsageError
from ..graph import Graph
from ._fields import Fields
from ._timeit import honest_timers

__tracebackhide__ = True  # An error in the user's code shows the user's frames.

_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|(?<=\S)#|[^#])*""")
Variables = Mapping[str, object]


class _Parser(argparse.ArgumentParser):
    def __init__(self, magic: str) -> None:
        super().__init__(prog=f"%{magic}", add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. U{' '.join(self.format_usage().split())[1:]}")

    def read(self, line: str, variables: Variables) -> argparse.Namespace:
        fields = Fields(line, variables)
        words = shlex.shlex(_BEFORE_COMMENT.findall(fields.marked)[0], posix=True)
        words.commenters = ""  # It would cut `runs/try#2` short.
        words.whitespace_split, words.escape = True, ""  # Backslashes belong to patterns and paths.
        try:
            return self.parse_args([fields.filled(word) for word in words])
        except ValueError as error:
            if isinstance(error, UsageError):
                raise
            self.error(str(error))


def _plain_errors(magic: Callable[..., Any]) -> Callable[..., Any]:
    """IPython shows its own usage errors as one line, with no traceback."""

    @functools.wraps(magic)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return magic(*args, **kwargs)
        except ToolkitError as error:
            raise _MagicError(str(error)) from None

    return wrapper


class _MagicError(ToolkitError, ipython_error.UsageError):
    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmg]?)i?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 0, 200MB or 2GB")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))


def _lazy_parser() -> _Parser:
    parser = _Parser("lazy")
    parser.add_argument("state", nargs="?", choices=("on", "off"), type=str.lower)
    parser.add_argument("--device", metavar="D")
    parser.add_argument("--history", metavar="SIZE", type=_size)
    return parser


@magics_class
class ToolkitMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._options: dict[str, Any] | None = None  # For `lazy`, while `%lazy on` holds.
        self._cell = contextlib.ExitStack()
        self._running = 0  # Cells, which can nest.
        self._debugger: debugger.Debugger | None = None
        self._summaries = contextlib.ExitStack()
        self._undo = contextlib.ExitStack()

    def attach(self) -> None:
        for event, callback in ("pre_run_cell", self._before), ("post_run_cell", self._after):
            self.shell.events.register(event, callback)
            self._undo.callback(self.shell.events.unregister, event, callback)
        self.shell.register_magics(self)
        self._undo.enter_context(honest_timers(self.shell))

    def detach(self) -> None:
        self._cell.close()
        self._summaries.close()
        self._undo.close()
        manager = self.shell.magics_manager
        for kind, table in self.magics.items():
            for name in table:
                manager.magics[kind].pop(name, None)
        manager.registry.pop(type(self).__name__, None)
        self.shell.configurables[:] = [c for c in self.shell.configurables if c is not self]
        self._debugger = None
        viz.close_widgets()
        runtime.reset()

    def _before(self, *_: Any) -> None:
        self._running += 1
        if self._running == 1:
            self._switch(self._options)

    def _after(self, *_: Any) -> None:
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

    def _run(self, source: str) -> Any:
        """Run Python in the user's namespace, and give the value of its last expression."""
        shell = self.shell
        code = shell.transform_cell(source)
        filename = shell.compile.cache(code, shell.displayhook.prompt_count, raw_code=source)
        tree = shell.transform_ast(shell.compile.ast_parse(code, filename))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(shell.compile(tree, filename, "exec"), shell.user_global_ns, shell.user_ns)
        if last is None:
            return None
        expression = shell.compile(ast.Expression(last.value), filename, "eval")
        return eval(expression, shell.user_global_ns, shell.user_ns)

    def _evaluate(self, magic: str, line: str, cell: str | None, look: Callable[[Any], Any]) -> Any:
        """Look at the value of an expression or a cell, while its work is still pending."""
        source = line.strip() if cell is None else f"{line.strip() or '#'}\n{cell}"
        if not source.strip():
            raise UsageError(f"%{magic} needs an expression, as in `%{magic} loss`.")
        if source.isidentifier() and source not in self.shell.user_ns:
            raise UsageError(f"There is no variable {source!r}. {self._suggest(magic, source)}")
        with contextlib.nullcontext() if runtime.is_active() else runtime.lazy_cell():
            value = self._run(source)
            if value is None:
                raise UsageError(f"%{magic} needs a value: end with an expression that gives one.")
            return look(value)

    def _suggest(self, magic: str, word: str) -> str:
        names = [
            name
            for name, value in self.shell.user_ns.items()
            if name[0] != "_" and _has_arrays(value)
        ]
        close = difflib.get_close_matches(
            word, [*names, *(debugger.COMMANDS if magic == "dbg" else ())]
        )
        return f"Did you mean {' or '.join(close)}?" if close else f"Try `%{magic}?`."

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @_plain_errors
    def lazy(self, line: str, cell: str | None = None, local_ns: Variables | None = None) -> Any:
        """Record plain JAX code, run it fused, and remember how each array was made.

        %lazy on [--device D] [--history SIZE]    for this cell and all later ones
        %lazy off
        %lazy                                     show the state, and explain cuts and compiles
        %%lazy [--device D] [--history SIZE]      for one cell

        The end of a cell is a barrier. D is a name such as cpu:1 or GPU:0. SIZE is the memory
        that history may hold, such as 2GB, and 0 turns it off.
        """
        given = _lazy_parser().read(line, self._variables(local_ns))
        options = {
            "device": given.device and runtime.find_device(given.device),
            "history": given.history,
        }
        if cell is not None:
            if given.state:
                raise UsageError(f"`%%lazy` is for one cell. Did you mean `%lazy {given.state}`?")
            with runtime.lazy_cell(**options):
                return self._run(f"# %%lazy\n{cell}")  # Its lines keep their numbers.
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
    def graph(self, line: str, cell: str | None = None) -> Any:
        """Draw how a value was computed.

        %graph EXPR    such as `%graph loss`, or `%graph model(x)`
        %%graph        the value of the cell's last line

        The expression is evaluated with lazy tracing on, whether or not it was on.
        """
        return self._evaluate("graph", line, cell, _graph_of)

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @_plain_errors
    def dbg(self, line: str, cell: str | None = None, local_ns: Variables | None = None) -> Any:
        """Open the debugger on how a value was computed, or run one of its commands.

        %dbg EXPR       such as `%dbg loss`
        %%dbg           the value of the cell's last line
        %dbg COMMAND    such as `%dbg li -r x:1`, on the debugger that was opened last

        `%dbg help` lists the commands.
        """
        if cell is None and self._is_command(line.strip()):
            if self._debugger is None:
                raise UsageError("No debugger is open. Open one first, as in `%dbg loss`.")
            return self._debugger.command(_filled_command(line, self._variables(local_ns)))
        value, self._debugger = self._evaluate("dbg", line, cell, lambda v: (v, _debugger_of(v)))
        # A returned debugger would stay in `Out`, with its tensors.
        display(value.widget() if isinstance(value, debugger.Diagnosis) else self._debugger)
        return None

    def _is_command(self, line: str) -> bool:
        first, *rest = line.split() or [""]
        variable = self.shell.user_ns.get(first)
        if not debugger.is_command(first):  # A mistyped command gets the debugger's suggestion.
            known = (
                first in self.shell.user_ns or hasattr(builtins, first) or keyword.iskeyword(first)
            )
            return bool(rest and self._debugger) and first.isidentifier() and not known
        if not _is_python(line):
            return True
        continues = not rest or (re.fullmatch(r"[-+*/@%&|^<>=!]+", rest[0]) and rest[0] != ">")
        return not (continues and _has_arrays(variable))

    @no_var_expand
    @line_cell_magic
    @_plain_errors
    def why(self, line: str, cell: str | None = None) -> Any:
        """Name the line, the element and the step that made a value NaN or infinite.

        %why EXPR    such as `%why loss`
        %%why        the value of the cell's last line

        Afterwards `%dbg COMMAND` works on the step that went bad.
        """
        diagnosis = self._evaluate("why", line, cell, _diagnosis_of)
        if diagnosis is None:
            print("Nothing is wrong: there is no NaN or inf in it.")
        else:
            self._debugger = diagnosis.debugger
        return diagnosis

    @no_var_expand
    @needs_local_scope
    @line_magic
    @_plain_errors
    def summaries(self, line: str, local_ns: Variables | None = None) -> None:
        """Write tensors to TensorBoard by name, with no change to the loop.

        %summaries LOGDIR [--tensors RE] [--every N] [--show]
        %summaries off

        RE matches a tensor's name, scope or tail, or else its start. Scalars become curves,
        and the rest histograms. It switches lazy mode on.
        --show opens TensorBoard below the cell. `runs/lr_{lr}` takes the value of `lr`.
        """
        parser = _Parser("summaries")
        parser.add_argument("logdir", metavar="LOGDIR|off")
        parser.add_argument("--tensors", metavar="RE")
        parser.add_argument("--every", metavar="N", type=int, default=1)
        parser.add_argument("--show", action="store_true")
        given = parser.read(line, self._variables(local_ns))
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
    def devices(self, line: str, local_ns: Variables | None = None) -> Any:
        """List the devices, and which one is in use.

        %devices --cpus N    first split the CPU into N devices, before JAX has run anything
        """
        parser = _Parser("devices")
        parser.add_argument("--cpus", metavar="N", type=int)
        return runtime.devices(parser.read(line, self._variables(local_ns)).cpus)


def _filled_command(line: str, variables: Variables) -> str:
    """A debugger command with its fields filled in. Braces in `ev`'s expression stay Python's."""
    fields = Fields(line, variables)
    line, words = fields.marked, split(fields.marked)
    command = debugger.COMMANDS.get(words[0].text)
    for before, word in reversed(list(itertools.pairwise(words))):
        flag = command and command.flag(before.typed)
        is_path = (flag and flag.takes) or (before.typed == ">" and word is words[-1])
        if command and command.takes_expression and not is_path:
            continue
        if (text := fields.filled(word.text)) != word.text:
            start = 2 if word.typed[0] == "-" else 0  # A word that begins with a quote is no flag.
            quoted = text[:start] + shlex.quote(text[start:])
            line = line[: word.start] + quoted + line[word.start + len(word.typed) :]
    return fields.as_typed(line)


def _has_arrays(value: Any) -> bool:
    if isinstance(value, Graph | debugger.Debugger):
        return True
    with contextlib.suppress(Exception):  # Any of the user's objects can be here.
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return False


def _is_python(source: str) -> bool:
    try:
        ast.parse(source)
    except SyntaxError:
        return False
    return True


def _graph_of(value: Any) -> Graph:
    if isinstance(value, debugger.Debugger):
        return value.graph
    return value if isinstance(value, Graph) else runtime.graph_of(value)


def _debugger_of(value: Any) -> debugger.Debugger:
    if isinstance(value, debugger.Diagnosis | debugger.Alarm):
        return value.debugger
    return value if isinstance(value, debugger.Debugger) else debugger.debug(value)


def _diagnosis_of(value: Any) -> debugger.Diagnosis | None:
    return value.why() if isinstance(value, debugger.Debugger) else debugger.why(value)


def load(shell: Any) -> None:
    unload(shell)
    ToolkitMagics(shell).attach()


def unload(shell: Any) -> None:
    if (magics := shell.magics_manager.registry.get(ToolkitMagics.__name__)) is not None:
        magics.detach()
