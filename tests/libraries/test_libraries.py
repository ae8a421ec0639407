"""Real libraries: a fault gets its line and a true reason, and lazy mode changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit
from toolkit._runner import LazyMode
from toolkit.debugger import Ending

from . import cases

pytestmark = [
    pytest.mark.libraries,  # All are slow, so those that need only Diffrax run once too.
    pytest.mark.filterwarnings("ignore:.*Out-of-support values"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(keras|haiku|numpyro|blackjax)"),
]

# One fault of each kind, and whether it is jitted. `python -m benchmarks.libraries score` asks
# about all of them, in every way.
FAULTS = {
    "cg_out_of_steps": True,
    "cg_tiny_cotangent": False,
    "divergence_from_masked_logits": False,
    "expm_gives_up": True,
    "invalid_scale": False,
    "masked_batch_norm_after_embedding": True,
    "mcmc_finds_no_valid_start": False,
    "monomial_hessian_integer_exponents": True,
    "newton_overshoots_into_overflow": True,
    "pooling_an_empty_sequence": False,
    "sgld_leaves_the_support": True,
    "sharpness_at_a_flat_point": False,
    "smallest_step_at_a_wall": False,
    "solver_leaves_saved_times_unfilled": True,
    "stiff_max_steps": True,
    "svi_rate_goes_negative": True,
    "untrained_batch_norm_inference": False,
}


@pytest.mark.parametrize(("name", "jitted"), FAULTS.items())
def test_a_fault_is_explained(name, jitted):
    expected, found = cases.expected_and_found(name, jitted)
    assert found == expected


@pytest.mark.parametrize("name", ["expm_gives_up", "invalid_scale", "stiff_max_steps"])
def test_the_runner_explains_it_too(name):
    expected, found = cases.expected_and_found(name, False, cases.at_the_end)
    assert found == expected


@pytest.mark.parametrize("name", cases.names("healthy"))
def test_a_healthy_program_gives_the_same_in_lazy_mode(name):
    run = cases.load("healthy", name).run
    with LazyMode() as mode:
        got = run()
        assert Ending(None, mode.latest).why() is None
    assert toolkit.why(got) is None
    for lazy, eager in zip(jax.tree.leaves(got), jax.tree.leaves(run()), strict=True):
        np.testing.assert_allclose(lazy, eager, rtol=1e-4, atol=1e-5)


def test_keras_variables_and_layers_stand_for_their_arrays():
    import keras

    def spoil(layer):
        layer.kernel.assign(jnp.log(layer.kernel - 5))

    layer = keras.layers.Dense(2)
    layer.build((None, 2))
    assert "logarithm" in toolkit.why(spoil, layer).reason
    with toolkit.lazy():
        layer.kernel.assign(jnp.sqrt(-jnp.ones((2, 2))))
    for wrapped in layer, layer.kernel, layer.weights:
        assert "root of a negative" in toolkit.why(wrapped).reason


def test_losses_that_numpyro_stacks_on_the_host_get_no_invented_cause():
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO

    def model():
        numpyro.factor("fit", -jnp.sqrt(numpyro.param("rate", 1.0)))

    with toolkit.lazy():
        svi = SVI(model, lambda: None, numpyro.optim.SGD(0.1), Trace_ELBO())
        result = svi.run(jax.random.key(0), 20)
    assert "sqrt" in toolkit.why(result.params).reason
    found = toolkit.why(result.losses)
    assert "sqrt" in found.reason or not found.sure
