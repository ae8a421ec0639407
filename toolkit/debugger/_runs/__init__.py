"""Questions about a whole run, and not about one step of it.

`_history` has `History`, which opens any step in a debugger. `_first_bad` is `why` for lazy arrays,
which looks through the steps for the first that went bad.
"""

from ._first_bad import why_arrays
from ._history import History, history
