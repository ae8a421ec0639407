"""The commands that show or change the values of a tensor.

`_print` has `pt`, `pf` and `ev`, `_grad` has `grad`, and `_set` has `set`. `_array_text` lays an
array out as text, and `_expression` evaluates the Python that `ev` and `set` take.
"""

from . import _grad, _print, _set
from ._array_text import health_cell, shard_table
from ._grad import find_loss
