"""The step log: its budgets, its replays, and the rules that an accelerator sets."""

import contextlib
import itertools
import os
import stat
import sys
import tempfile
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import toolkit
from toolkit.errors import NoHistoryError
from toolkit.runtime._log import _bytes, _disk, _log, _replayer, _stretch, _trim
from toolkit.runtime._state import RUNTIME

KIB = 1 << 10


def train(state, batch):
    target = jnp.mean(jnp.log(batch))
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((w - target) ** 2))(state)
    return state - 0.1 * grad, loss


FORMS = {"plain": train, "jitted": jax.jit(train), "donating": jax.jit(train, donate_argnums=0)}


@pytest.fixture(params=FORMS)
def step(request):
    return FORMS[request.param]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """An empty log, in which a step takes 25 ms, so that every tenth has a checkpoint."""
    RUNTIME.log.clear()
    RUNTIME.runs.chains.known.clear()
    clock = types.SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    for module in _log, _replayer, _stretch, _trim:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(_log, "CHECKPOINT_SHARE", 1)
    yield clock
    RUNTIME.log.clear()
    RUNTIME.runs.chains.known.clear()


def batch_of(number, size=4):
    return np.random.default_rng(number).uniform(1, 2, size).astype("f")


@pytest.fixture
def loop(clock):
    def loop(step, steps, size=4, batch=batch_of, each=lambda: None, **budgets):
        state, losses = jnp.asarray(np.zeros(size, "f")), []
        with toolkit.lazy(**budgets):
            for number in range(steps):
                state, loss = step(state, batch(number))
                losses.append(loss)
                clock.now += 0.025
                each()
        return state, losses

    return loop


def loss_in(debugger):
    """Computed again from the step's inputs."""
    return float(debugger.replay.results()[0])


def assert_opens(losses, numbers):
    run = toolkit.history(losses[-1])
    assert len(run) == len(losses)
    for number in numbers:
        assert run[number].recording.doubt is None
        assert loss_in(run[number]) == pytest.approx(float(losses[number]), rel=1e-5)
    return run


def large_batch(number):
    return batch_of(number, 4 * KIB)


def test_any_step_opens(step, loop):
    _, losses = loop(step, 200)
    assert assert_opens(losses, [150, 0, 71, -1]).steps == list(range(200))
    assert toolkit.debug(losses[-1], step=-50).recording.step == 150
    assert len(RUNTIME.log.stretches) > 10


def test_what_spills_comes_back_and_is_private(step, loop):
    _, losses = loop(step, 100, batch=large_batch, history=256 * KIB)
    assert RUNTIME.log.nbytes <= 256 * KIB < RUNTIME.log.store.file.nbytes
    assert assert_opens(losses, [3, 50]).steps == list(range(100))
    status = os.fstat(RUNTIME.log.store.file._file.fileno())
    assert (status.st_nlink, stat.S_IMODE(status.st_mode) & 0o077) == (0, 0)


def test_checkpoints_are_thinned_before_any_step_is_let_go(step, loop):
    _, losses = loop(step, 200, size=16 * KIB, history=512 * KIB, disk=0)
    assert RUNTIME.log.nbytes <= 512 * KIB and RUNTIME.log.store.file._file is None
    assert assert_opens(losses, [5, 120]).steps == list(range(200))


def test_a_step_that_was_let_go_gets_the_list_of_the_others(step, loop):
    _, losses = loop(step, 200, batch=large_batch, history=1024 * KIB, disk=0)
    run = assert_opens(losses, [-1, -20])
    assert 20 < len(run.steps) < 100
    gone = min(set(range(200)) - set(run.steps))
    with pytest.raises(NoHistoryError, match=r"let go.* to 199\..*history=.*disk="):
        run[gone]
    with pytest.raises(NoHistoryError, match="no step 200"):
        run[200]


@pytest.mark.parametrize("factor", [-1, 1e6], ids=["NaN", "spike"])
def test_the_stretch_that_went_wrong_outlasts_the_others(step, loop, factor):
    def batch(number):
        return large_batch(number) * (factor if number == 45 else 1)

    state, losses = loop(step, 200, batch=batch, history=1024 * KIB, disk=0)
    kept = toolkit.history(losses[-1]).steps
    assert {44, 45} <= set(kept) and 100 not in kept
    if factor < 0:
        found = toolkit.why(state)
        assert (found.step, found.sure) == (45, True)


def test_why_is_not_sure_when_the_bad_step_is_gone(step, loop, monkeypatch):
    def batch(number):
        return large_batch(number) * (-1 if number == 15 else 1)

    monkeypatch.setattr(_trim, "_outlasts", lambda *_: False)
    state, _ = loop(step, 100, batch=batch, history=256 * KIB, disk=0)
    assert 15 not in toolkit.history(state).steps
    found = toolkit.why(state)
    assert not found.sure and "let go" in str(found)


def test_the_latest_steps_are_kept_when_a_few_batches_fill_the_budget(step, loop):
    _, losses = loop(step, 100, batch=large_batch, history=100 * KIB, disk=0)
    assert_opens(losses, [98, 99])


def test_steps_keep_their_numbers_when_even_the_record_of_them_is_forgotten(loop, monkeypatch):
    monkeypatch.setattr(_log, "_ALLOWANCE", 0)
    first = RUNTIME.log.first
    _, losses = loop(FORMS["donating"], 3000, history=64 * KIB, disk=0)
    assert RUNTIME.log.first > first + 1000 and RUNTIME.log.nbytes <= 64 * KIB
    assert_opens(losses, [2999])


@pytest.mark.parametrize("fault", ["missing", "full"])
def test_a_failing_disk_ends_the_spilling_and_not_the_training(loop, monkeypatch, tmp_path, fault):
    if fault == "missing":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    else:
        full = types.SimpleNamespace(TemporaryFile=lambda **_: open("/dev/full", "r+b", 0))  # noqa: SIM115
        full.gettempdir = tempfile.gettempdir
        monkeypatch.setattr(_disk, "tempfile", full)
    with pytest.warns(RuntimeWarning, match="no longer spill.*TMPDIR") as caught:
        _, losses = loop(FORMS["donating"], 100, batch=large_batch, history=512 * KIB)
    assert len(caught) == 1 and RUNTIME.log.nbytes <= 512 * KIB
    assert_opens(losses, [99])


def test_a_replay_that_differs_is_called_so_in_every_answer(loop, monkeypatch):
    def batch(number):
        return batch_of(number) * (-1 if number == 35 else 1)

    state, losses = loop(FORMS["donating"], 60, batch=batch)
    exact = _replayer._run_unfused
    monkeypatch.setattr(_replayer, "_run_unfused", lambda *a: [x * 1.001 for x in exact(*a)])
    debugger = toolkit.history(losses[-1])[25]
    assert "may not be the run's" in debugger.recording.doubt
    assert "may not be the run's" in str(debugger.command("pt state"))
    with pytest.warns(RuntimeWarning, match="may not be the run's"):
        debugger.value("state")
    found = toolkit.why(state)
    assert found.step == 35 and not found.sure and "may not be the run's" in str(found)


@pytest.fixture
def replayed(clock, monkeypatch):
    """The entries that are replayed, at 25 ms each, in a run that has only its first checkpoint."""
    entries, run = [], _replayer.Replayer._run

    def timed(self, entry, *rest):
        entries.append(entry.number)
        clock.now += 0.025
        return run(self, entry, *rest)

    monkeypatch.setattr(_replayer.Replayer, "_run", timed)
    monkeypatch.setattr(_log, "SHORTEST_STRETCH", 1000)
    return entries


@pytest.mark.parametrize("history", [4096 * KIB, 300 * KIB], ids=["host", "disk"])
def test_a_long_replay_is_not_repeated_for_the_steps_near_its_end(step, loop, replayed, history):
    _, losses = loop(step, 100, size=48 * KIB, history=history)
    assert_opens(losses, [96])
    assert len(replayed) >= 96
    for number in 95, 88, 92, 80, 96:
        replayed.clear()
        assert_opens(losses, [number])
        assert len(replayed) < 25
    assert RUNTIME.log.nbytes <= history


def test_what_a_replay_saved_takes_no_room_from_the_run(loop, replayed):
    budgets = {"size": 16 * KIB, "history": 512 * KIB, "disk": 0}
    _, losses = loop(FORMS["donating"], 100, **budgets)
    before = RUNTIME.log.store.nbytes
    assert_opens(losses, [96])
    assert RUNTIME.log.store.nbytes == before + 2 * 64 * KIB
    _, later = loop(FORMS["donating"], 18, batch=large_batch, **budgets)
    assert len(assert_opens(losses, [0]).steps) == 100
    assert len(assert_opens(later, [0]).steps) == 18


def test_a_replay_that_differs_leaves_its_doubt_with_what_it_saved(loop, replayed, monkeypatch):
    _, losses = loop(FORMS["donating"], 100)
    exact = _replayer._run_unfused
    monkeypatch.setattr(_replayer, "_run_unfused", lambda *a: [x * 1.001 for x in exact(*a)])
    assert toolkit.history(losses[-1])[96].recording.doubt
    replayed.clear()
    assert toolkit.history(losses[-1])[80].recording.doubt and len(replayed) < 10


def test_a_spike_is_explained_with_one_long_replay(loop, replayed):
    def batch(number):
        return batch_of(number) * (1e6 if number == 190 else 1)

    _, losses = loop(FORMS["donating"], 200, batch=batch)
    assert toolkit.history(losses[-1]).why().step == 190
    assert 190 <= len(replayed) < 300


def test_only_checkpoints_and_numbers_are_read_to_the_host(step, loop, monkeypatch):
    read, to_bytes = [], _bytes.to_bytes
    monkeypatch.setattr(_bytes, "to_bytes", lambda x: read.append(x.nbytes) or to_bytes(x))
    before, live = sum(x.nbytes for x in jax.live_arrays()), []

    def each():
        live.append(sum(x.nbytes for x in jax.live_arrays()) - before)

    loop(step, 100, size=256 * KIB, each=each)
    assert 5 <= sum(read) / (1024 * KIB) < 13
    assert max(live) / (1024 * KIB) < (1.1 if step is FORMS["donating"] else 4.1)


def test_the_host_does_not_wait_for_a_steps_numbers(loop, monkeypatch):
    unread = []
    loop(FORMS["donating"], 300, each=lambda: unread.append(len(RUNTIME.log.scalars.waiting)))
    assert min(unread[20:]) >= 16 and min(unread[100:]) < 100


def test_an_array_that_is_fed_again_is_kept_once(step, loop):
    loop(step, 100, batch=lambda number: large_batch(number % 3))
    assert 48 * KIB <= RUNTIME.log.store.nbytes < 50 * KIB


def test_a_loop_runs_under_a_transfer_guard(loop, clock):
    state, batches = jnp.zeros(4), [jnp.asarray(batch_of(number)) for number in range(150)]
    with jax.transfer_guard("disallow"), toolkit.lazy():
        for batch in batches:
            state, loss = FORMS["donating"](state, batch)
            clock.now += 0.025
    assert len(toolkit.history(loss).steps) == 150


def test_sharded_state_and_keys_come_back_as_they_were(clock):
    mesh = jax.make_mesh((4, 2), ("x", "y"), (AxisType.Auto,) * 2)
    sharding = NamedSharding(mesh, P("x"))

    def noisy(state):
        key, own = jax.random.split(state[1])
        w = state[0] + jax.random.normal(own, (8,))
        return (jax.lax.with_sharding_constraint(w, sharding), key), jnp.sum(w**2)

    step, seen = jax.jit(noisy, donate_argnums=0), []
    state = jax.device_put(np.zeros(8, "f"), sharding), jax.random.key(0)
    with toolkit.lazy():
        for _ in range(40):
            seen.append(np.array(state[0]))
            state, loss = step(state)
            clock.now += 0.025
    w = toolkit.history(loss)[25].value("state/0")
    np.testing.assert_array_equal(w, seen[25])
    assert w.sharding.is_equivalent_to(sharding, 1)


@pytest.mark.parametrize("jitted", [False, True])
def test_a_replay_repeats_no_effect_and_is_fed_what_a_callback_gave(loop, jitted):
    printed, counter = [], itertools.count(1)

    def step(state, batch):
        rate = jax.experimental.io_callback(lambda: np.float32(next(counter)), jnp.float32(0))
        jax.debug.callback(printed.append, rate)
        return train(state + rate / 100, batch)

    _, losses = loop(jax.jit(step) if jitted else step, 30)
    jax.effects_barrier()
    assert_opens(losses, [17, 5])
    assert len(printed) == 30 and next(counter) == 31


def test_static_arguments_and_cleared_caches_reach_a_repeated_call():
    scale = [1.0]
    step = jax.jit(lambda x, power: x * scale[0] + power, static_argnums=1, donate_argnums=0)

    def program():
        scale[0], x = 1.0, jnp.zeros(3)
        step.clear_cache()
        for i in range(24):
            if i == 16:
                scale[0] = 2.0
                step.clear_cache()
            x = step(x, i // 8 % 2)
        return x

    with toolkit.lazy():
        got = program()
    np.testing.assert_array_equal(got, program())


def test_a_donated_state_is_known_however_it_is_used_next():
    step, evaluate = FORMS["donating"], jax.jit(lambda w: w.sum())
    other, states = jnp.ones(4), []
    with toolkit.lazy():
        state = jnp.zeros(4)
        for i in range(30):
            state, _ = step(state, batch_of(i))
            if i % 10 == 9:
                total = [evaluate(w) for w in (other, other, other, state)][-1]
                states.append(state + 0)
    assert [toolkit.debug(x).recording.step for x in (*states, total)] == [9, 19, 29, 29]


def test_a_state_whose_tree_changes_at_one_place():
    step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
    with toolkit.lazy():
        state = {"a": jnp.zeros(2)}
        for i in range(20):
            state = step(state | {"b": jnp.zeros(2)} if i == 10 else state)
    assert {name: float(x[0]) for name, x in state.items()} == {"a": 20, "b": 10}


@pytest.mark.parametrize("every", [1, 7, 50])
def test_a_long_loop_is_numbered_as_a_short_one_is(every):
    step, norm, losses, norms = FORMS["donating"], jax.jit(jnp.linalg.norm), [], []
    with toolkit.lazy():
        state = jnp.zeros(4)
        for i in range(600):
            state, loss = step(state, batch_of(i % 5))
            losses.append(loss)
            if i % every == 0:
                norms.append(norm(state))
    assert_opens(losses, [0, 301, 598])
    for n in 5, 8, 11:
        assert toolkit.debug(norms[n]).recording.step == n * every


@contextlib.contextmanager
def interrupted_at(moment):
    """Python takes a signal when a function begins, and when a C function has returned."""
    moments = itertools.count()

    def profile(frame, event, _):
        is_ours = f"toolkit{os.sep}runtime" in frame.f_code.co_filename
        if is_ours and event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.setprofile(None)


# One may land in a finalizer, where Python ignores it.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_moment_leaves_the_log_usable(step, clock):
    def train_on(losses):
        state = jnp.asarray(np.zeros(4, "f"))
        for i in range(12):
            state, loss = step(state, large_batch(i))
            losses.append(loss)
            clock.now += 0.1

    for moment in np.random.default_rng(0).integers(500, 2500, 12):
        with toolkit.lazy(history=100 * KIB):
            with interrupted_at(moment * (3 if step is train else 1)):
                train_on(cut_short := [])
            train_on(whole := [])
        assert_opens(whole, [5])
        for loss in cut_short[-1:]:
            assert loss_in(toolkit.debug(loss)) == pytest.approx(float(loss), rel=1e-5)


def test_any_step_saves_as_one_small_file(step, loop, tmp_path):
    _, losses = loop(step, 300)
    toolkit.history(losses[-1])[150].save(path := tmp_path / "step.run")
    loaded = toolkit.load(path)
    assert loaded.recording.step == 150 and path.stat().st_size < 40 * KIB
    assert loss_in(loaded) == pytest.approx(float(losses[150]), rel=1e-5)


def test_a_lone_call_opens_after_older_steps_were_let_go(loop):
    loop(FORMS["jitted"], 100, batch=large_batch, history=256 * KIB, disk=0)
    with toolkit.lazy():
        total = (jnp.ones(3) * 2).sum()
    assert loss_in(toolkit.history(total)[0]) == 6
