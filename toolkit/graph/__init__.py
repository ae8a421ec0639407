"""The graph that every other part of toolkit reads."""

from ._arguments import flatten_arguments, is_array, is_ref
from ._build import Recorder, SourceInfo
from ._capture import trace
from ._edges import effect_order, flows, inputs_across
from ._effect_free import (
    Loss,
    PureBody,
    PureNode,
    failure,
    is_callback,
    is_complete,
    is_error_if,
    lost_test,
    missing_outputs,
    moving,
    not_rerun,
    reached_by,
    uses_refs,
    with_state,
)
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
    Shards,
    Tensor,
    describe_type,
    is_float,
    set_fields,
    walk,
)
from ._lookup import parse_name
from ._name import name
from ._op_traits import Trait, ops_with, traits
from ._run import apply_node, run_body, switch
from ._sources import Sources
from ._store import Run, Saved, read, statements, unstorable, write
from ._subgraph import without_callback_results
from ._walk import ancestors, operands_of
