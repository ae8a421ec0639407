"""What is written for each kind of value."""

import io
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tensorboardX.proto.graph_pb2 import GraphDef

import toolkit
from toolkit.summary import _histogram

from .reading import histograms, load, scalars, texts

DTYPES = ["bool", "int4", "uint8", "int32", "float8_e4m3fn", "bfloat16", "float16", "float32"]


@pytest.fixture
def writer(tmp_path):
    with toolkit.SummaryWriter(tmp_path) as writer:
        yield writer


def test_every_dtype_is_a_number(writer, tmp_path):
    for name in DTYPES:
        ones = np.ones(3, jnp.dtype(name))
        writer.add_scalar(f"{name}/jax", jnp.asarray(ones[0]), jnp.asarray(3))
        writer.add_scalar(f"{name}/numpy", ones[:1], np.int64(3))
        writer.add_histogram(name, jnp.asarray(ones), 3)
    writer.add_scalar("z", 1 + 2j, 3)
    writer.flush()
    found = scalars(tmp_path)
    assert found.pop("z/imag") == [(3, 2)]
    assert list(found.values()) == [[(3, 1)]] * (2 * len(DTYPES) + 1)
    assert [series[3].sum for series in histograms(tmp_path).values()] == [3] * len(DTYPES)


def test_names_descriptions_and_times(writer, tmp_path):
    writer.add_scalar("x", 1, 0, 5.0, "Shown", "Described")
    writer.add_scalar("x", 1e300, 2**40, walltime=6.0)
    writer.flush()
    run = load(tmp_path)
    assert [(e.wall_time, e.step, e.value) for e in run.Scalars("x")] == [
        (5, 0, 1),
        (6, 2**40, math.inf),
    ]
    assert run.SummaryMetadata("x").summary_description == "Described"


def test_a_pytree_logs_each_leaf_and_no_tags_merge(writer, tmp_path):
    writer.add_scalar("m", {"a": {"b": 1}, "a/b": 2, "c": [jnp.float32(3), 4.0]}, step=0)
    for value, tag in enumerate(["x y", "x_y", "/x_y", "x:y", "ü"]):
        writer.add_scalar(tag, value, 0)
    writer.add_histogram("x_y", [1, 2, 3], 0)
    writer.flush()
    assert {tag: points[0][1] for tag, points in scalars(tmp_path).items()} == {
        **{"m/a/b": 1, "m/a/b_": 2, "m/c/0": 3, "m/c/1": 4},
        **{"x y": 0, "x_y": 1, "/x_y": 2, "x:y": 3, "ü": 4},
    }
    assert histograms(tmp_path)["x_y/histogram"][0].num == 3


def test_a_value_may_change_or_be_donated_once_logged(writer, tmp_path):
    host, big = np.ones(4), jnp.ones(5000)
    writer.add_histogram("host", host, 0)
    writer.add_histogram("device", big, 0)
    host[:] = 7
    jax.jit(lambda x: x + 1, donate_argnums=0)(big)
    writer.flush()
    assert big.is_deleted()
    assert {tag: h[0].sum for tag, h in histograms(tmp_path).items()} == {"host": 4, "device": 5000}


def test_nan_and_inf_stay_visible(writer, tmp_path):
    for step, value in enumerate([1, math.nan, math.nan, 2, math.inf]):
        writer.add_scalar("loss", value, step)
    for step, values in enumerate([[1, 2], [1, 2, np.inf, np.nan], [np.nan], [3], []]):
        writer.add_histogram("w", np.array(values), step)
    writer.flush()
    curves, notes = scalars(tmp_path), texts(tmp_path)
    np.testing.assert_equal([y for _, y in curves["loss"]], [1, np.nan, np.nan, 2, np.inf])
    assert [step for step, _ in notes["non_finite/loss"]] == [1, 4]
    assert [h.num for h in histograms(tmp_path)["w"].values()] == [2, 2, 0, 1, 0]
    assert curves["non_finite/w"] == [(1, 2), (2, 1), (3, 0), (4, 0)]
    assert "1 NaN, 0 -inf and 1 +inf at step 1" in notes["non_finite/w"][0][1]


@pytest.mark.parametrize("bins", ["tensorflow", 8, (-1.0, 0.1, 1.0, 1e30)])
@settings(max_examples=15)
@given(st.lists(st.floats(width=32, allow_subnormal=False), min_size=16, max_size=16))
def test_the_device_counts_as_numpy_does(bins, values):
    array = np.array(values, np.float32)
    counts = jax.device_get(_histogram._count_on_device(array, bins))
    (device, bad), (host, bad_too) = (_histogram.encode(x, bins, None) for x in (counts, array))
    assert (bad, device.num, device.min, device.max) == (bad_too, host.num, host.min, host.max)
    assert device.sum_squares == pytest.approx(host.sum_squares, rel=1e-4, abs=1e-30)
    if bins != 8:  # There the edges themselves are rounded.
        assert (device.bucket, device.bucket_limit) == (host.bucket, host.bucket_limit)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_large_histogram_leaves_the_devices_reduced(writer, tmp_path, kind):
    mesh = jax.make_mesh((8,), ("data",), axis_types=(kind,))
    values = np.random.default_rng(0).normal(size=(512, 256)).astype(np.float32)
    sharded = jax.device_put(values, jax.NamedSharding(mesh, jax.P("data")))
    assert sum(x.size for x in _histogram.reduce(sharded, "tensorflow")) < 2000
    writer.add_histogram("device", sharded, 0, max_bins=30)
    writer.add_histogram("host", values, 0, max_bins=30)
    writer.flush()
    device, host = (histograms(tmp_path)[tag][0] for tag in ("device", "host"))
    assert device.bucket == host.bucket
    assert len(device.bucket) <= 31
    assert sum(device.bucket) == values.size


def test_image_layouts(writer, tmp_path):
    picture = np.random.default_rng(0).integers(256, size=(5, 6, 3)).astype(np.uint8)
    writer.add_image("last", jnp.asarray(picture / 255), 0)
    writer.add_image("first", picture.transpose(2, 0, 1).astype(np.int32), 0)
    writer.add_images("list", [picture, picture], 0)
    writer.add_image("grey", np.array([[2.0, -1.0, np.nan]]), 0)
    with pytest.raises(toolkit.ToolkitError, match="dataformats='HWC' or dataformats='CHW'"):
        writer.add_image("either", np.zeros((3, 8, 3)), 0)
    writer.flush()
    run = load(tmp_path)

    def read(tag):
        return np.asarray(Image.open(io.BytesIO(run.Images(tag)[0].encoded_image_string)))

    np.testing.assert_array_equal(read("last"), picture)
    np.testing.assert_array_equal(read("first"), picture)
    np.testing.assert_array_equal(read("list"), np.hstack([picture, picture]))
    assert read("grey").tolist() == [[[255, 255, 255], [0, 0, 0], [255, 0, 255]]]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("add_scalar", ("x", np.ones(3)), "add_histogram"),
        ("add_scalar", ("x", "1.0"), "must hold numbers"),
        ("add_scalar", ("x", None), "must hold numbers"),
        ("add_scalar", (1.0, "x"), "is a tag"),
        ("add_scalar", ("x", 1.0, [1, 2]), "one integer"),
        ("add_histogram", ("x", np.ones(3), 0, "nope"), "`bins`"),
        ("add_image", ("x", np.ones((2, 5, 5, 3))), "add_images"),
        ("add_audio", ("x", np.ones((5, 5))), "frames"),
        ("add_text", ("x", 3), "string"),
        ("add_pr_curve", ("x", [0, 1], [0.5]), "for each label"),
        ("add_embedding", (np.ones((3, 2)), ["a"]), "3 points"),
        ("add_hparams", ([1],), "dict"),
    ],
)
def test_bad_input_fails_at_the_call(writer, method, arguments, message):
    with pytest.raises(toolkit.ToolkitError, match=message):
        getattr(writer, method)(*arguments)


def test_a_summary_with_no_step_keeps_the_curve(writer, tmp_path):
    writer.add_scalar("loss", 2, 9)
    writer.add_hparams({"lr": 0.1}, {"loss": 1})
    writer.add_hparams({"lr": 0.2}, {"loss": 5})
    with writer.use_metadata(global_step=10):
        writer.add_scalar("loss", 0)
    writer.flush()
    assert scalars(tmp_path) == {"loss": [(9, 2), (9, 1), (10, 0)]}
    assert scalars(tmp_path / "hparams_1") == {"loss": [(0, 5)]}


def test_add_scalars_stays_in_its_directory(writer, tmp_path):
    writer.add_scalars("loss", {"train": 1, "../..": 2}, 0)
    writer.flush()
    assert scalars(tmp_path / "loss/train") == {"loss": [(0, 1)]}
    assert scalars(tmp_path / "loss/%../%..") == {"loss": [(0, 2)]}


def test_the_graph_has_slots_shapes_and_no_values(writer, tmp_path):
    table = np.ones((500, 500), np.float32)

    def model(x):
        with jax.named_scope("a:b"):
            _, right = jnp.split(x @ table, 2)
        return jax.lax.scan(lambda carry, row: (carry + row, None), x[0], right)[0]

    graph = toolkit.trace(model, np.ones((4, 500), np.float32))
    writer.add_graph(graph)
    writer.flush()
    data = load(tmp_path).Graph().SerializeToString()
    nodes = {node.name: node for node in GraphDef.FromString(data).node}
    sources = {name for node in nodes.values() for name in node.input}
    (split,) = (node for node in nodes.values() if node.op == "split")
    assert len(data) < 5000
    assert len(nodes) == len(graph.nodes)
    assert {name.partition(":")[0] for name in sources} <= nodes.keys()
    assert split.name.startswith("a_b/")
    assert f"{split.name}:1" in sources
    assert [dim.size for dim in split.attr["_output_shapes"].list.shape[1].dim] == [2, 500]


def test_a_diagnosis_is_fenced_text(writer, tmp_path):
    diagnosis = toolkit.why(lambda x: jnp.log(x - 2), jnp.ones(2))
    writer.add_diagnosis(diagnosis, 4)
    writer.flush()
    ((step, text),) = texts(tmp_path)["why"]
    assert (step, text.strip("`\n")) == (4, str(diagnosis).strip("`\n"))
    assert text.startswith("```")
