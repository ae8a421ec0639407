"""The latest call of each jitted function, so that it can be traced afresh."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import weakref

import jax
import numpy as np

from ..aliases import Function, Jaxpr, PyTree


@dataclasses.dataclass(eq=False)
class LatestCall:
    """A call that took `jit`'s Python path. It holds the types of its arrays, and no array."""

    jaxpr: Jaxpr
    arguments: tuple[PyTree, PyTree]
    infer: Function  # Given a function and `arguments`, what JAX would run.
    number: int  # Later calls have larger ones.
    was_traced: bool  # By this very call.

    def trace_afresh(self, fun: Function) -> Jaxpr:
        """Run the function's Python again. JAX's cache goes by identity, so a wrapper misses it."""

        @functools.wraps(fun)
        def afresh(*args: PyTree, **kwargs: PyTree) -> PyTree:
            return fun(*args, **kwargs)

        return self.infer(afresh, *self.arguments)[0].params["jaxpr"]


LATEST = weakref.WeakKeyDictionary[Function, LatestCall]()
_numbers = itertools.count()


def noting(infer: Function) -> Function:
    """JAX's `_infer_params`, with each call put in `LATEST`, unless it is JAX's own or ours."""

    def infer_params(fun: Function, info: object, args: PyTree, kwargs: PyTree) -> PyTree:
        start = next(_numbers)
        found = infer(fun, info, args, kwargs)
        if (getattr(fun, "__module__", None) or "").startswith(("jax.", "toolkit.")):
            return found
        jaxpr, end = found[0].params["jaxpr"], next(_numbers)
        with contextlib.suppress(TypeError):  # Not every callable can be weakly referred to.
            if (call := LATEST.get(fun)) is None or call.jaxpr is not jaxpr:
                again = functools.partial(_infer, infer, info)
                call = LATEST[fun] = LatestCall(
                    jaxpr, jax.tree.map(_type_of, (args, kwargs)), again, 0, False
                )
            # Tracing nearly any function calls others that are jitted, such as `jnp.add`.
            call.number, call.was_traced = end, end > start + 1
        return found

    return infer_params


def _infer(infer: Function, info: object, fun: Function, args: PyTree, kwargs: PyTree) -> PyTree:
    return infer(fun, info, args, kwargs)


def _type_of(leaf: object) -> object:
    if not isinstance(leaf, jax.Array | jax.Ref | np.ndarray):
        return leaf
    weak = getattr(leaf, "weak_type", False)
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype) if type(leaf) is np.ndarray else leaf.dtype
    return jax.ShapeDtypeStruct(leaf.shape, dtype, weak_type=weak)
