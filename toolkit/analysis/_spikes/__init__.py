"""Faults that stay finite: a loss that spikes, or that slowly diverges.

`_curve` finds them in a curve of numbers, with NumPy alone. To explain one, `_explain` tries
suspects in turn, and keeps the first whose removal also removes the spike, as a `_cause`. `_sudden`
has the suspects that lie in one step, `_gradual` those that build up, and `_settings` the single
numbers, such as a learning rate. `_batch` finds a step's batch, and `_rows` what is wrong with it.
They share an `Inquiry`, in `_inquiry`, which runs the steps again with an edit.

`_steps` is what the search needs of a run, and `_scan` gives that for a loop inside one graph.
`_code` cuts a step into what it is given and what depends on the learned state, so that one
compiled program serves every edit. `_sizes` measures its tensors on the device.
"""

from ._code import StepCode
from ._curve import Spike, find_spikes, is_loss_name, spike_at
from ._explain import Study, Unusual, spikes_of, study, study_usual_step
from ._scan import ScanSteps, scanned_loss
from ._steps import Moment, OpenStep, TrainingSteps
