"""Lining up the calls of one run of a function with the statements of its bytecode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...._source import Built, Expression, Literal, Lookup, Name, Result, Store, Unpacked
from ._calls import CallRecord, FunctionRun


def offset_of(call: CallRecord) -> int:
    return call.frame.offset if call.frame else -1


def latest_at(calls: Sequence[CallRecord], offset: int) -> CallRecord | None:
    for call in reversed(calls):
        if call.frame and call.frame.offset == offset:
            return call
    return None


def until(calls: Sequence[CallRecord], offset: int) -> Sequence[CallRecord]:
    """The calls that a run had made when it last passed an instruction."""
    end = len(calls)
    while end and offset_of(calls[end - 1]) > offset:
        end -= 1
        if end and offset_of(calls[end - 1]) >= offset_of(calls[end]):  # An earlier iteration.
            break
    return calls[:end]


def has_run(value: Expression, calls: Sequence[CallRecord]) -> bool:
    return isinstance(value, Result) and latest_at(calls, value.offset) is not None


def expression_of(call: CallRecord) -> Result | None:
    return call.frame.expressions.calls.get(call.frame.offset) if call.frame else None


def argument_word(call: CallRecord, position: int) -> str | None:
    """The last word of an argument: `params` for `state.params`."""
    match (expression := expression_of(call)) and expression.arguments.get(str(position)):
        case Name(word) | Lookup(key=Literal(str(word))):
            return word
    return None


def is_unpacked(call: CallRecord) -> bool:
    stores = call.frame.expressions.stores_from.get(call.frame.offset, ()) if call.frame else ()
    return any(isinstance(store.value, Unpacked) for store in stores)


def statement(store: Store, calls: Sequence[CallRecord], position: int) -> Sequence[CallRecord]:
    """The calls of one run of an assignment, if the last of its sources is at `position`."""
    if len(store.sources) == 1 and store.loop is None:
        return calls[position : position + 1]

    def continues(at: int) -> bool:
        before, after = offset_of(calls[at - 1]), offset_of(calls[at])
        first = min(store.sources) if store.loop is None else store.loop
        is_forward = before < after or store.loop is not None
        return is_forward and first <= before < store.offset and first <= after <= store.offset

    for later in range(position + 1, len(calls)):
        if not continues(later):
            break
        if offset_of(calls[later]) in store.sources:
            return ()
    start = position
    while start and continues(start):
        start -= 1
    return calls[start : position + 1]


def binding_of(
    name: str, run: FunctionRun, calls: Sequence[CallRecord]
) -> tuple[Store, Sequence[CallRecord]] | None:
    """The latest assignment to a variable that involved one of these calls."""
    stores_from = run.frame.expressions.stores_from
    if name in run.frame.expressions.stores:
        for position in reversed(range(len(calls))):
            for store in stores_from.get(offset_of(calls[position]), ()):
                if store.variable == name:
                    return store, statement(store, calls, position)
    return None


def iterations(calls: Sequence[CallRecord]) -> Iterator[Sequence[CallRecord]]:
    ends = [i for i in range(1, len(calls)) if offset_of(calls[i]) <= offset_of(calls[i - 1])]
    return (calls[start:end] for start, end in zip([0, *ends], [*ends, len(calls)]))


def parts_of(value: Expression, calls: Sequence[CallRecord]) -> dict[str, Expression]:
    """What a container is made of, if it is written out or is `Output(logits=x, cache=y)`."""
    if isinstance(value, Result) and not latest_at(calls, value.offset):
        builds = value.function.lstrip("_")[:1].isupper() or value.function in ("dict", "replace")
        return value.arguments if builds else {}
    return value.parts if isinstance(value, Built) else {}
