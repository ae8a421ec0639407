"""Feeds, fetches and tf2xla.Config."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit
from toolkit.graph import Call, walk

X = jnp.array([1.0, 2.0])


def model(x, y, gain):
    z = toolkit.name((x + y, x * y), "z")
    length = jnp.linalg.norm(z[1])
    looped, _ = jax.lax.scan(lambda c, _: (toolkit.name(c * 2, "inside"), None), z[0], None, 2)
    out = jax.jit(lambda v: toolkit.name(v - 1, "shifted") * gain)(looped + length)
    return out


@pytest.fixture(scope="module")
def graph():
    return toolkit.trace(model, X, X, jnp.float32(1))


def test_feeding_a_slot_prunes_the_rest(graph):
    part = graph.subgraph(feeds=["z:1"], fetches=["length", "z:1"])
    assert [value.tolist() for value in part(jnp.array([3.0, 4.0]))] == [5, [3, 4]]
    assert {node.op for node in part.nodes} == {"input", "norm"}
    assert graph.inputs_of("length") == ["z:1"]


def test_a_fed_slot_overrides_only_itself(graph):
    (total,) = graph.subgraph(["x", "y", "z:1"], ["shifted"])(X, X, jnp.array([3.0, 4.0]))
    assert total.tolist() == [12, 20]


def test_tensors_inside_calls(graph):
    assert graph.subgraph(["shifted", "gain"], ["out"])(X, 3.0)[0].tolist() == [3, 6]
    assert graph.subgraph(["length/reduce_sum"], ["length"])(16.0) == (4,)
    assert graph.subgraph(["z:1"], ["length/reduce_sum"])(X) == (5,)


@pytest.mark.parametrize(
    ("feeds", "fetches", "message"),
    [
        (["x"], ["length"], "fetch 'length' needs the input y, which is not fed"),
        (["x", "x:0"], ["x"], "already fed"),
        (["x"], [], "no fetch"),
        (["inside"], ["out"], "inside the body of the loop"),
        (["x"], ["lenght"], "fetch 'lenght'.*Did you mean length"),
        (["z:2"], ["out"], "z has 2 outputs"),
    ],
)
def test_errors(graph, feeds, fetches, message):
    with pytest.raises(toolkit.ToolkitError, match=message):
        graph.subgraph(feeds, fetches)


STEPS = [
    lambda a, b: a * b + 1,
    lambda a, b: jnp.where(a > b, jnp.sin(a), b),
    lambda a, b: jnp.concatenate(jnp.split(a - b, 2)[::-1]),
    lambda a, b: toolkit.name((a, b), "pair")[1],
    lambda a, b: jax.jit(jnp.tanh)(a) + jax.nn.relu(b),
    lambda a, b: jax.lax.scan(lambda c, _: (jnp.cos(c * b), None), a, None, 2)[0],
    lambda a, b: jax.lax.cond(a[0] > 0, jnp.add, jnp.subtract, a, b),
]


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)),
        min_size=2,
        max_size=6,
    ),
    st.data(),
)
def test_the_halves_of_a_random_graph_compose(steps, data):
    def f(x, y):
        values = [x, y]
        for step, i, j in steps:
            values.append(step(values[i % len(values)], values[j % len(values)]))
        return sum(values)

    graph = toolkit.trace(f, X, X)
    nodes = (
        n
        for n in walk(graph.body)
        if n.inputs and (not n.parent or isinstance(n.parent.inner, Call))
    )
    names = [tensor.name for node in nodes for tensor in node.outputs]
    cut = data.draw(st.lists(st.sampled_from(names), min_size=1, max_size=3, unique=True))
    middle = graph.subgraph(["x", "y"], cut)(X, -X / 3)
    (result,) = graph.subgraph(["x", "y", *cut], graph.outputs)(X, -X / 3, *middle)
    np.testing.assert_allclose(result, f(X, -X / 3), 1e-5, 1e-6)


CONFIG = """# The tail of the model.
feed { id { node_name: "z" output_index: 1 } shape { dim { size: 2 } } name: "product" }
feed { id { node_name: "looped" } shape { dim { size: 2 } } type: DT_FLOAT }
variable { node_name: "gain" type: DT_FLOAT readonly: true }
fetch { id { node_name: "out" } name: "out" shape { dim { size: 2 } } }
fetch { id { node_name: "length" } }
"""


@pytest.mark.parametrize(
    "text",
    [
        CONFIG,
        "\ufeff" + CONFIG.replace("\n", "  # é\r\n"),
        CONFIG.replace("{", "<").replace("}", ">").replace('"', "'"),
    ],
)
def test_a_config(graph, tmp_path, text):
    (path := tmp_path / "tail.pbtxt").write_bytes(text.encode())
    out, length = graph.subgraph(config=path)(jnp.array([3.0, 4.0]), X, 10.0)
    assert (out.tolist(), length) == ([50, 60], 5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"looped"', '"loped"', r"feed 2 \(loped\).*Did you mean looped"),
        ("size: 2 } } type", "size: 3 } } type", r"feed 2 \(looped\) must be f32\[2\]"),
        (" shape { dim { size: 2 } } type", " type", r"feed 2 \(looped\).*shape \(\)"),
        ("DT_FLOAT }", "DT_INT32 }", r"feed 2 \(looped\) has type DT_INT32"),
        ("variable", "# variable", r"fetch 1 \(out\) needs the input gain"),
        ('"length" }', '"length" } name: "out"', r"fetch 2 \(length\) has a duplicate name"),
        ('"length"', '"inside"', r"fetch 2 \(inside\).*inside the body of the loop"),
        ("output_index: 1", "output_index: 7", r"feed 1 \(z:7\).*2 outputs"),
        ("fetch", "# fetch", "no fetch"),
        ("readonly", "read_only", "4:.*read_only"),
        ("DT_FLOAT }", "99 }", "3:.*99"),
    ],
)
def test_config_errors_name_the_file_and_the_entry(graph, tmp_path, old, new, message):
    (path := tmp_path / "tail.pbtxt").write_text(CONFIG.replace(old, new))
    with pytest.raises(toolkit.ToolkitError, match=f"tail.pbtxt.*{message}"):
        graph.subgraph(config=path)


def test_a_config_that_cannot_be_read(graph, tmp_path):
    with pytest.raises(OSError, match=r"absent\.pbtxt cannot be read"):
        graph.subgraph(config=tmp_path / "absent.pbtxt")
    (path := tmp_path / "wide.pbtxt").write_text(CONFIG, "utf-16")
    with pytest.raises(toolkit.ToolkitError, match="UTF-8"):
        graph.subgraph(config=path)


def test_a_variable_that_is_a_ref(tmp_path):
    def f(counter):
        counter[...] += 1
        counter[...] *= 3
        result = counter[...] + 0.5
        return result

    graph, path = toolkit.trace(f, jax.new_ref(jnp.float32(0))), tmp_path / "counter.pbtxt"
    path.write_text('fetch { id { node_name: "result" } } variable { node_name: "counter" }')
    counter = jax.new_ref(jnp.float32(1))
    assert (graph.subgraph(config=path)(counter), counter[...]) == ((6.5,), 6)
    path.write_text(path.read_text()[:-1] + "readonly: true }")
    with pytest.raises(toolkit.ToolkitError, match="writes to it"):
        graph.subgraph(config=path)


def test_an_exported_subgraph_runs_without_toolkit(graph, tmp_path):
    exported = graph.subgraph(["x", "y"], ["looped"]).export()
    (tmp_path / "part.bin").write_bytes(exported.serialize())
    code = (
        "import sys; sys.modules['toolkit'] = None\n"
        "import jax.export, numpy\n"
        "part = jax.export.deserialize(bytearray(open('part.bin', 'rb').read()))\n"
        "print(part.call(*numpy.float32([[1, 2], [3, 4]]))[0].tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output == "[16.0, 24.0]\n"
