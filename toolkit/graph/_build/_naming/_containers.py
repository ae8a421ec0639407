"""When a call's one array may be only a leaf of what it returned.

Differentiating a jitted function or a loop removes its dead code. If only `w` is used of
`eigh(a)`, the jaxpr is that of a function with one result, and only Python's code says otherwise.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import jax

from ...._compat.frames import Role, returns_several
from ...._source import (
    Built,
    CodeFrame,
    Collected,
    Conditional,
    Expression,
    Expressions,
    LoopSpan,
    Name,
    Result,
    Store,
)
from ..._ir import Node, Tensor
from .._op_groups import body_results
from .._origins import Origin
from ._calls import CallRecord, FunctionRun
from ._statements import latest_at, offset_of

_ARRAY_ATTRIBUTES = {*dir(jax.Array), "astype", "mean", "reshape", "sum"} - {*dir(dict), *dir(list)}
_BUILDERS = {"tuple", "list", "dict"}


def is_taken_apart(store: Store, run: FunctionRun) -> bool:
    """Whether the function went on to index or unpack a variable with no operation."""
    code = run.frame.expressions
    unpacked = (offset for offset, op in _uses(store, code) if op.startswith("UNPACK"))
    return any(
        store.offset < offset < min(code.end_of(store), offset_of(run.calls[-1]))
        and not latest_at(run.calls, offset)
        and not run.frame.listing.branches_in(LoopSpan(store.offset, offset, True))
        for offset in (*code.subscripts.get(store.variable, ()), *unpacked)
    )


def may_be_pruned(origin: Origin) -> bool:
    """Whether JAX differentiated an operation as part of a jaxpr, and not as the code ran."""
    stack = origin.stack
    return "jvp" in origin.transforms and not (stack.has_tangent or stack.lacks_tangent)


def may_be_pruned_tree(
    tensor: Tensor, store: Store, call: CallRecord, origins: Mapping[Node, Origin]
) -> bool:
    """Whether the code beneath a call may return a container, and nothing shows that it did not."""
    origin = origins.get(tensor.node)
    is_call = isinstance(store.value, Result) and store.value.callee
    if not (is_call and origin and call.run and may_be_pruned(origin)):
        return False
    has_several = not tensor.node.inner and len(tensor.node.outputs) > 1
    may_be_tree = has_several or _builds(store.value) or _returns_tree(tensor, call.depth, origins)
    return may_be_tree and not _is_used_as_array(store, call.run)


def _returns_tree(tensor: Tensor, depth: int, origins: Mapping[Node, Origin]) -> bool:
    """Follow a tensor down the functions that may have returned it, from the call at `depth`."""
    while origin := origins.get(tensor.node):
        for frame in origin.stack.frames[depth + 1 :]:
            if frame.role is Role.TREE_MAP:
                return True
            if frame.is_operation and returns_several(frame.code):
                return True
            if _speaks_for_itself(frame):
                returned = _returned(frame.expressions)
                if any(map(_builds, returned)):
                    return True
                if frame.expressions.calls.get(frame.offset, frame) not in returned:
                    return False
        if not tensor.node.inner:
            break
        tensor, depth = body_results(tensor)[0], len(origin.stack.frames) - 1
    return False


def _speaks_for_itself(frame: CodeFrame) -> bool:
    """Transformations, control flow and modules' wrappers hand on what another function gave."""
    if frame.is_shown:
        return frame.is_model_code or not frame.is_framework
    return frame.is_operation and "control_flow" not in frame.code.co_filename


@functools.lru_cache(maxsize=4096)
def _returned(code: Expressions) -> list[Expression]:
    """All that a function may return, through its variables and conditional expressions."""
    found = list(code.returns)
    for value in found:
        if isinstance(value, Name):
            stored = (store.value for store in code.stores.get(value.name, ()))
            found += [x for x in stored if x not in found]
        elif isinstance(value, Conditional):
            found += value.first, value.second
    return found


def _builds(value: Expression) -> bool:
    if isinstance(value, Result):
        return value.function in _BUILDERS or value.function.lstrip("_")[:1].isupper()
    return isinstance(value, Built | Collected)


def _is_used_as_array(store: Store, run: FunctionRun) -> bool:
    """Whether JAX computed with the variable itself, or it has an attribute that arrays have."""
    code = run.frame.expressions
    for offset, op in _uses(store, code):
        call, made = latest_at(run.calls, offset), code.calls.get(offset)
        if call and not call.runs and not (made and "map" in made.function):
            return True
        if (
            op in ("LOAD_ATTR", "LOAD_METHOD")
            and run.frame.listing.at(offset).argument in _ARRAY_ATTRIBUTES
        ):
            return True
    return False


@functools.lru_cache(maxsize=4096)
def _uses(store: Store, code: Expressions) -> list[tuple[int, str]]:
    """The instructions that take a variable, until it is next assigned."""
    end = code.end_of(store)
    return [
        (offset, op)
        for (offset, op), operands in code.operands.items()
        if store.offset < offset < end
        and any(isinstance(x, Name) and x.name == store.variable for x in operands)
    ]
