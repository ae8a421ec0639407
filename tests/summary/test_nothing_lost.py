"""Kills, exits, crowds, resumed runs and full disks."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator

import toolkit
from toolkit.summary._storage import _outbox

from .disks import full_disk
from .processes import run_on_two_processes
from .reading import histograms, scalars

ENDINGS = """
import multiprocessing, os, signal, sys, toolkit

def log(name, ending):
    writer = toolkit.SummaryWriter(f"{sys.argv[1]}/{name}")
    for step in range(100):
        writer.add_scalar("x", step, step)
    ending(writer)

def kill(writer):
    writer.flush()
    os.kill(os.getpid(), signal.SIGKILL)

shared = toolkit.SummaryWriter(f"{sys.argv[1]}/shared")
shared.add_scalar("parent", 1, 0)
for name, ending in ("killed", kill), ("child", lambda _: shared.add_scalar("child", 2, 0)):
    process = multiprocessing.get_context("fork").Process(target=log, args=(name, ending))
    process.start()
    process.join()
log("crashed", lambda _: 1 / 0)
"""

DISTRIBUTED = """
with toolkit.SummaryWriter(folder) as writer:
    for size in 8, 100_000:
        x = jax.make_array_from_callback((size,), split, lambda i: np.ones(size, "float32")[i])
        writer.add_histogram("x", x, size)
        writer.add_scalar("sum", x.sum(), size)
"""


def wait_for_curve(logdir, tag, points):
    """The curve, once the writer's own thread has put so many points on disk."""
    for _ in range(600):
        if len(curve := scalars(logdir).get(tag, [])) >= points:
            break
        time.sleep(0.1)
    return curve


def test_every_way_for_a_process_to_end(tmp_path):
    ended = subprocess.run(
        [sys.executable, "-c", ENDINGS, tmp_path], capture_output=True, text=True
    )
    assert "ZeroDivisionError" in ended.stderr
    for name in "killed", "child", "crashed":
        assert scalars(tmp_path / name) == {"x": [(step, step) for step in range(100)]}
    assert scalars(tmp_path / "shared") == {"parent": [(0, 1)], "child": [(0, 2)]}


def test_processes_write_once(tmp_path):
    run_on_two_processes(DISTRIBUTED, tmp_path)
    assert len(os.listdir(tmp_path)) == 1
    assert scalars(tmp_path) == {"sum": [(8, 8), (100_000, 100_000)]}
    assert [h.num for h in histograms(tmp_path)["x"].values()] == [8, 100_000]


def test_a_forgotten_writer_reaches_the_disk(tmp_path):
    toolkit.SummaryWriter(tmp_path).add_scalar("x", 1, 0)
    assert wait_for_curve(tmp_path, "x", 1) == [(0, 1)]


def test_pending_lazy_values_reach_the_disk_with_no_flush(tmp_path, monkeypatch):
    monkeypatch.setattr(_outbox, "_MOST_PENDING_SECONDS", 0.1)
    with toolkit.SummaryWriter(tmp_path, flush_secs=0) as writer, toolkit.lazy():
        x = jnp.zeros(())
        for step in range(5):
            x = x + 1
            writer.add_scalar("x", x, step)
        assert wait_for_curve(tmp_path, "x", 5) == [(step, step + 1) for step in range(5)]
        doubled = x * 2
    assert toolkit.debug(doubled).value("doubled") == 10


@pytest.mark.filterwarnings("ignore::toolkit.runtime.RecompileWarning")
def test_launching_from_the_writers_thread_changes_no_value(tmp_path, monkeypatch):
    monkeypatch.setattr(_outbox, "_MOST_PENDING_SECONDS", 0)
    advance = jax.jit(lambda x: x + 1, donate_argnums=0)
    pauses = np.random.default_rng(0).choice([0, 0.02], 60)
    with toolkit.SummaryWriter(tmp_path, flush_secs=0) as writer, toolkit.lazy():
        x = jnp.zeros(())
        for step, pause in enumerate(pauses):
            x = x + jax.grad(lambda y: 2 * y)(x)
            writer.add_scalar("x", x, step)
            time.sleep(pause)
            x = advance(x)
    assert scalars(tmp_path) == {"x": [(step, 3 * step + 2) for step in range(60)]}


def test_threads_keep_all_their_events(tmp_path):
    def log(tag):
        with toolkit.SummaryWriter(tmp_path) as own:
            for step in range(1200):
                shared.add_scalar(f"shared/{tag}", step, step)
            own.add_scalar(f"own/{tag}", 1, 0)

    with toolkit.SummaryWriter(tmp_path) as shared:
        threads = [threading.Thread(target=log, args=(tag,)) for tag in "abcd"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    found = scalars(tmp_path)
    for tag in "abcd":
        assert found[f"own/{tag}"] == [(0, 1)]
        assert found[f"shared/{tag}"] == [(step, step) for step in range(1200)]


def test_a_resumed_run_shows_one_curve(tmp_path):
    for value, (purge_step, steps) in enumerate([(None, range(9)), (3, range(3, 6))]):
        with toolkit.SummaryWriter(tmp_path, purge_step=purge_step) as writer:
            for step in steps:
                writer.add_scalar("x", value, step)
    assert scalars(tmp_path)["x"] == [(step, step >= 3) for step in range(6)]
    served = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in served.Tensors("x")] == list(range(6))


def test_an_unwritable_directory_fails_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(toolkit.ToolkitError, match=r"Cannot write summaries to .*file") as caught:
        toolkit.SummaryWriter(tmp_path / "file" / "run")
    assert isinstance(caught.value, OSError)
    toolkit.summary.flush_all()


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    with toolkit.SummaryWriter(tmp_path, flush_secs=0) as writer:
        with full_disk(501):
            writer.add_text("long", "x" * 1000, 0)
            with pytest.raises(toolkit.ToolkitError, match="too large"):
                writer.flush()
            with pytest.raises(OSError, match="too large"):
                writer.add_scalar("x", 1, 0)
            with pytest.raises(OSError, match="too large"):
                writer.add_histogram("tree", {"a": np.ones(2), "b": np.ones(3)}, 0)
        writer.add_scalar("x", 2, 1)
    assert scalars(tmp_path) == {"x": [(0, 1), (1, 2)]}
    assert {tag: h[0].num for tag, h in histograms(tmp_path).items()} == {"tree/a": 2, "tree/b": 3}


@pytest.mark.parametrize("free", [shutil.rmtree, lambda run: os.truncate(next(run.iterdir()), 0)])
@pytest.mark.parametrize("room", [45, 333, 1000])
def test_freeing_a_full_disk_leaves_readable_events(tmp_path, room, free):
    with toolkit.SummaryWriter(tmp_path / "run") as writer:
        with full_disk(room), pytest.raises(OSError, match="too large"):
            with contextlib.suppress(OSError):
                for step in range(50):
                    writer.add_scalar("before", step, step)
            writer.flush()
        with writer._outbox._lock:  # The user is not racing with the writer's thread.
            free(tmp_path / "run")
        for step in range(50):
            writer.add_scalar("after", step, step)
    assert scalars(tmp_path / "run")["after"] == [(step, step) for step in range(50)]


def test_a_full_disk_keeps_the_projectors_earlier_embeddings(tmp_path):
    config = tmp_path / "projector_config.pbtxt"
    with toolkit.SummaryWriter(tmp_path) as writer:
        writer.add_embedding(np.eye(2), global_step=1)
        writer.flush()
        before = config.read_text()
        with full_disk(len(before) + 10):
            writer.add_embedding(np.eye(2), global_step=2)
            with pytest.raises(OSError, match="too large"):
                writer.flush()
            assert config.read_text() == before
    assert config.read_text().count("tensor_name") == 2


def test_a_full_disk_does_not_stop_a_loop_that_is_logged_by_name(tmp_path):
    def train(w, steps):
        for _ in range(steps):
            loss, gradient = jax.value_and_grad(lambda v: v.sum())(w)
            w = w - gradient
            toolkit.barrier()
        return w, loss

    with toolkit.summaries(tmp_path, "loss|w") as logger:
        with full_disk(100), pytest.warns(UserWarning, match="too large"):
            logger.writer.add_text("long", "x" * 1000)
            with contextlib.suppress(OSError):
                logger.writer.flush()
            w, _ = train(jnp.ones(2), 4)
        assert w.tolist() == [-3, -3]
    (losses,) = scalars(tmp_path).values()
    assert [value for _, value in losses] == [2, 0, -2, -4]
    with (
        full_disk(100),
        pytest.warns(UserWarning, match="too large"),
        toolkit.summaries(tmp_path / "never freed"),
    ):
        w, _ = train(w, 2)
    assert w.tolist() == [-5, -5]


@pytest.mark.parametrize("scheme", ["file", "local"])
def test_a_url_may_name_a_new_directory(tmp_path, scheme):
    url = f"{scheme}://{tmp_path}/new/run"
    for purge_step in None, 1:
        with toolkit.SummaryWriter(url, purge_step=purge_step) as writer:
            for step in range(2 if purge_step is None else 0):
                writer.add_scalar("x", step, step)
    served = plugin_event_accumulator.EventAccumulator(f"{tmp_path}/new/run").Reload()
    assert [event.step for event in served.Tensors("x")] == [0]


def test_logging_goes_on_after_a_close_or_a_deleted_directory(tmp_path):
    writer = toolkit.SummaryWriter(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    for step in range(2):
        writer.add_scalar("x", step, step)
        writer.close()
    assert scalars(tmp_path / "run") == {"x": [(0, 0), (1, 1)]}


def test_memory_stays_flat(tmp_path):
    with toolkit.SummaryWriter(tmp_path) as writer:
        peaks = []
        for count in 5_000, 20_000:
            tracemalloc.start()
            for step in range(count):
                writer.add_scalar("x", 0.5, step)
            writer.flush()
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 5 << 20
