"""What lazy mode can tell users about their own use of `jax.jit`.

`_recompiles` lists the calls for which JAX traced or compiled a function again, and `_signatures`
says how each differed from an earlier one. `_steady` finds the code that has no `jit` and would
gain much from one.
"""

from ._recompiles import RecompileLog
from ._steady import SteadyTraces
