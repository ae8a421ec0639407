"""Names for the nodes, as their author would give them.

`_calls` rebuilds the Python calls from the nodes' stacks. From those, `_modules` finds each
module's attribute path, `_results` what each call returned, with `_tree_paths` for the keys of
pytrees, and `_library_calls` the functions that become single nodes. A `Survey`, in `_claims`,
gathers all that, and the `Namer` in `_names` hands out the names.
"""

from ._calls import Returned
from ._claims import Renaming, Survey
from ._names import Namer
