"""A real TensorBoard process, with no TensorFlow, serves what we write."""

import contextlib
import importlib.util
import io
import json
import os
import signal
import time
import urllib.parse
import urllib.request
import warnings

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
import soundfile
from PIL import Image
from playwright.sync_api import expect
from tensorboard import manager

import toolkit

from ..browser.harness import chromium

PICTURE = np.arange(60, dtype=np.uint8).reshape(5, 4, 3)
TONE = np.sin(np.arange(800) / 5) / 2


def model(params, x):
    for name, weights in params.items():
        with jax.named_scope(name):
            x = jnp.tanh(x @ weights)
    with jax.named_scope("memory"):
        state = jax.lax.scan(lambda carry, row: (carry * row, None), x[0], x)[0]
    return state.sum()


def write_everything(writer):
    for step in range(20):
        writer.add_scalar("loss", jnp.float32(1) / (1 + step), step)
        weights = np.random.default_rng(step).normal(step / 10, size=500)
        weights[: {7: 3, 8: 500}.get(step, 0)] = np.inf
        writer.add_histogram("weights", weights, step)
    writer.add_scalar("odd <b>tag</b>: ü", np.nan, 3)
    writer.add_image("picture", PICTURE, 1)
    writer.add_image_with_boxes("boxes", np.zeros((20, 20)), [[2, 2, 9, 9]], 1)
    writer.add_video("clip", np.stack([PICTURE, 255 - PICTURE])[None], 1)
    figure = matplotlib.figure.Figure((2, 1), 50)
    writer.add_figure("figure", figure, 1)
    writer.add_audio("tone", TONE, 1, sample_rate=8000)
    writer.add_text("note", "**bold**", 1)
    writer.add_pr_curve("pr", jnp.array([1, 0, 1]), jnp.array([0.9, 0.6, 0.2]), 1, 3)
    writer.add_mesh("cloud", np.ones((1, 2, 3)), global_step=1)
    for step in 1, 2, 2:
        pictures = np.ones((3, 5, 5, 3))
        writer.add_embedding(np.eye(3) * step, ["a\tb", "", "c"], pictures, step, tag='my "words"')
    writer.add_hparams(
        {"lr": jnp.float32(0.5), "net": {"act": jnp.tanh, "deep": True}}, {"best": 3}
    )
    writer.add_custom_scalars({"all": {"both": ["Multiline", ["loss", "best"]]}})
    params = {"encoder": jnp.eye(3), "decoder": jnp.eye(3)}
    writer.add_graph(jax.grad(model), (params, jnp.ones((2, 3))))


def stop_and_resume(logdir):
    with toolkit.SummaryWriter(logdir) as writer:
        for step in range(4):
            writer.add_scalar("loss", 1, step)
            writer.add_scalar("valid", 1, step)
            writer.add_histogram("weights", np.ones(2), step)
            writer.add_image("picture", PICTURE, step)
            writer.add_text("note", "old", step)
    with open(next(logdir.iterdir()), "ab") as file:
        file.write(b"half a record")
    with toolkit.SummaryWriter(logdir, purge_step=2) as writer:
        writer.add_scalar("loss", 2, 3)
        writer.add_text("note", "new", 3)


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """The address of a TensorBoard, started as a notebook starts it."""
    assert importlib.util.find_spec("tensorflow") is None
    logdir = tmp_path_factory.mktemp("my runs #")
    with toolkit.SummaryWriter(logdir / "run") as writer:
        write_everything(writer)
    for name in "resumed", "tidied":
        stop_and_resume(logdir / name)
    min((logdir / "tidied").iterdir()).unlink()
    with contextlib.redirect_stdout(printed := io.StringIO()), warnings.catch_warnings():
        # TensorBoard's launcher drops its `Popen`, since the server is meant to outlive the call.
        warnings.filterwarnings("ignore", r"subprocess \d+ is still running", ResourceWarning)
        toolkit.tensorboard(logdir, "--host=127.0.0.1", "--port=0")
    (started,) = (info for info in manager.get_all() if info.logdir == str(logdir))
    try:
        assert f":{started.port}" in printed.getvalue()
        address = f"http://127.0.0.1:{started.port}"
        for _ in range(600):
            texts = json.loads(get(address, "text/tags"))
            if len(texts) == 3 and json.loads(get(address, "graphs/info")):  # Those come last.
                break
            time.sleep(0.1)
        yield address
    finally:
        os.kill(started.pid, signal.SIGTERM)


def get(board, route, **query):
    url = (
        f"{board}/data/plugin/{route}{'&' if '?' in route else '?'}{urllib.parse.urlencode(query)}"
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read()


def series(board, route, tag):
    return json.loads(get(board, route, run="run", tag=tag))


def test_curves_and_histograms(board):
    points = series(board, "scalars/scalars", "loss")
    np.testing.assert_allclose([p[1:] for p in points], [(i, 1 / (1 + i)) for i in range(20)])
    assert series(board, "scalars/scalars", "odd <b>tag</b>: ü")[0][2] == "NaN"
    buckets = {step: rows for _, step, rows in series(board, "histograms/histograms", "weights")}
    assert [sum(row[2] for row in buckets[step]) for step in (6, 7, 8)] == [500, 497, 0]
    assert len(series(board, "distributions/distributions", "weights")) == 20
    (curve,) = series(board, "pr_curves/pr_curves", "pr")["run"]
    assert curve["recall"][:2] == [1, 0.5]
    assert curve["precision"][:2] == pytest.approx([2 / 3, 0.5])
    assert b"both" in get(board, "custom_scalars/layout")


def test_purge_step_hides_every_kind_of_summary(board):
    def steps(run, route, tag):
        points = json.loads(get(board, route, run=run, tag=tag))
        return [point["step"] if isinstance(point, dict) else point[1] for point in points]

    assert steps("resumed", "scalars/scalars", "loss") == [0, 1, 3]
    assert steps("resumed", "scalars/scalars", "valid") == [0, 1]
    assert steps("resumed", "histograms/histograms", "weights") == [0, 1]
    assert steps("resumed", "images/images", "picture") == [0, 1]
    assert steps("resumed", "text/text", "note/text_summary") == [0, 1, 3]
    # The earlier run's file was deleted afterwards.
    assert steps("tidied", "scalars/scalars", "loss") == [3]
    assert steps("tidied", "text/text", "note/text_summary") == [3]


def test_images_sound_text_and_meshes(board):
    def picture(tag):
        (entry,) = series(board, "images/images", tag)
        return Image.open(io.BytesIO(get(board, f"images/individualImage?{entry['query']}")))

    np.testing.assert_array_equal(picture("picture"), PICTURE)
    assert picture("boxes").getpixel((2, 2)) == (255, 0, 0)
    assert picture("figure").size == (100, 50)
    assert picture("clip").n_frames == 2
    (entry,) = series(board, "audio/audio", "tone")
    samples, rate = soundfile.read(
        io.BytesIO(get(board, f"audio/individualAudio?{entry['query']}"))
    )
    assert rate == 8000
    np.testing.assert_allclose(samples, TONE, atol=1e-4)
    assert "<strong>bold</strong>" in series(board, "text/text", "note/text_summary")[0]["text"]
    assert series(board, "mesh/meshes", "cloud")[0]["data_shape"] == [1, 2, 3]


def test_embeddings(board):
    info = json.loads(get(board, "projector/info", run="run"))
    names = [embedding["tensorName"] for embedding in info["embeddings"]]
    assert names == ['my "words":00001', 'my "words":00002']
    asked = {"run": "run", "name": names[1]}
    points = np.frombuffer(get(board, "projector/tensor", **asked), np.float32)
    np.testing.assert_array_equal(points.reshape(3, 3), 2 * np.eye(3))
    assert get(board, "projector/metadata", **asked).splitlines() == [b"a\\tb", b"''", b"c"]
    assert Image.open(io.BytesIO(get(board, "projector/sprite_image", **asked))).size == (10, 10)


def test_hyperparameters_sit_beside_the_curves(board):
    request = json.dumps({"allowedStatuses": ["STATUS_SUCCESS"], "sliceSize": 9})
    (group,) = json.loads(get(board, "hparams/session_groups", request=request))["sessionGroups"]
    assert group["hparams"] == {"lr": 0.5, "net/act": "tanh", "net/deep": True}
    metrics = {metric["name"]["tag"]: metric["value"] for metric in group["metricValues"]}
    assert (metrics["best"], metrics["loss"]) == (3, pytest.approx(0.05))


@pytest.mark.browser
def test_the_tabs_show_our_data(board, tmp_path):
    shown = {
        "scalars": "tf-scalar-card:has-text('loss') vz-line-chart2 path[d*='L']",
        "histograms": "vz-histogram-timeseries g.histogram >> nth=19",
        "graphs": "tf-graph-scene g.node[data-name='encoder']",
    }
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(board)
        for tab, selector in shown.items():
            page.locator(f".plugin-name[data-plugin-id='{tab}']").first.click()
            page.locator(selector).first.wait_for(state="attached", timeout=60_000)
            page.wait_for_timeout(1000)  # For the picture, let the animation end.
            page.screenshot(path=tmp_path / f"{tab}.png")
        assert page.locator("vz-histogram-timeseries path[d*='NaN']").count() == 0
        expect(page.locator("tf-graph-scene g.node[data-name='gradients']")).to_have_count(1)
