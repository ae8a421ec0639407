"""Lazy tracing, a graph viewer, a tensor debugger and TensorBoard summaries for JAX."""

from .capture import name, trace
from .debugger import Alarm, Debugger, Diagnosis, Difference, debug, diff, watch, why, load
from .errors import ToolkitError
from .graph import Graph, Node, Tensor
from .summary import SummaryWriter, tensorboard
