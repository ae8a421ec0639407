"""analysis"""

from ._blame import (
    PASSING,
    Finding,
    Hop,
    Index,
    Kind,
    Position,
    Shard,
    Suspects,
    explain,
    failed_check,
    is_library,
    label,
    number,
    search,
    search_from,
    shard_of,
    to_host,
    visible,
)
from ._excerpts import excerpts
from ._gradient import gradients, lifted, loss_for, original
from ._match import is_plumbing, match, match_by_name, operations
