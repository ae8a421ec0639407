"""A JAX that has moved its private names costs only the features that need them."""

import pathlib
import subprocess
import sys

import pytest

SAVED_RUN = pathlib.Path(__file__).parents[1] / "store" / "version_1.run"
PRELUDE = """
import pkgutil, sys, tempfile, jax, jax.numpy as jnp, pytest

def resolve(name, resolve=pkgutil.resolve_name):
    if name.startswith(sys.argv[1]) and "enable_x64" not in name:  # It is public from jax 0.8.
        raise AttributeError(name)
    return resolve(name)

pkgutil.resolve_name = resolve
import toolkit
from toolkit.errors import UnsupportedJaxError
"""


def run_without(prefix, script):
    subprocess.run([sys.executable, "-c", PRELUDE + script, prefix, SAVED_RUN], check=True)


def test_summaries_and_saved_runs_need_no_private_name():
    script = """
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

with tempfile.TemporaryDirectory() as folder:
    with toolkit.SummaryWriter(folder) as writer:
        writer.add_scalar("loss", jnp.ones(()) * 2, 0)
        writer.add_histogram("weights", jnp.arange(9.0), 0)
    events = EventAccumulator(folder).Reload()
assert events.Scalars("loss")[0].value == 2
assert events.Histograms("weights")[0].histogram_value.num == 9

debugger = toolkit.load(sys.argv[2])
for tensor in (t for node in debugger.graph.body.nodes for t in node.outputs):
    assert debugger.value(tensor).shape == tensor.shape
assert debugger.graph.inputs[0].name in str(debugger.command("lt"))

for feature in lambda *_: toolkit.lazy().__enter__(), toolkit.trace, toolkit.debug:
    with pytest.raises(UnsupportedJaxError, match="which lacks jax._src"):
        feature(abs, 1.0)
"""
    run_without("jax._src", script)


@pytest.mark.parametrize("name", ["numpy.array_methods:_IndexUpdateRef", "api:"])
def test_lazy_mode_names_what_it_lacks_and_graphs_go_on(name):
    script = f"""
with pytest.raises(UnsupportedJaxError, match="{name.replace(":", ".")}"), toolkit.lazy():
    pass
assert toolkit.trace(jnp.sin, 1.0)(0.0) == 0
"""
    run_without(f"jax._src.{name}", script)


def test_a_missing_shortcut_only_costs_speed():
    script = """
with toolkit.lazy():
    slope = jax.grad(lambda x: jax.jit(jnp.tanh)(x).sum())(jnp.zeros(2))
assert slope.tolist() == [1, 1]
"""
    run_without("jax._src.pjit", script)
