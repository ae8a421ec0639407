"""What runs a loaded node, on this JAX and on whatever devices it has."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._compat import Function, Params, Value, jaxprs, primitives
from ..._compat.meshes import Manual
from ...errors import UnavailableError
from .._interpret import evaluate
from .._ir import Body, is_float
from .._symbolic import Sized, solve_sizes
from ._saved import SavedJaxpr


@dataclasses.dataclass(frozen=True)
class SavedSettings:
    """Stands for a node's `context`: the settings of JAX that it runs under."""

    x64: bool
    threefry_partitionable: bool

    @property
    def manager(self) -> contextlib.AbstractContextManager[None]:
        return primitives.settings(self.x64, self.threefry_partitionable)


@dataclasses.dataclass(frozen=True)
class LoadedPrimitive:
    """Stands for a node's primitive, so that its parameters can stay as they were saved."""

    name: str
    release: str  # Of the JAX that saved it.
    body: Body | None = None  # What it computes, if that is no primitive of JAX's own.
    pullback: Body | None = None  # From inputs and cotangents to cotangents, by its custom rule.
    lost: bool = False  # It could not be stored.
    silent: bool = False  # It has no outputs.
    # For a lost callback in a branch: its outputs' types. It fails only if the branch is taken.
    deferred: tuple[jax.ShapeDtypeStruct, ...] | None = None
    multiple_results = True

    def get_bind_params(self, params: Params) -> Params:
        return params

    def bind(self, *args: Value, **params: Any) -> Sequence[Value]:
        if self.deferred is not None:
            return jax.pure_callback(self._refuse, self.deferred, vmap_method="broadcast_all")
        if self.lost:
            self._refuse()
        if self.silent and self.name != "addupdate":  # A print, a summary or a check.
            return ()
        if self.body and self.name == "shard_map":
            local = functools.partial(_run, self.body)
            return Manual.of(params).map(local, params["in_specs"], [*params["out_specs"]])(*args)
        if self.body:
            return self._with_rule(self.body, args)
        primitive = primitives.by_name().get(self.name)
        if rule := PORTABLE.get(self.name) or (not primitive and _NEWER.get(self.name)):
            return jax.tree.leaves(rule(*args, **params))
        try:
            if not primitive:
                raise ValueError(f"it has no {self.name}")
            if self.release != jax.__version__:
                params = primitives.fit(self.name, params)
            closed = self.name in primitives.TAKE_CLOSED_JAXPRS
            return jaxprs.bind(
                primitive, args, {k: _with_jaxprs(v, closed) for k, v in params.items()}
            )
        except (TypeError, ValueError) as error:
            raise UnavailableError(
                f"jax {jax.__version__} cannot run this {self.name}: {error}. "
                f"The file was saved on jax {self.release}, so open it there."
            ) from error

    def _refuse(self) -> NoReturn:
        raise UnavailableError(
            f"{self.name} runs code that a saved file cannot hold. Fetch only what does not "
            "depend on it, or feed its result with `subgraph`."
        )

    def _with_rule(self, body: Body, args: Sequence[Value]) -> Sequence[Value]:
        def backward(args: Sequence[Value], cotangents: Sequence[Value]) -> tuple[Value, ...]:
            if self.pullback is None:
                raise UnavailableError(
                    "A derivative here needs a Python rule, which the file lacks. "
                    "Ask for this gradient where the model's code is."
                )
            given = [ct for ct, tensor in zip(cotangents, body.results) if is_float(tensor)]
            found = iter(_run(self.pullback, *args, *given))
            return tuple(next(found) if is_float(p.outputs[0]) else None for p in body.parameters)

        function = jax.custom_vjp(lambda *args: _run(body, *args))
        function.defvjp(lambda *args: (_run(body, *args), args), backward)
        return function(*args)


def _run(body: Body, *args: Value) -> list[Value]:
    inputs = [node.outputs[0] for node in body.parameters]
    sizes = solve_sizes(inputs, list(map(np.shape, args)), [tensor.name for tensor in inputs])
    return evaluate(body, args, tap=Sized(sizes) if sizes else None)[0]


def _with_jaxprs(value: Any, closed: bool) -> object:
    """A parameter as JAX takes it, with each saved body traced to a jaxpr again."""
    if type(value) is primitives.classes()["LinearSolveTuple"]:
        return type(value)(*(_with_jaxprs(part, closed) for part in value))
    if not isinstance(value, SavedJaxpr):
        return value
    if "jaxpr" not in vars(value):  # JAX's caches go by a jaxpr's identity.
        avals = [node.outputs[0].aval for node in value.body.parameters]
        run = functools.partial(_run, value.body)
        vars(value)["jaxpr"] = primitives.to_jaxpr(run, avals, closed)
    return vars(value)["jaxpr"]


def _identity(*args: Value, **_: object) -> Value:
    return args


def _reduce(collective: Function) -> Function:
    return lambda *xs, axes, axis_index_groups=None, **_: collective(
        xs, axes, axis_index_groups=axis_index_groups
    )


def _all_gather(
    x: Value, *, axis_name: Hashable, all_gather_dimension: int, tiled: bool, **p: Any
) -> Value:
    groups = p.get("axis_index_groups")
    return lax.all_gather(
        x, axis_name, axis=all_gather_dimension, tiled=tiled, axis_index_groups=groups
    )


def _permute(
    x: Value, *, axis_name: Hashable, perm: Sequence[tuple[int, int]], **_: object
) -> Value:
    everyone = lax.all_gather(x, axis_name)
    senders = np.full(len(everyone), len(everyone))
    senders[[to for _, to in perm]] = [source for source, _ in perm]
    sender = jnp.asarray(senders)[lax.axis_index(axis_name)]
    return everyone.at[sender].get(mode="fill", fill_value=0)


def _top_k(x: Value, *, k: int, axis: int = -1, **_: object) -> Value:
    return [jnp.moveaxis(y, -1, axis) for y in lax.top_k(jnp.moveaxis(x, axis, -1), k)]


def _ref_access(access: Function, values: int) -> Function:
    """`index` holds integers, `("at", i)` for operand i, and `(start, size, stride)`."""

    def rule(ref: Value, *args: Value, index: Sequence[object]) -> Value:
        def entry(part: object) -> Value:
            if not isinstance(part, tuple):
                return part
            return (
                args[values + part[1]]
                if part[0] == "at"
                else primitives.ref_slice(*map(entry, part))
            )

        return access(ref, tuple(map(entry, index)), *args[:values])

    return rule


# Operations that go through JAX's public functions, whichever release saved them.
PORTABLE: dict[str, Function] = {
    **dict.fromkeys(
        ["device_put", "reshard", "sharding_constraint", "layout_constraint"], _identity
    ),
    **dict.fromkeys(["pvary", "stage", "xla_metadata_value", "name"], _identity),
    **dict.fromkeys(["psum", "psum_invariant"], _reduce(lax.psum)),
    "pmax": _reduce(lax.pmax),
    "pmin": _reduce(lax.pmin),
    **dict.fromkeys(["all_gather", "all_gather_invariant"], _all_gather),
    "ppermute": _permute,
    "top_k": _top_k,
    "empty": lambda *, shape, dtype, **_: jnp.zeros(shape, dtype),
    "empty2": lambda *, dtype, **_: jnp.zeros((), dtype),
    "new_ref": lambda x, **_: jax.new_ref(jnp.array(x)),
    "freeze": lambda ref, **_: ref[...],
    "get": _ref_access(jax.ref.get, 0),
    "swap": _ref_access(jax.ref.swap, 1),
    "addupdate": _ref_access(jax.ref.addupdate, 1),
}

# Primitives that older releases lack, since a cluster's JAX is often newer than a notebook's.
_NEWER: dict[str, Function] = {
    "conj": lambda x, **_: jnp.conj(x),
    "log2": lambda x, **_: jnp.log2(x),
    "one_minus_square": lambda x, **_: (1 - x) * (1 + x),
    "polynomial": lambda x, *terms, **_: functools.reduce(lambda y, c: y * x + c, terms[::-1]),
    "random_gamma_grad": lambda a, x, **_: lax.random_gamma_grad(a, x),
    "stack": lambda *xs, axis: jnp.stack(xs, axis),
    "tile": lambda x, *, reps: jnp.tile(x, reps),
    "unstack": lambda x, *, axis: jnp.unstack(x, axis=axis),
}
