"""Kills, exits, crowds, resumed runs and full disks."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator

import toolkit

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
    for _ in range(300):
        if scalars(tmp_path):
            break
        time.sleep(0.1)
    assert scalars(tmp_path) == {"x": [(0, 1)]}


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
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with toolkit.SummaryWriter(tmp_path, flush_secs=0) as writer:
        resource.setrlimit(resource.RLIMIT_FSIZE, (501, limits[1]))
        try:
            writer.add_text("long", "x" * 1000, 0)
            with pytest.raises(toolkit.ToolkitError, match="too large"):
                writer.flush()
            with pytest.raises(OSError, match="too large"):
                writer.add_scalar("x", 1, 0)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        writer.add_scalar("x", 2, 1)
    assert scalars(tmp_path) == {"x": [(0, 1), (1, 2)]}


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
