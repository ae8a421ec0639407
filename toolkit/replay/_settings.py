"""The JAX settings that a replay needs, whatever is in force where it is asked for."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

import jax
import numpy as np

from .._compat import Value, config, meshes, tracing
from .._values import reading
from ..graph import Body, Node, walk

_WIDE = {np.dtype(name) for name in ("float64", "int64", "uint64", "complex128")}


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """Compute at once, and let NaN and transfers through, whatever the user has switched on."""
    with reading(), jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        yield


class RunSettings:
    """The settings of one run. Its nodes, arguments and results tell which devices it had."""

    def __init__(self, body: Body, arguments: Sequence[Value], results: Sequence[Value]) -> None:
        self._body, self._values, self._results = body, (*arguments, *results), results
        self.moved_to: jax.Device | None = None  # A device to use in place of the recorded ones.

    @functools.cached_property
    def _home(self) -> jax.Device | None:
        """The device for work that names none, such as a traced graph's: where the run ended."""
        named = (_devices(node.device) for node in reversed(self._body.nodes))
        held = (x.sharding.device_set for x in self._results if isinstance(x, jax.Array))
        return _only(next(filter(None, itertools.chain(named, held)), ()))

    @functools.cached_property
    def is_uncommitted(self) -> bool:
        """Whether no array is tied to a device, so that types alone tell what will be compiled."""
        stored = (x for node in self._body.nodes for x in node.stored or ())
        arrays = (x for x in (*self._values, *stored) if isinstance(x, jax.Array))
        return not any(x.committed for x in arrays if not x.is_deleted())

    @functools.cached_property
    def _wide(self) -> bool:
        return any(t.dtype in _WIDE for node in walk(self._body) for t in node.outputs)

    @functools.cached_property
    def _meshes(self) -> dict[jax.sharding.AbstractMesh, jax.sharding.Mesh]:
        found = (getattr(getattr(x, "sharding", None), "mesh", None) for x in self._values)
        return {mesh.abstract_mesh: mesh for mesh in found if isinstance(mesh, jax.sharding.Mesh)}

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        wide = meshes.enable_x64(True) if self._wide else contextlib.nullcontext()
        with replaying(), wide, self.on_device_of(None):
            yield

    def on_device_of(self, node: Node | None) -> contextlib.AbstractContextManager[object]:
        """Make a node's device the default one. JAX leaves committed arrays where they are."""
        device = self.moved_to or _only(_devices(node and node.device)) or self._home
        if device is None or device == config.current_device():
            return contextlib.nullcontext()  # Naming it again would miss all of JAX's caches.
        return jax.default_device(device)

    def placed(self, node: Node | None) -> contextlib.AbstractContextManager[object]:
        """Run a node under its mesh, of which it knows only the axes, or else on its device."""
        abstract = meshes.mesh_in_force(node.context) if node and node.context else None
        if abstract is None and node and self._meshes:
            typed = (getattr(getattr(t.aval, "sharding", None), "mesh", None) for t in node.outputs)
            abstract = next((mesh for mesh in typed if mesh and mesh.explicit_axes), None)
        if node is None or abstract is None:
            return self.on_device_of(node)
        if abstract not in self._meshes:
            if len(found := _devices(node.device)) != abstract.size:
                found = jax.devices()[: abstract.size]
            devices = np.array(found).reshape(abstract.axis_sizes)
            names, types = abstract.axis_names, abstract.axis_types
            self._meshes[abstract] = jax.sharding.Mesh(devices, names, axis_types=types)
        return jax.set_mesh(self._meshes[abstract])


@functools.cache
def _devices(name: str | None) -> Sequence[jax.Device]:
    """Those that a node names, as in "gpu:0,1". A saved run may name some that are not here."""
    platform, _, ids = (name or "").partition(":")
    present = (device for backend in tracing.backends() for device in jax.devices(backend))
    by_id = {str(device.id): device for device in present if device.platform == platform}
    return [by_id[i] for i in ids.split(",")] if by_id.keys() >= {*ids.split(",")} else []


def _only(devices: Collection[jax.Device]) -> jax.Device | None:
    """The device, when there is just one and this process can use it."""
    device = next(iter(devices)) if len(devices) == 1 else None
    return device if device and device.process_index == device.client.process_index() else None
