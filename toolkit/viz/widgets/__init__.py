"""The kernel's side of the widgets. It imports anywidget, so it is imported only to show one.

`_widget` has the `Widget` that both the graph viewer and the debugger use. It passes each request
from the page to a `Handler` of that view's `Backend`, off the kernel's thread. `_viewer` is the
backend that draws a graph. The page's side is in `../web`.
"""

from ._viewer import SCRIPTS, Viewer, viewer_widget
from ._widget import STATIC_NOTE, Backend, Handler, Reply, Widget
