"""Every patch of JAX and its libraries, as the rows of one table.

Outside lazy mode, each does what the original did. `_eager` has the rows that lazy mode needs in
order to be right, `_jit` and `_shortcuts` those that make it quick, and `_repairs` those for older
releases. `_compiling` lets the debugger stop waiting for a compile. `_patching` applies and undoes
them. `tests/compat/test_patches.py` has a probe for each row, which fails if a new release leaves
that row without effect.
"""

from . import _eager, _shortcuts
from ._compiling import Waiter, compiles_aside, has_ended
from ._jit import TracedCall, flat_jit, jit_entrance, same_jit, until_caches_are_cleared
from ._repairs import (
    backward_rule_lines,
    converted_operands,
    nested_compiler_options,
    zeros_through_scan,
)
from ._table import TABLE, Hooks, adapt_libraries, install, uninstall
