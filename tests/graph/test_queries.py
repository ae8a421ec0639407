"""What a node says about itself and its surroundings."""

import jax
import jax.numpy as jnp
from jax import lax

import toolkit
from toolkit.graph import Loop, Shards, Trait, ops_with, traits, walk


def nodes(fn, *args):
    return {node.op: node for node in walk(toolkit.trace(fn, *args).body)}


def test_enclosing_lists_the_outermost_first():
    def fn(x):
        return lax.scan(lambda c, _: (lax.cond(c > 0, lax.sin, lax.cos, c), None), x, length=2)[0]

    found = nodes(fn, 1.0)
    assert found["sin"].enclosing() == [found["scan"], found["cond"]]
    assert found["scan"].enclosing() == []


def test_operands_for_skips_what_a_body_does_not_take():
    def fn(x, limit, step):
        y = lax.while_loop(lambda c: c < limit, lambda c: c + step, x)
        return lax.cond(y > 0, lax.sin, lax.cos, y)

    found = nodes(fn, *jnp.arange(1.0, 4.0))
    loop, branch = found["while"], found["cond"]
    assert isinstance(loop.inner, Loop)
    names = [[tensor.node.name for tensor in loop.operands_for(body)] for body in loop.bodies]
    assert names == [["limit", "x"], ["step", "x"]]
    assert branch.operands_for(branch.bodies[0]) == [loop.outputs[0]]


def test_a_shard_map_is_of_its_own_kind():
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.sharding.PartitionSpec("i")
    fn = jax.shard_map(lax.sin, mesh=mesh, in_specs=spec, out_specs=spec)
    node = nodes(fn, jnp.ones(2))["shard_map"]
    assert isinstance(node.inner, Shards)
    assert not node.is_library_call and not node.has_custom_rule


def test_kinds_of_call_and_effect():
    def fn(x):
        jax.debug.callback(print, x)
        ref = jax.new_ref(jnp.cumsum(jax.nn.relu(x)))
        return ref[...]

    found = nodes(fn, jnp.ones(2))
    assert found["cumsum"].is_library_call and not found["cumsum"].has_custom_rule
    assert found["relu"].has_custom_rule
    assert [op for op, node in found.items() if node.is_callback] == ["debug_callback"]
    assert found["get"].uses_refs


def test_a_call_has_no_traits_whatever_its_name():
    call = nodes(jnp.cumsum, jnp.ones(2))["cumsum"]
    assert not traits(call)
    assert traits("cumsum") == traits(call.bodies[0].results[0].node) == Trait.ACCUMULATES


def test_ops_with_takes_any_of_several_families():
    assert ops_with(Trait.RESHAPES | Trait.CASTS) == {"reshape", "squeeze", "convert_element_type"}


def test_an_unknown_primitive_has_no_traits():
    assert not traits("some_new_primitive")
