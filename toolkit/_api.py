"""The public names, which `toolkit` hands on when one is first used."""

from .debugger import (
    Alarm,
    CheckFinding,
    Debugger,
    Diagnosis,
    Difference,
    History,
    Report,
    Series,
    check,
    debug,
    diff,
    history,
    load,
    watch,
    why,
)
from .errors import ToolkitError
from .graph import Graph, Node, Tensor, intervene, name, trace
from .runtime import RecompileWarning, barrier, devices, graph_of, lazy, materialize, metrics
from .summary import SummaryWriter, summaries, tensorboard
