"""The graph that every other part of toolkit reads."""

from ._arguments import flatten_arguments, is_array, is_ref
from ._excerpt import Excerpt
from ._graph import Graph
from ._ir import (
    CONSTANT,
    IDENTITY,
    INPUT,
    PARAMETER,
    Body,
    Branch,
    Call,
    Loop,
    Missing,
    Node,
    Phase,
    Tensor,
    describe_type,
    is_float,
    is_inexact,
    settle,
    walk,
)
from ._lookup import parse_name
from ._paths import argument_names, leaf_names
from ._record import Recorder
from ._run import apply_node, run_body, switch
from ._source import Frame, Origin, cell_label, is_user_file
from ._subgraph import without_callback_results
from ._walk import ancestors, operands_of
