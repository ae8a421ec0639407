"""Lazy tracing, a graph viewer, a tensor debugger and TensorBoard summaries for JAX.

`runtime` records plain JAX code and `graph` holds what it did. `replay` computes any tensor again,
and `analysis` asks questions of many. `viz`, `summary` and `profile` show the answers, and
`debugger` puts them behind one set of commands. `_api` lists the public names.
docs/architecture.md has the layers and the words.
"""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """JAX is imported on first use, so that a script under `run` can configure it first."""
        if name[:1].isalpha() and importlib.util.find_spec(f".{name}", __name__):
            return importlib.import_module(f".{name}", __name__)
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("._api", __name__)
            public = [key for key in vars(api) if not key.startswith("_")]
            globals().update({key: getattr(api, key) for key in public}, __all__=public)
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        __getattr__("__all__")
        return list(globals())

    if "jax" in sys.modules:
        __getattr__("__all__")


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext toolkit` calls."""
    from . import _ipython

    _ipython.load(shell)


def unload_ipython_extension(shell: object) -> None:
    from . import _ipython

    _ipython.unload(shell)
