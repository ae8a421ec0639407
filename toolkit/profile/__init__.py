"""What a graph costs: FLOPs, bytes, parameters and memory."""

from ._cost import Cost
from ._peak_memory import Peak
from ._profile import Profile
from ._timing import REPEATS, timings
