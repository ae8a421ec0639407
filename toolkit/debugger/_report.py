"""`Report`: the answer that `check` gives, as data and as a document."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from .._display import (
    Document,
    Plot,
    Row,
    Table,
    Text,
    close_matches,
    counted,
    did_you_mean,
    listing,
    prose,
)
from .._progress import shown
from ..analysis import RULES, Breach, Called, Skip, Subject, apply_rules
from ..errors import ArgumentTypeError, UnknownNameError, UsageError
from ..graph import INPUT, PARAMETER, Loop, Node, Shards, Tensor, walk
from ._base import BaseDebugger, Start
from ._links import escaped, source_link, source_text, tensor_link

Ignored = str | Iterable[str]

_MOST_NAMES = 8  # Of the other tensors that one finding is about.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CheckFinding:
    """One fault that `check` found. `print` it, or show it in a notebook."""

    rule: str
    tensor: str
    tensors: tuple[str, ...]  # With all the others that break this rule at this line.
    file: str | None  # With `line`, the user's innermost frame. An unread input may have none.
    line: int | None
    certain: bool  # Otherwise it is only suspicious: a program could mean to do this.
    reason: str
    repair: str
    iterations: tuple[int, ...]  # Of each loop around the tensor, outermost first.
    shards: tuple[int, ...]
    debugger: BaseDebugger
    document: Document

    @property
    def start(self) -> Start:
        """The tensor, as a place for the widget to open."""
        iteration, shard = list(self.iterations) or None, list(self.shards) or None
        return Start(escaped(self.tensor), iteration, shard, step=self.debugger.recording.step)

    def widget(self) -> Any:
        """The debugger's widget, open at the tensor."""
        return self.debugger.widget_at(self.start)

    def __str__(self) -> str:
        return str(self.document)

    __repr__ = __str__

    def _repr_mimebundle_(self, **_: object) -> Any:
        return self.debugger.widget_at(self.start, self.document)._repr_mimebundle_()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Sequence[CheckFinding]):
    """What `check` found, the gravest first. It is false when that is nothing."""

    findings: tuple[CheckFinding, ...]
    rules: tuple[str, ...]  # Those that were applied.
    skipped: Mapping[str, str]  # Those of them that could not see all of the step, and why.
    debugger: BaseDebugger

    def __len__(self) -> int:
        return len(self.findings)

    @overload
    def __getitem__(self, at: int) -> CheckFinding: ...

    @overload
    def __getitem__(self, at: slice) -> Sequence[CheckFinding]: ...

    def __getitem__(self, at: int | slice) -> CheckFinding | Sequence[CheckFinding]:
        return self.findings[at]

    @property
    def document(self) -> Document:
        blocks: list[Row | Table | Plot] = []
        for number, finding in enumerate(self, 1):
            title = Text(
                f"{number}. {finding.document.title}", "bad" if finding.certain else "strong"
            )
            blocks += [Row(), Row(title), *finding.document.blocks]
        if self.skipped:
            blocks += [Row(), Row(Text("Not fully checked", "strong"))]
            for name, reason in self.skipped.items():
                blocks += prose(f"{name}: {reason}")
        if doubt := self.debugger.recording.doubt:
            blocks += [Row(), *prose(f"This step is in doubt: {doubt}.")]
        step = self.debugger.recording.step
        found = counted(len(self), "finding") if self else "Nothing found"
        where = "" if step is None else f" in step {step}"
        return Document(f"{found}{where}, by {counted(len(self.rules), 'rule')}", blocks, self)

    def __str__(self) -> str:
        return str(self.document)

    __repr__ = __str__

    def _repr_mimebundle_(self, **_: object) -> Any:
        if not self:
            return {"text/plain": str(self), "text/html": self.document._repr_html_()}
        return self.debugger.widget_at(self[0].start, self.document)._repr_mimebundle_()


def check_run(debugger: BaseDebugger, ignore: Ignored = (), called: Called | None = None) -> Report:
    """Apply the rules to the run that a debugger is on."""
    words = read_ignored(ignore)
    names = [word for word in words if word not in RULES]
    subject = Subject(debugger.recording, debugger.replay, called)
    ignored = {tensor for name in names for tensor in _tensors_called(debugger, name)}
    rules = tuple(name for name in RULES if name not in words)
    groups: dict[object, tuple[str, list[Breach]]] = {}
    skipped: dict[str, str] = {}
    with shown():
        results = apply_rules(subject, rules)
    for name, result in results:
        if isinstance(result, Skip):
            skipped.setdefault(name, result.reason)
        elif ignored.isdisjoint((result.tensor, subject.flow.outside(result.tensor))):
            line = result.node and result.node.frame
            groups.setdefault((name, line, result.repair), (name, []))[1].append(result)
    findings = [_finding(debugger, subject, name, found) for name, found in groups.values()]
    findings.sort(key=lambda finding: not finding.certain)
    return Report(tuple(findings), rules, skipped, debugger)


def read_ignored(ignore: Ignored) -> list[str]:
    words = (
        [ignore] if isinstance(ignore, str) or not isinstance(ignore, Iterable) else list(ignore)
    )
    for word in words:
        if not isinstance(word, str):
            raise ArgumentTypeError(
                f"`ignore` takes the names of rules and of tensors, not {word!r:.80}. "
                'For example: ignore=["key-reuse", "params/head"].'
            )
    return words


def _tensors_called(debugger: BaseDebugger, name: str) -> list[Tensor]:
    """The tensors that a name means: one, or all those of a tree or a scope."""
    graph, part = debugger.graph, re.compile(rf"(^|/){re.escape(name)}(/|$)")
    found = [t for node in walk(graph.body) if part.search(node.name) for t in node.outputs]
    try:
        return [*found, graph.tensor(name)]
    except UnknownNameError:
        if found:
            return found
    hint = did_you_mean(close_matches(name, [*RULES, *(node.name for node in graph.nodes)]))
    raise UsageError(
        f"There is no rule and no tensor called {name!r:.200} to ignore. "
        + (hint or f"The rules are {', '.join(RULES)}.")
    )


def _finding(
    debugger: BaseDebugger, subject: Subject, rule: str, found: Sequence[Breach]
) -> CheckFinding:
    first, frame = found[0], found[0].node.frame if found[0].node else None
    tensors = [_shown(subject, breach.tensor) for breach in found]
    around = tensors[0].node.enclosing()
    iterations = tuple(
        first.choice[n] for n in around if isinstance(n.inner, Loop) and n in first.choice
    )
    shards = tuple(
        first.choice[n] for n in around if isinstance(n.inner, Shards) and n in first.choice
    )
    loops = [number for node, number in first.choice.items() if isinstance(node.inner, Loop)]
    blocks: list[Row | Table] = [*_line_rows(debugger, "", first.node)]
    blocks += prose(first.reason)
    for words, node in first.related:
        blocks += _line_rows(debugger, f"{words} ", node) if node.frame != frame else []
    when = f" in iteration {','.join(map(str, loops))}" if loops else ""
    blocks.append(Row("See ", tensor_link(tensors[0], iterations, shards), f"{when}."))
    if others := list(dict.fromkeys(t for t in tensors if t is not tensors[0])):
        blocks += prose(f"The same goes for {listing((t.name for t in others), _MOST_NAMES)}.")
    blocks += prose(f"Repair: {first.repair}")
    return CheckFinding(
        rule=rule,
        tensor=tensors[0].name,
        tensors=tuple(dict.fromkeys(tensor.name for tensor in tensors)),
        file=frame and frame.file,
        line=frame and frame.line,
        certain=first.certain,
        reason=first.reason,
        repair=first.repair,
        iterations=iterations,
        shards=shards,
        debugger=debugger,
        document=Document(
            f"{first.title} ({rule}, {'certain' if first.certain else 'suspicious'})", blocks
        ),
    )


def _shown(subject: Subject, tensor: Tensor) -> Tensor:
    """A loop's state is known to the user as the input that it starts from."""
    outer = subject.flow.outside(tensor)
    return outer if tensor.node.op == PARAMETER and outer.node.op == INPUT else tensor


def _line_rows(debugger: BaseDebugger, words: str, node: Node | None) -> Iterator[Row]:
    if node and (frame := node.frame):
        function = frame.function.rpartition(".")[2]
        yield Row(words, source_link(debugger, frame), f", in {function}")
        yield Row(Text(source_text(debugger, frame), "code"), depth=2)
