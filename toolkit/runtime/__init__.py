"""Lazy mode: recording plain JAX, running it fused, and remembering what ran."""

from ._array import is_lazy, launch, launch_overdue, materialize, raise_failure, when_launched
from ._copies import Copies, copy_arrays, whole
from ._devices import devices, find_device
from ._explain import RecompileWarning
from ._metrics import Metrics
from ._mode import barrier, is_active, lazy, lazy_cell, metrics, reset, wait_for_pending
from ._observe import FinishedStep, on_step, record, record_later
from ._recall import by_step, graph_of, recall
