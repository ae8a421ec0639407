"""What `jit` has cached, to compare with what a function would give now.

JAX traces a function once for each signature. What the function read from Python is then part of
the cached jaxpr, whatever becomes of those variables. `_latest` notes each function's latest call,
and `_constants` lists the values in a jaxpr. `_compiles` finds the call behind each compile.
"""

from ._compiles import CacheMiss, JitLog, timing_compiles, timing_traces, unbatched
from ._constants import equations
from ._latest import LATEST, LatestCall, noting
