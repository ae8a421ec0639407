"""The table of rules, what a rule gives, and running them all."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._progress import report
from ...errors import UnavailableError
from ...graph import Node, Tensor
from ...replay import Choice
from ._probes import Probe, observe
from ._subject import Subject


@dataclasses.dataclass(frozen=True, eq=False)
class Breach:
    """One place where a rule is broken."""

    tensor: Tensor  # What to look at.
    node: Node | None  # Whose line is at fault.
    title: str
    reason: str  # With the numbers.
    repair: str
    certain: bool = False  # Otherwise a program could mean to do this.
    choice: Choice = dataclasses.field(default_factory=dict)
    related: Sequence[tuple[str, Node]] = ()  # Other lines, each with what happens there.


class Skip(NamedTuple):
    """Why a rule could not look at all, or at some part of the step."""

    reason: str


# A rule is a generator. When it yields a list of probes, it goes on once they have their sightings.
Results = Iterator[Breach | Skip | list[Probe]]
Rule = Callable[[Subject], Results]

RULES: dict[str, Rule] = {}


def rule(name: str) -> Callable[[Rule], Rule]:
    """Add a rule to the table. The first line of its docstring says what it finds."""

    def add(function: Rule) -> Rule:
        RULES[name] = function
        return function

    return add


def without_update(subject: Subject) -> Iterator[Skip]:
    """For the rules about updates. A debugger on a lazy loss has only what that loss needs."""
    flow = subject.flow
    if flow.open_ended and flow.losses and not any(u.gradients for u in subject.updates):
        yield Skip("This graph has a gradient but no update. `%check loss` opens the whole step.")


def apply_rules(subject: Subject, names: Iterable[str]) -> list[tuple[str, Breach | Skip]]:
    """What these rules find. The probes of all of them share one pass over the values."""
    running = {name: RULES[name](subject) for name in names}
    found: list[tuple[str, Breach | Skip]] = []
    with subject.replay.replaying(), np.errstate(all="ignore"):
        while running:
            asked: dict[str, list[Probe]] = {}
            for done, (name, results) in enumerate(running.items()):
                report("Applying rules", done, len(running))
                try:
                    for result in results:
                        if isinstance(result, list):
                            asked[name] = result
                            break
                        found.append((name, result))
                except UnavailableError as error:
                    found.append((name, Skip(str(error))))
            observe(subject.flow, subject.replay, [p for probes in asked.values() for p in probes])
            for name, probes in asked.items():
                if lost := next((probe for probe in probes if probe.missing), None):
                    found.append((name, Skip(f"A value is unavailable: {lost.missing}")))
            running = {name: running[name] for name in asked}
    return found
