"""_source"""

from ._bytecode import Fate, Path, Target, listing, target_at
from ._paths import argument_names, leaf_names
from ._stack import OWN_DIR, Frame, Origin, cell_label, is_user_file
from ._variables import (
    Holder,
    Seen,
    Variables,
    captured_variables,
    generator_variables,
    is_copy_of,
    named_leaves,
)
