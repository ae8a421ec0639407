"""Entering and leaving lazy mode, and what a pending trace means for the rest of the process."""

import concurrent.futures
import itertools
import subprocess
import sys
import weakref

import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit.runtime import is_lazy


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_blocks_may_be_left_in_any_order(order):
    def job(number):
        with toolkit.lazy(device=f"cpu:{number + 1}"):
            yield
            result = jnp.ones(2) + number
        yield result

    home, jobs = jnp.ones(2).device, [job(number) for number in range(3)]
    for started in jobs:
        next(started)
    for number in order:
        result = next(jobs[number])
        assert is_lazy(result) and result.block_until_ready().tolist() == [number + 1] * 2
    after = jnp.ones(2) + 1
    assert not is_lazy(after) and after.device == home


def test_a_forked_child_reads_what_was_pending():
    script = """
import os, signal, jax.numpy as jnp, toolkit
with toolkit.lazy():
    w = jnp.ones((4, 4)) @ jnp.ones(4)
    if not os.fork():
        signal.alarm(60)
        os._exit(int(w.tolist()[0]))
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 4
    assert (w + 1).tolist() == [5] * 4
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


@pytest.mark.parametrize("make", [jnp.full, lambda *a: jnp.asarray(np.full(*a))])
def test_a_pending_trace_lets_go_of_old_batches(make, monkeypatch):
    monkeypatch.setattr("toolkit.runtime._record._pending.MOST_ORPHANED_BYTES", 10 * 4096)
    total, batches, most = jnp.zeros(()), [], 0
    with toolkit.lazy(history=0), concurrent.futures.ThreadPoolExecutor(1) as loader:
        for i in range(60):
            batch = loader.submit(make, 1024, np.float32(i)).result()
            batches.append(weakref.ref(batch))
            total = total + batch.mean()
            most = max(most, sum(ref() is not None for ref in batches))
    assert total == sum(range(60)) and most <= 14


def test_inputs_that_the_program_holds_cut_nothing(monkeypatch):
    monkeypatch.setattr("toolkit.runtime._record._pending.MOST_ORPHANED_BYTES", 4096)
    weights, before = [jnp.ones(1024) for _ in range(8)], toolkit.metrics().executions
    with toolkit.lazy():
        total = sum(w.sum() for w in weights)
    assert (total, toolkit.metrics().executions - before) == (8192, 1)
