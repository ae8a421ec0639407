"""What toolkit knows of the libraries that are built on JAX, none of which it imports.

`_errors` reads the errors of their run-time checks, and tells their wrappers from the code that
matters. `_sites` gives the density of a NumPyro site the line that declared it.
"""

from ._errors import check_message, compiled_call, is_plumbing
from ._sites import SampleSites, site_of
