"""NumPyro's `sample` statements, as frames of the stack."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import sys
import weakref
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from ..aliases import Function, PyTree

_SITE = re.compile(r"<site (.*)>", re.S)


def site_of(function: str) -> str | None:
    """The NumPyro site that a frame of this name stands for."""
    return match[1] if (match := _SITE.fullmatch(function)) else None


class SampleSites:
    """Puts the line of a NumPyro `sample` statement on the stack while its density is computed.

    NumPyro calls `log_prob` after the model has returned, so no frame of the model is left by then.
    """

    def __init__(self) -> None:
        # For each distribution and site: the `id` of the value, and where the site is declared.
        self._sites = weakref.WeakKeyDictionary[object, dict[str, tuple[int, str, int]]]()
        self._wrapped: set[type] = set()
        self._undo = contextlib.ExitStack()

    def note(self, site: dict[str, Any]) -> None:
        """Call this under `numpyro.sample`, once the handlers have seen the site."""
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_globals.get("__name__") == "numpyro.primitives":
            frame = frame.f_back
        distribution = site["fn"]
        owner = next(
            (kind for kind in type(distribution).__mro__ if "log_prob" in vars(kind)), None
        )
        if frame and owner:
            with contextlib.suppress(TypeError):  # It cannot be a key.
                place = id(site["value"]), frame.f_code.co_filename, frame.f_lineno
                sites = self._sites.setdefault(distribution, {})
                sites.pop(name := str(site["name"]), None)
                sites[name] = place
                self._wrap(owner)

    def close(self) -> None:
        self._undo.close()

    def _wrap(self, owner: Any) -> None:
        if owner in self._wrapped:
            return
        original = vars(owner)["log_prob"]

        @functools.wraps(original)
        def log_prob(distribution: object, *args: PyTree, **kwargs: PyTree) -> PyTree:
            call = functools.partial(original, distribution, *args, **kwargs)
            sites = self._sites.get(distribution, {}) if isinstance(distribution, Hashable) else {}
            for name, (value, file, line) in reversed(sites.items()):
                if args and id(args[0]) == value:
                    return _caller_at(file, line, f"<site {name}>")(call)
            return call()

        self._wrapped.add(owner)
        self._undo.callback(setattr, owner, "log_prob", original)
        owner.log_prob = log_prob


@functools.lru_cache(maxsize=4096)
def _caller_at(file: str, line: int, name: str) -> Callable[[Function], PyTree]:
    """A function that calls its argument, and that tracebacks show at this line."""
    tree = ast.parse("lambda _call: _call()", mode="eval")
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    caller = eval(compile(tree, file, "eval"), {})
    caller.__code__ = caller.__code__.replace(co_name=name, co_qualname=name)
    return caller
