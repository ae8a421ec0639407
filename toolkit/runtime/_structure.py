"""Keys that are equal for equal computations, whatever Python objects hold them."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from .._compat import Device, Jaxpr, Params, Primitive, Value, jaxprs, primitives, tracing
from .._source import is_user_file
from ..graph import Trait, ops_with

_LARGEST_CONSTANT = 4096  # Elements. A function of JAX's that captured more runs as it is.
_HOLD_BODIES = ops_with(Trait.CONTROL_FLOW) | {
    "shard_map",
    "remat2",
}  # The tape leaves them to JAX.
# With JAX's primitives on data, these are all that lazy mode delays and fuses.
_FUSED = ops_with(Trait.CONTROL_FLOW | Trait.INLINED | Trait.CUSTOM_RULE | Trait.PLACES)
_FUSED = (_FUSED | {"jit", "shard_map"}) - {"device_put", "layout_constraint"}


@dataclasses.dataclass(eq=False)
class Contents:
    """What an operation holds, at any depth. Equal jaxprs share one, so it serves as their key."""

    equations: int = 0
    fusable: bool = True
    effectful: bool = False
    control_flow: bool = False
    users_code: bool = False  # The user's lines, or a derivative rule that may be the user's.
    devices: tuple[Device, ...] | None = None  # Those that its parameters name.

    def add(self, other: Contents) -> None:
        self.equations += other.equations
        self.fusable &= other.fusable
        self.effectful |= other.effectful
        self.control_flow |= other.control_flow
        self.users_code |= other.users_code
        self.devices = self.devices or other.devices


_by_identity: weakref.WeakKeyDictionary[Jaxpr, Contents] = weakref.WeakKeyDictionary()
_by_structure: weakref.WeakValueDictionary[Hashable, Contents] = weakref.WeakValueDictionary()
_snapshots: weakref.WeakKeyDictionary[Jaxpr, Jaxpr] = weakref.WeakKeyDictionary()


def is_jax_own(jaxpr: Jaxpr) -> bool:
    return jaxprs.defined_in(jaxpr).startswith(jaxprs.JAX_DIR)


def with_snapshots(params: Params) -> Params:
    """The parameters, with the NumPy data that their jaxprs captured as it was at first sight."""
    if all(map(is_jax_own, jaxprs.jaxprs_in(params))):
        return params
    return jaxprs.map_constants(tracing.host_copy, params, _snapshots)


def equation_key(primitive: Primitive, params: Params, found: Contents) -> Hashable:
    """The key of one equation. What it holds is added to `found`."""
    name = primitive.name
    found.equations += 1
    found.fusable &= name in _FUSED or primitives.by_name().get(name) is primitive
    found.control_flow |= name in _HOLD_BODIES
    if not jaxprs.RULE_PARAMETERS.isdisjoint(params):
        found.users_code |= not jaxprs.has_own_jvp_rule(params)
    return primitive, *[
        (k, _freeze(v, found)) for k, v in params.items() if k not in jaxprs.RULE_PARAMETERS
    ]


def _freeze(value: Value, found: Contents) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple([_freeze(item, found) for item in value])
    if hasattr(value, "eqns"):
        found.add(inner := contents(value))
        return inner
    mesh = getattr(value, "mesh", value)
    if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty:
        found.devices = tuple(mesh.devices.flat)
    elif isinstance(value, tracing.OneDevice):
        found.fusable = False
    try:
        hash(value)
    except TypeError:
        found.fusable = False
        return id(value)
    return value


def contents(closed: Jaxpr, anonymous: bool = False) -> Contents:
    """What a jaxpr holds. Unless it is `anonymous`, the function that it came from counts too."""
    if (known := _by_identity.get(closed)) is not None:
        return known
    jaxpr, consts = jaxprs.open_jaxpr(closed)
    file, numbers = jaxprs.defined_in(jaxpr), dict[Any, int]()
    found = Contents(users_code=bool(file) and is_user_file(file) and not anonymous)
    jax_own = anonymous or is_jax_own(jaxpr)

    def atoms(items: Iterable[Any]) -> tuple[Hashable, ...]:
        return tuple(
            (atom.aval, _constant(atom.val, found, jax_own))
            if isinstance(atom, jaxprs.Literal)
            else numbers.setdefault(atom, len(numbers))
            for atom in items
        )

    variables = *jaxpr.constvars, *jaxpr.invars
    parts = [
        anonymous or jaxpr.debug_info.func_src_info,
        atoms(variables),
        *(var.aval for var in variables),
    ]
    parts += [_constant(value, found, jax_own) for value in consts]
    for eqn in jaxpr.eqns:
        if (
            not all(map(jaxprs.only_marks_a_collective, eqn.effects))
            or eqn.primitive.name == "pure_callback"
        ):
            found.fusable, found.effectful = False, True
        key = equation_key(eqn.primitive, eqn.params, found)
        parts.append((key, eqn.ctx, eqn.source_info.name_stack, atoms((*eqn.invars, *eqn.outvars))))
    if found.fusable:
        found = _by_structure.setdefault((*parts, atoms(jaxpr.outvars)), found)
    _by_identity[closed] = found
    return found


def _constant(value: Value, found: Contents, jax_own: bool) -> Hashable:
    """An array that a user's code captured may have changed since JAX compiled it in."""
    if isinstance(value, jax.Array | jax.Ref) or np.size(value) > (
        _LARGEST_CONSTANT if jax_own else 1
    ):
        found.fusable = False
        return id(value)
    return np.asarray(value).tobytes()


def is_users(params: Params) -> bool:
    """Whether a `jit` call is one that a user or their framework asked for."""
    return not (is_jax_own(params["jaxpr"]) or jaxprs.is_inlined(params))


def takes_from_outside(closed: Jaxpr) -> bool:
    """Whether a jaxpr has an effect that gives it a value, as a callback's result or a ref does."""
    for eqn in jaxprs.open_jaxpr(closed)[0].eqns:
        if jaxprs.has_effects(eqn):
            if any(isinstance(x.aval, jaxprs.AbstractRef) for x in eqn.invars):
                return True
            inner = list(jaxprs.jaxprs_in(eqn.params))
            if any(map(takes_from_outside, inner)) if inner else eqn.outvars:
                return True
    return False


def captured_bytes(closed: Jaxpr) -> int:
    """About what keeping a jaxpr costs: its equations, and twice the arrays that it captured."""
    jaxpr, consts = jaxprs.open_jaxpr(closed)
    literals = (x.val for eqn in jaxpr.eqns for x in eqn.invars if isinstance(x, jaxprs.Literal))
    inner = (captured_bytes(body) for eqn in jaxpr.eqns for body in jaxprs.jaxprs_in(eqn.params))
    arrays = (getattr(x, "val", x) for x in (*consts, *literals) if not isinstance(x, jax.Ref))
    return 2 * sum(getattr(x, "nbytes", 0) for x in arrays) + 100 * len(jaxpr.eqns) + sum(inner)
