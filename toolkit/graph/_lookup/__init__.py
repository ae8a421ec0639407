"""Finding things by name.

`_scopes` has the names that stand for more than one node: a `Scope` is a run of a module or of a
function, and a `Tree` is a pytree of tensors. `_directory` resolves a name, or a tail of one, to a
node, a tensor or a tree, and suggests names where there is none.
"""

from ._directory import Directory, parse_name
from ._scopes import GRADIENTS, RECOMPUTED, RESULT, Leaves, Scope, Tree, TreePath, kept_trees
