"""From history to graphs.

`_timeline` finds the steps behind some lazy arrays, and `_to_graph` hands their instructions to the
graph's recorder. `_finished_steps` does the same for each step as it ends, for those who watch a
loop.
"""

from ._finished_steps import on_step
from ._timeline import by_step, graph_of, recall
from ._to_graph import Assembly, mark_gaps
