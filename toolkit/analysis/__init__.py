"""Questions about a run that take more than one tensor's value. None of it knows a `Debugger`.

Each part works by itself, on a `Graph` or a `Recording` and its `Replay`. `_blame` finds where a
NaN or an infinity came from. `_gradient` gives the gradient of any tensor. `_match` pairs the nodes
of two graphs, and `_diff` finds where their runs part. `_excerpts` finds the arrays of which a
saved run needs only a part. `_check` has the rules that find faults which raise nothing.
`_spikes` finds where a loss spikes or diverges, and why. `_counterparts` finds a tensor again in
another step of the same run.
"""

from ._blame import (
    Finding,
    Hop,
    Index,
    Kind,
    Search,
    Shard,
    element_read,
    explain,
    label,
    library_frames,
    number,
    shard_of,
    visible,
)
from ._check import RULES, Breach, Called, Skip, Subject, apply_rules
from ._counterparts import Counterparts, counterparts
from ._diff import Comparison, Divergence, Foreign, compare, compare_arrays
from ._excerpts import excerpts
from ._gradient import gradients, lifted, loss_for, original
from ._spikes import (
    Moment,
    OpenStep,
    ScanSteps,
    Spike,
    StepCode,
    Study,
    TrainingSteps,
    Unusual,
    find_spikes,
    is_loss_name,
    scanned_loss,
    spike_at,
    spikes_of,
    study,
    study_usual_step,
)
