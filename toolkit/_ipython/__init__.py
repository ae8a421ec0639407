"""The IPython extension. Only `%load_ext toolkit` imports it.

`_magics` has the magics, and the hooks that keep lazy mode on from cell to cell. `_line` reads
their options, once `_fields` has filled in `{name}` and `$name`. `_user_code` runs the expression
or cell that a magic is given. `_timeit` makes IPython's timers wait for pending work.
"""

from ._magics import load, unload
