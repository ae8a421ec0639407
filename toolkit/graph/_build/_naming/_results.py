"""What each call returned, and what each variable was given.

A jaxpr does not say. But we know what each call made for later code to read, and a function's
bytecode says how its results and variables are put together from those of its calls. Where the
bytecode leaves a choice, as two `return` statements do, we take what later code went on to read.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from ...._source import (
    Built,
    Change,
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
from ..._ir import Loop, Node, Tensor
from ..._lookup import Leaves
from .._origins import Origin
from ._calls import CallRecord, CallTree, FunctionRun, ScopeRun
from ._containers import is_taken_apart, may_be_pruned, may_be_pruned_tree
from ._jax_results import JaxResults
from ._leaves import collected, in_order, joined, keys_of, only, tensors_of, under, unpacked
from ._statements import (
    binding_of,
    has_run,
    iterations,
    latest_at,
    offset_of,
    parts_of,
    statement,
    until,
)
from ._tree_paths import TreePaths

_CONVERTS = {"array", "asarray", "astype", "reshape"}  # They may have nothing to do.


class Results:
    """The values of the calls in one body. None means that a value is not known."""

    def __init__(self, tree: CallTree, paths: TreePaths, origins: Mapping[Node, Origin]) -> None:
        self._tree, self._events, self._paths = tree, tree.events, paths
        self._values: dict[CallRecord | FunctionRun, Leaves | None] = {}
        self._exact: dict[tuple[CallRecord, Store], Leaves] = {}
        self._evaluating: set[Store] = set()
        self._variables: dict[Hashable, Leaves | None] = {}  # For the store that is evaluated.
        self._contained: set[Tensor] = set()  # Returned in a container whose keys are not known.
        this = weakref.proxy(self)  # A cycle would keep the graph's arrays alive.
        self._jax = JaxResults(tree, paths, lambda run: this.of_run(run))
        self._presumed, self._origins = self._jax.presumed, origins

    def of_scope(self, scope: ScopeRun) -> Leaves | None:
        run, entry = scope.run, scope.entry
        if self._events[scope.start].origin.hoisted:
            return None
        if scope.call:
            return self.of_call(scope.call)
        if not (entry.is_module or entry.call):
            made = (t for e in self._events[scope.start : scope.end] for t in e.outputs)
            read = self._tree.last_read.get
            return only([t for t in made if t.phase == "forward" and read(t, -1) >= scope.end])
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
            self._values[run] = found if tensors_of(found) else None
        return self._values[run]

    def of_call(self, call: CallRecord) -> Leaves | None:
        if call not in self._values:
            self._values[call] = self._of_call(call)
        return self._values[call]

    def assignments(self, run: FunctionRun, position: int) -> Iterator[tuple[Store, Leaves]]:
        """The assignments that follow one of a run's calls."""
        call = run.calls[position]
        for store in run.frame.expressions.stores_from.get(offset_of(call), ()):
            if (calls := statement(store, run.calls, position)) and (
                leaves := self._stored(store, run, calls)
            ):
                yield store, leaves

    def filled_lists(self, run: FunctionRun) -> Iterator[tuple[str, Leaves]]:
        """The variables that start as `[]` and stay in the function, with all that was appended."""
        code = run.frame.expressions
        events = self._events[run.calls[0].start : run.calls[-1].end] if code.changes else ()
        if any(may_be_pruned(event.origin) for event in events):  # An element may be gone.
            return
        for variable, changes in code.changes.items():
            stores = code.stores.get(variable, [])
            is_empty = len(stores) == 1 and isinstance(stores[0].value, Collected)
            if is_empty and not stores[0].sources and all(_is_counted(x, run) for x in changes):
                leaves = self._changed(stores[0], run, None)
                if leaves and leaves != self.of_run(run):
                    yield variable, leaves

    def _sole(self, results: Sequence[Tensor], start: int, end: int) -> Leaves | None:
        """All that some events gave, if that is one array. What is unread may be another leaf."""
        if not self._contained.isdisjoint(results):
            return None
        self._presumed.update(results[:1])
        return only([*results, *self._tree.unread(start, end)])

    def pass_down(self, call: CallRecord) -> None:
        """Give what JAX recorded of a call's results to the variables that they came from."""
        if not call.returned or len(call.runs) != 1 or (moves := self._jax.moves(call)) is None:
            return
        back, run = {after: before for before, after in moves.items()}, call.runs[0]
        leaves = {path: t and back.get(t, t) for path, t in call.returned.items()}
        returns = [x for x in run.frame.expressions.returns if not isinstance(x, Literal)]
        fitting = [x for x in returns if parts_of(x, run.calls).keys() >= keys_of(leaves)]
        chosen = fitting or returns
        parts = list(_sources(chosen[0], run, leaves)) if len(chosen) == 1 else []
        # A transformation such as `checkify` returns more than the function did.
        if all(self._made_at.get(t, -1) < end.end for end, _, x in parts for t in tensors_of(x)):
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
            if tensor := (found or {}).get(()):
                is_container = tensor in self._presumed and is_taken_apart(store, run)
                if is_container or may_be_pruned_tree(tensor, store, calls[-1], self._origins):
                    return None
            return self._changed(store, run, found)
        self._evaluating.add(store)
        found = self._changed(store, run, self._evaluate(store.value, run, calls))
        self._leave(store)
        return found

    def _leave(self, store: Store) -> None:
        self._evaluating.discard(store)
        if not self._evaluating:
            self._variables.clear()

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
                key = change.key or str(len(keys_of(found)))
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
        if is_optional and (loops or not has_run(change.value, calls)):
            return None
        ends: Iterable[int] = [len(calls)]
        if loops:
            first = sum(offset_of(call) < loops[0].first for call in calls)
            inside = [call for call in calls[first:] if offset_of(call) <= loops[0].last]
            if not inside:
                return None
            ends = (first + end for end in itertools.accumulate(map(len, iterations(inside))))
        return [self._evaluate(change.value, run, until(calls[:e], change.offset)) for e in ends]

    def _evaluate(
        self, value: Expression, run: FunctionRun, calls: Sequence[CallRecord]
    ) -> Leaves | None:
        """An expression's value after these calls of a run."""
        if isinstance(value, Result | Lookup) and (call := latest_at(calls, value.offset)):
            return self.of_call(call)
        if parts := parts_of(value, calls):
            return joined({key: self._evaluate(x, run, calls) for key, x in parts.items()})
        match value:
            case Name(name):
                return self._variable(name, run, calls)
            case Lookup(_, Name("self"), Literal(key)):
                return self._variable(f".{key}", run, calls)
            case Lookup(_, of, Literal(key)):
                return under(self._evaluate(of, run, calls), str(key))
            case Unpacked(offset, of, index, count):
                rows = latest_at(calls, offset)  # An array is being unpacked.
                whole = in_order(self._jax.made(rows)) if rows else self._evaluate(of, run, calls)
                return unpacked(whole, index, count)
            case Conditional(first, second):
                return self._best(run, [self._evaluate(x, run, calls) for x in (first, second)])
            case Collected(start, element) if element:
                inside = list(itertools.takewhile(lambda c: offset_of(c) > start, reversed(calls)))
                rows_of = (self._evaluate(element, run, c) for c in iterations(inside[::-1]))
                return collected(rows_of)
            case Result(_, callee, arguments):  # It computed nothing, and may return an argument.
                given = [*arguments.values(), *([callee.of] if isinstance(callee, Lookup) else [])]
                values = [self._evaluate(x, run, calls) for x in given]
                kept = [x for x in values if not tensors_of(x).isdisjoint(run.results)]
                if not kept and value.function in _CONVERTS:
                    kept = [x for x in values if x and () in x]
                return kept[0] if len(kept) == 1 else None
        return None

    def _variable(self, name: str, run: FunctionRun, calls: Sequence[CallRecord]) -> Leaves | None:
        """A variable that is assigned again and again, as by `f = wrap(f)`, is met in many ways."""
        if not self._evaluating:
            return self._value_of(name, run, calls)
        key = name, run, tuple(calls), frozenset(self._evaluating)
        if key not in self._variables:
            self._variables[key] = self._value_of(name, run, calls)
        return self._variables[key]

    def _value_of(self, name: str, run: FunctionRun, calls: Sequence[CallRecord]) -> Leaves | None:
        """What a variable's latest call gave it, unless it took another's value after that."""
        binding, stores = binding_of(name, run, calls), run.frame.expressions.stores.get(name, ())
        found = []
        if binding and binding[0] not in self._evaluating:
            found.append(latest := self._stored(binding[0], run, binding[1]))
            if run.results and tensors_of(latest).issuperset(run.results):
                return latest
        for store in stores:
            is_later = not binding or store.offset > binding[0].offset
            if is_later and store not in self._evaluating:
                self._evaluating.add(store)
                value = self._evaluate(store.value, run, until(calls, store.offset))
                found.append(self._changed(store, run, value))
                self._leave(store)
        if len(found) > 1 and not all(found):  # It was given something else, which is not known.
            found = [leaves for leaves in found if self._outlives(leaves, run)]
        return self._best(run, found)

    def _outlives(self, leaves: Leaves | None, run: FunctionRun) -> bool:
        """Whether it may be the run's result, which what only the run itself reads is not."""
        read, end = self._tree.last_read.get, run.calls[-1].end
        return any(read(t, end) >= end for t in tensors_of(leaves))

    def _best(self, run: FunctionRun, candidates: Sequence[Leaves | None]) -> Leaves | None:
        """The value that accounts best for what the run made for later use."""
        if len(possible := [leaves for leaves in candidates if leaves]) < 2:
            return possible[0] if possible else None
        results = set(run.results)

        def merit(leaves: Leaves) -> tuple[int, int]:
            covered = len(results & tensors_of(leaves))
            unknown = sum(tensor is None for tensor in leaves.values())
            return covered, unknown if covered < len(results) else -len(leaves)

        return max((x for x in possible if self._outlives(x, run)), key=merit, default=None)

    def _of_call(self, call: CallRecord) -> Leaves | None:
        if call.end - call.start == 1 and not (call.runs or call.returned):
            _, node, outputs, _ = self._events[call.start]
            if len(outputs) == 1 and not (
                isinstance(node.inner, Loop) or self._jax.maps_tree(call)
            ):
                self._presumed.update(outputs if node.inner else ())  # JAX may have pruned it.
                return {(): outputs[0]}
        if self._jax.maps_tree(call) and not (call.returned and len(call.runs) != 1):
            return self._jax.mapped(call)
        moves = self._jax.moves(call) if len(call.runs) == 1 else None
        if leaves := call.returned or (moves is not None and self._through(call)):
            return {path: t and (moves or {}).get(t, t) for path, t in leaves.items()}
        if found := self._jax.of_differentiation(call):
            return found
        if moves is not None and call.runs[0].frame.is_model_code and call.results:
            return None
        last = next((e for e in reversed(self._events[call.start : call.end]) if e.outputs), None)
        # What JAX lifted out of a loop's body looks like a run of that body, before the loop.
        is_loop = last and isinstance(last.node.inner, Loop) and call.runs
        is_own = not call.runs or (is_loop and call.runs[-1].calls[-1].end < call.end)
        if last and is_own and (found := self._jax.of_operation(call, last.outputs)):
            return found
        if call.runs or not last:
            return self._sole(call.results, call.start, call.end)
        # JAX's own functions leave dead code behind, but none that is like their result.
        given = call.results or last.outputs
        unread = self._tree.unread(call.start, call.end)
        alike = (t for t in unread for one in given[:1] if t is not one and t.type == one.type)
        self._presumed.update(given[:1])
        return None if any(alike) else only(given)

    def _through(self, call: CallRecord) -> Leaves | None:
        """What the one function beneath a call returned, unless that is a wrapper around `grad`."""
        return None if self._jax.differentiation(call) else self.of_run(call.runs[0])


def _sources(
    value: Expression, run: FunctionRun, leaves: Leaves
) -> Iterator[tuple[CallRecord, Store | None, Leaves]]:
    """The calls that gave the parts of a returned value, and the assignments that took them."""
    if parts := parts_of(value, run.calls):
        for key, part in parts.items():
            if inside := under(leaves, key):
                yield from _sources(part, run, inside)
    elif isinstance(value, Result) and (call := latest_at(run.calls, value.offset)):
        if not tensors_of(leaves).isdisjoint(call.results):
            yield call, None, leaves
    elif isinstance(value, Name) and (binding := binding_of(value.name, run, run.calls)):
        store, calls = binding
        if not tensors_of(leaves).isdisjoint(t for call in calls for t in call.results):
            yield calls[-1], store, leaves
            if isinstance(store.value, Result):
                yield calls[-1], None, leaves


def _is_counted(change: Change, run: FunctionRun) -> bool:
    """Whether it appends, and no iteration can have gone unseen, as one of an idle layer does."""
    loops = run.frame.listing.loops_around(change.offset)
    direct = [offset_of(call) for call in run.calls if not call.runs]
    return not change.key and all(any(x.first <= at <= x.last for at in direct) for x in loops)


def _is_given(value: Expression, code: Expressions) -> bool:
    """Whether it is an argument of the function, or a constant such as None."""
    return isinstance(value, Literal) or (isinstance(value, Name) and value.name not in code.stores)


def _is_built(value: Expression, code: Expressions) -> bool:
    """Whether it is a container that is written out, or a variable that holds only those."""
    stores = code.stores.get(value.name, ()) if isinstance(value, Name) else ()
    return all(isinstance(x, Built | Collected) for x in [s.value for s in stores] or [value])
