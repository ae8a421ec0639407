"""Finding the faults that raise nothing, such as a clamped index or a key that is used twice.

`_table` has the table of rules, and runs them on a `Subject`: one recorded step. The rules are in
`_rules`, a file for each kind. They find their places in the graph with `_flow`, which sees through
calls, with `_patterns`, which knows an update and a softmax, and with `_accesses`, which knows an
index. `_probes` then tests the values that all the rules ask about in one pass. To confirm a
sighting, `_masking` tells whether bad elements reach any result, `_extract` runs a few operations
again on other values, and `_experiment` runs a body again with one example or position changed.
"""

from . import _rules
from ._subject import Called, Subject
from ._table import RULES, Breach, Skip, apply_rules
