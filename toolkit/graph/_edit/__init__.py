"""Editing a graph: the graph that the program would have had with `h = change(h)` written in.

`_edit` puts each change after its tensor, and `_intervene` runs the result for a function.
`_change` checks what the user gave, and `_trees` splits an edit of a pytree by leaf. `_draft` is
the copy of the graph that they work on, and carries tensors between its bodies. Where the graph has
a backward pass, `_derivatives` finds the code that must still read the old value. `_tangents` says
whether the pass went through a tensor, `_cotangents` by which array, and `_cotangent_uses` where
the change's own VJP belongs. `_zeros` ends the pass behind a tensor that was replaced.
`_inlined_rules` deals with the custom functions that lazy mode ran inline, and `_loose_calls` with
the library's functions that only our graph has made calls of. `_stale` takes out what a run
recorded and an edit has put in doubt.
"""

from ._change import Change
from ._edit import edited
from ._intervene import intervene
from ._stale import forget_after
from ._trees import changes_of
