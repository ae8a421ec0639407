"""The objects that a debugged function is given in place of its arguments.

Each holds the same numbers as the argument, and lets recording see more: which of two equal
arguments was used, as in `loss(params, x, x)`, what NumPy computes, and what Python reads.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._compat import Function, PyTree, Value, config, jaxprs, tracing
from ..._values import is_inexact
from .._array import LazyArray, force, lazy_array
from .._record import Session
from .._segment import Segment
from . import _numpy

_LARGEST = 256 << 20  # Bytes. A larger NumPy array may be a data set that no device has room for.


class StandIns:
    """Makes the stand-ins of one call's arguments.

    A function may change a dict, a list or a dataclass that it is given, so those are not copied.
    They hold the stand-ins for the time of the call. Any other mutable object is left as it is.
    """

    def __init__(self, session: Session, follower: _numpy.Follower, jitted: bool) -> None:
        self._follower, self._jitted = follower, jitted
        self._segment = Segment(session, config.settings(), 0)  # It only gives addresses.
        self._seen: set[int] = set()
        self._writes: dict[int, list[int]] = {}
        self._originals: dict[int, tuple[Any, Any]] = {}  # Each stand-in and its original, by `id`.
        self._mutable: dict[int, Any] = {}

    def of(self, node: PyTree) -> PyTree:
        """The stand-in of an argument, or of a part of one."""
        if id(node) in self._mutable:
            return node
        if jax.tree_util.all_leaves([node]):
            stand_in = self._of_leaf(node)
        elif isinstance(node, tuple | Mapping) and not isinstance(node, dict):
            children, tree = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
            stand_ins = list(map(self.of, children))
            same = all(map(operator.is_, stand_ins, children))
            stand_in = node if same else jax.tree.unflatten(tree, stand_ins)
        else:
            frozen = getattr(getattr(node, "__dataclass_params__", None), "frozen", False)
            stand_in = copy.copy(node) if frozen else self._mutable.setdefault(id(node), node)
            _replace_children(stand_in, self.of)
        self._originals[id(stand_in)] = stand_in, node
        return stand_in

    def restore(self) -> None:
        """Put the originals back in the containers that were changed."""

        def original(x: Value) -> PyTree:
            return self._originals[id(x)][1] if id(x) in self._originals else _numpy.plain(x)

        for container in self._mutable.values():
            _replace_children(container, original)

    def _of_leaf(self, x: Value) -> PyTree:
        if type(x) is float:
            # A new object can be told from equal ones, and `jit` keeps one that is converted.
            return tracing.canonical(x * 1.0) if self._jitted else x * 1.0
        if type(x) is np.ndarray and x.dtype.kind in "biufcV" and x.nbytes <= _LARGEST:
            if x.dtype.kind == "V" and not is_inexact(x.dtype):
                return x
            _numpy.register()
            with jaxprs.eagerly(), jax.transfer_guard("allow"), np.errstate(over="ignore"):
                array = self._lazy(tracing.to_device(x.copy()))
            return self._follower.follow(x, array, self._writes.setdefault(id(x), [0]), exact=True)
        if type(force(x)) is not tracing.RealArray or not is_inexact(x.dtype):
            return x
        with jaxprs.eagerly():
            return self._lazy(jnp.array(force(x)) if id(force(x)) in self._seen else force(x))

    def _lazy(self, real: jax.Array) -> LazyArray:
        """The same buffer, as an array that tells when it is read."""
        self._seen.add(id(real))
        return lazy_array(real.aval, self._segment, len(self._seen), real)


def _replace_children(node: PyTree, change: Function) -> None:
    children: Iterator[tuple[Any, Any]]
    if isinstance(node, dict | list):
        children = iter(list(node.items() if isinstance(node, dict) else enumerate(node)))
        assign: Any = node.__setitem__
    elif dataclasses.is_dataclass(node):
        leaves = set(map(id, jax.tree.leaves(node)))  # A static field holds none of them.
        fields = (
            (field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)
        )
        children = (pair for pair in fields if leaves & set(map(id, jax.tree.leaves(pair[1]))))
        assign = functools.partial(object.__setattr__, node)
    else:
        return
    for key, child in children:
        if (changed := change(child)) is not child:
            assign(key, changed)
