"""Choosing a device by name."""

from __future__ import annotations

import re
from typing import Any

import jax

from .._compat import Device, Value, config, tracing
from .._display import Document, Table, plural
from ..errors import ArgumentTypeError, DeviceError

_NAME = re.compile(r"(?:/?(?:device:)?)([a-z][a-z0-9_]*)(?::([0-9]{1,9}))?")
_GPUS = {"gpu", "cuda", "rocm"}


def _present() -> list[Value]:
    """This process's devices: those of the default backend, and then the CPU's."""
    backends = dict.fromkeys((jax.default_backend(), *tracing.backends()))
    return list(dict.fromkeys(d for name in backends for d in jax.local_devices(backend=name)))


def _name(device: Device) -> str:
    kin = [other for other in _present() if other.platform == device.platform]
    return f"{device.platform}:{kin.index(device)}"


def find_device(device: Device) -> Any:
    """The `jax.Device` for a name such as `cpu:1`, `GPU:0`, `cuda`, `tpu` or `/device:GPU:0`."""
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        kind = type(device).__name__
        raise ArgumentTypeError(f"A device is a jax.Device or a name such as 'cpu:0', not {kind}.")
    if match := _NAME.fullmatch(device.strip().lower()):
        platforms, index = _GPUS if match[1] in _GPUS else {match[1]}, int(match[2] or 0)
        kin = [other for other in _present() if other.platform in platforms]
        if index < len(kin):
            return kin[index]
    hint = " For more CPU devices, start with `%devices --cpus N`." * ("cpu" in device.lower())
    names = ", ".join(map(_name, _present()))
    raise DeviceError(f"There is no device {device!r}. Those present are {names}.{hint}")


def simulate_cpus(count: int) -> None:
    """Split the CPU into `count` devices. It works only before JAX has run anything."""
    if not 1 <= count <= 1024:
        raise DeviceError(f"The number of CPU devices must be from 1 to 1024, not {count}.")
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        if (now := len(jax.local_devices(backend="cpu"))) != count:
            raise DeviceError(
                f"JAX has already started, with {now} CPU {plural(now, 'device')}. "
                "Restart Python, and ask for more before running anything else."
            ) from None


def devices(cpus: int | None = None) -> Document:
    """List the devices with their kind and memory. `cpus` first simulates that many CPU devices."""
    if cpus is not None:
        simulate_cpus(cpus)
    in_use = config.default_device(config.settings())
    rows = [(_name(d), d.device_kind, _memory(d), "in use" * (d == in_use)) for d in _present()]
    title = f"{len(rows)} {plural(len(rows), 'device')}"
    return Document(title, [Table(("Device", "Kind", "Memory", ""), rows)])


def _memory(device: Device) -> str:
    if stats := device.memory_stats():
        return f"{stats['bytes_in_use'] / 2**20:,.0f} of {stats['bytes_limit'] / 2**20:,.0f} MiB"
    arrays = jax.live_arrays(device.platform)
    used = sum(s.data.nbytes for x in arrays for s in x.addressable_shards if s.device == device)
    return f"{used / 2**20:,.1f} MiB of the host's"
