"""What the package shows to people, built once as data and rendered as text or as HTML.

`_document` has `Document`, a title above rows and tables of text and links, and renders it. Only
the rendering writes markup, so only it has to escape. `_plot` has `Plot`, a block of curves over
steps, and draws it. `_words` has the phrases that messages share: plurals, sizes and suggestions
for a mistyped name.
"""

from ._document import (
    STYLE,
    Aligned,
    Cell,
    Document,
    Link,
    OnDemand,
    Row,
    Span,
    Table,
    Text,
    image,
    picture_views,
    plain,
    prose,
    to_html,
)
from ._plot import Curve, Mark, Plot, to_svg
from ._words import (
    amount,
    close_matches,
    counted,
    did_you_mean,
    digits_to_tell_apart,
    distinct,
    listing,
    plural,
    shared_start,
    size_text,
)
