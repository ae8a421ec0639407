"""`why` inside real libraries: how often it is right, what it costs, and what the runner adds.

The cases are the project's own, and their labels are model-labelled. It needs the libraries that
the `test` extra installs on Python 3.11. Give `score`, `endings`, `cost` or `runner` for one part.
"""

import contextlib
import logging
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import jax
import jax.numpy as jnp

import toolkit
from tests.libraries import cases

ROUNDS = 3
TIMED = [
    "cg_tiny_cotangent",
    "newton_overshoots_into_overflow",
    "root_of_empty_tank",
    "svi_rate_goes_negative",
    "nuts",
]
SCRIPT = """
import jax, jax.numpy as jnp

@jax.jit
def step(w, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)
    return w - 0.1 * gradient, loss

def main():
    w, x = jnp.eye(256), jnp.ones((256, 256))
    for _ in range(5000):
        w, loss = step(w, x)
    return float(loss)
"""


def score():
    for jitted in False, True:
        names = [n for n in cases.names("faults") if not (jitted and n in cases.NOT_JITTED)]
        answers = {name: cases.expected_and_found(name, jitted) for name in names}
        missed = [name for name, (expected, found) in answers.items() if expected != found]
        form = "jitted" if jitted else "un-jitted"
        print(f"{form}: {len(names) - len(missed)} of {len(names)} right", *missed, flush=True)


def endings():
    """Only the line and the phase count, since the variables have other names here."""
    missed, names = [], cases.names("faults")
    for name in names:
        expected, found = cases.expected_and_found(name, False, cases.at_the_end)
        missed += [name] * any(expected[key] != found[key] for key in ("line", "phase"))
    print(f"at a script's end: {len(names) - len(missed)} of {len(names)} right", *missed)


def nuts(progress_bar=False):
    """Eight schools, and then the logarithm of effects that may be negative."""
    from numpyro.infer import MCMC, NUTS

    def fit(key, sigma, y):
        model = cases.load("healthy", "numpyro_nuts").schools
        mcmc = MCMC(NUTS(model), num_warmup=30, num_samples=30, progress_bar=progress_bar)
        mcmc.run(key, sigma, y=y)
        logs = jnp.log(mcmc.get_samples()["theta"])
        return logs.mean()

    sigma = jnp.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    return fit, (jax.random.key(0), sigma, jnp.array([28.0, 8, -3, 7, -1, 1, 18, 12]))


def child(name, what, path):
    """The seconds that one thing takes. The process must be new, so that every compile counts."""
    fn, args = nuts(what == "save") if name == "nuts" else cases.build(name, jitted=False)
    start = time.perf_counter()
    if what == "first":
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):  # A library's check.
            jax.block_until_ready(jax.jit(fn)(*args))
    elif what == "save":
        toolkit.debug(fn, *args).save(path)
    elif what == "load":
        debugger = toolkit.load(path)
        start = time.perf_counter()
        debugger.value("logs")
    else:
        assert toolkit.why(jax.jit(fn) if what == "jitted" else fn, *args)
    return time.perf_counter() - start


def seconds(name, what, path=""):
    command = [sys.executable, "-m", __spec__.name, "--child", name, what, path]
    return float(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def cost():
    print(f"{'`why`, against the first jit call':36}first call, s   jitted   un-jitted")
    for name in TIMED:
        first, *others = (seconds(name, what) for what in ("first", "jitted", "un-jitted"))
        print(
            f"{name:36}{first:13.1f}{others[0] / first:9.2f}{others[1] / first:12.2f}", flush=True
        )
    with tempfile.TemporaryDirectory() as folder:
        seconds("nuts", "save", path := f"{folder}/nuts.run")
        ratio = seconds("nuts", "load", path) / first
    print(f"One value of a loaded NUTS run whose 60 steps are a Python loop: {ratio:.2f}")


def runner():
    with tempfile.TemporaryDirectory() as folder:
        plain, lazy = pathlib.Path(folder, "plain.py"), pathlib.Path(folder, "lazy.py")
        plain.write_text(f"{SCRIPT}\nmain()\n")
        lazy.write_text(f"{SCRIPT}\nimport toolkit\nwith toolkit.lazy():\n    main()\n")
        ways = {"python": [plain], "lazy()": [lazy], "run": ["-m", "toolkit", "run", plain]}
        times = {label: [] for label in ways}
        for label in [*ways] * ROUNDS:
            start = time.perf_counter()
            subprocess.run([sys.executable, *ways[label]], check=True)
            times[label].append(time.perf_counter() - start)
    base = statistics.median(times["python"])
    print(f"A script of 5,000 steps takes {base:.1f} s. Against that:")
    for label in "lazy()", "run":
        print(f"{label:8}{statistics.median(times[label]) / base:.2f}")


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    logging.disable()
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--child"]:
        print(child(*sys.argv[2:]))
    for part in score, endings, cost, runner:
        if sys.argv[1:] in ([], [part.__name__]):
            part()
