"""The calls for which JAX traced or compiled one of the program's jitted functions again.

A call that repeats an earlier one takes `jit`'s Python path once or twice more, which shows that
its program was used again. After that it never gets here.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable

from ..._cache import Cache
from ..._compat import Jaxpr, jit_calls
from ..._source import PACKAGE_DIR, is_user_file
from .. import _call_sites
from .._call_sites import CallSite, CallSites, PythonLoop
from .._metrics import MOST_ENTRIES, Recompile
from ._signatures import MissCause, Placement, Signature, difference, move, placement_of

# Programs that one line of a loop has compiled and never called again. An ordinary program has a
# few, as for a short last batch, and one that pads to buckets soon calls each of its own again.
WARN_AFTER = 8
_MOST_VERSIONS = 32  # Of one function, that a new one is compared with.

_NEW_FUNCTION = MissCause(
    "it is a new function object, and `jit` keeps its programs by the function's identity",
    "Call `jax.jit` once, outside the loop, and pass what the function closes over as arguments.",
)


@dataclasses.dataclass(eq=False)
class _Expense:
    """What one trace or compile cost. A function's first has no cause."""

    function: str
    line: tuple[str, int]
    loops: tuple[PythonLoop, ...]
    cause: MissCause | None
    seconds: float = 0.0
    is_reused: bool = False

    def add(self, seconds: float) -> None:
        self.seconds += seconds


@dataclasses.dataclass(eq=False)
class _Version:
    """A function, with one signature."""

    fun: Callable[[], object]  # A weak reference, where one can be made.
    signature: Signature
    entry: _Expense
    placement: Placement | None = None


class RecompileLog:
    def __init__(self, sites: CallSites, warn: Callable[[str, CallSite], None]) -> None:
        self._sites, self._warn = sites, warn
        self._versions = Cache[Hashable, list[_Version]](MOST_ENTRIES)
        self._latest = Cache[str, _Expense](MOST_ENTRIES)  # By the name of JAX's program.
        self._by_jaxpr = weakref.WeakKeyDictionary[Jaxpr, _Expense]()
        self._listed: collections.deque[_Expense] = collections.deque(maxlen=MOST_ENTRIES)
        self._warned: set[tuple[str, int]] = set()
        self._lock = threading.RLock()

    def clear(self) -> None:
        with self._lock:
            for part in self._versions, self._latest, self._by_jaxpr, self._listed, self._warned:
                part.clear()

    def listed(self) -> tuple[Recompile, ...]:
        with self._lock:
            return tuple(
                Recompile(x.function, _call_sites.describe(x.line), x.seconds, x.cause.what)
                for x in self._listed
                if x.cause
            )

    def note_trace(self, call: jit_calls.CacheMiss, jaxpr: Jaxpr, seconds: float) -> None:
        if call.file.startswith(PACKAGE_DIR):
            return
        site = self._sites.here()
        with self._lock:
            versions = self._versions_of(call, site)
            entry = self._version(call, site, versions).entry
            entry.add(seconds)
            entry.is_reused |= jaxpr in self._by_jaxpr  # As by a second `jax.jit(f)` of one `f`.
            self._by_jaxpr[jaxpr] = entry
        self._warn_if_wasteful(entry, versions, site)

    def note_reuse(self, jaxpr: Jaxpr) -> None:
        if entry := self._by_jaxpr.get(jaxpr):
            entry.is_reused = True

    def note_compile(self, name: str, call: jit_calls.CacheMiss | None, seconds: float) -> None:
        if call and call.file.startswith(PACKAGE_DIR):
            return
        with self._lock:
            if call:
                site = self._sites.here()
                version = self._version(call, site, self._versions_of(call, site))
                if (placement := placement_of(call)) is not None:
                    if version.placement is not None and version.placement != placement:
                        version.entry = self._add(call, site, move(version.placement, placement))
                    version.placement = placement
                self._latest.put(name, version.entry)
            if entry := self._latest.get(name):
                entry.add(seconds)

    def _versions_of(self, call: jit_calls.CacheMiss, site: CallSite) -> list[_Version]:
        """One function of a library's, such as Flax's `apply`, stands for many of the user's."""
        key = call.source, None if is_user_file(call.file) else site.line
        return self._versions.use(key) or self._versions.put(key, [])

    def _version(
        self, call: jit_calls.CacheMiss, site: CallSite, versions: list[_Version]
    ) -> _Version:
        signature = Signature.of(call)
        own = [v for v in reversed(versions) if v.fun() is call.fun]
        if version := next((v for v in own if v.signature == signature), None):
            return version
        if own:
            nearest = min(own, key=lambda v: v.signature.distance(signature))
            cause: MissCause | None = difference(nearest.signature, signature)
        else:  # Only at one line is another function from the same source sure to stand for it.
            cause = _NEW_FUNCTION if any(v.entry.line == site.line for v in versions) else None
        versions.append(_Version(_reference(call.fun), signature, self._add(call, site, cause)))
        del versions[:-_MOST_VERSIONS]
        return versions[-1]

    def _add(self, call: jit_calls.CacheMiss, site: CallSite, cause: MissCause | None) -> _Expense:
        entry = _Expense(call.name, site.line, site.loops, cause)
        if cause:
            self._listed.append(entry)
        return entry

    def payer(self, jaxpr: Jaxpr) -> Callable[[float], None] | None:
        """Where to add the time of lazy mode's own compile of this jaxpr, if it is a recompile."""
        entry = self._by_jaxpr.get(jaxpr)
        return entry.add if entry and entry.cause else None

    def will_warn_near(self, site: CallSite) -> bool:
        """Whether a jitted function keeps recompiling in this loop. One warning is enough there."""
        with self._lock:
            near = [x for x in self._listed if site.loops[-1] in x.loops and not x.is_reused]
        return len(near) > 1 and near[-1].line == near[-2].line

    def _warn_if_wasteful(self, entry: _Expense, versions: list[_Version], site: CallSite) -> None:
        wasted = [v.entry for v in versions if v.entry.line == site.line and not v.entry.is_reused]
        if len(wasted) < WARN_AFTER or site.line in self._warned or not _is_in_loop(site):
            return
        if entry.cause:
            self._warned.add(site.line)
            self._warn(
                f"`{entry.function}` keeps being recompiled: {entry.cause.what}. So far "
                f"{len(wasted)} calls at this line have spent "
                f"{sum(x.seconds for x in wasted):.2f} s on that. {entry.cause.remedy} "
                "`toolkit.metrics()` lists each recompile.",
                site,
            )


def _reference(fun: object) -> Callable[[], object]:
    try:
        return weakref.ref(fun)
    except TypeError:
        return lambda: fun


def _is_in_loop(site: CallSite) -> bool:
    """Whether the user's loop makes the call. Mapping over a tree's leaves takes one for each."""
    for frame in reversed(site.stack.frames):
        if frame.code.co_name in ("tree_map", "tree_map_with_path") and not frame.is_shown:
            return False
        if frame.is_users and frame.loops:
            return True
    return False
