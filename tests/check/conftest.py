"""These tests compile thousands of tiny programs, which takes half as long without optimizing."""

import jax
import pytest


@pytest.fixture(scope="package", autouse=True)
def quick_compiles():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()  # The flag is no part of their keys.
