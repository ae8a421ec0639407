"""Recording a call that was seen before, without the Python that JAX runs ahead of a primitive.

`_functions` takes JAX's own jitted functions and custom rules, such as `jnp.tanh` and `nn.relu`.
`_methods` takes the methods of an array that are one primitive or none, such as `reshape`.
"""

from ._functions import ARRAYS, SCALARS, record_call_of
from ._methods import install_methods
