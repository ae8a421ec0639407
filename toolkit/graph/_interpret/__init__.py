"""Interpreting a body, on values or on facts about them.

`_pure` restates a body so that refs are plain values, which leaves no dependency without an edge.
`_evaluate` runs that form as JAX code, and is the one place where loops, branches and `shard_map`s
are lowered to `lax`. A `Tap` reads or replaces tensors on the way. `_dataflow` carries facts
through the same form to a fixed point, and `_missing` uses it to say which values cannot be had
without repeating an effect.
"""

from ._dataflow import propagate
from ._evaluate import Tap, advance, apply_node, evaluate, evaluate_node, rows_at
from ._missing import (
    failure,
    is_complete,
    missing_outputs,
    missing_predicate,
    missing_tensors,
    not_rerun,
    reached_by,
)
from ._pure import PureBody, PureNode, is_error_if
