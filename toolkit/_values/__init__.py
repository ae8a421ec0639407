"""_values"""

from ._health import (
    KINDS,
    Health,
    as_real,
    difference,
    has_inf_or_nan,
    health,
    is_inexact,
    is_numeric,
    to_numpy,
)
from ._transfer import is_key, is_spread, pieces, reading, take
