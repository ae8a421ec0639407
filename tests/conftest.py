"""Settings for every test: eight simulated CPU devices, and seeded property tests."""

import importlib
import importlib.util
import os

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
os.environ["KERAS_BACKEND"] = "jax"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def nnx_imports():
    try:
        importlib.import_module("flax.nnx")
    except ImportError:
        return False
    return True


def libraries_are_installed():
    return all(map(importlib.util.find_spec, ("blackjax", "haiku", "keras", "numpyro")))


def pytest_collection_modifyitems(config, items):
    for marker, can_run in ("nnx", nnx_imports), ("libraries", libraries_are_installed):
        if not can_run():  # CI runs these on Python 3.11.
            dropped = [item for item in items if item.get_closest_marker(marker)]
            config.hook.pytest_deselected(items=dropped)
            items[:] = [item for item in items if item not in dropped]
    if jax.default_backend() != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="There is no GPU."))
