"""What the tests of lazy mode share."""

import contextlib
import types

import jax
import numpy as np

import toolkit


def assert_same(got, expected, rtol=1e-5, atol=1e-6):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected)):
        if isinstance(b, float | np.ndarray | np.generic | jax.Array):
            a, b = np.asarray(a), np.asarray(b)
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            wide = np.complex128 if a.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(a.astype(wide), b.astype(wide), rtol=rtol, atol=atol)
        else:
            assert a == b


@contextlib.contextmanager
def counting():
    """Afterwards it holds how many compiles, executions and operations the block caused."""
    counts, before = types.SimpleNamespace(), toolkit.metrics()
    yield counts
    after = toolkit.metrics()
    for name in "compiles", "executions", "ops":
        setattr(counts, name, getattr(after, name) - getattr(before, name))


def both(program):
    """What `program` gives lazily, and what it gives eagerly."""
    with toolkit.lazy():
        got = program()
    return got, program()
