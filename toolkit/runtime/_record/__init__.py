"""From JAX's operations to a pending segment.

`_lazy_trace` sees every primitive, and `_operators` and `_quick` catch repeated calls before JAX
dispatches them. `_interning` and `_changing_statics` give each an `Op`, which the `Session` appends
to its `PendingSegment`, with outside values taken in by `_inputs` and named by `_input_names`. What
cannot be fused runs at once, in `_unfused`. `_repeated_calls` makes a jitted step's later calls
cheap, and `_cuts` tells the session where a loop turns.
"""

from ._grad import Taped, vjp
from ._lazy_trace import LazyTrace
from ._operators import install_operators, record_call_of
from ._repeated_calls import repeat_call
from ._session import Session
from ._unfused import before_delete, copy_arrays, dispatch, dispatch_jit
