"""Jaxprs to a `Graph`.

`_recorder` makes a node of each equation, and `_origins` and `_equations` give it an `Origin`: its
call stack, scopes and transformations. The rest is worked out from those. `_op_groups` gathers the
nodes that came of differentiating one operation, and pairs transposed groups with forward ones.
From the groups, `_phases` tells forward code from derivative code, `_cotangents` links tensors to
their cotangents (with `_cotangent_flow` and `_stopped_cotangents`), and `_rule_lines` gives custom
rules their lines.

Names come last. `_calls` rebuilds the Python calls from the stacks. From those, `_modules` finds
each module's attribute path, `_results` what each call returned, with `_tree_paths` for the keys of
pytrees, and `_library_calls` the functions that become single nodes. `_claims` gathers all that,
and `_names` hands out the names.
"""

from ._origins import SourceInfo
from ._recorder import Recorder
