"""Making one graph from another, with nodes of its own.

`_cut` copies the part of a graph between some feeds and some fetches, or else all of it. `_tf2xla`
reads the feeds and fetches from a `tf2xla.Config` text file.
"""

from ._cut import copy_of, cut, named_ends, without_callback_results
from ._tf2xla import subgraph_from
