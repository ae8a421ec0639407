"""Lazy tracing, a graph viewer, a tensor debugger and TensorBoard summaries for JAX.

`runtime` records plain JAX code and `graph` holds what it did. `replay` computes any tensor again,
and `analysis` asks questions of many. `viz`, `summary` and `profile` show the answers, and
`debugger` puts them behind one set of commands. docs/architecture.md has the layers and the words.
"""

from .debugger import Alarm, Debugger, Diagnosis, Difference, debug, diff, load, watch, why
from .errors import ToolkitError
from .graph import Graph, Node, Tensor, name, trace
from .runtime import RecompileWarning, barrier, devices, graph_of, lazy, materialize, metrics
from .summary import SummaryWriter, summaries, tensorboard


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext toolkit` calls."""
    from . import _ipython

    _ipython.load(shell)


def unload_ipython_extension(shell: object) -> None:
    from . import _ipython

    _ipython.unload(shell)
