"""What an error leaves behind: the arrays of the frames that failed, and the test that raised.

`_held` finds the arrays in any object, such as a Keras layer. `_frames` lists those of a traceback.
`_guards` reads the `if` or `assert` that raised, and finds the flag that it tested. `_operands`
describes the arrays of the expression that failed.
"""

from ._failed_call import failed_call
from ._frames import arrays_of
from ._guards import Guard, guard_of, mentions_bad_values, message_of
from ._held import held_arrays, unwrapped
from ._operands import operands_note
