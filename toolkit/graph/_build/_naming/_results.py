"""What each call returned, and what each variable was given.

A jaxpr does not say. But we know what each call made for later code to read, and a function's
bytecode says how its results and variables are put together from those of its calls. Where the
bytecode leaves a choice, as two `return` statements do, we take what later code went on to read.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ...._compat import jaxprs
from ...._compat.frames import Role
from ...._source import (
    Built,
    Change,
    CodeFrame,
    Collected,
    Conditional,
    Expression,
    Expressions,
    Literal,
    Lookup,
    LoopSpan,
    Name,
    Result,
    Store,
    Unpacked,
)
from ..._ir import IDENTITY, Loop, Tensor
from ..._lookup import Leaves
from ._calls import CallRecord, CallTree, FunctionRun, ScopeRun
from ._tree_paths import TreePaths

_IN_ORDER = {IDENTITY, "split", "unstack", "sort", "top_k", "approx_top_k", "qr", "eigh", "lu"}
_IN_ORDER |= {"optimization_barrier", "pure_callback", "io_callback", "pallas_call", "device_put"}
_GIVES_ALL = {"split", "unstack", "top_k", "cond"}  # No function of JAX's keeps one of these back.
_CONVERTS = {"array", "asarray", "astype", "reshape"}  # They may have nothing to do.
_MOVES_BATCH = {"transpose", "broadcast_in_dim"}  # What `vmap` does to a result.


class Results:
    """The values of the calls in one body. None means that a value is not known."""

    def __init__(self, tree: CallTree, paths: TreePaths) -> None:
        self._tree, self._events, self._paths = tree, tree.events, paths
        self._values: dict[CallRecord | FunctionRun, Leaves | None] = {}
        self._exact: dict[tuple[CallRecord, Store], Leaves] = {}
        self._evaluating: set[Store] = set()
        self._contained: set[Tensor] = set()  # Returned in a container whose keys are not known.
        self._presumed: set[Tensor] = set()  # Taken for a whole result, for want of any other.

    def of_scope(self, scope: ScopeRun) -> Leaves | None:
        run, entry = scope.run, scope.entry
        if self._events[scope.start].origin.hoisted:
            return None
        if scope.call:
            return self.of_call(scope.call)
        if not (entry.is_module or entry.call):
            made = (t for e in self._events[scope.start : scope.end] for t in e.outputs)
            read = self._tree.last_read.get
            return _only([t for t in made if t.phase == "forward" and read(t, -1) >= scope.end])
        while run and not (entry.is_module or run.frame.is_users):  # A library's `jit`.
            run = next((inner for call in run.calls for inner in call.runs), None)
        return self.of_run(run) if run else None

    def of_run(self, run: FunctionRun) -> Leaves | None:
        if run not in self._values:
            code = run.frame.expressions
            found = self._best(run, [self._evaluate(x, run, run.calls) for x in code.returns])
            if not self._outlives(found, run) and not all(_is_given(x, code) for x in code.returns):
                if all(_is_built(x, code) for x in code.returns):
                    self._contained.update(run.results)
                found = self._sole(run.results, run.calls[0].start, run.calls[-1].end)
            self._values[run] = found if _tensors(found) else None
        return self._values[run]

    def of_call(self, call: CallRecord) -> Leaves | None:
        if call not in self._values:
            self._values[call] = self._of_call(call)
        return self._values[call]

    def assignments(self, run: FunctionRun, position: int) -> Iterator[tuple[Store, Leaves]]:
        """The assignments that follow one of a run's calls."""
        call = run.calls[position]
        for store in run.frame.expressions.stores_from.get(_offset(call), ()):
            if (calls := _statement(store, run.calls, position)) and (
                leaves := self._stored(store, run, calls)
            ):
                yield store, leaves

    def _sole(self, results: Sequence[Tensor], start: int, end: int) -> Leaves | None:
        """All that some events gave, if that is one array. What is unread may be another leaf."""
        if not self._contained.isdisjoint(results):
            return None
        self._presumed.update(results[:1])
        return _only([*results, *self._tree.unread(start, end)])

    def pass_down(self, call: CallRecord) -> None:
        """Give what JAX recorded of a call's results to the variables that they came from."""
        if not call.returned or len(call.runs) != 1 or (moves := self._moves(call)) is None:
            return
        back, run = {after: before for before, after in moves.items()}, call.runs[0]
        leaves = {path: t and back.get(t, t) for path, t in call.returned.items()}
        returns = [x for x in run.frame.expressions.returns if not isinstance(x, Literal)]
        fitting = [x for x in returns if _parts_of(x, run.calls).keys() >= _keys(leaves)]
        chosen = fitting or returns
        parts = list(_sources(chosen[0], run, leaves)) if len(chosen) == 1 else []
        # A transformation such as `checkify` returns more than the function did.
        if all(self._made_at.get(t, -1) < end.end for end, _, x in parts for t in _tensors(x)):
            self._values[run] = leaves
            for source, store, part in parts:
                if store:
                    self._exact[source, store] = part
                else:
                    source.returned = source.returned or part

    @functools.cached_property
    def _made_at(self) -> dict[Tensor, int]:
        events = reversed(list(enumerate(self._events)))
        return {tensor: index for index, event in events for tensor in event.outputs}

    def _stored(self, store: Store, run: FunctionRun, calls: Sequence[CallRecord]) -> Leaves | None:
        if exact := self._exact.get((calls[-1], store)):
            return exact
        if isinstance(store.value, Result):
            found = self.of_call(calls[-1])
            if self._presumed.issuperset(_tensors(found)) and _is_container(store, run):
                return None
            return self._changed(store, run, found)
        self._evaluating.add(store)
        found = self._changed(store, run, self._evaluate(store.value, run, calls))
        self._evaluating.discard(store)
        return found

    def _changed(self, store: Store, run: FunctionRun, leaves: Leaves | None) -> Leaves | None:
        """A variable's container, with what the function went on to put in it."""
        code = run.frame.expressions
        if store.variable not in code.changes or () in (leaves or ()):
            return leaves
        end, found = code.end_of(store), dict(leaves or {})
        if not (leaves or isinstance(store.value, Built | Collected)):
            return None
        changes = [c for c in code.changes[store.variable] if store.offset < c.offset < end]
        for change in changes:
            values = self._given_by(change, store, run)
            if values is None or (len(values) > 1 and (change.key or changes[1:])):
                return None
            for value in values:
                key = change.key or str(len(_keys(found)))
                found = {path: t for path, t in found.items() if path[0] != key}
                found |= {(key, *path): t for path, t in (value or {(): None}).items()}
        return found if any(found.values()) else None

    def _given_by(
        self, change: Change, store: Store, run: FunctionRun
    ) -> list[Leaves | None] | None:
        """What a change put in its container each time, if we can tell how often it ran."""
        listing, calls = run.frame.listing, run.calls
        loops = listing.loops_around(change.offset)
        if change.value is None or loops[1:] or listing.loops_around(store.offset):
            return None
        is_optional = listing.branches_in(LoopSpan(store.offset, change.offset, True))
        if is_optional and (loops or not _has_run(change.value, calls)):
            return None
        ends: Iterable[int] = [len(calls)]
        if loops:
            first = sum(_offset(call) < loops[0].first for call in calls)
            inside = [call for call in calls[first:] if _offset(call) <= loops[0].last]
            if not inside:
                return None
            ends = (first + end for end in itertools.accumulate(map(len, _iterations(inside))))
        return [self._evaluate(change.value, run, _until(calls[:e], change.offset)) for e in ends]

    def _evaluate(
        self, value: Expression, run: FunctionRun, calls: Sequence[CallRecord]
    ) -> Leaves | None:
        """An expression's value after these calls of a run."""
        if isinstance(value, Result | Lookup) and (call := _latest(calls, value.offset)):
            return self.of_call(call)
        if parts := _parts_of(value, calls):
            return _joined({key: self._evaluate(x, run, calls) for key, x in parts.items()})
        match value:
            case Name(name):
                return self._variable(name, run, calls)
            case Lookup(_, Name("self"), Literal(key)):
                return self._variable(f".{key}", run, calls)
            case Lookup(_, of, Literal(key)):
                return _under(self._evaluate(of, run, calls), str(key))
            case Unpacked(offset, of, index, count):
                rows = _latest(calls, offset)  # An array is being unpacked.
                whole = _in_order(self._made(rows)) if rows else self._evaluate(of, run, calls)
                return _unpacked(whole, index, count)
            case Conditional(first, second):
                return self._best(run, [self._evaluate(x, run, calls) for x in (first, second)])
            case Collected(start, element) if element:
                inside = list(itertools.takewhile(lambda c: _offset(c) > start, reversed(calls)))
                rows_of = (self._evaluate(element, run, c) for c in _iterations(inside[::-1]))
                return _collected(rows_of)
            case Result(
                _, callee, arguments
            ):  # It computed nothing, so it may return its argument.
                given = [*arguments.values(), *([callee.of] if isinstance(callee, Lookup) else [])]
                values = [self._evaluate(x, run, calls) for x in given]
                kept = [x for x in values if not _tensors(x).isdisjoint(run.results)]
                if not kept and value.function in _CONVERTS:
                    kept = [x for x in values if x and () in x]
                return kept[0] if len(kept) == 1 else None
        return None

    def _variable(self, name: str, run: FunctionRun, calls: Sequence[CallRecord]) -> Leaves | None:
        """What a variable's latest call gave it, unless it took another's value after that."""
        binding, stores = _binding(name, run, calls), run.frame.expressions.stores.get(name, ())
        found = []
        if binding and binding[0] not in self._evaluating:
            found.append(latest := self._stored(binding[0], run, binding[1]))
            if run.results and _tensors(latest).issuperset(run.results):
                return latest
        for store in stores:
            is_later = not binding or store.offset > binding[0].offset
            if is_later and store not in self._evaluating:
                self._evaluating.add(store)
                value = self._evaluate(store.value, run, _until(calls, store.offset))
                found.append(self._changed(store, run, value))
                self._evaluating.discard(store)
        if len(found) > 1 and not all(found):  # It was given something else, which is not known.
            found = [leaves for leaves in found if self._outlives(leaves, run)]
        return self._best(run, found)

    def _outlives(self, leaves: Leaves | None, run: FunctionRun) -> bool:
        """Whether it may be the run's result, which what only the run itself reads is not."""
        read, end = self._tree.last_read.get, run.calls[-1].end
        return any(read(t, end) >= end for t in _tensors(leaves))

    def _best(self, run: FunctionRun, candidates: Sequence[Leaves | None]) -> Leaves | None:
        """The value that accounts best for what the run made for later use."""
        if len(possible := [leaves for leaves in candidates if leaves]) < 2:
            return possible[0] if possible else None
        results = set(run.results)

        def merit(leaves: Leaves) -> tuple[int, int]:
            covered = len(results & _tensors(leaves))
            unknown = sum(tensor is None for tensor in leaves.values())
            return covered, unknown if covered < len(results) else -len(leaves)

        return max((x for x in possible if self._outlives(x, run)), key=merit, default=None)

    def _of_call(self, call: CallRecord) -> Leaves | None:
        if call.end - call.start == 1 and not (call.runs or call.returned):
            _, node, outputs, _ = self._events[call.start]
            if len(outputs) == 1 and not (isinstance(node.inner, Loop) or self._maps_tree(call)):
                self._presumed.update(outputs if node.inner else ())  # JAX may have pruned it.
                return {(): outputs[0]}
        if self._maps_tree(call) and not (call.returned and len(call.runs) != 1):
            return self._mapped(call)
        moves = self._moves(call) if len(call.runs) == 1 else None
        if leaves := call.returned or (moves is not None and self._through(call)):
            return {path: t and (moves or {}).get(t, t) for path, t in leaves.items()}
        if found := self._of_differentiation(call):
            return found
        if moves is not None and call.runs[0].frame.is_model_code and call.results:
            return None
        last = next((e for e in reversed(self._events[call.start : call.end]) if e.outputs), None)
        # What JAX lifted out of a loop's body looks like a run of that body, before the loop.
        is_loop = last and isinstance(last.node.inner, Loop) and call.runs
        is_own = not call.runs or (is_loop and call.runs[-1].calls[-1].end < call.end)
        if last and is_own and (found := self._of_operation(call, last.outputs)):
            return found
        if call.runs or not last:
            return self._sole(call.results, call.start, call.end)
        # JAX's own functions leave dead code behind, but none that is like their result.
        given = call.results or last.outputs
        unread = self._tree.unread(call.start, call.end)
        alike = (t for t in unread for one in given[:1] if t is not one and t.type == one.type)
        self._presumed.update(given[:1])
        return None if any(alike) else _only(given)

    def _through(self, call: CallRecord) -> Leaves | None:
        """What the one function beneath a call returned, unless that is a wrapper around `grad`."""
        return None if self._differentiation(call) else self.of_run(call.runs[0])

    def _beneath(self, call: CallRecord) -> Sequence[CodeFrame]:
        """JAX's frames between a call and the function or the operation that it leads to."""
        frames = self._events[call.start].origin.stack.frames
        first = call.runs[0] if call.runs and call.runs[0].calls[0].start == call.start else None
        return frames[call.depth + 1 : first.depth if first else None]

    def _maps_tree(self, call: CallRecord) -> bool:
        return any(frame.role is Role.TREE_MAP for frame in self._beneath(call)[:2])

    def _moves(self, call: CallRecord) -> dict[Tensor, Tensor] | None:
        """Where `vmap` put the results of a call's one run. None if JAX did more than that."""
        run, moves = call.runs[0], dict[Tensor, Tensor]()
        stack = self._events[run.calls[0].start].origin.stack
        if any(call.depth < depth < run.depth for depth in stack.differentiations):
            return None
        for _, node, _, _ in self._events[run.calls[-1].end : call.end]:
            if node.op not in _MOVES_BATCH:
                return None
            moves[node.inputs[0]] = node.outputs[0]
        return moves

    def _made(self, call: CallRecord) -> list[Tensor]:
        """What a call made and did not itself use up."""
        read, events = self._tree.last_read.get, self._events[call.start : call.end]
        return [t for event in events for t in event.outputs if read(t, call.end) >= call.end]

    def _mapped(self, call: CallRecord) -> Leaves | None:
        rows = [self.of_run(run) for run in call.runs] or [{(): t} for t in self._made(call)]
        if len(leaves := [row.get(()) for row in rows if row]) < len(rows) or not all(leaves):
            return None
        tensors = [tensor for tensor in leaves if tensor]
        outer = call  # A library's function, such as `apply_updates`, takes the tree first.
        while outer.frame and outer.run and not outer.frame.is_users:
            outer = outer.run.caller
        found = self._paths.like_sources(tensors, _argument(outer, int(outer is call)))
        return found or _only(tensors) or _in_order(tensors)

    def _of_operation(self, call: CallRecord, outputs: Sequence[Tensor]) -> Leaves | None:
        """The results of a JAX function that ends in an operation with several."""
        node, beneath = outputs[0].node, self._beneath(call)
        is_changed = "jvp" in self._events[call.start].origin.transforms  # It may have residuals.
        if isinstance(loop := node.inner, Loop):
            body = node.params.get("body_jaxpr" if loop.test else "jaxpr")
            paths = jaxprs.result_paths(body) if body and not is_changed else ()
            keyed: Leaves = dict(zip(paths, outputs)) if len(paths) == len(outputs) else {}
            if any(frame.role is Role.FORI_LOOP for frame in beneath):  # After its counter.
                state = _under(keyed, "2") if loop.test else _under(_under(keyed, "0"), "1")
                rest = outputs[1 + (loop.test is not None) :]
                return state if _tensors(state) == set(rest) else _tree_of(rest)
            if loop.test:
                return keyed or _tree_of(outputs)
            if not any(frame.role is Role.SCAN for frame in beneath[:2]):
                return None
            halves = enumerate((outputs[: loop.carries], outputs[loop.carries :]))
            found = _joined({str(i): _tree_of(half) for i, half in halves})
            fits = all(_tensors(_under(keyed, i)) == _tensors(_under(found, i)) for i in "01")
            return keyed if fits and keyed else found
        if len(outputs) < 2 or not (node.inner or node.op in _IN_ORDER):
            return None  # `lax.linalg.svd` gives `u, s, vt`, and its primitive `s, u, vt`.
        if not is_changed and "jaxpr" in node.params:
            paths = jaxprs.result_paths(node.params["jaxpr"])
            if len(paths) == len(outputs) and not any(f.is_operation for f in beneath):
                return dict(zip(paths, outputs))
        if not set(call.results) <= set(outputs):
            return None
        if len(call.results) > 1 or _is_unpacked(call) or not (call.results or is_changed):
            return _in_order(outputs)
        if node.op in _GIVES_ALL and self._tree.unread(call.start, call.end):
            return _in_order(outputs)
        self._presumed.add(tensor := (call.results or outputs)[0])
        return {(): tensor}

    def _differentiation(self, call: CallRecord) -> tuple[int, FunctionRun | None] | None:
        """The depth at which a call begins to differentiate, and the user's function under that."""
        stack, inner = self._events[call.start].origin.stack, call
        while inner.runs and not inner.runs[0].frame.is_users and stack.differentiations:
            inner = next((c for c in inner.runs[0].calls if c.runs), inner.runs[0].calls[0])
        run = inner.runs[0] if inner.runs else None
        stack = self._events[inner.start].origin.stack
        end = run.depth if run else len(stack.frames)
        entry = next((depth for depth in stack.differentiations if call.depth < depth < end), None)
        if entry is None:
            return None
        callers = (frame for frame in stack.frames[call.depth + 1 : entry] if frame.is_shown)
        is_known = all(frame.role & (Role.WRAPPER | Role.DERIVATIVE_ONLY) for frame in callers)
        return (
            (entry, run)
            if is_known and (call.frame is None or not call.frame.role & Role.WRAPPER)
            else None
        )

    def _of_differentiation(self, call: CallRecord) -> Leaves | None:
        """The results of `grad`, `vjp` or `jvp`. The order of derivatives is not recorded."""
        if not (found := self._differentiation(call)):
            return None
        (entry, run), events = found, self._events[call.start : call.end]
        stack = self._events[run.calls[0].start if run else call.start].origin.stack
        callers, frame = stack.frames[call.depth + 1 : entry], stack.frames[entry]
        if run:
            value = self.of_run(run)
        else:  # `grad` itself goes on to make the first cotangent, from another of its lines.
            inside = (e for e in events if e.origin.stack.frames[entry : entry + 1] == (frame,))
            made = [t for event in inside if not event.backward for t in event.outputs]
            value = {(): made[-1]} if made and not made[-1].shape else None
        derivatives = [tensor for tensor in call.results if tensor.phase == "backward"]
        is_jvp = stack.forward_mode or frame.code.co_name == "jvp"
        gradient = _only(derivatives) if frame.role is Role.GRAD or is_jvp else None
        if frame.role is Role.GRAD:
            nodes = {event.node for event in events if event.backward}
            unread = [t for t in self._tree.unread(call.start, call.end) if t.node in nodes]
            by_path = self._paths.gradient(
                lambda t: t.node in nodes, derivatives, unread, _argument(call, 0)
            )
            gradient = by_path or (None if unread else gradient)
        if any(c.role & (Role.DERIVATIVE_ONLY | Role.GRAD_WITH_AUX) for c in callers):
            has_aux = bool(value) and () not in (value or ())
            if frame.role is not Role.GRAD:
                return None if has_aux else _only(derivatives)
            return _joined({"0": gradient, "1": _under(value, "1")}) if has_aux else gradient
        if frame.role is not Role.GRAD and "has_aux" in getattr(_expression(call), "arguments", ()):
            return _joined({"0": _under(value, "0"), "1": gradient, "2": _under(value, "1")})
        return _joined({"0": value, "1": gradient})


def _sources(
    value: Expression, run: FunctionRun, leaves: Leaves
) -> Iterator[tuple[CallRecord, Store | None, Leaves]]:
    """The calls that gave the parts of a returned value, and the assignments that took them."""
    if parts := _parts_of(value, run.calls):
        for key, part in parts.items():
            if inside := _under(leaves, key):
                yield from _sources(part, run, inside)
    elif isinstance(value, Result) and (call := _latest(run.calls, value.offset)):
        if not _tensors(leaves).isdisjoint(call.results):
            yield call, None, leaves
    elif isinstance(value, Name) and (binding := _binding(value.name, run, run.calls)):
        store, calls = binding
        if not _tensors(leaves).isdisjoint(t for call in calls for t in call.results):
            yield calls[-1], store, leaves
            if isinstance(store.value, Result):
                yield calls[-1], None, leaves


def _offset(call: CallRecord) -> int:
    return call.frame.offset if call.frame else -1


def _latest(calls: Sequence[CallRecord], offset: int) -> CallRecord | None:
    for call in reversed(calls):
        if call.frame and call.frame.offset == offset:
            return call
    return None


def _until(calls: Sequence[CallRecord], offset: int) -> Sequence[CallRecord]:
    """The calls that a run had made when it last passed an instruction."""
    end = len(calls)
    while end and _offset(calls[end - 1]) > offset:
        end -= 1
        if end and _offset(calls[end - 1]) >= _offset(calls[end]):  # An earlier iteration.
            break
    return calls[:end]


def _is_container(store: Store, run: FunctionRun) -> bool:
    """Whether the function went on to index a variable with no operation, as no array can be."""
    code = run.frame.expressions
    return any(
        store.offset < offset < min(code.end_of(store), _offset(run.calls[-1]))
        and not _latest(run.calls, offset)
        and not run.frame.listing.branches_in(LoopSpan(store.offset, offset, True))
        for offset in code.subscripts.get(store.variable, ())
    )


def _has_run(value: Expression, calls: Sequence[CallRecord]) -> bool:
    return isinstance(value, Result) and _latest(calls, value.offset) is not None


def _expression(call: CallRecord) -> Result | None:
    return call.frame.expressions.calls.get(call.frame.offset) if call.frame else None


def _argument(call: CallRecord, position: int) -> str | None:
    """The last word of an argument: `params` for `state.params`."""
    match (expression := _expression(call)) and expression.arguments.get(str(position)):
        case Name(word) | Lookup(key=Literal(str(word))):
            return word
    return None


def _is_unpacked(call: CallRecord) -> bool:
    stores = call.frame.expressions.stores_from.get(call.frame.offset, ()) if call.frame else ()
    return any(isinstance(store.value, Unpacked) for store in stores)


def _is_built(value: Expression, code: Expressions) -> bool:
    """Whether it is a container that is written out, or a variable that holds only those."""
    stores = code.stores.get(value.name, ()) if isinstance(value, Name) else ()
    return all(isinstance(x, Built | Collected) for x in [s.value for s in stores] or [value])


def _is_given(value: Expression, code: Expressions) -> bool:
    """Whether it is an argument of the function, or a constant such as None."""
    return isinstance(value, Literal) or (isinstance(value, Name) and value.name not in code.stores)


def _statement(store: Store, calls: Sequence[CallRecord], position: int) -> Sequence[CallRecord]:
    """The calls of one run of an assignment, if the last of its sources is at `position`."""
    if len(store.sources) == 1 and store.loop is None:
        return calls[position : position + 1]

    def continues(at: int) -> bool:
        before, after = _offset(calls[at - 1]), _offset(calls[at])
        first = min(store.sources) if store.loop is None else store.loop
        in_order = before < after or store.loop is not None
        return in_order and first <= before < store.offset and first <= after <= store.offset

    for later in range(position + 1, len(calls)):
        if not continues(later):
            break
        if _offset(calls[later]) in store.sources:
            return ()
    start = position
    while start and continues(start):
        start -= 1
    return calls[start : position + 1]


def _binding(
    name: str, run: FunctionRun, calls: Sequence[CallRecord]
) -> tuple[Store, Sequence[CallRecord]] | None:
    """The latest assignment to a variable that involved one of these calls."""
    stores_from = run.frame.expressions.stores_from
    if name in run.frame.expressions.stores:
        for position in reversed(range(len(calls))):
            for store in stores_from.get(_offset(calls[position]), ()):
                if store.variable == name:
                    return store, _statement(store, calls, position)
    return None


def _iterations(calls: Sequence[CallRecord]) -> Iterator[Sequence[CallRecord]]:
    ends = [i for i in range(1, len(calls)) if _offset(calls[i]) <= _offset(calls[i - 1])]
    return (calls[start:end] for start, end in zip([0, *ends], [*ends, len(calls)]))


def _parts_of(value: Expression, calls: Sequence[CallRecord]) -> dict[str, Expression]:
    """What a container is made of, if it is written out or is `Output(logits=x, cache=y)`."""
    if isinstance(value, Result) and not _latest(calls, value.offset):
        builds = value.function.lstrip("_")[:1].isupper() or value.function in ("dict", "replace")
        return value.arguments if builds else {}
    return value.parts if isinstance(value, Built) else {}


def _tensors(leaves: Leaves | None) -> set[Tensor]:
    return {tensor for tensor in leaves.values() if tensor} if leaves else set()


def _keys(leaves: Leaves) -> set[str | int | None]:
    return {path[0] if path else None for path in leaves}


def _only(tensors: Sequence[Tensor]) -> Leaves | None:
    return {(): tensors[0]} if len(tensors) == 1 else None


def _in_order(tensors: Iterable[Tensor]) -> Leaves:
    return {(i,): tensor for i, tensor in enumerate(tensors)}


def _tree_of(tensors: Sequence[Tensor]) -> Leaves:
    return _only(tensors) or _in_order(tensors)


def _joined(parts: dict[str, Leaves | None]) -> Leaves | None:
    found = {(k, *p): t for k, part in parts.items() for p, t in (part or {(): None}).items()}
    return found if any(found.values()) else None


def _collected(rows: Iterable[Leaves | None]) -> Leaves | None:
    """A comprehension's elements. Nested ones run together, as Python 3.12 inlines them."""
    elements: list[Leaves] = []
    for row in filter(None, rows):
        keys = dict.fromkeys(path[0] for path in row if path and isinstance(path[0], int))
        elements += [_under(row, key) or {} for key in keys] or [row]
    return {(i, *path): t for i, row in enumerate(elements) for path, t in row.items()} or None


def _under(leaves: Leaves | None, key: str | int) -> Leaves | None:
    found = {path[1:]: t for path, t in (leaves or {}).items() if path[:1] == (key,)}
    return found if any(found.values()) else None


def _unpacked(leaves: Leaves | None, index: int, count: int | None) -> Leaves | None:
    """One element of a tuple. Fields and bare leaves go by position, if there are as many."""
    if not (keys := list(dict.fromkeys(path[0] for path in leaves or () if path))):
        return leaves if count == 1 else None
    if all(isinstance(key, str) and key.isdigit() for key in keys):
        fits = count is None or all(int(key) < count for key in keys)
        return _under(leaves, str(index)) if fits else None
    return _under(leaves, keys[index]) if len(keys) == count else None
