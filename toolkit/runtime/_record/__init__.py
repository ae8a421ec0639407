"""From JAX's operations to a pending segment.

`_lazy_trace` sees every primitive, and `_operators`, `_shortcuts` and `_quick` catch repeated calls
before JAX dispatches them. Under `grad`, `vmap` and `jvp`, they pass through `_transforms`.
`_interning` and `_changing_statics` give each an `Op`, which the `Session` appends
to its `PendingSegment`, with outside values taken in by `_inputs` and named by `_input_names`. What
cannot be fused runs at once, in `_unfused`. `_repeated_calls` makes a jitted step's later calls
cheap, and `_cuts` tells the session where a loop turns.
"""

from ._indexing import record as record_index
from ._lazy_trace import LazyTrace
from ._operators import install_operators
from ._repeated_calls import repeat_call
from ._session import Session
from ._shortcuts import record_call_of
from ._transforms import TRACERS, TRACES, Taped, extend_trace, vjp
from ._unfused import before_delete, copy_arrays, dispatch, dispatch_jit
