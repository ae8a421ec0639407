"""Runs and steps follow the flow of data, whatever shape the loop has."""

import contextlib
import dataclasses
import functools
import tempfile

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import toolkit
from tests.summary.reading import scalars
from toolkit.errors import NoHistoryError

pytestmark = pytest.mark.filterwarnings("ignore::toolkit.RecompileWarning")


def objective(params, batch):
    hidden = batch
    for w in params:
        hidden = jnp.tanh(hidden @ w)
    loss = jnp.mean((hidden - jnp.log(batch)) ** 2)
    return loss


def slope(params, batch):
    return jax.value_and_grad(objective)(params, batch)


def descend(params, grads):
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)


def train(params, batch):
    loss, grads = slope(params, batch)
    return descend(params, grads), loss


def start():
    return [jnp.asarray(np.eye(2, dtype="f") * scale) for scale in (1, 2)]


def batch_of(number, rows=4):
    return np.random.default_rng(number).uniform(1, 2, (rows, 2)).astype("f")


JITTED = {f: jax.jit(f) for f in (train, slope, descend, objective)}
DONATING = jax.jit(train, donate_argnums=0)


@dataclasses.dataclass
class Program:
    """A training loop with the features that people add, which keeps a plain list of its losses."""

    form: str
    driver: str
    epochs: int
    batches: int
    micro: int
    validation: str
    ragged: bool
    logs_every: int
    averages: bool
    barrier: str
    blocks: str
    bad: int = -1

    def __post_init__(self):
        self.losses, self.parts, self.params, self.average = [], [], start(), start()

    def of(self, function):
        return function if self.form == "plain" else JITTED[function]

    def step(self, params, i):
        number = len(self.losses)
        rows = 3 if self.ragged and i == self.batches - 1 else 4
        batch = batch_of(number, rows) * (-1 if number == self.bad else 1)
        if self.micro == 1:
            params, loss = (DONATING if self.form == "donating" else self.of(train))(params, batch)
        else:
            total, parts = jax.tree.map(jnp.zeros_like, params), []
            for part in range(self.micro):
                value, grads = self.of(slope)(params, batch + part)
                total = jax.tree.map(jnp.add, total, grads)
                parts.append(value)
            params, loss = self.of(descend)(params, total), parts[0]
            self.parts.append(parts)
        self.losses.append(loss)
        if self.averages:
            self.average = jax.tree.map(lambda a, w: 0.9 * a + 0.1 * w, self.average, params)
        if self.logs_every and number % self.logs_every == 0:
            float(optax.tree.norm(params))
        if self.barrier == "step":
            toolkit.barrier()
        return params

    def steps(self):
        for i in range(self.batches):
            self.params = self.step(self.params, i)
            yield

    def validate(self):
        total = 0
        for i in range(1 if self.validation != "loop" else 3):
            total += self.of(objective)(self.params, batch_of(1000 + i))
        return total

    def epoch(self):
        if self.validation == "before":
            self.held_out = self.validate()
        if self.driver == "for":
            for i in range(self.batches):
                self.params = self.step(self.params, i)
        elif self.driver == "reduce":
            self.params = functools.reduce(self.step, range(self.batches), self.params)
        elif self.driver == "generator":
            for _ in self.steps():
                pass
        else:
            i = 0
            while i < self.batches:
                try:
                    raise KeyError
                except KeyError:
                    self.params, i = self.step(self.params, i), i + 1
        if self.validation in ("after", "loop"):
            self.held_out = self.validate()
        if self.barrier == "epoch":
            toolkit.barrier()

    def run(self):
        if self.blocks == "cells":  # Each is code of its own.
            for number in range(self.epochs):
                with toolkit.lazy():
                    exec(compile("\n" * number + "self.epoch()", f"<cell {number}>", "exec"))
            return
        with toolkit.lazy():
            for _ in range(self.epochs):
                with toolkit.lazy() if self.blocks == "nested" else contextlib.nullcontext():
                    self.epoch()


UNSHRUNK = [hypothesis.Phase.generate]  # Shrinking one of these takes minutes.
programs = st.builds(
    Program,
    form=st.sampled_from(["plain", "jitted", "donating"]),
    driver=st.sampled_from(["for", "reduce", "generator", "except"]),
    epochs=st.integers(1, 3),
    batches=st.integers(2, 5),
    micro=st.sampled_from([1, 1, 3]),
    validation=st.sampled_from(["none", "before", "after", "loop"]),
    ragged=st.booleans(),
    logs_every=st.sampled_from([0, 1, 3]),
    averages=st.booleans(),
    barrier=st.sampled_from(["none", "step", "epoch"]),
    blocks=st.sampled_from(["one", "nested", "cells"]),
)


@hypothesis.settings(max_examples=30, phases=UNSHRUNK)
@hypothesis.given(programs)
def test_every_steps_number_loss_and_curve(program):
    with tempfile.TemporaryDirectory() as logdir:
        with contextlib.closing(toolkit.summaries(logdir, "loss")):
            program.run()
        curves = scalars(logdir)
    expected = [float(loss) for loss in program.losses]
    run = toolkit.history(program.losses[-1])
    assert (len(run), run.steps) == (len(expected), list(range(len(expected))))
    assert (
        len(toolkit.history(program.params)) == len(toolkit.history(program.losses[0])) == len(run)
    )
    for number, loss in enumerate(program.losses):
        assert toolkit.runtime.recall(loss).step == number
        assert float(run[number].recording.results[0]) == pytest.approx(expected[number], rel=1e-5)
    tag = (
        "loss" if program.form == "plain" else "train/loss" if program.micro == 1 else "slope/loss"
    )
    means = np.mean(program.parts, axis=1) if program.parts else expected
    np.testing.assert_allclose(curves.pop(tag), list(enumerate(means)), rtol=1e-5)
    held_out = [[step for step, _ in points] for points in curves.values()]
    ends = [program.batches * (epoch + 1) - 1 for epoch in range(program.epochs)]
    if program.validation in ("after", "loop"):
        assert held_out == [ends]
    assert len(held_out) <= (program.validation != "none")


@hypothesis.settings(max_examples=12, phases=UNSHRUNK)
@hypothesis.given(programs, st.data())
def test_why_names_the_bad_step(program, data):
    program.bad = data.draw(st.integers(0, program.epochs * program.batches - 1))
    program.run()
    for asked in program.params, program.losses:
        found = toolkit.why(asked)
        assert (found.step, found.phase, found.sure) == (program.bad, "forward", True)


@pytest.fixture(params=["plain", "jitted"])
def step(request):
    return train if request.param == "plain" else JITTED[train]


def test_a_fresh_state_begins_a_new_run(step):
    last = []
    with toolkit.lazy():
        key = jax.random.key(0)
        for steps in 3, 5, 4:
            key, own = jax.random.split(key)
            params = [jax.random.normal(own, (2, 2))] * 2
            for i in range(steps):
                params, loss = step(params, batch_of(i))
            last.append(loss)
    assert [len(toolkit.history(loss)) for loss in last] == [3, 5, 4]


def test_two_models_in_one_loop_are_two_runs(step):
    models, losses = [start(), [2 * w for w in start()]], [[], []]
    with toolkit.lazy():
        for i in range(6):
            for k in range(2 if i < 4 else 1):
                models[k], loss = step(models[k], batch_of(i))
                losses[k].append(loss)
    for own in losses:
        run = toolkit.history(own[-1])
        assert [run[i].recording.results[0] for i in range(len(run))] == own


def test_going_back_to_an_earlier_state_branches_the_run(step):
    with toolkit.lazy():
        params = start()
        for i in range(8):
            params, first = step(params, batch_of(i))
            saved = params if i == 2 else locals().get("saved")
    with toolkit.lazy():
        for i in range(2):
            saved, second = step(saved, batch_of(i))
    assert (len(toolkit.history(second)), len(toolkit.history(first))) == (5, 8)


def test_an_attack_within_each_step_is_no_step(step):
    attack = jax.grad(objective, 1) if step is train else jax.jit(jax.grad(objective, 1))
    params = start()
    with toolkit.lazy():
        for i in range(4):
            batch = jnp.asarray(batch_of(i))
            for _ in range(5):
                batch = batch + 0.01 * attack(params, batch)
            params, loss = step(params, batch)
    assert len(toolkit.history(loss)) == len(toolkit.history(batch)) == 4


def test_two_players_make_one_step_a_turn():
    first = jax.jit(lambda a, b, x: train(a, x + b[0].sum() ** 2))
    second = jax.jit(lambda b, a, x: train(b, x + a[0].sum() ** 2))
    a, b = start(), start()
    with toolkit.lazy():
        for i in range(5):
            a, a_loss = first(a, b, batch_of(i))
            b, b_loss = second(b, a, batch_of(i))
    assert len(toolkit.history(a_loss)) == len(toolkit.history(b_loss)) == 5
    assert toolkit.history(a_loss)[-1].recording.results[0] == a_loss


def test_a_step_that_also_logs_is_a_step():
    @jax.jit
    def logging(params, batch):
        return *train(params, batch), optax.tree.norm(params)

    params, losses = start(), []
    with toolkit.lazy():
        for i in range(9):
            if i % 3 == 0:
                params, loss, _ = logging(params, batch_of(i))
            else:
                params, loss = JITTED[train](params, batch_of(i))
            losses.append(loss)
    run = toolkit.history(loss)
    assert [run[i].recording.results[0] for i in range(len(run))] == losses


def test_training_goes_on_with_another_function():
    finer = jax.jit(lambda params, batch: train(params, batch * 2))
    with toolkit.lazy():
        params = start()
        for i in range(3):
            params, loss = JITTED[train](params, batch_of(i))
    with toolkit.lazy():
        for i in range(4):
            params, loss = finer(params, batch_of(i))
    with toolkit.lazy():
        for i in range(2):
            params, loss = train(params, batch_of(i))
    assert len(toolkit.history(loss)) == 9


@pytest.mark.parametrize("barriers", [False, True])
def test_accumulating_in_one_flat_loop(barriers):
    params, total = start(), jax.tree.map(jnp.zeros_like, start())
    with toolkit.lazy():
        for i in range(12):
            total = jax.tree.map(jnp.add, total, slope(params, batch_of(i))[1])
            if i % 4 == 3:
                params, total = descend(params, total), jax.tree.map(jnp.zeros_like, total)
                if barriers:
                    toolkit.barrier()
    assert len(toolkit.history(params)) == 3
    batches = [x for x in toolkit.debug(params, step=1).graph.arguments if x.shape == (4, 2)]
    assert sorted(x[0, 0] for x in batches) == sorted(batch_of(i)[0, 0] for i in range(4, 8))


def test_a_barrier_in_the_loop_ends_a_step_that_did_not_update(step):
    params = start()
    with toolkit.lazy():
        for i in range(6):
            new, loss = step(params, batch_of(i))
            params = params if i == 2 else new
            toolkit.barrier()
    assert len(toolkit.history(loss)) == 6


def test_what_reads_the_state_belongs_to_the_step_that_made_it(step):
    params, before, after = start(), [], []
    with toolkit.lazy():
        for _ in range(3):
            before.append(objective(params, batch_of(99)))
            for i in range(4):
                params, _ = step(params, batch_of(i))
            after.append(objective(params, batch_of(99)))
    with toolkit.lazy():
        test, (_, saliency) = objective(params, batch_of(99)), slope(params, batch_of(98))
    numbers = [toolkit.runtime.recall(x).step for x in (*before[1:], *after, test, saliency)]
    assert numbers == [3, 7, 3, 7, 11, 11, 11]
    assert len(toolkit.history(saliency)) == 12


def test_where_nothing_is_carried_each_turn_is_a_step():
    params = start()
    with toolkit.lazy():
        scores = []
        for i in range(5):
            scores.append(JITTED[objective](params, batch_of(i)))
    run = toolkit.history(scores[1])
    assert [run[i].recording.results[0] for i in range(len(run))] == scores


def test_backpropagation_by_hand_counts_updates_and_not_layers():
    weights = start() * 2
    with toolkit.lazy():
        for i in range(6):
            activations = [jnp.asarray(batch_of(i))]
            for w in weights:
                activations.append(jnp.tanh(activations[-1] @ w))
            loss = jnp.mean(activations[-1] ** 2)
            error = activations[-1]
            for k in reversed(range(4)):
                error = error * (1 - activations[k + 1] ** 2)
                error, weights[k] = error @ weights[k].T, weights[k] - activations[k].T @ error
    assert len(toolkit.history(loss)) == len(toolkit.history(weights[0])) == 6


def test_cutting_changes_no_number(monkeypatch):
    def numbers():
        with toolkit.lazy():
            x = jnp.ones(3)
            for i in range(300):
                x = x * 0.99 + i
        run = toolkit.history(x)
        return len(run), [float(run[i].recording.results[0][0]) for i in (0, 17, 128, -1)]

    usual = numbers()
    monkeypatch.setattr("toolkit.runtime._record._cuts.BATCH", 7)
    assert usual[0] == 300
    np.testing.assert_allclose(np.hstack(numbers()), np.hstack(usual), rtol=1e-5)


def test_a_step_that_does_not_exist_lists_those_that_do():
    params = start()
    with toolkit.lazy():
        for i in range(4):
            params, loss = JITTED[train](params, batch_of(i))
    run = toolkit.history(loss)
    assert run[-4].recording.step == 0
    for number in 4, -5:
        with pytest.raises(NoHistoryError, match=r"this run has 4, .* kept are 0 to 3"):
            run[number]
    with pytest.raises(toolkit.ToolkitError, match="whole number"):
        run[1.5]
    debugger = toolkit.debug(loss, step=1)
    moves = [debugger.command(f"step {word}").data for word in ("+1", "-2", "last", "1")]
    assert (moves, debugger.recording.step) == ([2, 0, 3, 1], 1)
    with pytest.raises(NoHistoryError, match="no step -1"):
        debugger.command("step -2")


def logged(program, pattern):
    with tempfile.TemporaryDirectory() as logdir:
        with toolkit.summaries(logdir, pattern):
            result = program()
        return {tag: [y for _, y in points] for tag, points in scalars(logdir).items()}, result


def test_each_scan_over_batches_is_a_step():
    def program():
        params = start()
        for i in range(7):
            batches = np.stack([batch_of(i), batch_of(i) * (-1 if i == 5 else 1)])
            params, losses = jax.lax.scan(train, params, batches)
        return losses.mean()

    with toolkit.lazy():
        loss = program()
    assert (len(toolkit.history(loss)), toolkit.why(loss).step) == (7, 5)


def test_why_gives_no_step_where_a_loop_may_be_over_layers():
    def program(x):
        for i in range(5):
            x = jnp.log(x) if i == 3 else x - 1
        return x

    with toolkit.lazy():
        assert toolkit.why(program(jnp.ones(2))).step is None


def with_momentum(params, velocity, batch):
    loss, grads = slope(params, batch)
    velocity = jax.tree.map(jnp.add, velocity, grads)
    return descend(params, velocity), velocity, loss


@pytest.mark.parametrize("step", [with_momentum, jax.jit(with_momentum)], ids=["plain", "jitted"])
@pytest.mark.parametrize("also_velocity", [False, True])
def test_restoring_the_weights_alone_does_not_branch_the_run(step, also_velocity):
    params, velocity, seen, losses = start(), start(), [], []
    with toolkit.lazy():
        for i in range(10):
            params, velocity, loss = step(params, velocity, batch_of(i) * (-1 if i == 5 else 1))
            seen.append((params, velocity))
            losses.append(loss)
            if i == 6:
                params, velocity = seen[2] if also_velocity else (seen[2][0], velocity)
    lengths = [len(toolkit.history(losses[i])) for i in (4, 9)]
    assert lengths == ([7, 6] if also_velocity else [10, 10])
    assert toolkit.runtime.recall(losses[7]).step == (3 if also_velocity else 7)
    assert also_velocity or toolkit.why(loss).step == 5


def test_two_models_that_are_compared_in_each_step_are_two_runs(step):
    a, b, gaps = start(), start(), []
    with toolkit.lazy():
        for i in range(4):
            a, a_loss = step(a, batch_of(i))
            b, b_loss = step(b, batch_of(9 + i))
            gaps.append(a[0] - b[0])
    assert len(toolkit.history(a_loss)) == len(toolkit.history(b_loss)) == 4


def test_a_running_total_is_logged_as_each_step_left_it(step):
    def program():
        params, total, losses = start(), 0.0, []
        for i in range(5):
            params, loss = step(params, batch_of(i))
            total += loss * 4
            losses.append(loss)
        return losses

    curves, losses = logged(program, "total")
    np.testing.assert_allclose(curves["total"], 4 * np.cumsum(losses), rtol=1e-5)


def test_two_gradients_a_step_are_both_in_the_first():
    def program():
        params, losses = start(), []
        for i in range(4):
            loss, grads = JITTED[slope](params, batch_of(i))
            _, grads = JITTED[slope](JITTED[descend](params, grads), batch_of(i))
            params = JITTED[descend](params, grads)
            losses.append(loss)
        return losses

    curves, losses = logged(program, "loss")
    np.testing.assert_allclose(curves["slope/loss"], losses, rtol=1e-5)
    assert [len(points) for points in curves.values()] == [4, 4]


def test_a_warm_up_call_is_no_run_of_its_own(step):
    def program():
        step(start(), batch_of(9))[1].block_until_ready()
        params, losses = start(), []
        for i in range(4):
            params, loss = step(params, batch_of(i))
            losses.append(loss)
        return losses

    curves, losses = logged(program, "loss")
    np.testing.assert_allclose(list(curves.values()), [losses], rtol=1e-5)


@pytest.mark.nnx
def test_a_validation_that_hands_the_model_on_gives_one_mean():
    from flax import nnx

    @nnx.jit
    def train_step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    @nnx.jit
    def eval_step(model, metric, x):
        loss = jnp.mean(model(x) ** 2)
        metric.update(values=loss)

    def program():
        model, metric, means = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), nnx.metrics.Average(), []
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        for _ in range(2):
            for i in range(3):
                train_step(model, optimizer, batch_of(i))
            for i in range(4):
                eval_step(model, metric, batch_of(i))
            means.append(float(metric.compute()))
            metric.reset()
        return means

    curves, means = logged(program, "loss")
    np.testing.assert_allclose(curves.pop("eval_step/loss"), means, rtol=1e-5)
    assert [len(points) for points in curves.values()] == [6]


def test_what_made_the_first_state_is_no_step():
    decay = jax.jit(lambda w: 0.9 * jnp.tanh(w))
    with toolkit.lazy():
        w = jnp.eye(4)
        for _ in range(60):
            w = decay(w)
    assert len(toolkit.history(w)) == 60


def test_a_state_that_is_pending_has_its_names_in_the_first_step():
    with toolkit.lazy():
        params = [jnp.eye(2), 2 * jnp.eye(2)]
        for i in range(3):
            params, loss = train(params, batch_of(i))
    np.testing.assert_array_equal(toolkit.history(loss)[0].value("params/1"), 2 * np.eye(2))


def test_a_lone_scan_has_nothing_of_an_earlier_run():
    with toolkit.lazy():
        params = start()
        for i in range(5):
            params, _ = JITTED[train](params, batch_of(i))
    with toolkit.lazy():
        _, losses = jax.lax.scan(train, start(), np.stack([batch_of(i) for i in range(9)]))
    series = toolkit.history(losses).series("loss")
    np.testing.assert_allclose(series.values.ravel(), losses, rtol=1e-5)


def test_the_first_step_has_all_its_micro_batches_when_it_is_logged_live():
    def program():
        params, total, losses = start(), [0, 0], []
        for i in range(9):
            loss, grads = JITTED[slope](params, batch_of(i))
            total = jax.tree.map(jnp.add, total, grads)
            losses.append(loss)
            if i % 3 == 2:
                params, total = descend(params, total), [0, 0]
        return losses

    curves, losses = logged(program, "loss")
    np.testing.assert_allclose(curves["slope/loss"], np.reshape(losses, (3, 3)).mean(1), rtol=1e-5)


@jax.jit
def recurrent(w, x):
    """Its loop keeps it from being fused, so `grad` makes a forward and a backward call of it."""
    return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=3)[0]


@jax.jit
def recurrent_loss(w, x):
    return jnp.mean(recurrent(w, x) ** 2)


def pulled_back(w, x):
    loss, pullback = jax.vjp(lambda w: recurrent_loss(w, x), w)
    return loss, *pullback(jnp.float32(1))


@pytest.mark.parametrize(
    "slope",
    [
        jax.value_and_grad(recurrent_loss),
        jax.value_and_grad(lambda w, x: recurrent_loss(2 * w, x)),
        jax.value_and_grad(lambda w, x: recurrent_loss(w, recurrent(w, x))),
        jax.value_and_grad(lambda w, x: recurrent(w, recurrent(w, x)).sum()),
        pulled_back,
    ],
    ids=["whole", "after an operation", "two functions", "one function twice", "vjp"],
)
def test_the_jitted_calls_under_one_gradient_are_one_step(slope):
    w, losses = start()[0], []
    with toolkit.lazy():
        alone = slope(w, batch_of(9))
    with toolkit.lazy():
        for number in range(5):
            loss, grad = slope(w, batch_of(number))
            w = w - 0.1 * grad
            losses.append(loss)
    assert not toolkit.runtime.recall(alone).step
    assert [toolkit.runtime.recall(loss).step for loss in losses] == [0, 1, 2, 3, 4]
    assert len(toolkit.history(w)) == len(toolkit.history(losses[-1])) == 5
