"""`python -m toolkit FILE`: the debugger's commands on a saved run, in a terminal.

`python -m toolkit run SCRIPT` is the runner's, which must begin before JAX is imported.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import _runner
from .errors import ToolkitError

if TYPE_CHECKING:
    from .debugger import Debugger

_LEAVING = {"exit", "quit", "q"}


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if the file cannot be opened, or if a command that was not typed fails."""
    from .debugger import Debugger, debug, load
    from .graph import Graph

    for stream in sys.stdin, sys.stdout:  # A pipe's encoding may lack `↳`, or a tensor's name.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", newline=None)
    parser = argparse.ArgumentParser(
        "python -m toolkit",
        description="Debug a saved run.",
        epilog="To make one, see `python -m toolkit run --help`.",
    )
    parser.add_argument("file", nargs="+", help="a saved run or graph, or each process's part")
    parser.add_argument("-c", "--command", action="append", help="run this and leave; repeatable")
    options = parser.parse_args(argv)
    try:
        loaded = load(*options.file)
        debugger = debug(loaded) if isinstance(loaded, Graph) else loaded
    except ToolkitError as error:
        print(error, file=sys.stderr)
        return 1
    typing = not options.command and sys.stdin.isatty()
    failed = False
    for line in options.command or (_typed(debugger) if typing else sys.stdin):
        if (line := line.lstrip("\ufeff").strip()) in _LEAVING:
            break
        try:
            if line and not line.startswith("#"):
                print(document := debugger.command(line), flush=True)
                if isinstance(document.data, Debugger):  # `set` goes on with the edited run.
                    debugger = document.data
        except ToolkitError as error:
            print(error, file=sys.stderr)
            failed = True
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            if not typing:
                return 130
    return int(failed and not typing)


def _typed(debugger: Debugger) -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows has none.
        import readline

        def complete(_: str, which: int) -> str | None:
            words = debugger.complete(readline.get_line_buffer()[: readline.get_endidx()])
            return words[which] if which < len(words) else None

        readline.set_completer(complete)
        readline.set_completer_delims(" ")
        editline = "libedit" in (readline.__doc__ or "")
        readline.parse_and_bind("bind ^I rl_complete" if editline else "tab: complete")
    print(f"{debugger.graph!r}. `help` lists the commands, and `exit` leaves.")
    while True:
        try:
            yield input("dbg> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            return print()


if __name__ == "__main__" and sys.argv[1:2] == ["run"]:
    _runner.run(sys.argv[2:])
elif __name__ == "__main__":
    try:
        sys.exit(main())
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.stderr.close()
        sys.exit(141)
