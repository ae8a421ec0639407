"""From the step log to graphs.

`_arrays` starts from lazy arrays, and finds their run. `_timeline` opens any step of that run.
`_from_log` chooses the entries that a graph shows, and `_to_graph` hands their instructions to the
graph's recorder. `_reads` marks where values left the record, and `_host_values` finds those that
came in from the host. `_parts` reads many steps with one graph, and `_following` hands them on as
they end. `_latest` gives back what was computed last.
"""

from ._arrays import are_of_several_steps, earliest, graph_of, recall, step_after, steps_of
from ._following import Finished, StepFollower
from ._host_values import computed_numbers, float_inputs
from ._latest import Latest
from ._parts import StepPart, StepReader
from ._timeline import RunSteps
from ._to_graph import Assembly, mark_gaps, undeleted
