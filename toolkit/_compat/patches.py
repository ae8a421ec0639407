"""Every patch of JAX, Flax and Equinox, as the rows of one table.

Outside lazy mode, each does what the original did. `tests/compat/test_patches.py` has a probe for
each row, which fails if a new release leaves that row without effect.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.interpreters import ad

from . import jaxprs, jit_calls, libraries, private, tracing
from .aliases import Function, Params, Primitive, PyTree, Value
from .patching import Installation, Need, Patch

TABLE: list[Patch] = []
_lasting = Installation(TABLE)
install, adapt_libraries, uninstall = _lasting.install, _lasting.adapt_libraries, _lasting.undo


class Hooks(NamedTuple):
    """What the lasting patches need from lazy mode."""

    array_type: type
    trace_type: type
    tracer_type: type  # The tape's.
    before_delete: Callable[[Sequence[Any]], object]  # Given arrays that may lose their memory.
    materialize: Function
    note_use: Function  # Given an array whose value Python is about to have.
    # Given a function of JAX's own, its options, a way to call it, and the arguments: the result,
    # or None to leave the call to JAX.
    shortcut: Function
    # Given the trace, and a `jit` call's function, options and arguments: its result, or None.
    repeat: Function
    dispatch: Function  # Given the trace and a `TracedCall`: its flat results, or None.
    vjp: Function  # Stands in for `jax.vjp` under `jax.grad`, or returns None.

    def is_lazy(self) -> bool:
        """Whether lazy mode is on, with no transformation above it."""
        return type(tracing.state.trace) is self.trace_type

    def is_recording(self) -> bool:
        """Whether lazy mode or its tape is the current trace."""
        return isinstance(tracing.state.trace, self.trace_type)


def _row(
    need: Need, *targets: str, fixed_in: tuple[int, ...] | None = None
) -> Callable[[Function], Patch]:
    def add(replace: Function) -> Patch:
        TABLE.append(Patch(need, targets, replace, fixed_in))
        return TABLE[-1]

    return add


def _after(original: Function, first: Function) -> Function:
    """`original`, called after `first` with the same arguments."""

    @functools.wraps(original, assigned=("__doc__",))
    def patched(*args: PyTree, **kwargs: PyTree) -> PyTree:
        first(*args, **kwargs)
        return original(*args, **kwargs)

    return patched


def _on_real_arrays(original: Function, hooks: Hooks) -> Function:
    @functools.wraps(original)
    def patched(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return original(*hooks.materialize(args), **hooks.materialize(kwargs))

    return patched


def _with(module: types.ModuleType, **changed: object) -> types.ModuleType:
    """A module as one of its importers will see it, with some attributes changed."""
    view = types.ModuleType(module.__name__)
    vars(view).update(changed, __getattr__=functools.partial(getattr, module))
    return view


# Pending work must run before one of its inputs disappears.


@_row(Need.REQUIRED, "jax._src.array:ArrayImpl.delete")
def delete(hooks: Hooks, original: Function) -> Function:
    return _after(original, lambda array: hooks.before_delete([array]))


@_row(Need.REQUIRED, "jax.stages:Compiled.__call__")
def donate_ahead_of_time(hooks: Hooks, original: Function) -> Function:
    def donating(compiled: Any, /, *args: PyTree, **kwargs: PyTree) -> None:
        if hooks.is_lazy():
            infos, leaves = jax.tree.leaves(compiled.args_info), jax.tree.leaves((args, kwargs))
            hooks.before_delete([x for x, info in zip(leaves, infos) if info.donated])

    return _after(original, donating)


# An edit must know which values Python had. A jitted call gives arrays of JAX's own class.

_READS = "__bool__", "__int__", "__index__", "__float__", "__array__", "item", "tolist"


@_row(Need.REQUIRED, *(f"jax._src.array:ArrayImpl.{name}" for name in _READS))
def reads(hooks: Hooks, *originals: Function) -> tuple[Function, ...]:
    return tuple(_after(read, lambda x, *_, **__: hooks.note_use(x)) for read in originals)


# Lazy mode must pass for eager execution.


@_row(Need.REQUIRED, "jax._src.core:OpaqueTraceState.__init__")
def trace_state(hooks: Hooks, original: Function) -> Function:
    """Flax NNX lets a model change only under the trace that made it."""

    def init(self: object, trace_ref: Any) -> None:
        is_lazy = type(trace_ref()) is hooks.trace_type
        original(self, tracing.eval_trace._weakref if is_lazy else trace_ref)

    return init


@_row(Need.OPTIONAL, "jax._src.sharding_impls:core")
def set_mesh(hooks: Hooks, core: types.ModuleType) -> types.ModuleType:
    """`jax.set_mesh` refuses to run under any trace."""
    return _with(core, trace_state_clean=lambda: hooks.is_lazy() or core.trace_state_clean())


@_row(Need.OPTIONAL, "jax._src.config:no_tracing")
def no_tracing(hooks: Hooks, flag: Any) -> object:
    """To this flag, leaving `jit`'s C++ dispatch is tracing again, but lazy mode always does.

    So in lazy mode only the check that guards tracing itself applies.
    """

    class NoTracing:
        __call__ = staticmethod(flag)

        @property
        def value(self) -> bool:
            if not flag.value:
                return False
            return not (sys._getframe(1).f_code.co_name == "cache_miss" and hooks.is_lazy())

    return NoTracing()


# These take any class but JAX's own for a tracer, or for host data.


@_row(Need.REQUIRED, "jax._src.lax.lax:array", "jax.experimental.multihost_utils:array")
def array_class(hooks: Hooks, *modules: types.ModuleType) -> tuple[types.ModuleType, ...]:
    """Or else `jnp.zeros(3, device=d)` would ignore its device."""

    class Either(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, (private.ArrayImpl, hooks.array_type))

        def __call__(cls, *args: PyTree, **kwargs: PyTree) -> PyTree:
            return private.ArrayImpl(*args, **kwargs)

    def spread(*args: PyTree, **kwargs: PyTree) -> Value:
        """`lax.full` reads one shard, and copies it to each device."""
        array = jax.make_array_from_callback(*args, **kwargs)
        if hooks.is_recording():
            tracing.state.trace.session.note_upload(array)
        return array

    lax, *others = (_with(module, ArrayImpl=Either("ArrayImpl", (), {})) for module in modules)
    return _with(lax, make_array_from_callback=spread), *others


@_row(Need.OPTIONAL, "jax._src.array:ArrayImpl.__getitem__", fixed_in=(0, 10))
def pmap_shard(hooks: Hooks, original: Function) -> Function:
    """Indexing a result of `pmap` builds an array straight from a shard."""

    def getitem(array: Value, index: object) -> Value:
        if type(array.sharding).__name__ != "PmapSharding" or not hooks.is_recording():
            return original(array, index)
        with jaxprs.eagerly():
            return original(array, index)

    return getitem


@_row(Need.REQUIRED, "jax._src.api:_device_get")
def device_get(hooks: Hooks, original: Function) -> Function:
    return _on_real_arrays(original, hooks)


@_row(
    Need.OPTIONAL,
    "jax:make_array_from_single_device_arrays",
    "jax._src.array:make_array_from_single_device_arrays",
)
def array_from_shards(hooks: Hooks, *originals: Function) -> tuple[Function, ...]:
    return tuple(_on_real_arrays(original, hooks) for original in originals)


@_row(Need.OPTIONAL, "jax._src.array:_validate_shape_and_dtype_for_per_device_arrays")
def array_from_callback(hooks: Hooks, original: Function) -> Function:
    """`make_array_from_callback` passes it the list of shards that it goes on to use."""

    def replace_shards(shards: list[Value], *_: object, **__: object) -> None:
        if any(type(x) is hooks.array_type for x in shards):
            shards[:] = hooks.materialize(shards)

    return _after(original, replace_shards)


def _type_of_real_array(hooks: Hooks, _: object) -> type:
    class AsType(type):
        def __call__(cls, value: object) -> type:  # type: ignore[override]
            return private.ArrayImpl if type(value) is hooks.array_type else type(value)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, type)

    return AsType("type", (), {})


@_row(Need.LIBRARY, "equinox._serialisation:type")
def equinox_checkpoints(hooks: Hooks, original: type) -> type:
    return _type_of_real_array(hooks, original)


@_row(Need.LIBRARY, "equinox._tree:type")
def equinox_tree_equal(hooks: Hooks, original: type) -> type:
    return _type_of_real_array(hooks, original)


@_row(Need.LIBRARY, "numpyro.primitives:apply_stack")
def numpyro_sites(hooks: Hooks, original: Function) -> Function:
    """A site's density is computed under the line that declared the site."""
    sites = libraries.SampleSites()
    _lasting.on_undo(sites.close)

    @functools.wraps(original)
    def apply_stack(message: dict[str, Any]) -> dict[str, Any]:
        if (message := original(message))["type"] == "sample":
            sites.note(message)
        return message

    return apply_stack


@_row(Need.OPTIONAL, "jax._src.pjit:_infer_params")
def latest_jit_calls(hooks: Hooks, infer: Function) -> Function:
    """`check` traces a jitted function afresh, and for that needs its arguments' structure."""
    return jit_calls.noting(infer)


# These spare a call that was seen before the checks that JAX made then.

_NO_JAXPR = types.SimpleNamespace(effects=(), consts=())


def _finished(result: object) -> tuple[object, ...]:
    """What `jit`'s Python path returns when there is no executable for its C++ path to keep."""
    return result, (), None, (), _NO_JAXPR, None, None, ()


def _jit_caller(infer: Function) -> Function:
    def call(fun: Function, info: object, args: PyTree, kwargs: PyTree) -> PyTree:
        found, flat = infer(fun, info, args, kwargs)
        return jax.tree.unflatten(found.out_tree, tracing.jit_primitive.bind(*flat, **found.params))

    return call


class TracedCall(NamedTuple):
    """A call of a jitted function, with what JAX has traced for it and its flat arguments."""

    fun: Function
    info: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    found: Any  # It has the `params` of the `jit` primitive, the `out_tree` and `consts`.
    flat: list[Value]


class _Traced:
    """A function for `jax.jit` that stands for a jaxpr which JAX has already traced."""

    def __init__(self, call: TracedCall, prepare: Function) -> None:
        results = [0] * call.found.out_tree.num_leaves
        self.found, self.prepare = (
            call.found._replace(out_tree=jax.tree.structure(results)),
            prepare,
        )
        self.__name__ = self.__qualname__ = call.found.params["name"]

    def __call__(self, *flat: Value) -> list[Value]:
        return tracing.jit_primitive.bind(*self.prepare(flat), **self.found.params)


def flat_jit(call: TracedCall, prepare: Function) -> Function:
    """A function of flat arguments that runs the call's own executable, by JAX's C++ dispatch.

    Its arguments must have the call's types. Where Python handles them, they go through `prepare`.
    """
    return jax.jit(_Traced(call, prepare))


def same_jit(call: TracedCall) -> Function:
    """The jitted function that was called, or one that shares its caches."""
    return private.cpp_pjit(call.fun, call.info)


def until_caches_are_cleared(call: TracedCall) -> Callable[[], object]:
    """A function that gives None once JAX may have to trace the call's function again."""
    entry = private.infer_params_cached(call.fun, None, None, (), None)
    entry.pjit_params = entry.pjit_params or _Token()
    return weakref.ref(entry.pjit_params)


class _Token:
    pass


def _intercepted(
    hooks: Hooks,
    infer: Function,
    call: Function,
    fun: Any,
    info: object,
    args: PyTree,
    kwargs: PyTree,
) -> tuple[Any, Any]:
    """What `infer` gives, or else None and the call's result, if lazy mode has made the call."""
    if (result := hooks.shortcut(fun, info, call, args, kwargs)) is not None:
        return None, result
    found, flat = infer(fun, info, args, kwargs)
    if type(trace := tracing.state.trace) is hooks.trace_type:
        try:
            results = hooks.dispatch(trace, TracedCall(fun, info, args, kwargs, found, flat))
        except private.DeviceAssignmentMismatchError:
            results = None  # Nothing has run, and JAX's own path words the error.
        if results is not None:
            return None, found.out_tree.unflatten(results)
    return found, flat


@_row(Need.OPTIONAL, "jax._src.pjit:_infer_params", "jax._src.pjit:_run_python_pjit")
def jit(hooks: Hooks, infer: Function, run: Function) -> tuple[Function, Function]:
    repeat, call, state, lazy = hooks.repeat, _jit_caller(infer), tracing.state, hooks.trace_type

    def infer_params(fun: Any, info: object, args: PyTree, kwargs: PyTree) -> PyTree:
        # `repeat` knows a call by its traceback, so it never mistakes `lower` for one.
        result = (
            repeat(trace, fun, info, args, kwargs) if type(trace := state.trace) is lazy else None
        )
        if result is not None:
            return None, result
        if type(fun) is _Traced:
            return fun.found, fun.prepare(args)
        if sys._getframe(1).f_code.co_name != "cache_miss":  # It is `lower` or `eval_shape`.
            return infer(fun, info, args, kwargs)
        return _intercepted(hooks, infer, call, fun, info, args, kwargs)

    def run_pjit(found: Any, flat: Any, *rest: object) -> PyTree:
        return _finished(flat) if found is None else run(found, flat, *rest)

    return infer_params, run_pjit


@_row(
    Need.OPTIONAL,
    "jax._src.pjit:_python_pjit_helper",
    "jax._src.pjit:_get_fastpath_data",
    "jax._src.pjit:_infer_params",
    fixed_in=(0, 10),
)
def older_jit(
    hooks: Hooks, helper: Function, fast_path: Function, infer: Function
) -> tuple[Function, Function, Function]:
    repeat, call, state, lazy = hooks.repeat, _jit_caller(infer), tracing.state, hooks.trace_type
    inferred = threading.local()  # What `helper` is about to ask for.

    def pjit_helper(fun: Any, info: object, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        result = (
            repeat(trace, fun, info, args, kwargs) if type(trace := state.trace) is lazy else None
        )
        if result is not None:
            return _finished(result)
        if type(fun) is _Traced:
            inferred.pair = fun.found, fun.prepare(args)
        else:
            found, flat = _intercepted(hooks, infer, call, fun, info, args, kwargs)
            if found is None:
                return _finished(flat)
            inferred.pair = found, flat
        return helper(fun, info, *args, **kwargs)

    def infer_params(*given: Any) -> PyTree:
        pair = vars(inferred).pop("pair", None)
        return pair if pair and sys._getframe(1).f_code is helper.__code__ else infer(*given)

    return (
        pjit_helper,
        lambda ran, *rest: None if ran is None else fast_path(ran, *rest),
        infer_params,
    )


@_row(Need.OPTIONAL, "jax._src.pjit:_infer_input_type")
def jit_input_types(hooks: Hooks, original: Function) -> Function:
    lazy: Any = hooks.array_type
    typeof = jax.typeof
    arrays = {lazy, private.ArrayImpl}

    def input_types(fun: Function, debug: object, args: Sequence[Value]) -> PyTree:
        if not arrays.issuperset(map(type, args)):
            return original(fun, debug, args)
        return tuple([x.aval if type(x) is lazy else typeof(x) for x in args])

    return input_types


@_row(Need.OPTIONAL, "jax:custom_jvp.__call__")
def custom_jvp(hooks: Hooks, original: Function) -> Function:
    @functools.lru_cache(maxsize=256)
    def options(static: tuple[int, ...]) -> object:
        return types.SimpleNamespace(static_argnums=static, static_argnames=())

    def call(fun: Function, _: object, args: PyTree, kwargs: PyTree) -> PyTree:
        return original(fun, *args, **kwargs)

    @functools.wraps(original)
    def patched(self: Any, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        result = hooks.shortcut(self, options(tuple(self.nondiff_argnums)), call, args, kwargs)
        return original(self, *args, **kwargs) if result is None else result

    return patched


@_row(Need.OPTIONAL, "jax._src.numpy.array_constructors:ArrayImpl")
def asarray(hooks: Hooks, original: type) -> tuple[type, ...]:
    """Since jax 0.12, `jnp.asarray` hands an instance of this class straight back."""
    return original, hooks.array_type, hooks.tracer_type


@_row(Need.LIBRARY, "flax.core.scope:jax")
def flax_shape_check(hooks: Hooks, module: types.ModuleType) -> types.ModuleType:
    """On every call of a model, Flax traces each parameter's initializer to check its shape."""

    def eval_shape(fn: Function, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if not (args or kwargs) and hooks.is_recording():
            with contextlib.suppress(Exception):  # JAX's own path raises the error that users know.
                return tracing.shapes_of(fn)
        return jax.eval_shape(fn, *args, **kwargs)

    return _with(module, eval_shape=eval_shape)


@_row(
    Need.OPTIONAL,
    "jax._src.api:_vjp" if jaxprs.VERSION < (0, 10) else "jax._src.api:vjp",
    "jax._src.custom_derivatives:_maybe_perturbed",
)
def tape(hooks: Hooks, original: Function, perturbed: Function) -> tuple[Function, Function]:
    """`grad` runs on the tape, and `closure_convert` knows that its values are differentiated."""

    @functools.wraps(original)
    def vjp(fun: Function, *primals: PyTree, **options: object) -> PyTree:
        caller, result = sys._getframe(1), None
        if caller.f_code.co_name == "value_and_grad_f" and not caller.f_locals.get("with_logs"):
            result = hooks.vjp(getattr(fun, "call_wrapped", fun), primals, **options)
        return original(fun, *primals, **options) if result is None else result

    return vjp, lambda x: type(x) is hooks.tracer_type or perturbed(x)


# These mend a rule of an older JAX, in a `with row.applied():` block.


@_row(Need.TEMPORARY, "jax._src.interpreters.ad:fancy_transposes[scan]", fixed_in=(0, 11))
def zeros_through_scan(_: None, original: Function) -> Function:
    """`scan` hands its body a symbolic zero that has the shape of the stacked result."""

    def transpose(cotangents: Sequence[Value], /, *args: PyTree, **params: Any) -> PyTree:
        for_body = [
            ad.Zero(ct.aval.update(shape=aval.shape, sharding=aval.sharding))
            if type(ct) is ad.Zero and getattr(ct.aval, "ndim", 0) > getattr(aval, "ndim", 0)
            else ct
            for ct, aval in zip(cotangents, params["jaxpr"].out_avals)
        ]
        return original(for_body, *args, **params)

    return transpose


@_row(Need.TEMPORARY, "jax._src.core:Primitive._true_bind", fixed_in=(0, 10))
def converted_operands(convert: Function, original: Function) -> Function:
    """`bind` passes on its operands without the conversion that is registered for their class."""

    def bind(primitive: Primitive, /, *args: PyTree, **params: Any) -> PyTree:
        return original(primitive, *map(convert, args), **params)

    return bind


@_row(Need.TEMPORARY, "jax.interpreters.ad:primitive_transposes[custom_lin]", fixed_in=(0, 12))
def backward_rule_lines(is_wanted: Callable[[str], bool], original: Function) -> Function:
    """A backward rule in a wanted file keeps its own lines, and not that of the forward call."""

    def transpose(*args: PyTree, bwd: Any, **params: Any) -> PyTree:
        with source_info_util.user_context(None):  # It puts the context back afterwards.
            if (file := bwd.debug_info.func_filename) and is_wanted(file):
                names = source_info_util.current_name_stack()
                tracing.source.context = source_info_util.SourceInfo(None, names)
            return original(*args, bwd=bwd, **params)

    return transpose


@_row(
    Need.TEMPORARY,
    "jax._src.interpreters.partial_eval:custom_staging_rules[jit]",
    fixed_in=(0, 12, 2),
)
def nested_compiler_options(_: None, original: Function) -> Function:
    """A `jit` that has `compiler_options` can be traced."""

    def stage(*args: PyTree, **params: Params) -> PyTree:
        return original(*args, **jaxprs.without_compiler_options(params))

    return stage
