"""`Diagnosis`: the answer that `why` gives, as data and as a document."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any, Literal

import numpy as np

from .._compat import libraries
from .._display import Cell, Document, Row, Span, Table, Text, prose
from ..analysis import (
    Finding,
    Hop,
    Index,
    Kind,
    Shard,
    explain,
    label,
    library_frames,
    number,
    shard_of,
    visible,
)
from ..graph import CONSTANT, INPUT, PARAMETER, Node, Phase
from ._base import BaseDebugger, Start
from ._links import escaped, source_link, source_text, tensor_link

_MOST_PATH_ROWS = 12
_WIDEST_CODE = 60


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """Where a NaN, an infinity or a spike came from. `print` it, or show it in a notebook."""

    # What was wrong: a NaN or inf, a check that failed, or a loss that rose at once or slowly.
    kind: Literal["nan", "check", "spike", "growth"]
    tensor: str
    index: Index
    file: str | None  # With `line`, the user's innermost frame. An input has none.
    line: int | None
    phase: Phase
    iteration: int | None  # Of the innermost loop, numbered as in the forward pass.
    iterations: tuple[int, ...]  # Of each loop around it, outermost first.
    step: int | None
    shard: Shard | None
    shards: tuple[int, ...]  # Of each `shard_map` around it, outermost first.
    sure: bool  # False when some step on the way was a guess, or the reason could not be checked.
    reason: str
    repair: str
    path: tuple[str, ...]  # The tensors from here to the result.
    debugger: BaseDebugger  # A `Debugger` on the step that holds `tensor`.
    document: Document
    examples: tuple[int, ...] | None = None  # The rows of the batch that account for a spike.
    cause: str | None = None  # A word for the cause of a spike, if an edit has confirmed one.
    message: str | None = None  # What the failed check says, in full.
    is_fault: bool = True  # False for a value that was written on purpose, or only compared.
    is_placeholder: bool = False  # The user wrote or gave it, and nothing was computed from it.
    # The debugger's step before it could move on. For a spike in a `scan`, `step` is an iteration.
    _open_step: int | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_open_step", self.debugger.recording.step)

    @property
    def start(self) -> Start:
        """The bad element, as a place for the widget to open."""
        iteration, shard = list(self.iterations) or None, list(self.shards) or None
        return Start(escaped(self.tensor), iteration, shard, list(self.index), self._open_step)

    def widget(self) -> Any:
        """The debugger's widget, open at the bad element."""
        return self.debugger.widget_at(self.start)

    def __str__(self) -> str:
        return str(self.document)

    __repr__ = __str__

    def _repr_mimebundle_(self, **_: object) -> Any:
        return self.debugger.widget_at(self.start, self.document)._repr_mimebundle_()


def diagnose(finding: Finding, debugger: BaseDebugger) -> Diagnosis:
    """Put a finding into words. The search began in `debugger`, and may have left its step."""
    cause = finding.cause
    if finding.replay is not debugger.replay:
        debugger = type(debugger)(finding.recording)
    hop = visible(cause)
    is_input = cause.kind == Kind.INPUT or hop.tensor.node.op == INPUT
    frame = None if is_input else hop.tensor.node.frame
    phase = (hop if cause.kind == Kind.WRITTEN else cause.hop).tensor.phase
    reason, repair, known = explain(finding)
    diagnosis = Diagnosis(
        kind="check" if finding.is_check else "nan",
        tensor=hop.tensor.name,
        index=hop.index,
        file=frame and frame.file,
        line=frame and frame.line,
        phase="input" if is_input else phase,
        iteration=hop.loops[-1] if hop.loops else None,
        iterations=hop.loops,
        step=debugger.recording.step,
        shard=shard_of(cause),
        shards=hop.shards,
        sure=known and cause.kind < Kind.FUSED and not (finding.problem or _doubt(finding)),
        reason=reason,
        repair=repair,
        path=tuple(dict.fromkeys(h.tensor.name for h in _landmarks(hop))),
        debugger=debugger,
        document=Document(""),
        message=finding.message,
        is_fault=finding.is_fault,
        is_placeholder=finding.is_placeholder,
    )
    return dataclasses.replace(diagnosis, document=_document(diagnosis, finding, hop))


def _document(diagnosis: Diagnosis, finding: Finding, hop: Hop) -> Document:
    debugger, cause = diagnosis.debugger, finding.cause
    blocks: list[Row | Table] = []
    if diagnosis.phase != "input":
        blocks += source_rows(debugger, hop.tensor.node, cause.node)
    blocks += [Row(), *prose(diagnosis.reason), *_notes(debugger, finding), Row()]
    if finding.choice and finding.choice.test:
        node = finding.choice.test.node
        if node.inputs and (node.frame != hop.tensor.node.frame or library_frames(node)):
            blocks += [Row(Text("That test", "strong")), *source_rows(debugger, node, node), Row()]
    if finding.message and "\n\n" in finding.message:
        lines = map(Row, finding.message.splitlines())
        blocks += [Row(Text("The check's whole message", "strong")), *lines, Row()]
    blocks += [Row(Text("On its way to the result", "strong")), _path_table(debugger, hop)]
    for later in finding.later:
        *_, result = later.cause.hop.path()
        step, given = later.recording.step, label(later.cause.hop.tensor)
        blocks += prose(
            f"{'A later step' if step is None else f'Step {step}'} is given it in `{given}`, "
            f"and passes it on to `{label(result.tensor)}`."
        )
    if diagnosis.repair:
        blocks += [Row(), Row(Text("The usual repair", "strong")), *prose(diagnosis.repair)]
    subject = "A check fails" if cause.kind == Kind.COMPARED else f"{number(hop.value)} appears"
    source = "in a ref" if hop.tensor.is_ref else "in an input"
    where = [
        source if diagnosis.phase == "input" else f"in the {diagnosis.phase} pass",
        *([] if diagnosis.step is None else [f"at step {diagnosis.step}"]),
        *([_in_iteration(hop)] if hop.loops else []),
        *([f"in {diagnosis.shard}"] if diagnosis.shard else []),
    ]
    place = label(hop.tensor) + (str(list(hop.index)) if hop.index else "")
    return Document(f"{subject} {', '.join(where)}: {place}", blocks)


def _in_iteration(hop: Hop) -> str:
    """Such as "in iteration 7,3" for nested loops, which is how `pt -n` takes them."""
    return f"in iteration {','.join(map(str, hop.loops))}"


def source_rows(debugger: BaseDebugger, node: Node, innermost: Node) -> list[Row]:
    """The user's line of a node, and the library's line of the `innermost` part of it."""
    if (frame := node.frame) is None:
        return []
    site = libraries.site_of(frame.function)
    within = f"the site {site}" if site else frame.function.rpartition(".")[2]
    rows = [Row(source_link(debugger, frame), f", in {within}")]
    rows.append(Row(Text(source_text(debugger, frame), "code"), depth=2))
    frames = library_frames(innermost) if innermost.frame == frame else []
    if frames and (inner := frames[-1]) != frame:
        names = dict.fromkeys(f.function.partition(".<")[0] for f in (frames[0], inner))
        rows.append(
            Row(Text(f"inside {', in '.join(names)}, ", "dim"), source_link(debugger, inner))
        )
        rows += [
            Row(Text(text, "code"), depth=2) for text in [source_text(debugger, inner)] if text
        ]
    return rows


def _doubt(finding: Finding) -> str | None:
    """What was guessed, in this step or a later one."""
    for part in finding, *finding.later:
        if guess := part.cause.hop.guess:
            return f"which elements `{guess.op}` passed on is a guess"
        if part.doubt:
            return part.doubt
    return None


def _notes(debugger: BaseDebugger, finding: Finding) -> list[Row]:
    notes, cause = [], finding.cause
    if cause.kind == Kind.TURNED and finding.mask:
        place = _place(debugger, visible(finding.mask))
        notes.append(f"The {number(finding.mask.hop.value)} was put there on purpose, {place}.")
    turning = (hop for hop in cause.hop.path() if np.isnan(hop.value))
    if np.isinf(cause.hop.value) and (hop := next(turning, None)) and not hop.is_copy:
        place = _place(debugger, hop)
        notes.append(f"It turns into NaN in `{hop.tensor.node.op}`, {place}.")
    if (doubt := _doubt(finding)) and not finding.problem:
        notes.append(f"This is less sure than usual: {doubt}.")
    return [row for note in notes for row in prose(note)]


def _place(debugger: BaseDebugger, hop: Hop) -> str:
    if (frame := hop.tensor.node.frame) is None or hop.tensor.node.op == INPUT:
        return f"in `{label(hop.tensor)}`"
    return f"at {debugger.sources.short_label(frame.file)}:{frame.line}"


def _landmarks(start: Hop) -> list[Hop]:
    """The start, and then the last tensor of each line on the way to the result."""

    def is_shown(hop: Hop) -> bool:
        node = hop.tensor.node
        hidden = (outer.is_library_call and outer.frame == node.frame for outer in node.enclosing())
        return node.op not in (PARAMETER, CONSTANT) and not any(hidden)

    def key(hop: Hop) -> Hashable:
        return hop.tensor.node.frame, hop.tensor.phase, bool(np.isnan(hop.value))

    *rest, result = start.path()
    runs = (list(hops)[-1] for _, hops in itertools.groupby(filter(is_shown, rest[1:]), key))
    firsts: dict[Hashable, Hop] = {}
    for hop in runs:  # A loop comes by the same lines again and again.
        firsts.setdefault(key(hop), hop)
    if firsts and key(result) == next(reversed(firsts)):
        firsts.popitem()
    return list(dict.fromkeys([start, *firsts.values(), result]))


def _path_table(debugger: BaseDebugger, start: Hop) -> Table:
    rows: list[list[Cell]] = []
    for hop in _landmarks(start):
        frame = None if hop.tensor.node.op == INPUT else hop.tensor.node.frame
        name: list[Span] = [tensor_link(hop.tensor, hop.loops, hop.shards)]
        name += [Text(f" {_in_iteration(hop)}", "dim")] if hop.loops else []
        cells = Text(number(hop.value), "bad"), source_link(debugger, frame)
        code = source_text(debugger, frame)
        code = code if len(code) <= _WIDEST_CODE else code[: _WIDEST_CODE - 1] + "…"
        rows.append([Row(*name, depth=1), *cells, Text(code, "code")])
    if (extra := len(rows) - _MOST_PATH_ROWS) > 1:
        gap = Row(Text(f"… {extra:,} more", "dim"), depth=1)
        rows[_MOST_PATH_ROWS - 4 : -4] = [[gap, "", "", ""]]
    return Table((), rows)
