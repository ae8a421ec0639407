"""`jax.grad` in lazy mode.

`_tape` records the forward pass, and then the backward pass from the VJP of each operation. For
JAX's own operations `_op_vjps` derives that once. Everything else is differentiated by JAX, in
`_jax_vjp`.
"""

from ._tape import Tape, Taped, vjp
