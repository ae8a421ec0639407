"""`watch` stops a loop at its first bad call, and keeps that call."""

import itertools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit._values import Checksums
from toolkit.debugger._watch._pending import PendingCall
from toolkit.errors import ArgumentTypeError, UsageError

RATE = 1.0


def step(state, batch):
    level = state["level"] - batch
    return {**state, "level": level}, jnp.sqrt(level).sum()


def alarm_of(watched, state=None):
    state = state or {"level": jnp.array([9.5, 4.5])}
    with pytest.raises(toolkit.Alarm) as caught:
        for _ in range(8):
            state, _ = watched(state, np.ones(2, np.float32))
    return caught.value


@pytest.mark.parametrize("fn", [step, jax.jit(step), jax.jit(step, donate_argnums=0)])
def test_it_keeps_the_failing_call(fn):
    alarm = alarm_of(toolkit.watch(fn))
    assert alarm.step == 4
    np.testing.assert_array_equal(alarm.debugger.value("state/level"), [5.5, 0.5])
    found = alarm.why()
    assert (found.step, found.index, found.line) == (4, (1,), step.__code__.co_firstlineno + 2)
    assert isinstance(alarm, toolkit.ToolkitError) and "step 4" in str(alarm)


def test_results_and_donation_are_as_without_it():
    state = {"level": jnp.array([9.0, 5.0])}
    after, loss = toolkit.watch(jax.jit(step, donate_argnums=0))(state, batch=jnp.ones(2))
    assert state["level"].is_deleted()
    np.testing.assert_allclose([*after["level"], loss], [8, 4, 8**0.5 + 2], rtol=1e-6)


@pytest.mark.parametrize(("wrap", "python_runs"), [(lambda fn: fn, 5), (jax.jit, 1)])
def test_no_effect_is_dropped_or_repeated(wrap, python_runs):
    runs, effects = [], []

    def noisy(state, batch):
        runs.append(1)
        jax.debug.callback(lambda: effects.append(1))
        return step(state, batch)

    alarm_of(toolkit.watch(wrap(noisy))).why()
    jax.effects_barrier()
    assert (len(runs), len(effects)) == (python_runs, 5)


def test_a_plain_function_sees_python_state_change(monkeypatch):
    def noisy(x):
        return x * RATE + np.random.normal() + next(counter)

    def run(fn):
        np.random.seed(0)
        for rate in 1.0, 0.5, 0.25:
            monkeypatch.setitem(globals(), "RATE", rate)
            yield float(fn(jnp.float32(8)))

    counter = itertools.cycle(range(3))
    np.testing.assert_allclose(list(run(toolkit.watch(noisy))), list(run(noisy)), rtol=1e-6)


def test_a_plain_function_returns_what_it_would_unwatched():
    def count(history, seen, x):
        history.append(x * 2)
        return {"seen": seen + 1, "history": history, "pair": (x + 1, np.float32(3))}

    history = []
    result = toolkit.watch(count)(history, 2**40, jnp.ones(2))
    assert list(result) == ["seen", "history", "pair"] and result["history"] is history
    assert (type(result["seen"]), result["seen"]) == (int, 2**40 + 1)
    assert list(map(type, result["pair"])) == [type(jnp.ones(2)), np.float32]


def test_the_alarm_names_the_bad_result_beside_numpy_scalars():
    def fn(x):
        good, bad = x + 1, jnp.log(-x)
        return np.float32(1), bad, good

    with pytest.raises(toolkit.Alarm) as caught:
        toolkit.watch(fn)(jnp.ones(2))
    assert caught.value.tensor == "bad:0"


def test_a_step_that_is_jitted_with_compiler_options():
    jitted = jax.jit(step, donate_argnums=0, compiler_options={"xla_embed_ir_in_executable": False})
    alarm = alarm_of(toolkit.watch(jitted))
    assert (alarm.step, alarm.why().index) == (4, (1,))
    np.testing.assert_array_equal(alarm.debugger.value("state/level"), [5.5, 0.5])


@pytest.mark.parametrize("placed", [False, True])
def test_a_donated_argument_after_a_static_one(placed):
    def scaled(power, state, batch):
        return step(state, batch**power)

    options = {"out_shardings": jax.device_put(0).sharding} if placed else {}
    watched = toolkit.watch(jax.jit(scaled, static_argnums=0, donate_argnums=1, **options))
    alarm = alarm_of(lambda *args: watched(2, *args))
    np.testing.assert_array_equal(alarm.debugger.value("state/level"), [5.5, 0.5])


def test_an_equinox_step_that_donates():
    @eqx.filter_jit(donate="all")
    def train(model, x):
        return eqx.tree_at(lambda model: model.bias, model, model.bias + jnp.log(x))

    watched = toolkit.watch(train)
    model = watched(eqx.nn.Linear(1, 1, key=jax.random.key(0)), jnp.ones(1))
    assert type(model.bias) is type(jnp.ones(1))
    with pytest.raises(toolkit.Alarm) as caught:
        watched(model, -jnp.ones(1))
    assert "`x[0]` is -1" in caught.value.why().reason


def test_a_function_that_needs_values_runs_as_it_is():
    def branching(state, batch):
        return step(state, batch if batch[0] > 0 and state["level"][0] > 0 else -batch)

    assert alarm_of(toolkit.watch(branching)).why().index == (1,)


def test_an_object_that_changes_is_not_frozen_into_the_program():
    class Settings:
        rate = 1.0

    watched, settings = toolkit.watch(lambda x, settings: x * settings.rate), Settings()
    assert watched(jnp.float32(2), settings) == 2
    settings.rate = 3.0
    assert watched(jnp.float32(2), settings) == 6


def test_static_arguments():
    def scale(x, power, mode):
        return jnp.log(x) ** len(range(power)) if mode == "log" else x

    for fn in scale, jax.jit(scale, static_argnums=(1, 2)):
        watched = toolkit.watch(fn)
        assert watched(jnp.float32(-1), 2, "plain") == -1
        with pytest.raises(toolkit.Alarm) as caught:
            watched(jnp.float32(-1), 2, "log")
        assert "logarithm" in caught.value.why().reason


def test_infinities_that_the_state_began_with_raise_nothing():
    state = {"level": jnp.array([9.5, 4.5]), "best": jnp.float32(np.inf)}
    assert alarm_of(toolkit.watch(jax.jit(step)), state).step == 4
    with pytest.raises(toolkit.Alarm):
        toolkit.watch(lambda x: x * 2)(jnp.float32(np.inf))


def test_large_finite_results_raise_nothing():
    assert toolkit.watch(lambda x: x)(jnp.full(4, 3e38))[0] > 0


def test_results_on_several_devices():
    def pair(a, b):
        return jnp.log(a), jnp.log(b)

    a, b = (jax.device_put(x, d) for x, d in zip(np.float32([1, -1]), jax.devices()))
    with pytest.raises(toolkit.Alarm):
        toolkit.watch(pair)(a, b)


def test_a_filter_sees_every_tensor():
    def is_low(tensor, value):
        return tensor.name.endswith("level:0") and value.min() < 2

    for fn in step, jax.jit(step, donate_argnums=0):
        alarm = alarm_of(toolkit.watch(fn, until=is_low))
        assert (alarm.step, alarm.tensor) == (2, "level:0")
        assert "level:0" in str(alarm.debugger.command("lt -f until"))


@pytest.mark.nnx
@pytest.mark.parametrize("jitted", [True, False])
def test_a_model_that_is_updated_in_place(jitted):
    from flax import nnx

    def train(model, x):
        model.bias[...] = jnp.sqrt(model.bias[...] + x)
        return x

    model, watched = (
        nnx.Linear(1, 1, rngs=nnx.Rngs(0)),
        toolkit.watch(nnx.jit(train) if jitted else train),
    )
    watched(model, jnp.float32(4))
    assert model.bias[0] == 2
    with pytest.raises(toolkit.Alarm) as caught:
        watched(model, jnp.float32(-3))
    assert "negative" in caught.value.why().reason


def test_it_works_in_lazy_mode():
    with toolkit.lazy():
        assert alarm_of(toolkit.watch(step), {"level": jnp.array([9.5, 4.5]) * 1}).step == 4


def test_bad_arguments():
    with pytest.raises(UsageError, match="has_inf_or_nan"):
        toolkit.watch(step, until="has_nan")
    with pytest.raises(ArgumentTypeError):
        toolkit.watch(3)
    with pytest.raises(UsageError, match="outside"):
        jax.jit(toolkit.watch(jnp.sin))(1.0)


def test_a_jitted_function_is_traced_once_and_keeps_its_options():
    traces = []

    def scaled(state, batch, *, power):
        traces.append(power)
        return step(state, batch**power)

    jitted = jax.jit(scaled, static_argnames="power", donate_argnames="state")
    watched, state = toolkit.watch(jitted), {"level": jnp.array([2.5, 9.0]), "count": 7}
    with pytest.raises(toolkit.Alarm) as caught:
        for _ in range(5):
            before = state["level"]
            state, _ = watched(batch=jnp.ones(2), state=state, power=2)
    assert (caught.value.step, traces, before.is_deleted()) == (2, [2], True)
    np.testing.assert_array_equal(caught.value.debugger.value("state/level"), [0.5, 7])
    assert caught.value.debugger.value("state/count") == 7


def test_a_jitted_function_with_shardings_is_called_as_it_is():
    sharding = jax.device_put(0, jax.devices()[1]).sharding
    watched = toolkit.watch(jax.jit(step, out_shardings=sharding, donate_argnums=0))
    state, _ = watched({"level": jax.device_put(jnp.array([4.5, 9.0]), sharding)}, jnp.ones(2))
    assert state["level"].sharding == sharding
    np.testing.assert_array_equal(alarm_of(watched, state).debugger.value("state/level"), [0.5, 5])


def test_a_result_that_is_a_python_nan():
    with pytest.raises(toolkit.Alarm):
        toolkit.watch(lambda x: (x, float("nan")))(jnp.ones(2))


def test_pending_work_may_read_what_the_call_donates():
    level = jnp.array([9.0, 5.0])
    with toolkit.lazy():
        doubled = level * 2
        toolkit.watch(jax.jit(step, donate_argnums=0))({"level": level}, np.ones(2, np.float32))
    assert doubled.tolist() == [18, 10]


def test_a_method_that_keeps_its_state_in_self():
    class Trainer:
        w = jnp.zeros(2)

        def step(self, batch):
            self.w = self.w + batch
            return self.w.sum()

    watched = toolkit.watch(Trainer().step)
    assert [watched(jnp.ones(2)) for _ in range(3)] == [2, 4, 6]


def test_a_closure_that_keeps_its_state_in_a_variable_or_a_container():
    total, state, rng = jnp.zeros(()), {"w": jnp.zeros(())}, np.random.default_rng(0)

    def in_variable(x):
        nonlocal total
        total += x
        return total

    def in_dict(x):
        state["w"] += x
        return state["w"]

    for fn in map(toolkit.watch, (in_variable, in_dict)):
        assert [fn(jnp.float32(1)) for _ in range(3)] == [1, 2, 3]
    noisy = toolkit.watch(lambda x: x + rng.normal())
    assert noisy(total) != noisy(total)


def test_a_change_to_an_arguments_structure_is_kept():
    log = []
    toolkit.watch(lambda log, x: (log.append("done"), x + 1)[1])(log, jnp.ones(2))
    assert log == ["done"]


@pytest.mark.nnx
def test_a_model_that_the_step_captured():
    from flax import nnx

    @nnx.jit
    def train(model, x):
        model.bias[...] += x
        return model.bias[...]

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    watched = toolkit.watch(lambda x: train(model, x))
    assert [watched(jnp.float32(1))[0] for _ in range(3)] == [1, 2, 3]


def test_a_numpy_argument_that_is_updated_in_place():
    def accumulate(total, x):
        total += np.float32(2)
        return x + total

    total, watched = np.zeros(2, np.float32), toolkit.watch(accumulate)
    assert [watched(total, jnp.ones(2))[0] for _ in range(2)] == [3, 5]
    assert total.tolist() == [4, 4]


def doubling(captured, **options):
    """A jitted step that doubles a ref and then makes NaN, with its arguments."""
    total = jax.new_ref(jnp.float32(1))

    def step(ref, x):
        doubled = ref[...] * 2
        ref[...] = doubled
        return jnp.log(x - doubled)

    if captured:
        return jax.jit(lambda x: step(total, x), **options), (jnp.float32(0),)
    return jax.jit(step, **options), (total, jnp.float32(0))


@pytest.mark.parametrize("captured", [False, True])
def test_a_ref_is_replayed_from_what_it_held_before_the_call(captured):
    step, args = doubling(captured)
    with pytest.raises(toolkit.Alarm) as caught:
        toolkit.watch(step)(*args)
    with toolkit.lazy():
        second = step(*args)
    third = toolkit.debug(step, *args)
    step(*args)
    debuggers = caught.value.debugger, toolkit.debug(second), third
    assert [debugger.value("doubled") for debugger in debuggers] == [2, 4, 8]


def test_a_captured_ref_that_could_not_be_read_in_time_is_unavailable():
    step, args = doubling(True, compiler_options={"xla_embed_ir_in_executable": False})
    with pytest.raises(toolkit.Alarm) as caught:
        toolkit.watch(step)(*args)
    with pytest.raises(toolkit.errors.UnavailableError, match="Pass the ref as an argument"):
        caught.value.debugger.value("doubled")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        lambda f: jax.jit(f, compiler_options={"xla_embed_ir_in_executable": False}),
    ],
    ids=["plain", "jit", "jit with options"],
)
def test_what_is_left_in_a_ref_is_a_result(wrap):
    def accumulate(total, x):
        total[...] += jnp.log(x)

    total, watched = jax.new_ref(jnp.zeros(2)), toolkit.watch(wrap(accumulate))
    assert watched(total, jnp.full(2, np.e)) is None
    np.testing.assert_allclose(total[...], 1, rtol=1e-6)
    with pytest.raises(toolkit.Alarm) as caught:
        watched(total, jnp.array([1.0, -1.0]))
    assert caught.value.step == 1
    reason = caught.value.why().reason  # Outside `jit`, a write to a ref is not recorded.
    assert ("not be followed" if wrap(accumulate) is accumulate else "logarithm of a") in reason
    assert caught.value.debugger.value("x").tolist() == [1, -1]


def test_a_result_that_hides_its_arrays_is_not_called_finite():
    def hiding(x):
        return types.SimpleNamespace(loss=jnp.log(x))

    with pytest.warns(UserWarning, match="gave no array"):
        toolkit.watch(hiding)(-jnp.ones(2))
    with pytest.raises(UsageError, match="returned no array"):
        toolkit.why(hiding, -jnp.ones(2))


@pytest.fixture
def slow_device(monkeypatch):
    """No call seems to end until the host waits for it. It gives the steps that were waited for."""
    waited, suspects = [], Checksums.suspects
    monkeypatch.setattr(Checksums, "is_ready", lambda sums: False)
    monkeypatch.setattr(PendingCall, "is_brief", lambda call: False)
    monkeypatch.setattr(Checksums, "suspects", lambda x: waited.append(len(waited)) or suspects(x))
    return waited


def shrink(state, batch):
    return {"w": jnp.sqrt(state["w"] ** 2 - batch)}


def plain_around_jit(state, batch):
    return DONATING_SHRINK(state, batch)


DONATING_SHRINK = jax.jit(shrink, donate_argnums=0)


@pytest.mark.parametrize("fn", [shrink, jax.jit(shrink), DONATING_SHRINK, plain_around_jit])
def test_the_host_runs_ahead_and_the_alarm_has_the_bad_calls_inputs(fn, slow_device):
    watched, state, batch = toolkit.watch(fn, ahead=4), {"w": jnp.full(2, 5.0)}, np.zeros(2, "f")
    with pytest.raises(toolkit.Alarm) as caught:
        for step in range(20):
            batch[:] = 100 if step == 9 else 1  # A loader may fill one buffer again and again.
            state.update(watched(state, batch))
            assert slow_device == list(range(max(step - 3, 1)))
    alarm = caught.value
    assert (alarm.step, step) == (9, 13)
    np.testing.assert_allclose(alarm.debugger.value("state/w"), 4, rtol=1e-5)
    np.testing.assert_array_equal(alarm.debugger.value("batch"), 100)
    assert alarm.why().sure and "sqrt" in str(alarm.why())


def test_a_caller_that_handles_the_alarm_gets_it_from_the_bad_call(slow_device):
    watched, state, skipped = toolkit.watch(jax.jit(shrink)), {"w": jnp.full(2, 5.0)}, []
    for step in range(6):
        try:
            state = watched(state, 100.0 if step == 3 else 1.0)
        except toolkit.Alarm:
            skipped.append(step)
    assert skipped == [3] and np.isfinite(state["w"]).all()
    with pytest.raises(toolkit.Alarm):
        watched(state, 100.0)


def test_a_bad_last_call_is_not_lost(slow_device):
    def train(watched):
        for batch in 1.0, 1.0, 100.0:
            watched({"w": jnp.full(2, 5.0)}, batch)

    train(watched := toolkit.watch(jax.jit(shrink)))
    with pytest.raises(toolkit.Alarm, match="At step 2"):
        watched.wait()
    with pytest.warns(RuntimeWarning, match="At step 2.*wait"):
        train(toolkit.watch(jax.jit(shrink)))


def test_calls_that_hold_much_memory_do_not_pile_up(slow_device, monkeypatch):
    monkeypatch.setattr("toolkit.debugger._watch._pending._MOST_BYTES", 4)
    watched, state = toolkit.watch(DONATING_SHRINK), {"w": jnp.full(2, 5.0)}
    for step in range(5):
        state = watched(state, 1.0)
        assert slow_device == list(range(max(step, 1)))
