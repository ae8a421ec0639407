"""Jitted functions that still use a value which Python has since changed."""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from ...._compat import Eqn, Function, Jaxpr, Value, jit_calls
from ...._source import CallStack, Frame, is_user_file, reachable
from ...._values import to_numpy
from ....graph import Node
from .._flow import Flow, user_stack
from .._subject import Subject
from .._table import Breach, Results, Skip, rule

_MOST_VALUES = 2000  # That are compared, of those which one function refers to.


@rule("stale-jit")
def stale_jit(subject: Subject) -> Results:
    """A jitted function that still uses the value a Python variable had when it was traced."""
    if subject.recording.graph.sources is not None:
        yield Skip("A saved run does not hold the Python functions.")
        return
    flow = subject.flow
    running = {(f.file, f.function) for node in flow.position for f in node.stack}
    latest: dict[tuple[str, str], tuple[Function, jit_calls.LatestCall]] = {}
    for fun, call in sorted(jit_calls.LATEST.items(), key=lambda pair: pair[1].number):
        frames = (_frames(eqn) for eqn, _ in jit_calls.equations(call.jaxpr))
        if (first := next(filter(None, frames), None)) and (
            first[0].file,
            first[0].function,
        ) in running:
            latest[first[0].file, first[0].function] = fun, call
    for (_, name), (fun, call) in latest.items():
        if call.was_traced and subject.called:
            continue
        variables = dict(itertools.islice(_referred_to(fun, call.arguments), _MOST_VALUES))
        if _holds_them_all(call.jaxpr, list(variables.values())):
            continue  # Tracing runs the user's Python, so it is spared where it can be.
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                fresh = call.trace_afresh(fun)
        except Exception as error:  # The user's code can raise anything.
            yield Skip(f"`{name}` could not be traced again: {type(error).__name__}.")
            continue
        yield from itertools.islice(_differences(flow, name, call.jaxpr, fresh, variables), 1)


def _frames(eqn: Eqn) -> list[Frame]:
    return [f for f in CallStack.traced(eqn.source_info.traceback).shown if is_user_file(f.file)]


def _referred_to(fun: Function, arguments: object) -> Iterator[tuple[str, Value]]:
    """The numbers, strings and arrays that a function can reach, each with a name for it."""
    statics = [
        x
        for x in jax.tree.leaves(arguments)
        if not isinstance(x, int | float | jax.ShapeDtypeStruct)
    ]
    found = reachable([("", fun), *(("self", x) for x in statics)])
    kinds = int | float | str | np.generic | np.ndarray | jax.Array
    return ((name, value) for name, value in found if isinstance(value, kinds))


def _holds_them_all(jaxpr: Jaxpr, values: Sequence[Value]) -> bool:
    """Whether each value is among a jaxpr's constants. A flag or a string never is."""
    constants = [x for _, read in jit_calls.equations(jaxpr) for x in read]
    same = set(map(id, constants))
    numbers = {float(np.float32(x)) for x in constants if _is_number(x)}
    return all(
        id(x) in same
        or (
            _is_number(x)
            and not isinstance(x, bool)
            and float(np.float32(x)) in numbers
            and x not in (0, 1)
        )
        for x in values
    )


def _is_number(value: Value) -> bool:
    is_host = not isinstance(value, jax.Array | str) and np.ndim(value) == 0
    return is_host and np.asarray(value).dtype.kind in "biuf"


def _differences(
    flow: Flow, name: str, cached: Jaxpr, fresh: Jaxpr, variables: Mapping[str, Value]
) -> Iterator[Breach]:
    for (eqn, old), (other, new) in zip(*map(jit_calls.equations, (cached, fresh))):
        if eqn.primitive is not other.primitive or len(old) != len(new):
            reason = (
                f"`{name}` runs `{eqn.primitive}` here, but its Python would now run "
                f"`{other.primitive}`."
            )
        elif pair := next(((a, b) for a, b in zip(old, new) if not _equal(a, b)), None):
            holder = next(
                (f"`{n}`" for n, x in variables.items() if _equal(x, pair[1], loosely=True)), "it"
            )
            reason = (
                f"`{name}` uses {_shown(*pair)} here, but in Python {holder} is now "
                f"{_shown(*pair[::-1])}."
            )
        else:
            continue
        if node := _node_at(flow, eqn):
            yield Breach(
                node.outputs[0],
                node,
                f"The jitted {name} uses a value that has since changed",
                f"{reason} JAX keeps what a function read when it was traced, and does not look "
                "again.",
                "Pass the value as an argument. If it steers Python's control flow, make that "
                "argument static.",
                certain=True,
            )


def _equal(a: Value, b: Value, loosely: bool = False) -> bool:
    if a is b:
        return True
    if isinstance(a, str | jax.core.Tracer | jax.Ref) or np.shape(a) != np.shape(b):
        return not loosely and np.shape(a) == np.shape(b)
    a, b = to_numpy(a), to_numpy(b)
    return bool((((a.astype(b.dtype) if loosely else a) == b) | ((a != a) & (b != b))).all())


def _shown(value: Value, other: Value) -> str:
    """A number, or the first element in which an array differs from the other."""
    a, b = to_numpy(value), to_numpy(other)
    if a.shape != b.shape:
        return f"an array of shape {a.shape}"
    element = a.flat[(a != b).argmax()]
    return f"an array that holds {element:.6g}" if a.ndim else f"{element:.6g}"


def _node_at(flow: Flow, eqn: Eqn) -> Node | None:
    """The node of an equation, or else another one at its line."""
    frames = tuple(_frames(eqn))
    nodes = [
        n
        for n in flow.position
        if n.inputs and n.outputs and frames and user_stack(n)[-len(frames) :] == frames
    ]
    return next((n for n in nodes if n.op == eqn.primitive.name), nodes[0] if nodes else None)
