"""The `Diagnosis` of a spike, and its document."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from ..._display import Cell, Curve, Document, Link, Mark, Plot, Row, Table, Text, listing, prose
from ...analysis import Spike, StepCode, Study, TrainingSteps, Unusual, label
from ...graph import CONSTANT, INPUT, PARAMETER, Body, Tensor, upstream, variable_of
from ...replay import Recording, loops_around
from .._base import BaseDebugger
from .._diagnosis import Diagnosis, source_rows
from .._links import exact, source_link, tensor_link

_MOST_ROWS = 6
_VERBS = {"spike": "spikes at", "dip": "dips at", "growth": "diverges from"}
_OF_ONE_STEP = "rows", "scale", "repeat", "setting", "code"

Opener = Callable[[Recording], BaseDebugger]


def _event(steps: TrainingSteps, spike: Spike) -> str:
    return f"`{steps.name}` {_VERBS[spike.kind]} {steps.when(spike.step)}"


def described(steps: TrainingSteps, spike: Spike) -> str:
    """What the curve does, in two sentences."""
    peak = f" at {steps.when(spike.peak)}" * (spike.peak != spike.step)
    change = f"It was about {spike.usual:.3g}, and goes to {spike.value:.3g}{peak}."
    return f"{_event(steps, spike)}. {change}"


def diagnose_spike(
    steps: TrainingSteps,
    study: Study,
    spikes: Sequence[Spike],
    opener: Opener,
    is_spike: bool = True,
) -> Diagnosis:
    """Without `is_spike`, the study is of a step whose loss is usual."""
    inquiry, found, unusual, doubt = study
    debugger = opener(steps.recording(found.step))
    body = debugger.graph.body
    tensor = _nearest(found.code, found.tensor, body) or debugger.graph.outputs[0]
    far = [(x, _counterpart(inquiry.code, x.gauge.tensor, body)) for x in unusual]
    is_input, sure = tensor.node.op in (INPUT, PARAMETER), found.kind is not None and not doubt
    frame = None if is_input else tensor.node.frame
    iterations = steps.moment(found.step).iterations[: len(loops_around(tensor.node))]
    diagnosis = Diagnosis(
        kind="growth" if inquiry.is_slow or found.kind == "growth" else "spike",
        tensor=tensor.name,
        index=found.index if len(found.index) == len(tensor.shape) else (0,) * len(tensor.shape),
        file=frame and frame.file,
        line=frame and frame.line,
        phase="input" if is_input else tensor.phase,
        iteration=iterations[-1] if iterations else None,
        iterations=iterations,
        step=steps.user_number(found.step),
        shard=None,
        shards=(),
        sure=sure,
        reason=f"{found.reason} {found.test}".strip(),
        repair=found.repair,
        path=tuple(dict.fromkeys(t.name for t in (tensor, *(own for _, own in far)) if t)),
        debugger=debugger,
        document=Document(""),
        examples=found.examples,
        cause=found.kind if sure else None,
    )
    blocks: list[Row | Table | Plot] = []
    if frame:
        blocks += [*source_rows(debugger, tensor.node, tensor.node), Row()]
    usual = f"`{steps.name}` is {inquiry.spike.value:.3g} there, which is usual."
    blocks += prose(f"{described(steps, inquiry.spike) if is_spike else usual} {found.reason}")
    if found.examples and len(found.examples) < max(tensor.shape, default=0):
        blocks.append(_row_links(tensor, found.examples, found.axis, iterations))
    if found.test:
        blocks += _section("Tested by an edit", prose(found.test))
    elif is_spike and not doubt:
        blocks += [Row(), *prose("The cause is not known: no edit that was tried removes it.")]
    blocks += prose(f"This is less sure than usual: {doubt}.") if doubt else []
    blocks += [Row(), *_plots(steps, study, is_spike)]
    if far:
        heading = "What grew, up to" if unusual[0].since else "Far from its own past at"
        table = _table(diagnosis, steps, far, is_open=found.step == inquiry.step.number)
        blocks += _section(f"{heading} {steps.when(inquiry.step.number)}", [table])
    blocks += _section("The usual repair", prose(found.repair))
    if others := [steps.when(x.step) for x in spikes if x != inquiry.spike]:
        blocks += [Row(), *prose(f"Other spikes: {listing(others, _MOST_ROWS)}.")]
    title = _event(steps, inquiry.spike) if is_spike else f"Unusual at {steps.when(found.step)}"
    if found.kind and found.step != inquiry.spike.step and found.kind in _OF_ONE_STEP:
        title += f", because of {steps.when(found.step)}"
    named = found.tensor if tensor.node.op == CONSTANT else tensor  # A jitted step's Python number.
    document = Document(f"{title.replace('`', '')}: {label(named)}", blocks)
    return dataclasses.replace(diagnosis, document=document)


def _section(heading: str, blocks: Sequence[Row | Table]) -> list[Row | Table]:
    return [Row(), Row(Text(heading, "strong")), *blocks] if blocks else []


def _counterpart(code: StepCode, tensor: Tensor, body: Body) -> Tensor | None:
    there = code.counterparts(body)
    return (there.made(tensor) if tensor.node.inputs else None) or there.read(tensor)


def _nearest(code: StepCode, tensor: Tensor, body: Body) -> Tensor | None:
    """A tensor's counterpart or, if `body` lacks it, that of one which is computed from it."""
    onward = upstream([tensor], lambda t: (x for n in code.readers.get(t, ()) for x in n.outputs))
    return next(filter(None, (_counterpart(code, t, body) for t in onward)), None)


def _row_links(tensor: Tensor, rows: Sequence[int], axis: int, iterations: tuple[int, ...]) -> Row:
    """Links that print the first of the guilty rows."""
    options = tensor_link(tensor, iterations).runs[2:]
    leaf = "/".join(label(tensor).split("/")[-2:])  # `batch/1`, since `1[3]` would name nothing.
    parts = (f"[{':,' * axis}{row}]" for row in rows[:_MOST_ROWS])
    links = (Link(f"{leaf}{part}", ("pt", f"{exact(tensor)}{part}", *options)) for part in parts)
    return Row(*(span for link in links for span in ("  ", link)))


def _plots(steps: TrainingSteps, study: Study, is_spike: bool) -> list[Plot]:
    inquiry, found = study.inquiry, study.explanation
    spike, numbers, losses = inquiry.spike, inquiry.numbers, inquiry.losses
    start = min(inquiry.first, found.step - 8)
    start = min(start, *found.evidence[1].steps[:1]) if found.evidence else start
    stop = max(inquiry.stop, spike.last + 1) + (inquiry.stop - start) // 4
    span = range(max(start, numbers[0]), min(stop, numbers[-1] + 1))
    kept = (losses != 0) | (spike.kind == "dip")  # One that underflowed would rule out a log scale.
    curves = [Curve(steps.name, numbers[kept], losses[kept]), *filter(None, [found.edited])]
    marks = [Mark(spike.step, "it leaves its usual range")] * is_spike
    plots = [Plot(steps.name, curves, marks, span=span, axis=steps.word, height=90)]
    if found.evidence:
        title, curve = found.evidence
        marks = [Mark(found.step, "the cause")] * (found.kind in _OF_ONE_STEP)
        plots.append(Plot(title, [curve], marks, span=span, axis=steps.word, height=60))
    return plots


def _table(
    diagnosis: Diagnosis,
    steps: TrainingSteps,
    far: Sequence[tuple[Unusual, Tensor | None]],
    is_open: bool,
) -> Table:
    """The first of them, and then one for each line, by the user's name for it if it has one.

    Each comes with its tensor in the diagnosis's debugger, which may be on another step.
    """
    by_line: dict[object, tuple[Unusual, Tensor | None]] = {}
    for item, own in far[1:]:
        node = item.gauge.tensor.node
        if (key := node.frame if node.inputs else node) not in by_line or variable_of(node):
            by_line[key] = item, own
    rows: list[list[Cell]] = []
    for (gauge, usual, value, since), own in [far[0], *by_line.values()][:_MOST_ROWS]:
        node, iterations = gauge.tensor.node, diagnosis.iterations
        rows.append(
            [
                tensor_link(own, iterations) if own and is_open else label(own or gauge.tensor),
                "smallest" if gauge.is_divisor else "largest",
                f"{usual:.3g}",
                Text(f"{value:.3g}", "bad"),
                *([steps.when(since)] if since else []),
                source_link(diagnosis.debugger, node.frame if node.inputs else None),
            ]
        )
    return Table(("Tensor", "", "Was", "Is", *["Since"] * bool(far[0][0].since), ""), rows)
