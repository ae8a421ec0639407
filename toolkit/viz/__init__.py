"""Drawing graphs, and the widgets' common ground."""

from ._cells import close_widgets
from ._labels import literal_text
from ._picture import Picture
from ._with_values import bad_tensors, node_health, picture_of
