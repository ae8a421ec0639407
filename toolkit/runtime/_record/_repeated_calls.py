"""Calling a user's jitted function again, for little more than JAX's own dispatch costs.

After a function has been called twice, a `_CallPlan` notes all that the general path worked out for
one place in the code. A call that fits the plan goes straight to the compiled program, and adds its
entry to the step log. Anything else is left to the general path. The common case is written out,
since a step may take only 30 µs.
"""

from __future__ import annotations

import collections
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..._compat import PyTree, Value, config, jaxprs, patches, tracing
from ..._source import Holder, Seen, Variable, VariableReader
from ..._values import is_inexact
from .._array import ARRAY_CLASSES, LazyArray, force, force_all
from .._instructions import index_of, is_scalar
from .._log import FED, NumpyKind, Wiring
from .._segment import SHIFT, SLOT
from .._state import RUNTIME
from .._tags import tag
from ._session import Session

_MOST_PLANS = 4  # For one place, such as a full batch and a short one, with logging and without.
_SMALL = 16 << 20  # Bytes of arguments that it does no harm to read to the host once.
_MOST_RENAMES = 8  # After these, an argument whose variable keeps changing goes by its parameter.

_log, _lock, _totals, _sessions = RUNTIME.log, RUNTIME.lock, RUNTIME.totals, RUNTIME.sessions
_flatten, _traceback = jax.tree_util.default_registry.flatten, tracing.traceback_here
_set_trace, _EAGER, _context = tracing.state.set_trace, tracing.eval_trace, config.trace_context
_debug_nans, _debug_infs = config.debug_nans, config.debug_infs
_made, _is, _untagged = operator.attrgetter("_made"), operator.is_, RUNTIME.untagged


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    first, last = (positions[0], positions[-1]) if positions else (0, -1)
    if list(positions) == list(range(first, last + 1)):
        return operator.itemgetter(slice(first, last + 1))
    return operator.itemgetter(*positions)


def _sharding(x: Value) -> object:
    """A PRNG key's own is slow to work out."""
    return tracing.words_of(force(x))[0].sharding


def _is_array(x: Value) -> bool:
    kind = type(x)
    return kind in ARRAY_CLASSES or (
        isinstance(x, jax.Array) and not issubclass(kind, tracing.Tracer)
    )


class _Linked:
    """The arguments that one earlier entry made."""

    def __init__(
        self, positions: list[int], offsets: list[int], leaves: list[Value], donated: Sequence[bool]
    ) -> None:
        self.pick, self.offsets = _picker(positions), offsets
        self.avals = [leaves[i].aval for i in positions]
        self.sharding = _sharding(leaves[positions[0]])
        self.is_donated = all(self.pick(donated))
        self.addresses: Sequence[int] = ()  # Those that they had in the latest call,
        self.first = 0  # and the lowest of those.
        self.pick_own: Any = None  # Where they lie in the call's own results, if they are carried.

    def fit(self, arrays: Sequence[Value], addresses: Sequence[int]) -> bool:
        """Whether arrays with other addresses than expected will do."""
        first = addresses[0] - self.offsets[0]
        return (
            all(at - offset == first for at, offset in zip(addresses, self.offsets))
            and [x.aval for x in arrays] == self.avals
            and _sharding(arrays[0]) == self.sharding
            and _log.has(first)
        )


class _CallPlan:
    def __init__(
        self,
        calls: JitCalls,
        call: patches.TracedCall,
        leaves: list[Value],
        tree: Any,
        wiring: Wiring,
    ) -> None:
        self.calls, self.tree, self.wiring, code = calls, tree, wiring, wiring.code
        self.statics = calls.split(call.args, call.kwargs)[1] if calls.has_statics else None
        self.context, self.is_current = _context(), patches.until_caches_are_cleared(call)
        self.site, self.unflatten = code.sites[0], call.found.out_tree.unflatten
        ((op, operands, _),) = code.pattern.instructions
        if (run := op.derived.get(_CallPlan)) is None:
            run = op.derived[_CallPlan] = patches.flat_jit(call, force_all)
        self.run, self.count = run, len(op.outs)
        members = collections.defaultdict[int, list[int]](list)
        self.numpy: list[tuple[int, int, Any, NumpyKind]] = []  # Leaf, place in `fed`, and type.
        self.numbers: list[tuple[int, int, type]] = []
        self.arrays: list[tuple[int, int, Any, Any]] = []  # Those that are fed from a device.
        places = itertools.count()
        for i, (operand, x) in enumerate(zip(operands, leaves)):
            if is_scalar(operand):
                self.numbers.append((i, wiring.scalars.start + index_of(operand), type(x)))
            elif (group := wiring.groups[index_of(operand)]) != FED:
                members[group].append(i)
            elif isinstance(x, jax.Array):
                self.arrays.append((i, next(places), x.aval, _sharding(x)))
            else:
                self.numpy.append((i, next(places), type(x), NumpyKind(x.shape, x.dtype)))
        self.groups = [
            _Linked(at, [wiring.offsets[index_of(operands[i])] for i in at], leaves, calls.donated)
            for _, at in sorted(members.items())
        ]
        self.state_bytes = sum(x.size * x.dtype.itemsize for g in self.groups for x in g.avals)
        self.scalars = code.scalars
        self.fed: list[Any] = [None] * wiring.fed
        self.pick_donated = _picker([i for i, on in enumerate(calls.donated) if on])
        self.donates = any(calls.donated)
        self.donates_fed = any(calls.donated[i] for i, *_ in self.arrays)
        self.addresses = range(0)  # Of its latest call's results,
        self.stretch: object = None  # and the stretch that the call was in.
        self.state: _Linked | None = None  # What is carried and donated, and so is not tagged.
        self.pick_rest: Any = None  # The other results.
        self.names: list[tuple[int, Holder]] = []  # A leaf, and what should hold it.
        self.passed: list[tuple[int, VariableReader]] = []  # Likewise for a whole argument.
        self._plan_names(call.args, operands)

    def _plan_names(self, args: tuple[Any, ...], operands: Sequence[int]) -> None:
        """One argument for each variable stands for all that the same entry made."""
        dynamic = (at for at in range(len(args)) if at not in self.calls.static_positions(args))
        owners = dict(enumerate(at for at in dynamic for _ in jax.tree.leaves(args[at])))
        named: dict[object, tuple[int, Holder]] = {}
        passed: dict[tuple[int, Variable], None] = {}
        for i, operand in enumerate(operands):
            if not is_scalar(operand) and (holder := self.wiring.holders[index_of(operand)]):
                if i in owners and args[owners[i]] is Seen().value(holder.variable):
                    passed[owners[i], holder.variable] = None
                else:
                    group = self.wiring.groups[index_of(operand)]
                    named[holder.variable, holder.path[:1], group] = i, holder
        self.names = list(named.values())
        self.passed = [(at, VariableReader(variable)) for at, variable in passed]

    def __call__(
        self, session: Session, trace: object, args: PyTree, leaves: list[Value]
    ) -> list[Value] | None:
        """The results, or None if the call does not fit."""
        fed, sources, store = self.fed, [], _log.store
        if (latest := _untagged.latest) and latest[0] is not self.state:
            _untagged.flush()
        for group in self.groups:
            arrays = group.pick(leaves)
            if latest and latest[0] is group:
                if all(map(_is, arrays, latest[1])):
                    sources.append(latest[2][0] - group.offsets[0])
                    continue
                _untagged.flush()
            try:
                addresses = tuple(map(_made, arrays))
                own = group.pick_own
                if addresses != (tuple(own(self.addresses)) if own else group.addresses):
                    if not group.fit(arrays, addresses):
                        return None
                    self._expect(group, addresses)
            except (AttributeError, TypeError):  # An array that no entry made.
                return None
            sources.append(addresses[0] - group.offsets[0])
        for i, _, kind, (shape, dtype) in self.numpy:
            if type(x := leaves[i]) is not kind or x.shape != shape or x.dtype != dtype:
                return None
        for i, at, kind in self.numbers:
            if type(x := leaves[i]) is not kind:
                return None
            fed[at] = x
        for i, at, aval, sharding in self.arrays:
            x = leaves[i]
            if fed[at] is None or fed[at].array is not x:
                if not _is_array(x) or _log.has(getattr(x, "_made", None)):
                    return None
                if x.aval != aval or _sharding(x) != sharding:
                    return None
        for at, reader in self.passed:
            if reader.value() is not args[at] and not self._give_up_name(reader.variable):
                return None
        if self.names and not self._names_hold(leaves):
            return None
        with _lock:
            if session.site is not self.site:
                session.visit(self.site)
            if _log.is_due() or store.budgets is not session.log_budgets:
                store.budgets = session.log_budgets
                _log.tend(self.state_bytes)
            stretch = _log.open
            held, is_new, self.stretch = stretch.held, self.stretch is not stretch, stretch
            rescue = self.donates_fed
            for group, first in zip(self.groups, sources):
                if first >> SHIFT < stretch.first:
                    rescue = self.donates
                    if is_new or first != group.first:
                        for x, offset in zip(group.pick(leaves), group.offsets):
                            _log.add_to_checkpoint(first + offset, force(x))
                group.first = first
            for i, at, _, numpy_kind in self.numpy:
                fed[at] = kept = store.keep_numpy(leaves[i], numpy_kind)
                held.add(kept)
            for i, at, _, _ in self.arrays:
                if is_new or fed[at] is None or fed[at].array is not leaves[i]:
                    fed[at] = kept = store.keep_array(force(leaves[i]))
                    held.add(kept)
            if rescue:
                _log.rescue(force_all(self.pick_donated(leaves)))
        _set_trace(_EAGER)
        try:
            results = self.run(*leaves)
        finally:
            _set_trace(trace)
        with _lock:
            base = _log.write(self.wiring, sources, fed)
            self.addresses = made = range(base, base + self.count)
            if state := self.state:
                if (other := _untagged.latest) and other[0] is not state:
                    _untagged.flush()
                _untagged.latest = state, state.pick_own(results), state.pick_own(made)
                tag(self.pick_rest(results), self.pick_rest(made))
            else:
                tag(results, made)
            for slot in self.scalars:
                _log.scalars.waiting.append((base + slot, results[slot]))
        RUNTIME.latest.append((base, results))
        if not self.scalars:
            RUNTIME.launched.extend(map(weakref.ref, results))
        _totals.executions += 1
        _totals.ops += 1
        return results

    def _expect(self, group: _Linked, addresses: tuple[int, ...]) -> None:
        """If the last call made these, expect this call's results next, and else the same again."""
        group.addresses = addresses
        if group.pick_own or addresses[0] not in self.addresses:
            return
        slots = [at & SLOT for at in addresses]
        group.pick_own = _picker(slots)
        counters = {slot for slot, x in zip(slots, group.avals) if not is_inexact(x.dtype)}
        self.scalars = [slot for slot in self.scalars if slot not in counters]
        if group.is_donated and not self.state:
            self.state, self.pick_rest = group, _picker(sorted({*range(self.count)} - {*slots}))

    def _names_hold(self, leaves: list[Value]) -> bool:
        """Whether the variables that named the arguments hold them in this call too."""
        seen = Seen(self.site.readers)
        return all(
            holder.value(seen) is leaves[i] or self._give_up_name(holder.variable)
            for i, holder in self.names
        )

    def _give_up_name(self, moved: Variable) -> bool:
        """Stop naming arguments after a variable, unless the general path may yet do better."""
        self.calls.renames += 1
        if self.calls.renames <= _MOST_RENAMES:
            return False
        old = self.wiring
        holders = [h if h and h.variable != moved else None for h in old.holders]
        self.names = [pair for pair in self.names if pair[1].variable != moved]
        self.passed = [pair for pair in self.passed if pair[1].variable != moved]
        with _lock:
            self.wiring = _log.wiring_of(
                old.code, old.groups, old.offsets, holders, self.numbers, ()
            )
        return True


class JitCalls:
    """One jitted function's plans, by the traceback of the call, for the time of a block."""

    def __init__(self, call: patches.TracedCall, fusable: bool) -> None:
        self.fun, self.info, self.fusable = call.fun, call.info, fusable
        self.has_statics = bool(call.info.static_argnums or call.info.static_argnames)
        self.plans: dict[object, list[_CallPlan]] = {}
        self.missed: object = None  # The traceback of the call that the general path has.
        self.donated: Sequence[bool] = ()
        self.renames = 0
        self.has_one_tree = True  # Whether each place has passed the same small tree so far.
        self.plain: Any = None  # The function itself, when no history is kept.

    def static_positions(self, args: tuple[Any, ...]) -> set[int]:
        return {i % len(args) for i in self.info.static_argnums if -len(args) <= i < len(args)}

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[PyTree, list[Any]]:
        """The dynamic arguments, and the static ones with their types."""
        numbers, names = self.static_positions(args), self.info.static_argnames
        statics: list[Any] = [(i, type(args[i]), args[i]) for i in numbers]
        statics += [(name, type(x), x) for name, x in kwargs.items() if name in names]
        dynamic = tuple([x for i, x in enumerate(args) if i not in numbers])
        return (dynamic, {name: x for name, x in kwargs.items() if name not in names}), statics


def repeat_call(trace: Any, fun: object, info: object, args: PyTree, kwargs: PyTree) -> PyTree:
    """The result of a jitted call that is like an earlier one, or None to leave it to JAX."""
    session = trace.session
    if (calls := session.jit_calls.get(id(info))) is None or calls.fun is not fun:
        return None
    calls.missed = None
    if _debug_nans.value or _debug_infs.value or session.differentiating:
        return None
    if len(_sessions) > 1 and any(calls.donated) and _others_read(session):
        return None
    where, statics, dynamic = _traceback(), None, (args, kwargs)
    plans = calls.plans.get(where)
    may_fuse = session.pending is not None and calls.fusable
    if may_fuse and (not plans or session.would_fuse_call(plans[0].site)):
        calls.missed = where
        return None
    if calls.plain and plans is not None and not session.logs:
        session.cut("a jitted function runs as it is")
        return _call_plainly(session, calls, args, kwargs)
    if plans:
        if session.pending is not None:
            session.visit(plans[0].site)
            session.cut(f"`{plans[0].wiring.code.pattern.instructions[0].op.label}` runs as it is")
        if calls.has_statics:
            dynamic, statics = calls.split(args, kwargs)
        leaves = None
        if calls.has_one_tree:
            # This is four times as quick, but its error shows the arrays, and so reads them.
            try:
                leaves = (tree := plans[0].tree).flatten_up_to(dynamic)
            except Exception:
                calls.has_one_tree = False
        if leaves is None:
            leaves, tree = _flatten(dynamic)
        context = _context()
        for plan in plans:
            fits = plan.tree is tree or plan.tree == tree
            if fits and plan.statics == statics and plan.context == context:
                results = plan(session, trace, args, leaves) if plan.is_current() else None
                if results is not None:
                    if RUNTIME.observers:
                        session.report()
                    return plan.unflatten(results)
    calls.missed = where
    return None


def _others_read(session: Session) -> bool:
    """Whether another session may need an array before it is donated."""
    others = (other for other in list(_sessions) if other is not session)
    return any(other.pending_size or other.differentiating or other.private for other in others)


def _call_plainly(session: Session, calls: JitCalls, args: PyTree, kwargs: PyTree) -> PyTree:
    if any(calls.donated) and _log.store.on_device:
        return None
    with tracing.using_trace(_EAGER):
        result = calls.plain(*args, **kwargs)
    RUNTIME.launched.extend(map(weakref.ref, jax.tree.leaves(result)))
    _totals.executions += 1
    _totals.ops += 1
    return result


def note_call(
    session: Session,
    call: patches.TracedCall,
    wiring: Wiring | None,
    fusable: bool,
    donated: Sequence[bool],
) -> None:
    """The general path has made a call that it had made before. Plan for the next."""
    outs = call.found.params["jaxpr"].out_avals
    if call.found.consts or not outs or not all(type(x) is jaxprs.ShapedArray for x in outs):
        return
    if (calls := session.jit_calls.get(id(call.info))) is None:
        calls = session.jit_calls.put(id(call.info), JitCalls(call, fusable))
    calls.donated, calls.fusable = donated, fusable
    if calls.missed is None:
        return
    plans = calls.plans.setdefault(calls.missed, [])
    if wiring is None:
        calls.plain = calls.plain or patches.same_jit(call)
    elif all(map(tracing.is_array_type, outs)):
        leaves, tree = _flatten(calls.split(call.args, call.kwargs)[0])
        if len(leaves) == len(call.flat) and all(map(_can_plan_for, leaves, call.flat)):
            with _lock:
                plans.insert(0, _CallPlan(calls, call, leaves, tree, wiring))
            del plans[_MOST_PLANS:]
            calls.has_one_tree &= sum(getattr(x, "nbytes", 0) for x in leaves) < _SMALL


def _can_plan_for(leaf: Value, given: Value) -> bool:
    is_plain = type(leaf) in (np.ndarray, LazyArray, bool, int, float)
    return leaf is given and (is_plain or isinstance(leaf, jax.Array | np.generic))
