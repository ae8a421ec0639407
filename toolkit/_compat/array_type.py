"""Teaching JAX another type of array."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jax.interpreters import mlir

from . import jaxprs, private
from .aliases import Function, Value

ARRAY_OPERATORS: dict[str, Function] = private.array_operators
At: Any = private.IndexUpdateHelper
IndexUpdate: Any = private.IndexUpdateRef

_ABSENT = object()


def register_array(cls: Any, force: Callable[[Any], Any], listeners: Sequence[Function]) -> None:
    """Teach JAX an array type, whose `_real` is a real array or None.

    The `listeners` are told of each such array that JAX hands to a compiled program by itself.
    """
    private.set_array_attributes(cls)
    if jaxprs.VERSION >= (0, 10):  # Spares `__getattr__`. Older versions would call the None.
        cls.__jax_array__ = cls.dimension_as_value = None
    private.pytype_aval_mappings[cls] = operator.attrgetter("aval")
    private.canonicalize_value_handlers[cls] = lambda x: x

    def taken(x: Value) -> Any:
        for notify in listeners:
            notify(x)
        return force(x)

    private.shard_arg_handlers[cls] = lambda xs, *rest: private.shard_args(*rest, [*map(taken, xs)])

    def constant(x: Value, *args: Any, **kwargs: Any) -> Any:
        return private.get_constant_handler(type(force(x)))(force(x), *args, **kwargs)

    mlir.register_constant_handler(cls, constant)  # type: ignore[arg-type]
    state, eager, absent = private.trace_ctx, private.eval_trace, ((_ABSENT,), None)

    def flatten(x: Value) -> tuple[Any, None]:
        """Lets jit's C++ dispatch see through an array that has its value, or give up early."""
        if x._real is None or state.trace is not eager:
            return absent
        return (taken(x) if listeners else x._real,), None

    private.dispatch_registry.register_node(cls, flatten, lambda _, xs: xs[0], None)


def register_conversion(cls: type, convert: Callable[[Any], Any]) -> None:
    """Have JAX compute with `convert(x)` wherever it is given an `x` of this class."""
    private.canonicalize_value_handlers[cls] = lambda x: private.canonicalize_value(convert(x))


def is_probing() -> bool:
    """Whether JAX itself asked for the attribute that is being looked up two calls further out."""
    return sys._getframe(3).f_code.co_filename.startswith(jaxprs.JAX_DIR)
