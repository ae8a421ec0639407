"""`run` and `ri`: moving from step to step."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from ..._display import Cell, Document, Link, Row, Table, Text, counted
from ..._progress import report, uncancelled
from ..._values import BadCount, has_inf_or_nan
from ...errors import ExecutionError, UsageError
from ...graph import Missing, Tensor
from ...replay import Findings, passing
from .._base import BaseDebugger
from .._generator import Stepper, Taken
from .._links import exact, tensor_link
from ._list import EXCLUDE, check_exclusion, find_filter, select, tensor_list
from ._parsing import Option, Pattern, command, count, pattern
from ._shared import departure_rows


@command(
    "run",
    "r",
    Option("-t", "--times", "Take this many steps or, with -f, at most this many.", "N", count),
    Option("-n", "--no_debug", "Take the steps without recording them."),
    Option("-f", "--till_filter_pass", "Go on until some tensor passes.", "FILTER"),
    EXCLUDE,
    Option("-p", "--profile", "Show the step's profile, as `lp` does."),
    Option("", "--node_name_filter", "Test and list only these nodes.", "RE", pattern),
    Option("", "--op_type_filter", "Test and list only these operations.", "RE", pattern),
    Option("", "--tensor_dtype_filter", "Test and list only these dtypes.", "RE", pattern),
)
def run(
    debugger: BaseDebugger,
    times: int | None,
    no_debug: bool,
    till_filter_pass: str | None,
    filter_exclude_node_names: Pattern,
    profile: bool,
    node_name_filter: Pattern,
    op_type_filter: Pattern,
    tensor_dtype_filter: Pattern,
) -> Document:
    """Advance the loop by one step, by N steps, or until some tensor passes a filter.

    With has_inf_or_nan it stops when what a step yields or carries goes bad, so a harmless mask
    does not stop it. Any other filter replays each step, to test every tensor.
    """
    if (stepper := debugger.stepper) is None:
        raise UsageError(
            "There is no loop to advance: this debugger is on one run. Write the loop as a "
            "generator that yields once a step, and open it with debug(generator)."
        )
    check_exclusion(till_filter_pass, filter_exclude_node_names)
    if times == 0 or (no_debug and (profile or till_filter_pass is not None)):
        raise UsageError("-t is 1 or more, and -n goes with neither -f nor -p.")
    if no_debug:
        return _skip(stepper, times or 1)
    predicate = None if till_filter_pass is None else find_filter(debugger, till_filter_pass)
    patterns = node_name_filter, op_type_filter, filter_exclude_node_names, tensor_dtype_filter
    harmless, found = dict[str, BadCount](), Findings()

    def stops(taken: Taken) -> bool:
        nonlocal found
        if not predicate or (predicate is has_inf_or_nan and not taken.went_bad(harmless)):
            return False
        debugger.open(taken.recording)
        found = passing(debugger.replay, select(debugger.graph, *patterns), predicate)
        return bool(found.passed) or (predicate is has_inf_or_nan and not any(patterns))

    title = _advance(debugger, stepper, times or (None if predicate else 1), stops)
    tensors = select(debugger.graph, *patterns)
    if predicate:
        passed = [tensor for tensor in tensors if tensor in found.passed]
        listing = tensor_list(debugger, passed, till_filter_pass, found)
    else:
        listing = tensor_list(debugger, tensors)
    listing = debugger.command("lp") if profile else listing
    return Document(title, [Row(listing.title), *listing.blocks], listing.data)


def _advance(
    debugger: BaseDebugger, stepper: Stepper, limit: int | None, stops: Callable[[Taken], bool]
) -> str:
    """Take steps, and leave the debugger on the last one even if they are interrupted."""
    last = None
    try:
        for done in itertools.count() if limit is None else range(limit):
            report(f"Running step {stepper.count}", done, limit or 0)
            if (taken := stepper.take()) is None:
                if last is None:
                    raise UsageError(_ended(stepper) + " Open a new generator to start again.")
                return f"Step {last.number}. {_ended(stepper)}"
            last = taken
            if error := taken.error:
                raise ExecutionError(
                    f"Step {taken.number} raised {type(error).__name__}: {error}\n"
                    "The debugger is now on what ran before that."
                ) from error
            if stops(taken):
                break
    finally:
        if last is not None:
            with uncancelled():
                debugger.open(last.recording)
    return f"Step {stepper.count - 1}"


def _skip(stepper: Stepper, times: int) -> Document:
    first = stepper.count
    while stepper.count < first + times:
        report(f"Running step {stepper.count}", stepper.count - first, times)
        if not stepper.skip():
            break
    note = (
        _ended(stepper) if stepper.count < first + times else f"`run` takes step {stepper.count}."
    )
    return Document(f"Took {counted(stepper.count - first, 'step')} without recording", [Row(note)])


def _ended(stepper: Stepper) -> str:
    return f"The loop has ended, after {counted(stepper.count, 'step')}."


@command("run_info", "ri", Option("-c", "--check", "Replay the step, and compare the results."))
def run_info(debugger: BaseDebugger, check: bool) -> Document:
    """Show the step's number, its feeds and fetches, and the known filters."""
    recording, graph = debugger.recording, debugger.graph
    blocks: list[Row | Table] = []
    if error := recording.error:
        summary = str(error).strip().partition("\n")[0]
        blocks.append(Row(Text(f"It raised {type(error).__name__}: {summary}", "bad")))

    def feed(tensor: Tensor, value: object) -> list[Cell]:
        note = f"unavailable: {value.reason}" if isinstance(value, Missing) else ""
        return ["", Link(tensor.name, ("pf", exact(tensor))), tensor.type, Text(note, "dim")]

    filters: list[list[Cell]] = [["", Link(name, ("lt", "-f", name))] for name in debugger.filters]
    sections: dict[str, list[list[Cell]]] = {
        "Feeds": list(map(feed, graph.inputs, graph.arguments or ())),
        "Fetches": [["", tensor_link(tensor), tensor.type] for tensor in graph.outputs],
        "Filters": filters,
    }
    for title, rows in sections.items():
        blocks += [Row(), Row(Text(f"{title} ({len(rows)}):", "strong")), Table((), rows)]
    if check:
        blocks += _check_rows(debugger)
    title = "One run" if recording.step is None else f"Step {recording.step}"
    data = {"step": recording.step, "feeds": graph.inputs, "fetches": graph.outputs}
    return Document(title, [*blocks, *departure_rows(debugger)], data)


def _check_rows(debugger: BaseDebugger) -> list[Row | Table]:
    """What a replay of the results confirmed, and what it could not compare."""
    reasons = debugger.replay.check()
    skipped: list[list[Cell]] = [
        ["", tensor_link(tensor), Text(reason, "dim")]
        for tensor, reason in reasons.items()
        if reason
    ]
    compared, blocks = len(reasons) - len(skipped), list[Row | Table]()
    if not compared:
        blocks += [Row(), Row(Text("Nothing was checked: no result can be compared.", "bad"))]
    elif not debugger.replay.departures:
        share = f"{compared:,} of" if skipped else "all"
        blocks += [Row(), Row(f"The replay reproduces {share} {counted(len(reasons), 'result')}.")]
    if skipped:
        blocks += [
            Row(),
            Row(Text(f"Not compared ({len(skipped)}):", "strong")),
            Table((), skipped),
        ]
    return blocks
