"""Settings for every test: eight simulated CPU devices, and seeded property tests."""

import importlib

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def nnx_imports():
    try:
        importlib.import_module("flax.nnx")
    except ImportError:
        return False
    return True


def pytest_collection_modifyitems(config, items):
    if not nnx_imports():  # CI runs these on the stack where it does import.
        dropped = [item for item in items if item.get_closest_marker("nnx")]
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="There is no GPU."))
