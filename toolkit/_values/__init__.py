"""Questions about arrays, whatever graph or run they come from.

`_transfer` reads an array, or a part of one, wherever its shards lie, and takes snapshots of
mutable values. The others build on it. `_non_finite` counts NaN and inf where the array is.
`_criterion` says what it means for an array to be bad, or worse than it was, which is what a search
across steps needs. `_health` gives the fuller statistics that are shown to the user, and
`_closeness` tells rounding from a real difference.
"""

from ._closeness import close, difference, relative_errors, rounding_margin
from ._criterion import NON_FINITE, Criterion
from ._dtypes import as_real, is_inexact, is_numeric
from ._health import KINDS, Health, health
from ._non_finite import (
    BadCount,
    Checksums,
    any_bad,
    checksums,
    count_bad,
    count_bad_of_each,
    has_inf_or_nan,
)
from ._transfer import (
    IndexPart,
    by_devices,
    is_deleted,
    is_key,
    is_spread,
    on_accelerator,
    pieces,
    reading,
    snapshot,
    take,
    to_numpy,
)
