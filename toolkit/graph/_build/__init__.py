"""Jaxprs to a `Graph`.

`_recorder` makes a node of each equation, and `_origins` and `_equations` give it an `Origin`: its
call stack, scopes and transformations. The rest is worked out from those. `_op_groups` gathers the
nodes that came of differentiating one operation, and pairs transposed groups with forward ones.
From the groups, `_phases` tells forward code from derivative code, `_cotangents` links tensors to
their cotangents (with `_cotangent_flow` and `_stopped_cotangents`), `_idle_calls` marks where a
rule may be lost, and `_rule_lines` gives custom rules their lines. Last, `_naming` gives the names.
"""

from ._origins import SourceInfo
from ._recorder import Recorder
