"""What a graph costs: FLOPs, bytes, parameters and memory."""

from ._cost import Cost
from ._memory import Peak
from ._profile import Profile
