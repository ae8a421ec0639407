"""Names for the objects that cross JAX's border, whose classes change between its releases."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Aval: TypeAlias = Any  # An abstract value: the type of an array, a ref or a token.
Value: TypeAlias = Any  # What has such a type: an array, a tracer, a ref or a Python number.
DType: TypeAlias = Any  # NumPy's, or one of JAX's extended dtypes, such as that of a key.
Jaxpr: TypeAlias = Any  # With its constants or without. Since jax 0.12 one class serves both.
Eqn: TypeAlias = Any
Primitive: TypeAlias = Any
Params: TypeAlias = Mapping[str, Any]  # A primitive's parameters.
Device: TypeAlias = Any
PyTree: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]  # A function of pytrees, such as one that JAX traces.
