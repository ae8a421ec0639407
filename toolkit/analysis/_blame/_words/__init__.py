"""A finding in words. Each reason is checked against the operands before it is given.

`_explain` picks the sentences for each kind of cause. `_faults` says why an operation went wrong
and `_derivatives` why a derivative did, and each offers a repair only if its premise holds.
`_operands` gives the elements that were read, under the user's names. `_places` picks the tensor
and the library function to name.
"""

from ._explain import explain
from ._operands import label, number
from ._places import library_frames, visible
