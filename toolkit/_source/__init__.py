"""The user's Python: where an operation was called from, and what its values are called there.

`_files` tells the user's files from those of libraries. `_stack` turns a traceback into a
`CallStack`, which serves both lazy mode's search for the training loop and the graph's names. Its
frames ask `_bytecode` which loops lie around an instruction, `_expressions` which variable takes
its result, and `_callees` what it calls, so no source text is needed. `_variables` finds the
variable that holds an array, and `_paths` spells a name such as `params/dense/kernel`. `_objects`
lists the arrays in any object, and `_references` those that a function can reach. `_uses` finds
what Python did with a value between operations. `_statements` reads source text, for errors.
"""

from ._bytecode import LoopSpan
from ._callees import Callee, Index, path_of
from ._expressions import (
    Built,
    Change,
    Collected,
    Conditional,
    Expression,
    Expressions,
    Literal,
    Lookup,
    Name,
    Result,
    Store,
    Unpacked,
)
from ._files import (
    CELL_MAGIC,
    PACKAGE_DIR,
    Frame,
    as_typed,
    cell_label,
    is_installed,
    is_only_looking,
    is_user_file,
    warn_at_caller,
)
from ._paths import argument_names, leaf_names
from ._references import reachable, reachable_arrays
from ._stack import CallStack, CodeFrame, set_lazy_mode_folder
from ._statements import expression_at, statement_at, statements_around
from ._uses import Activity
from ._variables import (
    Holder,
    Readers,
    Seen,
    Variable,
    VariableReader,
    Variables,
    captured_variables,
    generator_variables,
    is_copy_of,
    named_leaves,
    spelled_first,
    visible_variables,
)
