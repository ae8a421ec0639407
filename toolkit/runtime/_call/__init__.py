"""Recording one call of a function, for the debugger.

`_record_call` runs it in a private session, on `_stand_ins` for its arguments. With those, `_numpy`
records what NumPy computes, and `_crossings` notes where a value left JAX, past which no gradient
is known. `_failures` gets what it can from a call that raised.
"""

from ._failures import as_given, dispatched_call
from ._record_call import record, record_later
