"""Operations, each interned once for its primitive, parameters, input types and settings."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

from .._compat import jaxprs, tracing
from ._structure import Contents, contents, equation_key, is_jax_own, with_snapshots

MOST_OPS = 20_000  # In one table. A full one starts again.
MOST_CONTEXTS = 32
LIGHT_JIT = 40  # Equations. A user's `jit` call with more is dispatched as it is.

_FREE_OF_PLACEMENT = "in_shardings", "out_shardings", "in_layouts", "out_layouts"


@functools.lru_cache(maxsize=4096)
def _shared(aval: Any) -> Any:
    """One object for equal types, which are slow to compare before jax 0.10."""
    return aval


class Op:
    """A small jaxpr that lazy mode records as one instruction."""

    def __init__(self, jaxpr: Any, found: Contents, settings: tuple[Any, ...]) -> None:
        self.jaxpr, self.contents, self.settings = jaxpr, found, settings
        opened = jaxprs.open_jaxpr(jaxpr)[0]
        self.ins = tuple(var.aval for var in opened.invars)
        self.outs = tuple(
            _shared(tracing.on_mesh(x.aval, self.ins, settings)) for x in opened.outvars
        )
        self.place = found.devices or tracing.mesh_devices(settings)
        self.users_jit = False
        self.on_tape = not (
            found.control_flow or found.users_code
        )  # Or else JAX differentiates it.
        self.seen = False  # Whether it has been in a trace that ran.
        self.programs: dict[Hashable, Any] = {}  # The operation alone, by placement.
        self.derived: dict[Hashable, Any] = {}  # What the tape has worked out about it.
        self.pattern: Any = None  # Of the calls that were dispatched as they are.
        self.params: Any = None  # Theirs, kept alive since its key holds their `id`s.
        self.call: Any = None  # What else those have in common.
        self.recomputed: Container[int] = ()  # The equations of a pullback that are forward code.

    @property
    def label(self) -> str:
        eqns = self.jaxpr.eqns
        return eqns[-1].params.get("name", eqns[-1].primitive.name) if eqns else "identity"

    @functools.cached_property
    def parameter_names(self) -> Sequence[str]:
        """What a user's jitted function calls each operand. Any other operation has no names."""
        eqn = self.jaxpr.eqns[0] if len(self.jaxpr.eqns) == 1 else None
        if eqn and eqn.primitive.name == "jit" and is_users(eqn.params):
            names = jaxprs.parameter_names(jaxprs.open_jaxpr(eqn.params["jaxpr"])[0])
            if len(names) == len(self.ins):
                return names
        return [""] * len(self.ins)


class Context:
    """The operations that were traced under one set of JAX settings."""

    def __init__(self, key: tuple[Any, ...], settings: tuple[Any, ...]) -> None:
        self.key, self.settings = key, settings
        self.table: dict[Hashable, Any] = {}
        self.unfused: weakref.WeakValueDictionary[Hashable, Op] = weakref.WeakValueDictionary()

    def remember(self, key: Hashable, value: Any) -> Any:
        if len(self.table) >= MOST_OPS:
            self.table.clear()
        self.table[key] = value
        return value


_contexts: dict[Hashable, Context] = {}
_latest = Context((), ())
_debug_nans, _debug_infs = tracing.debug_nans, tracing.debug_infs
_guard, _trace_context = tracing.transfer_guard, tracing.trace_context


def context() -> Context | None:
    """The current context, or None while JAX's debugging flags must see each operation."""
    global _latest
    if _debug_nans.value or _debug_infs.value or _guard.value not in (None, "allow"):
        return None
    key, latest = _trace_context(), _latest
    if key == latest.key:
        return latest
    if tracing.wants_each_result():
        return None
    _latest = latest = _context(key)
    return latest


def _context(key: tuple[Any, ...]) -> Context:
    if key not in _contexts:
        if len(_contexts) >= MOST_CONTEXTS:
            del _contexts[next(iter(_contexts))]
        settings = tracing.settings()  # Equal settings are one object, to be compared quickly.
        shared = (c.settings for c in _contexts.values() if c.settings == settings)
        _contexts[key] = Context(key, next(shared, settings))
    return _contexts[key]


def forget() -> None:
    global _latest
    _contexts.clear()
    _latest = Context((), ())


def for_primitive(
    primitive: Any, args: Sequence[Any], params: Mapping[str, Any], outs: Any = None
) -> Op | None:
    """The operation that applies `primitive`, or None when it cannot be recorded.

    `outs` gives the types of its results, for a primitive that has no rule for them.
    """
    jit = primitive.name == "jit"
    if (now := context()) is None or (jit and _is_heavy(params["jaxpr"])):
        return None
    avals = tuple(map(jaxprs.typeof, args))
    plain: Hashable = primitive, avals, *params.items()
    try:
        if (op := now.table.get(plain)) is not None:
            return op
    except TypeError:
        plain = None
    if jit and not can_inline(params):
        return None
    found = Contents()
    key = equation_key(primitive, params, found), avals
    if not found.fusable:
        return None
    if (op := now.table.get(key)) is None:
        outs, effects = (outs, ()) if outs else _result_types(primitive, params, avals)
        if (
            effects
            or not tracing.can_lower(primitive)
            or not all(map(tracing.is_array_type, (*avals, *outs)))
        ):
            return None
        jaxpr = tracing.one_equation(primitive, with_snapshots(params), avals, outs)
        op = Op(jaxpr, found, now.settings)
        op.users_jit = jit and is_users(params)
        now.remember(key, op)
    if plain and found.equations == 1:  # A jaxpr in the key may be a new object on each call.
        now.remember(plain, op)
    return op


def _is_heavy(jaxpr: Any) -> bool:
    return len(jaxpr.eqns) > LIGHT_JIT and not is_jax_own(jaxpr)


def can_inline(params: Mapping[str, Any]) -> bool:
    if _is_heavy(jaxpr := params["jaxpr"]):
        return False
    kinds = {type(item).__name__ for name in _FREE_OF_PLACEMENT for item in params[name]}
    if kinds - {"UnspecifiedValue", "NoneType"}:
        return False
    if any(params["donated_invars"]) or params["compiler_options_kvs"]:
        return False
    found = contents(jaxpr)
    return is_jax_own(jaxpr) or (found.equations <= LIGHT_JIT and not found.control_flow)


def _result_types(
    primitive: Any, params: Mapping[str, Any], avals: Sequence[Any]
) -> tuple[Any, Any]:
    """The types of a primitive's results, and its effects."""
    try:
        with jaxprs.eagerly():
            outs, effects = primitive.abstract_eval(*avals, **params)
    except Exception:  # It has no rule, or JAX's own path raises the error that users know.
        return (), {"unknown"}
    return outs if primitive.multiple_results else [outs], effects


def is_users(params: Mapping[str, Any]) -> bool:
    """Whether a `jit` call is one that a user or their framework asked for."""
    return not (is_jax_own(params["jaxpr"]) or jaxprs.is_inlined(params))


def donated(primitive: Any, params: Mapping[str, Any]) -> Sequence[bool]:
    """Which of its arguments a call deletes."""
    if primitive.name == "device_put":
        return ["DONATE" in str(semantics) for semantics in params["copy_semantics"]]
    return params.get("donated_invars", ())


def for_function(fn: Callable[..., Any], avals: Sequence[Any], now: Context) -> Op | None:
    """The operation that `fn`, which runs no code of the user's, performs on these types."""
    try:
        jaxpr = tracing.to_jaxpr(fn, avals)
    except Exception:  # JAX's own path raises the error that users know.
        return None
    found = contents(jaxpr, anonymous=True)
    if not found.fusable or not all(
        map(tracing.is_array_type, (*jaxpr.in_avals, *jaxpr.out_avals))
    ):
        return None
    # `a - b` comes by one way for a real array and by another for a lazy one, and is one operation.
    op = now.table.get(found) or now.remember(found, Op(jaxpr, found, now.settings))
    op.on_tape = not found.control_flow  # Whatever rules it has are JAX's own.
    return op


def memoized(key: Hashable, fn: Callable[..., Any], args: Sequence[Any]) -> Op | None:
    """`for_function`, traced once for each `key` and the types of `args`."""
    if (now := context()) is None:
        return None
    avals = tuple(map(jaxprs.typeof, args))
    return now.table.get((key, avals)) or now.remember((key, avals), for_function(fn, avals, now))


def dispatched(
    primitive: Any, params: Mapping[str, Any], avals: tuple[Any, ...], results: Sequence[Any]
) -> Op:
    """Describes a call that ran as it is. Only history keeps it, and its jaxpr, alive."""
    now = _context(tracing.trace_context())
    key = primitive, avals, *[(k, _identity(v)) for k, v in params.items()]
    if (op := now.unfused.get(key)) is None:
        outs, effects = _result_types(primitive, params, avals)
        outs = outs or list(map(jaxprs.typeof, results))
        jaxpr = tracing.one_equation(primitive, with_snapshots(params), avals, outs, effects)
        op = now.unfused[key] = Op(jaxpr, contents(jaxpr), now.settings)
        op.params = params
    return op


def _identity(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value
