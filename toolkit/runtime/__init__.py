"""Lazy mode."""

import dataclasses

import jax

from ..capture import trace
from ._recording import Recording


def record(fn, /, *args, **kwargs):
    graph = trace(fn, *args, **kwargs)
    graph = dataclasses.replace(graph, arguments=tuple(jax.tree.leaves((args, kwargs))))
    result = fn(*args, **kwargs)
    return result, Recording(graph, tuple(jax.tree.leaves(result)))
