"""Drawing graphs.

`_outline` arranges a graph's nodes, or those that `_focus` chooses, as a tree of groups, by the
`_levels` of their names, and `_repeats` finds like layers in it. `_search` finds names.
`_view` opens some groups, and makes boxes and edges. `_labels` and
`_paint` give them words and colours, `_dot` writes them as DOT, and `_layout` runs Graphviz. A
`Scene` holds the state of one drawing, and a `Picture` is a scene made from a user's options.
`_with_values` adds the health of a graph that has run. `widgets` makes a scene interactive, and
`_cells` closes each widget with its cell.
"""

from ._cells import close_widgets
from ._labels import literal_text
from ._picture import Picture
from ._search import has_words
from ._with_values import bad_tensors, node_health, picture_of
