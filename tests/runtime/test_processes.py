"""Two local processes joined by `jax.distributed`."""

import inspect
import json
import pathlib
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import toolkit
from tests.runtime import training


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    root = pathlib.Path(__file__).parents[2]
    command = [sys.executable, "-m", training.__name__, str(port)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": root}
    workers = [subprocess.Popen([*command, str(rank), folder], **pipes) for rank in (0, 1)]
    try:
        outputs = [worker.communicate(timeout=240) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    lines = [[json.loads(x) for x in out.splitlines() if x[:1] in '{"'] for out, _ in outputs]
    assert all(lines), outputs
    return folder, [printed[0] for printed in lines], (lines[0][1:], workers[0].returncode)


def test_both_get_the_single_device_losses_with_one_execution_a_step(run):
    expected = np.array(training.train(training.DATA, None, 5))
    for report in run[1]:
        np.testing.assert_allclose(report["losses"], expected, rtol=1e-4)
        assert report["executions"] == 5


def test_a_nan_in_one_shard_is_blamed_on_its_line_and_shard(run):
    line = inspect.getsourcelines(training.loss_of)[1] + 1
    assert [report["why"] for report in run[1]] == [[line, 3, [13, 2]]] * 2


def test_watch_alarms_on_both_and_each_saves_its_part(run):
    folder, reports, _ = run
    assert [report["alarm"] for report in reports] == [2, 2]
    with pytest.warns(UserWarning, match="other processes held parts of x"):
        assert toolkit.load(folder / "part1.run").why().index[1] == 2


def test_killing_one_gives_the_other_an_error_and_summaries_survive(run):
    folder, reports, (errors, status) = run
    ended_by_jax = jax.__version_info__ < (0, 12) and status in (1, -signal.SIGABRT)
    assert len(errors) == 1 or ended_by_jax
    events = EventAccumulator(str(folder / "runs")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(reports[0]["losses"])
