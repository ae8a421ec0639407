"""`why`: following a bad element of a result back to its cause."""

from ._diagnosis import Diagnosis
from ._shards import Shard
from ._why import passes_infinity_on, why, why_run, why_tensor
