"""Naming each run of a module by the attributes that lead to it, such as `blocks/4/attn`.

A traceback does not hold `self`. The bytecode of the call spells the attributes, as in
`self.blocks[i]`, and the names of the weights that the module read give the index.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...._compat.frames import Role
from ...._display import shared_start
from ...._source import Callee, Index, path_of
from .._origins import NameScope
from ._calls import CallRecord, CallTree, FunctionRun, ScopeRun
from ._tree_paths import TreePaths, Words

_RUNS_MODULE = {"__call__", "call", "forward", "apply"}

Pattern = tuple[str | Index, ...]


class Module(NamedTuple):
    """A module that is running: its attributes from the outermost one, and the weights it reads."""

    words: Words
    variable: str  # With which the caller's path to it begins.
    tree: ModuleNamer
    scope: ScopeRun


class _Read(NamedTuple):
    event: int
    name: Words


class ModuleNamer:
    """Labels the scopes of one body. `outer` is the module that the body lies in."""

    def __init__(self, tree: CallTree, paths: TreePaths, outer: Module | None) -> None:
        self._tree, self._paths, self._outer = tree, paths, outer
        self._modules: dict[ScopeRun, Module] = {}
        self._sites = collections.defaultdict[tuple[FunctionRun | None, object], list[ScopeRun]](
            list
        )
        self._readers: dict[tuple[FunctionRun | None, object], collections.Counter[Words]] = {}
        if outer is None and (runs := tree.root.runs) and runs[0].frame.is_call:
            whole = ScopeRun(NameScope(0, ""), None, 0, len(tree.events))  # It adds no scope.
            self._outer = Module((), "self", self, whole) if runs[0].frame.is_model_code else None
        self.restarts: dict[int, int] = {}  # For `Events`, where one scope is several modules.

    def module_of(self, scope: ScopeRun | None) -> Module | None:
        while scope and scope not in self._modules:
            scope = scope.parent
        return self._modules[scope] if scope else self._outer

    def label(self) -> None:
        """Give each scope its labels and its path."""
        callers = {s: _caller(s) for s in self._tree.scopes if s.entry.is_module}
        variables = collections.defaultdict[tuple[ScopeRun | None, str], set[Pattern]](set)
        for scope, call in callers.items():
            if call and call.frame:
                self._sites[call.run, call.frame].append(scope)
                if (callee := call.frame.callee) and len(callee.path) == 1:
                    variables[scope.parent, scope.entry.name].add(callee.path)
        repeats = collections.Counter[tuple[str, str, bool]]()

        def numbered(outer: str, label: str, is_main: bool) -> str:
            repeats[outer, label, is_main] += 1
            count = repeats[outer, label, is_main]
            return f"{label}_{count - 1}" if count > 1 else label

        for scope in self._tree.scopes:
            outer, name = scope.parent.path if scope.parent else "", scope.entry.name
            labels = [name]
            if scope in callers:
                is_alone = len(variables.get((scope.parent, name), ())) < 2
                labels = self._labels(scope, callers[scope], is_alone)
            scope.label = numbered(outer, labels[0], True) if scope.entry.call else labels[0]
            others = [numbered(outer, label, False) for label in dict.fromkeys(labels)]
            scope.other_labels = tuple(label for label in others if label != scope.label)
            scope.path = f"{outer}{scope.label}/"

    def _labels(self, scope: ScopeRun, call: CallRecord | None, is_alone: bool) -> list[str]:
        """What to call a module, and then the other names that find it."""
        name, parent = scope.entry.name, self.module_of(scope.parent)
        callee = _callee(scope, call) if call else None
        if call and callee and callee.transformed:
            self._widen(scope, call)
        root, *pattern = callee.path if callee else ("",)
        outer = parent.words if parent and (root == "self" or not pattern) else ()
        words = None
        if call and pattern:
            words = self._resolve(scope, call, tuple(pattern), outer)
        elif parent and scope.entry.call:
            words = self._from_weights(scope, parent)
        self._modules[scope] = Module(outer + words if words else (), str(root), self, scope)
        own = ["/".join(words)] if words else [] if pattern or not root else [str(root)]
        if words and pattern and root != "self":  # `model.head` is `head`, but `blocks[0]` not `0`.
            own = [*own * _is_attribute(pattern[0]), f"{root}/{own[0]}"]
        if not scope.entry.call:  # Its library has named it, as it has named its weights.
            is_haikus = scope.run and not scope.run.frame.opens_scope
            return [name, *own, *_class_beneath(scope), *[f"~/{name}"] * bool(is_haikus)]
        method = scope.run.frame.code.co_name if scope.run else ""
        if words and method not in _RUNS_MODULE:
            own[0] += f".{method}"
        return [*own, name] if words or not is_alone else [name, *own]

    def _widen(self, scope: ScopeRun, call: CallRecord) -> None:
        """What `vmap` does around a module is part of it."""
        if len(call.runs) == 1 and scope.entry.call:
            scope.call, scope_of = call, self._tree.scope_of
            for index in (*range(call.start, scope.start), *range(scope.end, call.end)):
                if scope_of[index] is scope.parent and not self._tree.events[index].backward:
                    scope_of[index] = scope

    def _resolve(
        self, scope: ScopeRun, call: CallRecord, pattern: Pattern, outer: Words
    ) -> Words | None:
        """The pattern with its indices filled in."""
        if not any(isinstance(word, Index) for word in pattern):
            return tuple(map(str, pattern))
        found = self._matches(scope, call, pattern, outer)
        if not found and scope.entry.call and self._paths.search():
            self.__dict__.pop("_reads", None)
            self._readers.clear()
            found = self._matches(scope, call, pattern, outer)
        if len(choices := {words[: len(pattern)] for _, words in found}) > 1:
            self._split(scope, call, found, len(pattern))
        if len(choices) == 1:
            return choices.pop()
        index = None if choices else self._count(scope, call, pattern, outer)
        return (
            None
            if index is None
            else tuple(str(index) if isinstance(w, Index) else w for w in pattern)
        )

    @functools.cached_property
    def _reads(self) -> list[_Read]:
        return [
            _Read(index, name)
            for index, event in enumerate(self._tree.events)
            if not event.backward
            for tensor in event.node.inputs
            for name in self._paths.weight_names(tensor)
            if len(name) > 1
        ]

    def weights(self, scope: ScopeRun) -> Sequence[_Read]:
        start, end = (bisect.bisect_left(self._reads, (i,)) for i in (scope.start, scope.end))
        return self._reads[start:end]

    def _matches(
        self, scope: ScopeRun, call: CallRecord, pattern: Pattern, outer: Words
    ) -> list[_Read]:
        """The module's own weights, with their names from where the pattern begins."""
        site = call.run, call.frame
        if site not in self._readers:
            read = ({name for _, name in self.weights(other)} for other in self._sites[site])
            self._readers[site] = collections.Counter(name for names in read for name in names)
        reads = self.weights(scope)
        own = [read for read in reads if self._readers[site][read.name] == 1]
        for anchor, candidates in (outer, own), (outer, reads), ((), own):
            found = ((index, _find(name, anchor, pattern)) for index, name in candidates)
            if matches := [_Read(index, rest) for index, rest in found if rest]:
                return matches
        return []

    def _count(
        self, scope: ScopeRun, call: CallRecord, pattern: Pattern, outer: Words
    ) -> int | None:
        """The index of a module that has no weights to tell it, from the iteration that called it.

        An iteration that computes nothing leaves no trace. So we count only through a list of one
        of the user's classes, or up to a module whose weights confirm the count.
        """
        frame, indices = call.frame, [word for word in pattern if isinstance(word, Index)]
        if not (frame and call.run) or indices != [Index.ITERATION] or len(frame.loops) != 1:
            return None
        calls = [other for other in call.run.calls if other.frame is frame]
        siblings, at = self._sites[call.run, frame], pattern.index(Index.ITERATION)
        kinds = {run.frame.code if (run := _method(other)) else None for other in siblings}
        is_users = (run := _method(scope)) and run.frame.is_users
        if is_users and len(kinds) == 1 and not frame.listing.branches_in(frame.loops[0]):
            return calls.index(call)
        for other in siblings[siblings.index(scope) + 1 :]:
            if (later := _caller(other)) and (found := self._matches(other, later, pattern, outer)):
                return calls.index(call) if found[0].name[at] == str(calls.index(later)) else None
        return None

    def _from_weights(self, scope: ScopeRun, parent: Module) -> Words | None:
        """The attribute of a module that its parent reached some other way, as by `getattr`."""
        names = [name for _, name in self.weights(scope)]
        around = [name for _, name in parent.tree.weights(parent.scope)]
        if parent.words:
            below = {
                name: rest for name in around + names if (rest := _find(name, parent.words, ()))
            }
        else:
            roots = collections.Counter(name[0] for name in names)
            root = max(roots, key=roots.__getitem__, default=None)
            theirs = [name[:-1] for name in around if name[0] == root]
            whole = shared_start(theirs or [()])
            is_only_child = {name[:-1] for name in names if name[0] == root} == set(theirs)
            start = len(whole)
            if parent.variable in whole:
                start = whole.index(parent.variable) + 1
            elif start > (parent.variable != "self") and is_only_child:
                start -= 1
            below = {
                name: tuple(itertools.dropwhile(str.isdigit, name[start:]))
                for name in around + names
                if name[0] == root and theirs
            }
        ours = {below[name] for name in names if name in below}
        shared = shared_start([name[:-1] for name in ours if name[1:]] or [()])
        others = set(below.values()) - ours  # An attribute that has these too is a container.
        ends = (i for i, word in enumerate(shared) if i and not word.isdigit())
        end = next((i for i in ends if all(name[:i] != shared[:i] for name in others)), None)
        return shared[:end] or None

    def _split(
        self, scope: ScopeRun, call: CallRecord, reads: Sequence[_Read], length: int
    ) -> None:
        """Stacks do not show where one module that is just a loop ends and the next one begins."""
        if not (run := _method(scope)):
            return
        starts = [c.start for c, before in zip(run.calls[1:], run.calls) if _goes_back(before, c)]
        seen = {reads[0].name[:length]}
        for before, (index, name) in itertools.pairwise(reads):
            if name[:length] not in seen:
                seen.add(name[:length])
                between = [start for start in starts if before.event < start <= index]
                skipped = next((int(word) for word in name[length:] if word.isdigit()), 0)
                if between:
                    self.restarts[between[-min(skipped + 1, len(between))]] = call.depth


def _goes_back(before: CallRecord, after: CallRecord) -> bool:
    return bool(before.frame and after.frame and after.frame.offset <= before.frame.offset)


def _is_attribute(word: str | Index) -> bool:
    return isinstance(word, str) and not word.isdigit()


def _find(name: Words, anchor: Words, pattern: Pattern) -> Words | None:
    """What follows `anchor` in a weight's name, at the first place where `pattern` follows it."""
    wanted = (*anchor, *pattern)
    for start in range(len(name) - len(wanted)):
        for word, actual in zip(wanted, name[start:]):
            is_index = isinstance(word, Index)
            if word != actual and not (is_index and (actual.isdigit() or word is not wanted[0])):
                break
            if word is Index.ITERATION and not actual.isdigit():
                break
        else:
            return name[start + len(anchor) :]
    return None


def _caller(scope: ScopeRun) -> CallRecord | None:
    """The call in the model's own code that ran a module, past any wrappers."""
    call = scope.run and scope.run.caller
    while call and call.frame and call.run and not call.frame.is_model_code:
        if call.frame.role & Role.NAMES_MODULE and scope.parent and scope.parent.run is call.run:
            return None  # The library's own layer called it.
        call = call.run.caller
    return call if call and call.frame else None


def _callee(scope: ScopeRun, call: CallRecord) -> Callee | None:
    if not (call.frame and call.run and (callee := call.frame.callee)):
        return None
    path, outer = callee.path, call.run.caller.frame
    if path[0] == ".0":  # Python 3.11 passes a comprehension what it loops over.
        made = outer and outer.expressions.calls.get(outer.offset)
        if not (outer and made) or call.frame.code.co_name == "<genexpr>":
            return None
        if not (found := path_of(made.arguments.get("0"), outer.expressions, outer.offset)):
            return None
        path = (*found, *path[1:])
    method = _method(scope)
    if len(path) > 1 and path[-1] in ("apply", method and method.frame.code.co_name):
        path = path[:-1]
    return callee._replace(path=path)


def _runs(run: FunctionRun | None) -> Iterator[FunctionRun]:
    """A run, and then the one that each goes on to call last."""
    while run:
        yield run
        run = next((call.runs[0] for call in reversed(run.calls) if call.runs), None)


def _method(scope: ScopeRun) -> FunctionRun | None:
    """The run of the module's own code."""
    if scope.entry.call:
        return scope.run
    runs = list(_runs(scope.run))[1:]
    return next((r for r in runs if r.frame.is_users or r.frame.role & Role.NAMES_MODULE), None)


def _class_beneath(scope: ScopeRun) -> list[str]:
    run = _method(scope)
    return [run.frame.owner] if run and run.frame.is_users and run.frame.owner else []


def class_of(scope: ScopeRun) -> str | None:
    """The class of a module, or "" if that is not known. Other scopes have none."""
    if not scope.entry.is_module:
        return None
    return scope.entry.name if scope.entry.call else "".join(_class_beneath(scope))
