"""`debug` and `load`: from a function, lazy arrays or a file to a debugger on that run."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import jax

from .. import runtime
from .._compat import PyTree, jaxprs
from .._progress import shown
from .._values import snapshot
from ..errors import ArgumentTypeError, NoHistoryError, UsageError
from ..graph import Graph, Missing, flatten_arguments, without_callback_results
from ..replay import Recording
from . import _post_mortem
from ._debugger import Debugger
from ._generator import Stepper
from ._runs import History
from ._saved import Path, read_run


def debug(target: Any, /, *args: Any, **kwargs: Any) -> Debugger:
    """A `Debugger` on one call, on the history of lazy arrays, or on a loop.

    - `debug(fn, *args, **kwargs)` runs `fn`, a function or a `Graph`, once, with its effects.
    - `debug(lazy_arrays, step=None)` opens their history, or any step of their run.
    - `debug(generator)` opens a loop that yields once a step. The `run` command advances it.
    - `debug(error)` opens the arrays of the frames that an exception passed through.
    """
    if isinstance(target, BaseException) and not args and not kwargs:
        with shown():
            return _debug_error(target)
    if inspect.isgeneratorfunction(target):
        return Debugger(Stepper(target(*args, **kwargs)))
    if isinstance(target, Graph):
        with shown():
            return Debugger(_run_graph(target, args, kwargs))
    if callable(target) and (args or set(kwargs) - {"step"} or not holds_lazy_arrays(target)):
        recording = runtime.record(target, *args, **kwargs)[1]
        if recording.error is not None:
            raise_with_debugger(recording.error, Debugger(recording))
        return Debugger(recording)
    if args or set(kwargs) - (set() if isinstance(target, Iterator) else {"step"}):
        raise ArgumentTypeError(
            f"`debug` got arguments for a {type(target).__name__}, which is not a function. Write "
            "debug(fn, *args), debug(lazy_arrays, step=None) or debug(generator)."
        )
    if isinstance(target, Iterator):
        return Debugger(Stepper(target))
    if isinstance(target, History):
        return target[step if (step := kwargs.get("step")) is not None else -1]
    with shown():
        return Debugger(runtime.recall(target, **kwargs))


def raise_with_debugger(error: Exception, debugger: Debugger) -> NoReturn:
    """Raise a recorded call's error, with the debugger on that call."""
    error.__dict__["debugger"] = debugger
    if debugger.recording.error is error and (note := _post_mortem.operands_note(error, debugger)):
        error.add_note(note)
    error.add_note("This error's `.debugger` is open on what ran before it was raised.")
    raise error


def _debug_error(error: BaseException) -> Debugger:
    if isinstance(debugger := getattr(error, "debugger", None), Debugger):
        return debugger
    if call := _post_mortem.failed_call(error):
        return Debugger(call.recording)
    if not (arrays := _post_mortem.arrays_of(error)):
        raise UsageError(
            f"No frame that this {type(error).__name__} passed through holds an array."
        )
    with contextlib.suppress(NoHistoryError):
        return Debugger(runtime.recall(arrays))
    return Debugger(runtime.record(lambda **arrays: arrays, **arrays)[1])


def holds_lazy_arrays(tree: PyTree) -> bool:
    """A model can be both a function and a tree of arrays."""
    return any(map(runtime.has_history, jax.tree.leaves(tree)))


def _run_graph(graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
    """A graph keeps its own names. Given no arguments, it is opened and not run."""
    if not args and not kwargs and (graph.inputs or graph.arguments is not None):
        unknown = Missing("this graph holds no values. Give it inputs, with debug(graph, *args).")
        graph = dataclasses.replace(
            graph, arguments=graph.arguments or (unknown,) * len(graph.inputs)
        )
        return Recording(graph, (unknown,) * len(graph.outputs))
    if any(jax.export.is_symbolic_dim(size) for tensor in graph.inputs for size in tensor.shape):
        raise UsageError(
            "This graph has symbolic sizes, and a debugger's tensors have fixed ones. "
            "Give `debug` the function itself, with these arguments."
        )
    with jaxprs.eagerly():
        leaves = flatten_arguments(graph, *runtime.materialize((args, kwargs)))
        arguments = tuple(map(snapshot, leaves))
        results = tuple(graph.compiled(*leaves))
    graph = dataclasses.replace(without_callback_results(graph), arguments=arguments)
    return Recording(graph, results)


@shown()
def load(path: Path, *other_parts: Path) -> Graph | Debugger:
    """Open what `graph.save` or `debugger.save` wrote. No code from the file is run.

    For a run that spanned processes, give the file that each of them saved.
    """
    found = read_run([path, *other_parts])
    return found if isinstance(found, Graph) else Debugger(found[0], sources=found[1])
