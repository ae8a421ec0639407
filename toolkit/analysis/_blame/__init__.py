"""analysis._blame"""

from ._checks import failed_check
from ._elements import Index, to_host
from ._explain import explain, label, number, visible
from ._search import Finding, search, search_from
from ._through_shards import Shard, shard_of
from ._trail import PASSING, Hop, Kind, Position, Suspects, is_library
