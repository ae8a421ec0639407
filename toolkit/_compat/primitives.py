"""Finding primitives by name, and fitting parameters from one JAX release to another."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core, random

from . import jaxprs, private
from .aliases import Aval, Eqn, Function, Jaxpr, Params, Primitive, Value

# Only these modules' primitives are ever bound by name. None of them calls out of XLA.
_MODULES = tuple(
    f"jax._src.{name}"
    for name in ("lax.", "prng", "random", "ad_util", "ad_checkpoint", "export.shape_poly")
)
_NOT_DATA = {"call_hi_primitive", "eval_jaxpr", "remat2", "scan", "while", "cond"}

_CLASSES = """AccuracyMode DotAlgorithmPreset FftType GatherScatterMode Precision RandomAlgorithm
    RoundingMethod Tolerance RaggedDotDimensionNumbers ConvDimensionNumbers GatherDimensionNumbers
    ScatterDimensionNumbers"""

# Calls in all but name, each with its own derivative. `linear_solve` is Lineax's.
HOLD_CODE = {"composite", "custom_linear_solve", "custom_vmap_call", "linear_call", "linear_solve"}
TAKE_CLOSED_JAXPRS = {"custom_linear_solve", "reduce"}

# Parameters that choose how to compute, and not what.
HINTS = {"accuracy", "algorithm", "enable_eigvec_derivs", "implementation", "unroll", "use_magma"}
_NEUTRAL = {"num_streams": 1}

_X = np.ones((2, 2), np.float32)
_I: Any = np.zeros(2, np.int32)
_EXAMPLES: dict[str, Callable[[Any], Any]] = {
    "argmax": lambda x: x.argmax(),
    "argmin": lambda x: x.argmin(),
    "broadcast_in_dim": lambda x: lax.broadcast(x, (2,)),
    "concatenate": lambda x: lax.concatenate([x, x], 0),
    "conv_general_dilated": lambda x: lax.conv(x[None], x[None], (1,), "SAME"),
    "convert_element_type": lambda x: x.astype(np.int32),
    "dot_general": lambda x: x @ x,
    "dynamic_slice": lambda x: lax.dynamic_slice(x, _I, (1, 1)),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, x, _I),
    "gather": lambda x: x[_I],
    "integer_pow": lambda x: x**3,
    "iota": lambda x: lax.iota(np.int32, 2),
    "pad": lambda x: lax.pad(x, 0.0, [(1, 1, 0)] * 2),
    "ragged_dot_general": lambda x: lax.ragged_dot(x, jax.numpy.stack([x, x]), _I),
    "random_bits": lambda x: jax.random.bits(jax.random.key(0)),
    "random_fold_in": lambda x: jax.random.fold_in(jax.random.key(0), 1),
    "random_gamma": lambda x: jax.random.gamma(jax.random.key(0), x),
    "random_split": lambda x: jax.random.split(jax.random.key(0)),
    "reduce_and": lambda x: x.all(),
    "reduce_max": lambda x: x.max(),
    "reduce_min": lambda x: x.min(),
    "reduce_or": lambda x: x.any(),
    "reduce_prod": lambda x: x.prod(),
    "reduce_sum": lambda x: x.sum(),
    "reshape": lambda x: x.reshape(4),
    "rev": lambda x: lax.rev(x, [0]),
    "scatter": lambda x: x.at[_I].set(1),
    "scatter-add": lambda x: x.at[_I].add(1),
    "scatter-max": lambda x: x.at[_I].max(1),
    "scatter-min": lambda x: x.at[_I].min(1),
    "scatter-mul": lambda x: x.at[_I].multiply(1),
    "scatter-sub": lambda x: x.at[_I].subtract(1),
    "slice": lambda x: lax.slice(x, (0, 0), (1, 1)),
    "split": lambda x: lax.split(x, (1, 1)),
    "squeeze": lambda x: x[None].squeeze(),
    "transpose": lambda x: x.T,
}


@functools.cache
def classes() -> dict[str, Any]:
    """The enums and records that parameters may be, under names that never change."""
    solve = jax.make_jaxpr(lambda b: lax.custom_linear_solve(lambda x: x, b, lambda _, x: x))(1.0)
    found = {name: getattr(lax, name, None) for name in _CLASSES.split()}
    found["SvdAlgorithm"] = lax.linalg.SvdAlgorithm
    return found | {"LinearSolveTuple": type(solve.eqns[-1].params["jaxprs"])}


def token_type() -> Any:
    return jax.make_jaxpr(lax.create_token)().out_avals[0]


def ref_slice(start: Any, size: Any, stride: int) -> Any:
    """One dimension of an index into a ref."""
    from jax.experimental import pallas

    return pallas.Slice(start, size, stride)


def ref_index(tree: Any) -> tuple[object, ...] | None:
    """The `tree` parameter of a ref's read or write as plain data. None for a view of a view.

    Each dimension is an integer, `("at", i)` for index operand i, or `(start, size, stride)`.
    """
    views = tree.unflatten([("at", i) for i in range(tree.num_leaves)])
    if len(views) > 1 or not all(hasattr(view, "indices") for view in views):
        return None
    parts = views[0].indices if views else ()
    return tuple((p.start, p.size, p.stride) if hasattr(p, "stride") else p for p in parts)


@functools.cache
def by_name() -> dict[str, Any]:
    """The primitives of this JAX that compute with data alone."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_MODULES)]
    found = (value for module in modules for value in vars(module).values())
    return {p.name: p for p in found if isinstance(p, core.Primitive) and p.name not in _NOT_DATA}


@functools.cache
def _defaults(op: str) -> Mapping[str, Any] | None:
    """The parameters that this JAX gives `op` in a plain use, found by tracing one."""
    public = getattr(lax, op, None) or getattr(lax.linalg, op, None)
    guesses = [public, lambda x: public(x, x)] if public else []
    for example in [_EXAMPLES[op]] if op in _EXAMPLES else guesses:
        try:
            with settings(False, True):
                jaxprs_left = [jax.make_jaxpr(example)(_X).jaxpr]
        except Exception:  # The function takes other arguments.
            continue
        for jaxpr in jaxprs_left:
            for eqn in jaxpr.eqns:
                if eqn.primitive.name == op:
                    return eqn.params
            inner = (x for eqn in jaxpr.eqns for x in jaxprs.jaxprs_in(eqn.params))
            jaxprs_left += [jaxprs.open_jaxpr(x)[0] for x in inner]
    return None


def fit(op: str, params: Params) -> dict[str, Any]:
    """Parameters from another release, as this one takes them. It raises if meaning is lost."""
    if (defaults := _defaults(op)) is None:
        return dict(params)
    for name in params.keys() - defaults.keys() - HINTS:
        if params[name] not in (None, False, (), _NEUTRAL.get(name)):
            raise ValueError(f"its {op} has no parameter {name}")
    return {name: params.get(name, default) for name, default in defaults.items()}


def expansion(primitive: Primitive, params: Params) -> Function:
    """What a primitive that is not in `by_name` computes, as a function that may be traceable."""
    rule = primitive.to_lojax if "_prim" in params else primitive.impl  # A hijax one, in jax 0.12.
    return functools.partial(rule, **params)


def held_code(eqn: Eqn) -> Jaxpr | None:
    """What one of `HOLD_CODE` runs, as a jaxpr of all its operands. None for any other."""
    if eqn.primitive.name not in HOLD_CODE:
        return None

    def run(*operands: Value) -> Sequence[Value]:
        return eqn.primitive.impl(*operands, **eqn.params)

    run.__name__ = eqn.primitive.name
    try:
        with eqn.ctx.manager:
            return jax.make_jaxpr(run)(*(atom.aval for atom in eqn.invars))
    except Exception:  # A solver is somebody's Python. The node then stays closed.
        return None


def to_jaxpr(fn: Function, avals: Sequence[Aval], closed: bool) -> Any:
    jaxpr = jax.make_jaxpr(fn)(*avals)
    return jaxpr if closed else jaxprs.open_jaxpr(jaxpr)[0]


def key_impl_name(value: Value) -> str | None:
    """The name of a generator of random numbers, given itself or its keys' dtype."""
    impl = getattr(value, "_impl", value)
    return impl.name if isinstance(impl, type(random.threefry_prng_impl)) else None


@functools.cache
def key_dtype(name: str) -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl=name)).dtype


def key_impl(name: str) -> Any:
    return key_dtype(name)._impl


def threefry_partitionable(context: Any) -> bool:
    with context.manager if context else contextlib.nullcontext():
        return bool(jax.config.jax_threefry_partitionable)


@contextlib.contextmanager
def settings(x64: bool, partitionable: bool) -> Iterator[None]:
    with private.enable_x64(x64), jax.threefry_partitionable(partitionable):
        yield


def devices(count: int) -> list[Value] | None:
    """`count` local devices, or None. Before JAX has started, that many CPUs are simulated."""
    if jax.config.jax_num_cpu_devices < 0:
        with contextlib.suppress(RuntimeError):  # JAX has started.
            jax.config.update("jax_num_cpu_devices", count)
    for backend in None, "cpu":
        with contextlib.suppress(RuntimeError):  # There may be no CPU backend.
            if len(found := jax.local_devices(backend=backend)) >= count:
                return found[:count]
    return None
