"""Counting FLOPs, bytes, parameters and memory."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import toolkit
from benchmarks import workloads
from toolkit._display import size_text
from toolkit.profile import Cost


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def xla_flops(fn, *args):
    return jax.jit(fn).lower(*args).cost_analysis()["flops"]


@pytest.mark.parametrize("name", ["mlp", "lstm", "transformer"])
def test_flops_are_within_five_percent_of_xla(name):
    step, state = workloads.ALL[name]()
    assert toolkit.trace(step, state).profile().flops == pytest.approx(xla_flops(step, state), 0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "SAME"},
        {"padding": "VALID", "window_strides": (2, 3), "rhs_dilation": (2, 1)},
        {"padding": [(2, 0), (1, 1)], "lhs_dilation": (2, 2), "feature_group_count": 2},
    ],
)
def test_a_convolution_counts_as_in_xla(options):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, **{"window_strides": (1, 1), **options})

    args = shaped(2, 4, 9, 11), shaped(6, 4 // options.get("feature_group_count", 1), 3, 2)
    assert toolkit.trace(convolve, *args).profile().flops == xla_flops(convolve, *args)


def layers(w, x):
    with jax.named_scope("first"):
        h = jnp.tanh(x @ w)
    with jax.named_scope("second"):
        return lax.scan(lambda h, _: (h @ w, None), h, length=5)[0]


def test_groupings_add_up_and_loops_count_their_trips():
    profile = toolkit.trace(layers, shaped(8, 8), shaped(4, 8)).profile()
    product = Cost(2 * 4 * 8 * 8, 0, 4 * (64 + 32 + 32))
    assert profile["first/h"] == Cost(0, 32, 256)
    assert profile["second"] == product * 5
    assert profile.by_scope(1) == {"second": product * 5, "first": product + profile["h"]}
    assert [line - layers.__code__.co_firstlineno for _, line in profile.by_line()] == [4, 2]
    for groups in profile.by_node(), profile.by_op(), profile.by_phase(), profile.by_line():
        assert sum(groups.values(), Cost()) == profile.total
    assert profile.xla().flops == pytest.approx(2 * product.flops, abs=5)
    assert "test_profile.py:" in repr(profile)
    assert profile.to_graphviz().source != profile.graph.to_graphviz().source


def test_a_run_knows_its_trips_and_branches():
    def program(x, limits):
        def grow(x, limit):
            x = lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, c[1] @ c[1]), (0, x))[1]
            return lax.cond(limit > 1, lambda x: x @ x, lambda x: x, x), None

        return lax.scan(grow, x, limits)[0]

    debugger = toolkit.debug(program, jnp.eye(4), jnp.array([0, 3, 1]))
    assumed, real = debugger.graph.profile(), debugger.profile()
    assert assumed.by_op()["dot_general"].flops == 128 * (3 + 3)
    assert real.by_op()["dot_general"].flops == 128 * (4 + 1)
    assert (len(assumed.notes), real.notes) == (2, [])


def test_every_shard_counts():
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    args = shaped(8, 8), shaped(16, 8)
    split = toolkit.trace(jax.shard_map(lambda w, x: x @ w, mesh=mesh, **specs), *args)
    assert split.profile().flops == 2 * 16 * 8 * 8


def test_symbolic_sizes_are_asked_for():
    graph = toolkit.trace(layers, shaped(8, 8), shaped(*export.symbolic_shape("b, 8")))
    with pytest.raises(toolkit.ToolkitError, match=r"sizes=\{'b': 32\}"):
        graph.profile()
    assert graph.profile({"b": 3}).flops == 6 * 2 * 3 * 64


# FLOPs and transcendentals for each element. Older releases of JAX have only some of these.
ELEMENTWISE = {"exp": (0, 1), "sinpi": (0, 1), "exp2m1": (0, 1), "fma": (2, 0)}


@pytest.mark.parametrize("op", [op for op in ELEMENTWISE if hasattr(lax, op)])
def test_elementwise_primitives_have_rules(op):
    operands = [shaped(1)] * (3 if op == "fma" else 1)
    profile = toolkit.trace(getattr(lax, op), *operands).profile()
    assert (profile.flops, profile.total.transcendentals) == ELEMENTWISE[op]
    assert profile.notes == []


def test_peak_memory_names_its_tensors():
    def program(x):
        wide = jnp.broadcast_to(x, (100, 10))
        flat = wide.reshape(-1)
        squares = flat * flat
        return jnp.broadcast_to(squares.sum(), (1500,))

    peak = toolkit.trace(program, shaped(10)).profile().peak
    assert {t.name: n for t, n in peak.tensors.items()} == {
        "wide:0": 4000,
        "squares:0": 4000,
        "x:0": 40,
    }
    assert (peak.bytes, peak.node.name) == (8040, "squares")
    looped = toolkit.trace(lambda x: lax.map(program, x), shaped(2, 10)).profile().peak
    assert looped.bytes == sum(looped.tensors.values()) == 80 + 2 * 6000 + 8000


def test_the_model_summary_counts_parameters_alone():
    model, x = nn.Sequential([nn.Dense(5), nn.Dense(2)]), shaped(7, 3)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)

    def step(variables, opt_state, x):
        return model.apply(variables, x), opt_state

    graph = toolkit.trace(step, variables, variables, x)
    summary = graph.profile().model_summary()
    assert summary.data == {"variables/params/layers_0": 20, "variables/params/layers_1": 12}
    assert "32 parameters" in str(summary)
    assert graph.profile(parameters="x").parameter_count == 21


def test_a_loops_residuals_go_by_their_variables_and_lines_beside_xlas_peak():
    def layer(x, w):
        scores = jnp.einsum("bqd,bkd->bqk", x @ w, x)
        probs = jax.nn.softmax(scores)
        return x + probs @ x, None

    grad = jax.jit(jax.grad(lambda ws, x: jax.lax.scan(layer, x, ws)[0].sum()))
    specs = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((12, 8, 8), (2, 256, 8))]
    profile = toolkit.trace(grad, *specs).profile()
    totals, _, live = str(profile).partition("Live at the peak")
    rows = [row for row in live.splitlines() if "[12,2,256,256]" in row]
    line = f"test_profile.py:{layer.__code__.co_firstlineno + 2}"
    assert rows and all(row.startswith("scan/probs") and row.endswith(line) for row in rows)
    own = grad.lower(*specs).compile().memory_analysis()
    expected = own.argument_size_in_bytes + own.output_size_in_bytes + own.temp_size_in_bytes
    assert profile.xla_peak() == pytest.approx(expected, rel=0.25)
    assert f"XLA's peak, with fusion  {size_text(profile.xla_peak())}" in totals
    assert "XLA's peak" not in str(profile.report(xla=False))
