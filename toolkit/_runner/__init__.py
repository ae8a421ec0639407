"""`python -m toolkit run`: an unedited script in lazy mode, and a diagnosis when it ends badly.

`_command` reads the command line, and `_script` runs the code as `python` would. JAX is not
imported until the script imports it, and `_lazy_mode` then switches lazy mode on. `_report` says
what went wrong, and `_processes` keeps that from hanging under `jax.distributed`.
"""

from ._command import run
from ._lazy_mode import LazyMode
