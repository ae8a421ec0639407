"""The rules agree with experiment: an element is read if a NaN put there reaches the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import toolkit
from toolkit.analysis._blame._element_rules import Question, reads
from toolkit.graph import apply_node

SHAPE = 2, 3, 4
OTHER = np.ones(SHAPE, np.float32)
OPERATIONS = {
    "add": lambda x: lax.add(x, OTHER),
    "broadcast_in_dim": lambda x: lax.broadcast_in_dim(x, (2, 2, 3, 4), (0, 2, 3)),
    "concatenate": lambda x: lax.concatenate([OTHER, x], 1),
    "conv_general_dilated": lambda x: lax.conv(x, np.ones((1, 3, 2), np.float32), (2,), "VALID"),
    "cumsum": lambda x: lax.cumsum(x, 2),
    "cumprod": lambda x: lax.cumprod(x, 1, reverse=True),
    "dot_general": lambda x: lax.dot_general(OTHER, x, (((0,), (0,)), ((2,), (2,)))),
    "dynamic_slice": lambda x: lax.dynamic_slice(x, (0, 1, 9), (2, 2, 2)),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, OTHER[:1, :2], (0, 1, 0)),
    "gather": lambda x: x[:, np.array([2, 2, 0])],
    "pad": lambda x: lax.pad(x, 0.0, [(1, 0, 0), (0, -1, 0), (0, 0, 1)]),
    "reduce_sum": lambda x: x.sum((0, 2)),
    "reduce_window_sum": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 2), (1,) * 3, "VALID"),
    "reshape": lambda x: lax.reshape(x, (4, 6), (2, 0, 1)),
    "rev": lambda x: lax.rev(x, (1,)),
    "scatter-add": lambda x: jnp.zeros((3, 3, 4)).at[np.array([2, 2])].add(x),
    "select_n": lambda x: lax.select(np.arange(24).reshape(SHAPE) % 3 == 0, x, OTHER),
    "slice": lambda x: lax.slice(x, (0, 1, 0), (2, 3, 4), (1, 1, 3)),
    "transpose": lambda x: lax.transpose(x, (2, 0, 1)),
}


@pytest.mark.parametrize("op", OPERATIONS)
def test_a_rule_names_exactly_the_elements_that_matter(op):
    graph = toolkit.trace(OPERATIONS[op], OTHER)
    node = [node for node in graph.nodes if node.op == op][-1]
    replay = toolkit.debug(graph, OTHER).replay
    operands = [np.asarray(replay.value(tensor)) for tensor in node.inputs]
    position = node.inputs.index(graph.inputs[0])
    mask = np.random.default_rng(0).random(node.outputs[0].shape) < 0.3
    mask.flat[-1] = True

    def spoils(poisoned):
        result = apply_node(node, [*operands[:position], poisoned, *operands[position + 1 :]])[0]
        return (jnp.isnan(result) & mask).any()

    trials = np.where(np.eye(24).reshape(24, *SHAPE), np.nan, OTHER)
    expected = np.reshape(jax.jit(jax.vmap(spoils))(trials), SHAPE)
    found, exact = reads(Question(node, 0, mask, operands.__getitem__, {}))
    assert exact
    np.testing.assert_array_equal(found[position], expected)
