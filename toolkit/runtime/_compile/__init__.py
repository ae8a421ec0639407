"""From a segment to XLA programs.

`Compiler` finds the segment's pattern in its cache, and asks `_policy` whether compiling pays. A
`_program` fuses the instructions, with `_scalars` as its inputs and with the barriers that
`_numerics` and `_fusion` ask for. Where `_periods` finds an unrolled loop, `_unrolled_loops` gives
its iterations one program. `_compile_log` says why each compile was needed.
"""

from ._compile_log import RecompileWarning, warn_of_recompiles
from ._compiler import Compiler
from ._policy import (
    is_read_at_once,
    keeps_changing,
    note_direct_run,
    note_read_at_once,
    shared_outputs,
)
from ._program import Failure, run_alone, run_each
from ._scalars import WrongGuess
