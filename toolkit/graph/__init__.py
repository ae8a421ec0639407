"""The graph that every other part of toolkit reads.

`_ir` has its parts: a `Node` reads and gives `Tensor`s, and a call, loop, branch or `shard_map`
holds more nodes in a `Body`. `_graph` has `Graph`, a body with names that `_lookup` resolves.
`_overview` lists those that the author
wrote.
`_op_traits` says what kind of operation a node is, `_walk` what a tensor needs, and `_edges` how
values enter and leave bodies. `_capture` and `_name` are `trace` and `name`, and `_build` turns the
jaxprs into nodes. `_interpret` evaluates a body, which `_run` does on a user's arguments, with the
sizes that `_symbolic` works out. `_subgraph` cuts a graph at feeds and fetches, `_edit` changes its
tensors, and `_choose` finds them by a pattern. `_store` is the file format, `_excerpt` what it
keeps of an array that was only indexed, and `_sources` the source text behind the nodes.
"""

from ._build import Recorder, SourceInfo
from ._capture import trace
from ._choose import (
    Patterns,
    choose,
    choose_otherwise,
    compiled_patterns,
    find_all,
    named_tensors,
    suggestions,
)
from ._edges import body_of, counts_backwards, effect_order, flows, inputs_across
from ._edit import Change, changes_of, edited, forget_after, intervene
from ._excerpt import Excerpt
from ._graph import Graph
from ._interpret import (
    PureBody,
    PureNode,
    Tap,
    advance,
    apply_node,
    evaluate,
    evaluate_node,
    failure,
    is_complete,
    is_error_if,
    missing_outputs,
    missing_predicate,
    missing_tensors,
    not_rerun,
    propagate,
    reached_by,
    rows_at,
)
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
    primal_types,
    set_fields,
    walk,
)
from ._lookup import GRADIENTS, RECOMPUTED, RESULT, Scope, Tree
from ._name import name
from ._op_traits import Trait, ops_with, traits
from ._overview import Listed, overview, stacked_layers, variable_of
from ._run import flatten_arguments, is_array
from ._sources import Sources
from ._store import Run, Saved, read, statements, unstorable, write
from ._subgraph import without_callback_results
from ._walk import ancestors, operands_of, readers_in, upstream
