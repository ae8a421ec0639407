"""`help`."""

from __future__ import annotations

from ..._display import Cell, Document, Link, Row, Table
from .._base import BaseDebugger
from ._parsing import COMMANDS, Argument, command, find_command


@command("help", "h", Argument("command", "The command to explain.", "command", required=False))
def show_help(debugger: BaseDebugger, command: str | None) -> Document:
    """List the commands, or explain one."""
    rows: list[list[Cell]]
    if command is None:
        commands = sorted({known.names: known for known in COMMANDS.values()}.items())
        rows = [
            [Link(", ".join(names), ("help", names[0])), known.help.partition("\n")[0]]
            for names, known in commands
        ]
        notes = [
            "`help COMMAND` gives its flags. A final `> FILE` saves any command's output.",
            "A tensor is NODE:SLOT, and a unique tail of a node's path is enough.",
        ]
        return Document("Commands", [Table((), rows), Row(), *map(Row, notes)])
    known = find_command(command)
    rows = [[argument.name.upper(), argument.help] for argument in known.arguments]
    for flag in known.flags:
        spelling = ", ".join(filter(None, (flag.short, flag.long)))
        choices = f" One of {', '.join(flag.choices)}." if flag.choices else ""
        default = f" The default is {flag.default}." if flag.default is not None else ""
        rows.append([f"{spelling} {flag.takes}".strip(), flag.help + choices + default])
    text = [f"Usage: {known.usage}", "", *known.help.splitlines(), ""]
    return Document(", ".join(known.names), [*map(Row, text), Table((), rows)])
