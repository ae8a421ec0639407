"""In lazy mode, `why` names the step at which a loop went bad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit

STEPS, BAD = 60, 41


def step(state, batch):
    def loss_of(w):
        errors = jnp.sqrt(batch) * w
        return jnp.mean(errors**2)

    loss, gradient = jax.value_and_grad(loss_of)(state["w"])
    velocity = 0.9 * state["velocity"] + gradient
    return {
        "w": state["w"] - 0.01 * state["velocity"],
        "velocity": velocity,
        "best": jnp.where(loss < -1, loss, state["best"]),
        "mask": state["mask"] + 0.0,
    }, loss


def train(step, poison, barriers, steps=STEPS, bad=BAD):
    batches = np.ones((steps, 3), np.float32)
    batches[bad, 1] = poison
    state = {
        "w": jnp.ones(3),
        "velocity": jnp.zeros(3),
        "best": jnp.float32(np.inf),
        "mask": jnp.array([0, -np.inf]),
    }
    with toolkit.lazy():
        for batch in batches:
            state, loss = step(state, batch)
            if barriers:
                toolkit.barrier()
    return state, loss


STEP_FORMS = {"plain": step, "jitted": jax.jit(step), "donating": jax.jit(step, donate_argnums=0)}


@pytest.mark.parametrize("barriers", [True, False])
@pytest.mark.parametrize("form", STEP_FORMS)
def test_the_step_and_its_cause_are_named(form, barriers):
    state, loss = train(STEP_FORMS[form], -1, barriers)
    for found in toolkit.why(loss), toolkit.why(state):
        assert (found.step, found.phase, found.index) == (BAD, "forward", (1,))
        assert "errors = jnp.sqrt(batch) * w" in str(found)
        assert f"at step {BAD}" in str(found)
        assert found.debugger.recording.step == BAD


@pytest.mark.parametrize("barriers", [True, False])
@pytest.mark.parametrize("form", ["plain", "jitted"])
def test_a_bad_batch_is_an_input_at_its_step(form, barriers):
    found = toolkit.why(train(STEP_FORMS[form], np.nan, barriers)[1])
    assert (found.step, found.phase, found.index) == (BAD, "input", (1,))


def test_step_412_of_a_thousand():
    loss = train(STEP_FORMS["jitted"], -1, True, 1000, 412)[1]
    assert toolkit.why(loss).step == 412
    assert "earlier step" in str(toolkit.debug(loss).command("why"))


def test_a_healthy_loop_has_no_diagnosis():
    assert toolkit.why(train(step, 1, True, 5, 0)[1]) is None


def test_a_mask_from_an_earlier_step_is_blamed_where_it_turns():
    with toolkit.lazy():
        scores = jnp.where(jnp.array([[True, False], [False, False]]), jnp.ones((2, 2)), -jnp.inf)
        toolkit.barrier()
        for _ in range(4):
            scores = scores * 2
            toolkit.barrier()
        weights = jax.nn.softmax(scores)
    assert "weights = jax.nn.softmax(scores)" in str(toolkit.why(weights)).splitlines()[2]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_batch_from_data_that_was_prepared_lazily_is_still_an_input(poison):
    with toolkit.lazy():
        data = jnp.ones((30, 3)).at[17, 1].set(poison) / 2
    with toolkit.lazy():
        w = jnp.ones(3)
        for i in range(30):
            w = w + data[i] - data[i].mean()
            toolkit.barrier()
    found = toolkit.why(w)
    assert (found.step, found.phase, found.index) == (17, "input", (17, 1))
