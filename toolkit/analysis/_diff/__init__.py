"""Finding the first tensor at which a run parts from another, or from another program's arrays.

`_compare` goes through the pairs of nodes in two graphs, and through the pairs that `_layers` makes
of the iterations of a `scan` and unrolled code. `_arrays` pairs a dict of arrays with the `_sites`
of a run, once `_foreign` has read them. Both give what `_comparison` defines, and take from
`_precision` how much rounding can explain.
"""

from ._arrays import compare_arrays
from ._compare import compare
from ._comparison import Comparison, Divergence
from ._foreign import Foreign
