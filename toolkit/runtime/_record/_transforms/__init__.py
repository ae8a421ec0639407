"""`grad`, `vmap` and `jvp` in lazy mode, which apply JAX's rule for an operation only once.

Each is a trace whose `record` turns an `Op` into others, and hands those to the trace beneath it.
So they nest in any order. `_tape` records the forward pass of `grad` and `jacrev`, and then the
backward pass. `_vmap` and `_jvp` extend JAX's own traces, on the base in `_extended`.
`_op_derivatives` works out the VJP and the JVP of JAX's own operations. Anything else is left to
JAX, which for the tape happens in `_jax_vjp`.
"""

from ._nesting import TRACERS, TRACES, extend_trace
from ._tape import Taped, vjp
