"""Jitted functions that still use a value which Python has since changed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, ModuleType

import jax
import numpy as np

from ...._compat import Eqn, Function, Jaxpr, Value, jit_calls
from ...._source import CallStack, Frame, is_user_file
from ...._values import to_numpy
from ....graph import Node
from .._flow import Flow, user_stack
from .._subject import Subject
from .._table import Breach, Results, Skip, rule

_MOST_OBJECTS = 2000  # That are read in the search for what one function refers to.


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
        variables = dict(itertools.islice(_referred_to(fun, call.arguments), _MOST_OBJECTS))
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
    pending: list[tuple[str, object]] = [("", fun), *(("self", x) for x in statics)]
    seen: dict[int, object] = {}
    attributes: set[str] = set()
    for name, value in pending:  # It grows, so what is nearest comes first.
        if isinstance(value, int | float | str | np.generic | np.ndarray | jax.Array):
            yield name, value
        elif id(value) not in seen and len(seen) < _MOST_OBJECTS:
            seen[id(value)] = value
            pending += _parts(name, value, attributes)


def _parts(name: str, value: object, attributes: set[str]) -> list[tuple[str, object]]:
    """What an object leads to. `attributes` gathers the names that the user's code looks up."""
    if inspect.isfunction(value):
        found: list[tuple[str, object]] = []
        own = is_user_file(value.__code__.co_filename)
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It is not yet assigned.
                found.append((variable if own else name, cell.cell_contents))
        if own:
            names = set(_names_in(value.__code__))
            attributes |= names
            found += [(n, value.__globals__[n]) for n in sorted(names) if n in value.__globals__]
        return found
    if isinstance(value, Mapping):
        return [
            (f"{name}[{key!r}]", x) for key, x in itertools.islice(value.items(), _MOST_OBJECTS)
        ]
    if isinstance(value, list | tuple):
        return [(f"{name}[{i}]", x) for i, x in enumerate(value[:_MOST_OBJECTS])]
    if isinstance(value, functools.partial):
        return [(name, x) for x in (value.func, value.args, value.keywords)]
    if inspect.ismethod(value):
        return [(name, value.__func__), ("self", value.__self__)]
    if isinstance(value, ModuleType) and not is_user_file(
        getattr(value, "__file__", None) or jax.__file__
    ):
        return []
    members = {**vars(type(value)), **getattr(value, "__dict__", {})}
    wanted = attributes | {"__call__", "__wrapped__"}
    return [(f"{name}.{key}", x) for key, x in members.items() if key in wanted]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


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
