"""From JAX's operations to a pending segment.

`_lazy_trace` sees every primitive, and `_operators` and `_quick` catch repeated calls before JAX
dispatches them. `_interning` and `_changing_statics` give each an `Op`, which the `Session` appends
to its `PendingSegment`, with outside values taken in by `_inputs` and named by `_input_names`. What
cannot be fused runs at once, in `_unfused`. `_step_detection` tells the session where a loop's
steps end.
"""

from ._grad import Taped, vjp
from ._lazy_trace import LazyTrace
from ._operators import install_operators, record_call_of
from ._session import Session
from ._unfused import before_delete, copy_arrays, repeat_jit_call
