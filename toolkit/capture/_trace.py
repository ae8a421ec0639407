"""`trace`: the graph of a function, without running it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from ..graph import Graph, Origin, Recorder, argument_names


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The `Graph` of `fn` for arguments like these."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args, **kwargs)
    recorder = Recorder()
    inputs = list(map(recorder.input, argument_names(fn, args, kwargs), jaxpr.in_avals))
    results = recorder.operation(jaxpr, inputs, Origin(), own_frames=True)
    in_tree = jax.tree.structure((args, kwargs))
    return recorder.finish(results, jax.tree.structure(shapes), in_tree=in_tree)
