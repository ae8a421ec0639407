"""`check` on functions, lazy runs, saved runs and debuggers, and what its report holds."""

import pathlib
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st
from jax import lax, random
from jax.experimental import io_callback

import toolkit
from toolkit import _progress
from toolkit.analysis import RULES
from toolkit.errors import ArgumentTypeError, NoHistoryError, UsageError
from toolkit.runtime import RunSteps

from . import programs
from .programs import KEY, W, X, Y, ints


def rules(report):
    return [finding.rule for finding in report]


def two_faults(table, tokens, key):
    noise = random.normal(key, (2,)) * random.uniform(key, (2,))
    vectors = table[tokens]
    return vectors + noise


ARGS = Y, ints(1, 9), KEY


def test_a_report_is_a_sequence_with_the_certain_findings_first():
    report = toolkit.check(jax.jit(two_faults), *ARGS)
    assert rules(report) == ["read-out-of-bounds", "key-reuse"]
    assert [finding.certain for finding in report] == [True, False]
    first = report[0]
    assert (first.file, first.line) == (__file__, two_faults.__code__.co_firstlineno + 2)
    np.testing.assert_array_equal(first.debugger.value(first.tensor), Y[ints(1, 7)])
    for words in "vectors = table[tokens]", "An index is 9", "has size 8", "Repair:", "certain":
        assert words in str(first)
    assert "key-every-step: It compares steps" in str(report)
    assert all(report.debugger.command(link.command).title for link in report.document.links())


def test_a_clean_report_is_false():
    report = toolkit.check(lambda x, scale: x * scale, Y, scale=2)
    assert not report
    assert str(report) == f"Nothing found, by {len(RULES)} rules"


@pytest.mark.parametrize("ignore", ["read-out-of-bounds", ["vectors"], ("vectors:0",)])
def test_rules_and_tensors_can_be_ignored(ignore):
    assert rules(toolkit.check(jax.jit(two_faults), *ARGS, ignore=ignore)) == ["key-reuse"]


def test_a_tree_or_one_leaf_of_it_can_be_ignored():
    debugger = toolkit.debug(*programs.rounding_stops_the_gradient())
    assert debugger.check()[0].tensors == ("params/b1:0", "params/w1:0")
    assert debugger.check(ignore="params/b1")[0].tensors == ("params/w1:0",)
    assert not debugger.check(ignore="params")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: toolkit.check(jnp.sin, Y, ignore="key-resue"), UsageError, "mean key-reuse"),
        (lambda: toolkit.check(jnp.sin, Y, ignore=[3]), ArgumentTypeError, "names of rules"),
        (lambda: toolkit.check(Y), NoHistoryError, "no history"),
        (lambda: toolkit.check(Y, Y), ArgumentTypeError, r"check\(\(a, b\)\)"),
        (lambda: toolkit.check(lambda x: None, Y), UsageError, "returned no array"),
        (lambda: toolkit.check(lambda x: x @ X.T, Y), TypeError, "contracting dimensions"),
    ],
)
def test_bad_input_gets_an_error_that_says_what_to_do(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_command_and_a_saved_run_give_the_same_findings(tmp_path):
    fn, *args = programs.one_key_for_the_whole_vmap()
    debugger = toolkit.debug(jax.jit(fn), *args)
    debugger.save(tmp_path / "step.run")
    loaded = toolkit.check(toolkit.load(tmp_path / "step.run"))
    assert rules(loaded) == ["key-shared-by-examples"]
    (live,) = debugger.command("check").data
    assert (loaded[0].tensor, loaded[0].line, loaded[0].reason) == (
        live.tensor,
        live.line,
        live.reason,
    )
    assert "Python functions" in loaded.skipped["stale-jit"]
    assert not debugger.command("check -i key-shared-by-examples,underflow").data


def test_a_graph_without_values_says_which_rules_could_not_run():
    report = toolkit.check(toolkit.trace(two_faults, *ARGS))
    assert not report
    assert "holds no values" in report.skipped["read-out-of-bounds"]
    assert rules(toolkit.check(toolkit.trace(two_faults, *ARGS), *ARGS))[0] == "read-out-of-bounds"


def test_no_effect_is_repeated():
    calls = []

    @jax.jit
    def step(table, tokens):
        calls.append("traced")
        shift = io_callback(lambda: calls.append("ran") or np.int32(0), jax.typeof(tokens[0]))
        return table[tokens], table[tokens + shift]

    report = toolkit.check(step, Y, ints(1, 9))
    jax.effects_barrier()
    assert calls == ["traced", "ran"]
    assert rules(report) == ["read-out-of-bounds"]
    assert "never run a second time" in report.skipped["read-out-of-bounds"]


def test_it_does_not_claim_that_results_depend_on_a_read_when_it_could_not_try():
    def step(table, tokens):
        return table[tokens] * io_callback(lambda: np.float32(2), jax.typeof(table[0]))

    assert "could not be tested" in str(toolkit.check(jax.jit(step), Y, ints(1, 9)))
    assert "The results depend" in str(toolkit.check(lambda x, at: x[at], Y, ints(1, 9)))


def test_it_reports_progress_and_keeps_to_the_budget():
    fn, *args = programs.bias_turns_every_unit_off()
    debugger, seen = toolkit.debug(fn, *args), set()
    debugger.budget = 0
    with _progress.watching(lambda what, *_: seen.add(what)):
        assert rules(debugger.check()) == ["dead-units"]
    assert {"Applying rules", "Checking"} <= seen
    assert debugger.replay.memory.used < 2048


@jax.jit
def nested_reads(x, indices):
    return lax.map(lambda row: lax.map(lambda i: x[i], row), indices)


@hypothesis.settings(max_examples=3)
@hypothesis.given(st.integers(0, 6), st.integers(0, 4))
def test_the_first_bad_iteration_of_nested_loops_is_named(outer, inner):
    indices = np.ones((7, 5), np.int32)
    indices[outer, inner] = indices[6, 4] = 8
    (finding,) = toolkit.check(nested_reads, Y, jnp.asarray(indices))
    assert finding.iterations == (outer, inner)


def test_the_bad_shard_is_named():
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("x",))
    read = jax.shard_map(lambda x, i: x[i], mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    (finding,) = toolkit.check(jax.jit(read), Y, ints(0, 1, 2, 1))
    assert (finding.rule, finding.shards) == ("read-out-of-bounds", (2,))


SETTINGS = {"noise": 0.1}


def train(fault, wrap=jax.jit):
    optimizer = optax.sgd(-0.01 if fault == "update-uphill" else 0.01, momentum=0.9)

    @wrap
    def step(w, moments, mean, x, key):
        noisy = x + SETTINGS["noise"] * random.normal(key, x.shape)
        loss, grads = jax.value_and_grad(lambda w: jnp.mean((noisy @ w - 1) ** 2))(w)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(w, updates), moments, 0.9 * mean + 0.1 * x.mean(0), loss

    w, moments, mean = W, optimizer.init(W), X[0]
    with toolkit.lazy():
        for i in range(6):
            key = KEY if fault == "key-every-step" else random.fold_in(KEY, i)
            w, moments, new_mean, loss = step(w, moments, mean, X * (i + 1) / 6, key)
            mean = mean if fault == "state-dropped" else new_mean
    return step, loss


@pytest.mark.parametrize("fault", [None, "key-every-step", "state-dropped", "update-uphill"])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jitted", "plain"])
def test_a_lazy_run_is_checked_whole_and_across_steps(fault, wrap):
    report = toolkit.check(train(fault, wrap)[1])
    assert rules(report) == [fault] * bool(fault)
    assert not report.skipped
    assert "in step 5" in str(report)


def step_of(w, x, rate):
    return w - rate * jax.grad(lambda w: jnp.mean((x @ w - 1) ** 2))(w)


def warm_up(step):
    w = mean = W
    for i in range(4):
        w = step(w, X, 0.1 * (i == 3))
        mean = 0.99 * mean + 0.01 * w
    return w, mean


def rejected_steps(step):
    w, best = W, jnp.inf
    for rate in 0.1, 0.1, 0.1, 99, 99:
        new = step(w, X, rate)
        if (loss := jnp.mean((X @ new - 1) ** 2)) < best:
            w, best = new, loss
    return loss


def one_shuffle_in_batches(step):
    w = W
    for i in range(4):
        w = step(w, X[random.permutation(KEY, 8)[2 * i : 2 * i + 2]], 0.1)
    return w


def adversaries(_):
    critic, shift = W[:, 0], X[0]
    loss = lambda critic, shift: jnp.mean(jax.nn.softplus((X + shift) @ critic))  # noqa: E731
    for _ in range(3):
        critic = critic - 0.1 * jax.grad(loss)(critic, shift)
        shift = shift + 0.1 * jax.grad(loss, 1)(critic, shift)
    return shift


@pytest.mark.parametrize("loop", [warm_up, rejected_steps, one_shuffle_in_batches, adversaries])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jitted", "plain"])
def test_every_step_of_an_innocent_loop_is_clean(loop, wrap):
    with toolkit.lazy():
        run = toolkit.history(loop(wrap(step_of)))
    assert len(run) > 2
    assert [finding for step in run.steps for finding in toolkit.check(run, step=step)] == []


def test_a_state_that_moves_is_checked_without_opening_a_distant_step(monkeypatch):
    opened, recording = set(), RunSteps.recording
    monkeypatch.setattr(
        RunSteps, "recording", lambda self, n, *a: opened.add(n) or recording(self, n, *a)
    )
    with toolkit.lazy():
        w = W
        for _ in range(8):
            w = step_of(w, X, 0.1)
    assert not toolkit.check(w, step=5)
    assert opened == {4, 5}


def test_noise_on_an_update_needs_a_new_key_too():
    with toolkit.lazy():
        w = W
        for _ in range(3):
            w = step_of(w, X, 0.1) + random.normal(KEY, w.shape)
    assert rules(toolkit.check(w)) == ["key-every-step"]


def test_a_lazy_run_is_checked_against_pythons_values(monkeypatch):
    toolkit.runtime.reset()  # So that the small step is fused into a program of lazy mode's.
    step, loss = train(None)
    monkeypatch.setitem(SETTINGS, "noise", 0.25)
    (finding,) = toolkit.check(loss, step=2)
    assert "uses 0.1 here, but in Python `SETTINGS['noise']` is now 0.25" in finding.reason
    assert finding.debugger.recording.step == 2
    assert step


def test_the_manual_lists_every_rule():
    text = (pathlib.Path(toolkit.__file__).parents[1] / "docs" / "check.md").read_text("utf-8")
    assert set(re.findall(r"^\| `([a-z-]+)` \|", text, re.MULTILINE)) == set(RULES)
