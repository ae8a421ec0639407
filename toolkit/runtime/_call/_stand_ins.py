"""The objects that a debugged function is given in place of its arguments.

Each holds the same numbers as the argument, and lets recording see more: which of two equal
arguments was used, as in `loss(params, x, x)`, what NumPy computes, and what Python reads.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._compat import PyTree, Value, config, jaxprs, tracing
from ..._values import is_inexact
from .._array import LazyArray, force, lazy_array
from .._record import Session
from .._segment import Segment
from . import _numpy

_LARGEST = 256 << 20  # Bytes. A larger NumPy array may be a data set that no device has room for.


class StandIns:
    """Makes the stand-ins of one call's arguments.

    A dict, a list or a dataclass that needs stand-ins is copied, as under `grad`, since the
    function may also have captured it. What the function changes in the copy is changed in the
    original afterwards. Any other mutable object is left as it is.
    """

    def __init__(self, session: Session, follower: _numpy.Follower, jitted: bool) -> None:
        self._follower, self._jitted = follower, jitted
        self._segment = Segment(session, config.settings(), 0)  # It only gives addresses.
        self._seen: set[int] = set()
        self._writes: dict[int, list[int]] = {}
        self._originals: dict[int, tuple[Any, Any]] = {}  # Each stand-in and its original, by `id`.
        self._copies: list[tuple[Any, Any, dict[Any, Any]]] = []  # Original, copy and first items.

    def of(self, node: PyTree) -> PyTree:
        """The stand-in of an argument, or of a part of one."""
        if jax.tree_util.all_leaves([node]):
            stand_in = self._of_leaf(node)
        elif isinstance(node, tuple | Mapping) and not isinstance(node, dict):
            children, tree = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
            stand_ins = list(map(self.of, children))
            same = all(map(operator.is_, stand_ins, children))
            stand_in = node if same else jax.tree.unflatten(tree, stand_ins)
        else:
            items, stand_in = _items(node), node
            new = {key: self.of(x) for key, x in items.items() if _holds_leaves(node, x)}
            if any(x is not items[key] for key, x in new.items()):
                self._copies.append((node, stand_in := copy.copy(node), items))
                _assign(stand_in, new)
        self._originals[id(stand_in)] = stand_in, node
        return stand_in

    def restore(self) -> None:
        """Put the originals back in the copies, and pass on what the function changed in those."""

        def original(x: Value) -> PyTree:
            return self._originals[id(x)][1] if id(x) in self._originals else _numpy.plain(x)

        for node, stand_in, before in self._copies:
            _assign(stand_in, after := {key: original(x) for key, x in _items(stand_in).items()})
            if isinstance(node, list) and len(after) != len(before):
                node[:] = stand_in
                continue
            _assign(node, {k: x for k, x in after.items() if k not in before or x is not before[k]})
            for key in before.keys() - after.keys():
                (node if isinstance(node, dict) else vars(node)).pop(key, None)

    def _of_leaf(self, x: Value) -> PyTree:
        if type(x) is float:
            # A new object can be told from equal ones, and `jit` keeps one that is converted.
            return tracing.canonical(x * 1.0) if self._jitted else x * 1.0
        is_numpy = type(x) is np.ndarray or type(x) in _numpy.SCALARS
        if is_numpy and x.dtype.kind in "biufcV" and x.nbytes <= _LARGEST:
            if x.dtype.kind == "V" and not is_inexact(x.dtype):
                return x
            _numpy.register()
            with jaxprs.eagerly(), jax.transfer_guard("allow"), np.errstate(over="ignore"):
                array = self._lazy(tracing.to_device(np.array(x, order="C")))
            # This view has a `base` of its own, which tells it from the same array captured.
            view = np.lib.stride_tricks.as_strided(x) if isinstance(x, np.ndarray) else x
            writes = self._writes.setdefault(id(x), [0])
            return self._follower.follow(view, array, writes, exact=True)
        if type(force(x)) is not tracing.RealArray or not is_inexact(x.dtype):
            return x
        with jaxprs.eagerly():
            return self._lazy(jnp.array(force(x)) if id(force(x)) in self._seen else force(x))

    def _lazy(self, real: jax.Array) -> LazyArray:
        """The same buffer, as an array that tells when it is read."""
        self._seen.add(id(real))
        return lazy_array(real.aval, self._segment, len(self._seen), real)


def _items(node: PyTree) -> dict[Any, Any]:
    if isinstance(node, dict | list):
        return dict(node.items() if isinstance(node, dict) else enumerate(node))
    if not dataclasses.is_dataclass(node):
        return {}
    names = [field.name for field in dataclasses.fields(node)]
    return getattr(node, "__dict__", {}).copy() or {n: getattr(node, n, None) for n in names}


def _holds_leaves(node: PyTree, child: PyTree) -> bool:
    """Whether JAX sees this item. It does not see a static field of a dataclass."""
    if isinstance(node, dict | list):
        return True
    return not set(map(id, jax.tree.leaves(node))).isdisjoint(map(id, jax.tree.leaves(child)))


def _assign(node: PyTree, items: Mapping[Any, Any]) -> None:
    for key, x in items.items():
        if isinstance(node, dict | list):
            node[key] = x
        else:
            object.__setattr__(node, key, x)
