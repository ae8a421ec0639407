"""Names for the nodes, as their author would give them.

`_calls` rebuilds the Python calls from the nodes' stacks, and `_statements` lines them up with
bytecode. From those, `_modules` finds each module's attribute path, `_library_calls` the functions
that become single nodes, and `_results` what each call returned, as `_leaves`. For that it asks
`_jax_results` about JAX's own functions, `_tree_paths` for the keys of pytrees, and `_containers`
whether one array may be only a leaf. A `Survey`, in `_claims`, gathers all that, and the `Namer` in
`_names` hands out the names.
"""

from ._calls import Returned
from ._claims import Renaming, Survey
from ._names import Namer
