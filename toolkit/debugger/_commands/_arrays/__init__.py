"""The commands that show or change the values of a tensor.

`_print` has `pt`, `pf` and `ev`, `_grad` has `grad`, `_set` has `set`, `_plot` has `plot` and
`_stats` has `stats`. `_array_text` lays an array out as text, and `_expression` evaluates the
Python that `ev`, `set` and `plot` take.
"""

from . import _grad, _plot, _print, _set, _stats
from ._array_text import health_cell, shard_table
from ._grad import find_loss
