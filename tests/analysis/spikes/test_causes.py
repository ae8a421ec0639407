"""`run.why()` on planted faults and healthy runs. `benchmarks.spikes` scores all of them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import toolkit
from tests.analysis.spikes import runs
from tests.analysis.spikes.runs import blobs, classify, dense, relabel, run_of, spoiled
from tests.display.images import drawings_in
from toolkit.debugger._finite import training_steps
from toolkit.errors import ArgumentTypeError, NoHistoryError, UsageError
from toolkit.runtime._log import Replayer

QUICK = [
    "wrong_labels",
    "wrong_labels_in_a_scan",
    "one_feature_in_other_units",
    "missing_values_as_a_number",
    "batch_of_padding",
    "one_example_fills_a_batch",
    "stuck_loader",
    "schedule_that_jumps",
    "python_rate_that_jumps",
    "adam_after_convergence",
    "optimizer_state_lost_on_resuming",
    "usual_loss_but_huge_gradient",
    "recurrence_explodes",
    "rate_just_too_high",
]
ROWS = 3, 4, 11, 17, 20, 29


@functools.cache
def diagnosed(name):
    return run_of(runs.FAULTS[name].train).why()


@pytest.mark.parametrize("name", QUICK)
def test_a_planted_fault_gets_its_step_and_cause(name):
    found = diagnosed(name)
    assert runs.FAULTS[name].faults_in(found) == []
    assert found.sure and "Tested by an edit" in str(found)
    assert found.debugger.graph.tensor(found.tensor).name == found.tensor


@pytest.mark.parametrize(
    "name", ["nearly_separable", "epochs_with_a_short_last_batch", "warm_restarts", "one_scan"]
)
def test_a_healthy_run_gets_none(name):
    assert run_of(runs.HEALTHY[name]).why() is None


def test_the_debugger_is_on_the_guilty_batch():
    _, labels = list(spoiled(blobs(200, spread=0.7), 150, relabel))[150]
    for name in "wrong_labels", "wrong_labels_in_a_scan":
        found = diagnosed(name)
        assert (found.kind, found.step, found.index) == ("spike", 150, (3,))
        np.testing.assert_array_equal(found.debugger.value(found.tensor, found.iteration), labels)
        link = next(found.document.links())
        assert found.debugger.command(link.command).data == labels[3]
    assert "<svg" in drawings_in(found.document._repr_html_())


def test_a_row_of_a_batch_that_is_a_tuple_is_named_in_full():
    @jax.jit
    def step(w, batch):
        loss, slope = jax.value_and_grad(lambda w: jnp.mean((batch[0] @ w - batch[1]) ** 2))(w)
        return w - 0.1 * slope, loss

    xs = np.random.default_rng(0).normal(size=(60, 16, 2)).astype(np.float32)
    ys = np.tanh(xs).sum(-1)
    ys[40, 3] = 30
    with toolkit.lazy():
        w = jnp.zeros(2)
        for batch in zip(xs, ys):
            w, loss = step(w, batch)
    assert "  batch/1[3]" in str(toolkit.history(loss).why(40)).splitlines()


def test_growth_names_the_users_line():
    found = diagnosed("recurrence_explodes")
    assert (found.kind, found.file) == ("growth", runs.__file__)
    assert 'h @ params["recur"]' in found.debugger.sources.line(found.file, found.line)


@pytest.fixture
def two_spikes():
    batches = spoiled(blobs(110, spread=0.7), 70, relabel)
    return run_of(lambda: classify(spoiled(batches, 95, functools.partial(relabel, rows=range(9)))))


def test_a_step_chooses_the_spike(two_spikes):
    assert [step for step, _ in two_spikes.spikes()] == [70, 95]
    assert "Other spikes: step 95." in str(first := toolkit.why(two_spikes))
    assert (first.step, first.examples) == (70, ROWS)
    assert two_spikes.why(-15).examples == tuple(range(9))
    assert two_spikes.why(40) is None
    with pytest.raises(ArgumentTypeError, match="step=None"):
        toolkit.debug(two_spikes, 70)
    with pytest.raises(NoHistoryError, match="There is no step 110"):
        two_spikes.why(110)
    with pytest.raises(UsageError, match="whole number"):
        two_spikes.why("70")
    with pytest.raises(UsageError, match="Too few steps"):
        two_spikes.why(2)
    debugger = two_spikes[95]
    assert debugger.command("why --step 95").data.debugger is debugger
    assert [link.command for link in debugger.command("why").links()][:1] == ["why --step 70"]


def test_a_nan_comes_before_an_earlier_spike():
    batches = spoiled(blobs(90, spread=0.7), 70, relabel)
    run = run_of(lambda: classify(spoiled(batches, 80, lambda x, y: (x * np.nan, y))))
    assert (run.why().kind, run.why().step) == ("nan", 80)
    assert run.why(70).examples == ROWS
    assert run.why(85).kind == "nan"


def test_a_tensor_that_is_unusual_while_the_loss_is_not():
    def train():
        def loss_fn(params, x, y):
            return runs.cross_entropy(params, jnp.sign(x) + 0 * params[0]["b"][0], y)

        batches = spoiled(blobs(40), 30, lambda x, y: (x * 50, y))
        return runs.fit(
            lambda p, x, y: loss_fn(p, x * (1 + p[0]["b"][0] ** 2), y),
            dense([8, 4]),
            optax.sgd(0.1),
            batches,
        )

    run = run_of(train)
    found = run.why(30)
    assert run.why() is None
    assert (found.tensor, found.step, found.sure, found.cause) == ("x:0", 30, False, None)


def test_a_cause_that_no_edit_confirms_is_not_stated():
    @jax.jit
    def step(state, x):
        w, clock = state
        loss, grad = jax.value_and_grad(lambda w: jnp.mean((w - x) ** 2))(w)
        bump = jnp.exp(-((clock - 40.0) ** 2) * 20)
        return (w - 0.1 * grad, clock + 1 + 0 * loss), loss + 50 * bump

    def train():
        state, rng = (jnp.ones(8), jnp.zeros(())), np.random.default_rng(0)
        for x in rng.normal(size=(15, 16, 8)).astype(np.float32):
            for _ in range(4):  # A loop that always repeats its batches is not stuck.
                state, loss = step(state, x)
        return loss

    found = run_of(train).why()
    assert (found.step, found.sure, found.cause, found.examples) == (40, False, None, None)
    assert "The cause is not known" in str(found) and "far from its own past" in found.reason


def test_the_labels_are_named_and_not_the_weights_of_the_examples():
    def loss_fn(params, x, y):
        losses = optax.softmax_cross_entropy_with_integer_labels(runs.mlp(params, x), y["label"])
        return jnp.mean(losses * y["weight"])

    weights = np.random.default_rng(0).uniform(0.8, 1.2, (80, 32)).astype(np.float32)
    batches = zip(spoiled(blobs(80, spread=0.7), 70, relabel), weights)
    batches = ((x, {"label": y, "weight": w}) for (x, y), w in batches)
    found = run_of(lambda: runs.fit(loss_fn, dense([8, 4]), optax.adam(0.05), batches)).why()
    assert (found.tensor, found.examples) == ("y/label:0", ROWS)


def test_a_fault_in_any_micro_batch_is_found():
    slope = jax.jit(jax.value_and_grad(runs.cross_entropy))
    descend = jax.jit(lambda p, gs: jax.tree.map(lambda w, *g: w - 0.3 * sum(g), p, *gs))

    def train():
        params, batches = dense([8, 4]), spoiled(blobs(150, spread=0.7), 3 * 40 + 1, relabel)
        for _ in range(50):
            grads = []
            for _ in range(3):
                loss, part = slope(params, *next(batches))
                grads.append(part)
            params = descend(params, grads)
        return loss

    found = run_of(train).why()
    _, labels = list(spoiled(blobs(150, spread=0.7), 121, relabel))[121]
    assert (found.step, found.examples) == (40, ROWS)
    np.testing.assert_array_equal(found.debugger.value(found.tensor), labels)


def test_a_schedule_is_read_without_replaying_each_step(monkeypatch):
    run, entries, replay = run_of(runs.schedule_that_jumps), [], Replayer._run
    monkeypatch.setattr(Replayer, "_run", lambda *args: entries.append(args[1]) or replay(*args))
    steps = training_steps(run.timeline)
    steps.open(50, state=False)
    entries.clear()
    opened = [steps.open(number, state=False) for number in range(51, 60)]
    counts = [t for t in opened[0].code.pure.parameters if t.name.endswith("count:0")]
    assert len(counts) == 2 and all(step.values(counts) == [step.number] * 2 for step in opened)
    assert entries == []


def test_epochs_that_are_scans_and_a_loss_that_is_not_returned():
    optimizer = optax.adam(0.01)

    @jax.jit
    def epoch(carry, xs, ys):
        def step(carry, batch):
            params, state = carry
            updates, state = optimizer.update(jax.grad(runs.cross_entropy)(params, *batch), state)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, carry, (xs, ys))[0]

    def train():
        params = dense([8, 16, 4])
        carry = params, optimizer.init(params)
        xs, ys = map(np.stack, zip(*spoiled(blobs(120, spread=0.7), 83, relabel)))
        for start in range(0, 120, 40):
            carry = epoch(carry, xs[start : start + 40], ys[start : start + 40])
        return carry

    run = run_of(train)
    found = run.why()
    assert (found.step, found.iteration, found.examples) == (2, 3, ROWS)
    assert run.why(1) is None


def test_a_computation_with_no_loop_says_so():
    with toolkit.lazy():
        total = jnp.ones(3).sum()
    with pytest.raises(UsageError, match="no curve"):
        toolkit.history(total).why()


def test_a_step_that_was_let_go_says_so():
    with toolkit.lazy(history=150_000, disk=0):
        loss = classify(blobs(900))
    run = toolkit.history(loss)
    step = next(n for n in range(20, 900) if n not in run.steps)
    with pytest.raises(NoHistoryError, match=f"Step {step} was let go"):
        run.why(step)


@pytest.mark.nnx
def test_nnx():
    from flax import nnx

    @nnx.jit
    def train_step(model, optimizer, x, y):
        def loss_fn(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        loss, grads = nnx.value_and_grad(loss_fn)(model)
        optimizer.update(model, grads)
        return loss

    def train():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(8, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.relu
        model = nnx.Sequential(*layers, nnx.Linear(16, 4, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
        batches = spoiled(blobs(90, spread=0.7), 70, relabel)
        return [train_step(model, optimizer, x, y) for x, y in batches]

    found = run_of(train).why()
    assert (found.step, found.examples, found.sure) == (70, ROWS, True)
