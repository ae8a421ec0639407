"""Every use of JAX's private modules, and every difference between JAX's versions.

`private` finds each private name, and stands in for one that has moved. `patches` is the table of
all that toolkit replaces in JAX and its libraries. The others give
each difference between releases one function, so that callers never ask for a version. Other
folders import those modules whole, as in `jaxprs.loop_form(...)`.
"""

from .aliases import Aval, Device, DType, Eqn, Function, Jaxpr, Params, Primitive, PyTree, Value
