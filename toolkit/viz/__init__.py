"""Drawing graphs, and the widgets' common ground."""

from ._cells import close_widgets
from ._labels import literal_text
from ._picture import Picture
