"""Other people's tests, eagerly and lazily: `python -m benchmarks.conformance SUITE [ARG ...]`.

`jax [MODULE ...]` runs the examples in the installed JAX's docstrings.
`jax-tests CHECKOUT [ARG ...]` runs the core of JAX's own tests, from a checkout at the installed
version. Those that `benchmarks/jax_internals.txt` lists look inside JAX, and are expected to fail.
`optax [ARG ...]` runs the test files that the installed Optax ships.

Further arguments go to pytest. Each suite lists what passes eagerly and fails lazily, and exits
with 1 if there is any.
"""

import contextlib
import doctest
import importlib
import json
import os
import pathlib
import runpy
import subprocess
import sys
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import toolkit

MODULES = """jax jax.lax jax.lax.linalg jax.nn jax.nn.initializers jax.numpy jax.numpy.fft
    jax.numpy.linalg jax.ops jax.random jax.scipy.linalg jax.scipy.signal jax.scipy.special
    jax.scipy.stats jax.tree jax.debug jax.experimental.checkify jax.experimental.sparse"""
JAX_TESTS = "api custom_api core dtypes array lax_numpy_indexing lax_control_flow mutable_array"
INTERNALS = pathlib.Path(__file__).with_name("jax_internals.txt")


def docstrings(names):
    seen, parser = set(), doctest.DocTestParser()
    for module in map(importlib.import_module, names):
        for name, value in vars(module).items():
            text = value.__doc__ if callable(value) else None
            if isinstance(text, str) and ">>>" in text and text not in seen:
                seen.add(text)
                yield parser.get_doctest(text, {}, f"{module.__name__}.{name}", None, None)


def passes(test, mode):
    test.globs = {"jax": jax, "jnp": jnp, "np": np, "lax": jax.lax, "random": jax.random}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with mode():
        return not runner.run(test, out=lambda _: None).failed


def run_jax(names):
    warnings.simplefilter("ignore")
    eager = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # Some save files.
        for test in docstrings(names or MODULES.split()):
            if passes(test, contextlib.nullcontext):
                eager[test.name] = passes(test, toolkit.lazy)
    return eager


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """As a plugin of pytest, this module runs each test in the mode that it is told."""
    if os.environ["CONFORMANCE_MODE"] == "lazy":  # Not `tearDown`, where JAX wants no trace.
        item.obj = toolkit.lazy()(item.obj)


def pytest_runtest_logreport(report):
    if report.when == "call":
        with open(os.environ["CONFORMANCE_RESULTS"], "a") as results:
            print(
                json.dumps([os.environ["CONFORMANCE_MODE"], report.nodeid, report.outcome]),
                file=results,
            )


def pytest_collection_modifyitems(items):
    if os.environ["CONFORMANCE_MODE"] == "eager":  # Only to see which of the failures are ours.
        with open(os.environ["CONFORMANCE_RESULTS"]) as results:
            failed = {name for _, name, outcome in map(json.loads, results) if outcome == "failed"}
        items[:] = [item for item in items if item.nodeid in failed]


def run_pytest(folder, arguments, **settings):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", __spec__.name]
    command += ["-p", "no:cacheprovider", *arguments]
    with tempfile.NamedTemporaryFile("r") as results:
        settings |= {"CONFORMANCE_RESULTS": results.name, "PYTHONPATH": os.getcwd()}
        for mode in "lazy", "eager":
            subprocess.run(
                command, env=os.environ | settings | {"CONFORMANCE_MODE": mode}, cwd=folder
            )
        rows = map(json.loads, results)
        return {name: mode == "lazy" for mode, name, outcome in rows if outcome == "passed"}


def run_optax(arguments):
    folder = os.path.dirname(importlib.import_module("optax").__file__)
    return run_pytest(folder, ["--pyargs", *(arguments or ["optax"])])


def run_jax_tests(arguments):
    checkout = pathlib.Path(arguments[0]) if arguments else None
    if not (checkout and (checkout / "jax/version.py").exists()):
        sys.exit("Give the path of a checkout of JAX, after `jax-tests`.")
    if runpy.run_path(str(checkout / "jax/version.py"))["_version"] != jax.__version__:
        sys.exit(f"The tests must match the installed JAX: `git checkout jax-v{jax.__version__}`.")
    files = [f"{name}_test.py" for name in JAX_TESTS.split()]
    lazily = run_pytest(checkout / "tests", [*files, *arguments[1:]], JAX_NUM_GENERATED_CASES="1")
    listed = tuple(INTERNALS.read_text().splitlines())
    known = {name for name in lazily if not lazily[name] and name.partition("::")[2] in listed}
    print(f"{len(known)} that look inside JAX fail lazily, as {INTERNALS.name} expects.")
    return {name: passed for name, passed in lazily.items() if name not in known}


if __name__ == "__main__":
    suites = {"jax": run_jax, "jax-tests": run_jax_tests, "optax": run_optax}
    if not sys.argv[1:] or sys.argv[1] not in suites:
        sys.exit(__doc__)
    lazily = suites[sys.argv[1]](sys.argv[2:])
    failures = [name for name, passed in lazily.items() if not passed]
    print(f"{len(lazily) - len(failures)} pass lazily, and {len(failures)} pass only eagerly.")
    print(*failures, sep="\n")
    sys.exit(bool(failures) or not lazily)
