"""The debugger's widget. It imports anywidget, so it is imported only to show one.

`_requests` answers the page, whose side is in `web/`. It runs commands, keeps track of the step
that each view is on, and passes the rest to the panes: `_list_pane`, `_node_pane`, `_value_pane`,
and the graph viewer from `viz`. Each sends only what is in view. `_places` says where in a tensor
the value pane opens, and `_indices` where that lies in a slice. `_time_axis` has the strip of the
loss, and `_run_view` is the widget of a whole run, which opens a debugger beneath its curves.
"""

from ._requests import widget
from ._run_view import run_widget
