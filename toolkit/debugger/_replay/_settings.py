"""The JAX settings that a replay needs, whatever is in force where it is asked for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..._compat import jaxprs, meshes
from ...graph import Body, Node, walk

_WIDE = {np.dtype(name) for name in ("float64", "int64", "uint64", "complex128")}


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """Compute at once, and let NaN through, whatever the user has switched on."""
    with jaxprs.eagerly(), jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        yield


class Settings:
    """Those of one run. Its `values` tell which devices its meshes had."""

    def __init__(self, body: Body, values: Sequence[Any]) -> None:
        self._body, self._values = body, values

    @functools.cached_property
    def _wide(self) -> bool:
        return any(t.dtype in _WIDE for node in walk(self._body) for t in node.outputs)

    @functools.cached_property
    def _meshes(self) -> dict[Any, Any]:
        found = (getattr(getattr(x, "sharding", None), "mesh", None) for x in self._values)
        return {mesh.abstract_mesh: mesh for mesh in found if isinstance(mesh, jax.sharding.Mesh)}

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        with replaying(), meshes.enable_x64(True) if self._wide else contextlib.nullcontext():
            yield

    def mesh_for(self, node: Node | None) -> contextlib.AbstractContextManager[Any]:
        """A node that was recorded under a mesh knows its axes, but not its devices."""
        abstract = meshes.mesh_in_force(node.context) if node and node.context else None
        if abstract is None and node and self._meshes:
            typed = (getattr(getattr(t.aval, "sharding", None), "mesh", None) for t in node.outputs)
            abstract = next((mesh for mesh in typed if mesh and mesh.explicit_axes), None)
        if abstract is None:
            return contextlib.nullcontext()
        if abstract not in self._meshes:
            devices = np.reshape(jax.devices()[: abstract.size], abstract.axis_sizes)
            names, types = abstract.axis_names, abstract.axis_types
            self._meshes[abstract] = jax.sharding.Mesh(devices, names, axis_types=types)
        return jax.set_mesh(self._meshes[abstract])
