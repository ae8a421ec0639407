"""`{expression}` and `$name` in a magic's line, as in `%summaries runs/lr_{lr}`.

IPython's own expansion does not do here. It leaves the whole line as it is when one field fails, so
a sweep would write every run to one folder. It also takes the `{2}` of a regular expression for a
field, and splits a value that has spaces into several words.
"""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Mapping

from ..errors import UsageError

Variables = Mapping[str, object]

_FIELD = re.compile(r"\{\{|\}\}|\$\$|\$?\{(?![0-9,]*\})(?:[^{}]|\{[^{}]*\})*\}|\$[^\W\d]\w*")
_MARK = re.compile("\0([0-9]+)\0")


class Fields:
    """A line with a mark in place of each field, so that it can be split into words first."""

    def __init__(self, line: str, variables: Variables) -> None:
        self._variables, self._fields = variables, list[str]()
        self.marked = _FIELD.sub(self._mark, line.replace("\0", ""))

    def _mark(self, field: re.Match[str]) -> str:
        self._fields.append(field[0])
        return f"\0{len(self._fields) - 1}\0"

    def filled(self, text: str) -> str:
        """A part of `marked`, with the value of each field."""
        return _MARK.sub(lambda mark: self._value(self._fields[int(mark[1])]), text)

    def as_typed(self, text: str) -> str:
        """A part of `marked`, with each field put back."""
        return _MARK.sub(lambda mark: self._fields[int(mark[1])], text)

    def _value(self, field: str) -> str:
        if field in ("{{", "}}", "$$"):
            return field[0]
        variables, source = self._variables, field.removeprefix("$")
        if field[0] == "$":  # As in a shell, it may name an environment variable.
            variables = collections.ChainMap(dict(variables), dict(os.environ))
            source = f"{{{source.strip('{}')}}}"
        try:
            return eval(f'f"""{source}"""', dict(variables))
        except Exception as error:
            raise UsageError(
                f"Cannot fill in {field:.80}: {type(error).__name__}: {error}. "
                "For the characters themselves, write {{, }} or $$."
            ) from None
