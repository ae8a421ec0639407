"""Explaining what goes wrong in a run without a NaN: a spike, or a slow divergence.

`analysis` does the search. `_training` gives it the steps of the step log, `_questions` chooses the
spike that the user means, and `_report` makes the `Diagnosis`.
"""

from ._questions import first_spike, spikes_of_run, why_step
from ._training import training_steps
