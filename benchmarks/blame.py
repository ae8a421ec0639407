"""How often `why` names the right line, beside JAX's own tools, and what watching costs.

The cases are the project's own, and their labels are model-labelled. Give `score`, `cost` or
`watch` to run one part.
"""

import contextlib
import io
import itertools
import statistics
import subprocess
import sys
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

import toolkit
from tests.analysis.blame import programs

from . import workloads

SILENT = "silent"


def with_why(fn, args):
    found = toolkit.why(fn, *args)
    return found.line if found else SILENT


def with_flags(fn, args):
    try:
        with jax.debug_nans(True), jax.debug_infs(True):
            jax.block_until_ready(fn(*args))
    except FloatingPointError as error:
        causes = error.__cause__, error  # A backward fault's cause has the forward line.
        frames = (reversed(traceback.extract_tb(e.__traceback__)) for e in causes if e)
        return next((f.lineno for s in frames for f in s if f.filename == programs.__file__), None)
    return SILENT


def with_flags_and_no_jit(fn, args):
    with jax.disable_jit():
        return with_flags(fn, args)


def with_checkify(fn, args):
    error = jax.jit(checkify.checkify(fn, checkify.automatic_checks))(*args)[0].get_exception()
    if error is None:
        return SILENT
    return next(
        (f.line_num for f in error.traceback_info.frames if f.file_name == programs.__file__), None
    )


def score():
    faulty = [case for case in programs.CASES.values() if case.line]
    harmless = [case for case in programs.CASES.values() if case.phase is None]
    print(f"{'':34}right line, of {len(faulty)}   false alarms, of {len(harmless)}")
    for label, tool in {
        "why": with_why,
        "jax_debug_nans and jax_debug_infs": with_flags,
        "the same, with jit disabled": with_flags_and_no_jit,
        "checkify": with_checkify,
    }.items():
        answers = dict.fromkeys(faulty + harmless)
        for case in answers:
            fn, args = case.build()
            # A tool that cannot run a case misses it. JAX prints when it reruns a function.
            with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
                answers[case] = tool(fn, args)
        right = sum(answers[case] == case.line for case in faulty)
        print(f"{label:34}{right:17}{sum(answers[case] != SILENT for case in harmless):21}")


def seconds_a_step(step, state, awaited, steps=20):
    state = jax.tree.map(jnp.copy, state)
    for done in range(steps + 2):
        if done == 2:
            jax.block_until_ready(state)
            start = time.perf_counter()
        state = step(state)
        if awaited:
            jax.block_until_ready(state)
    jax.block_until_ready(state)
    return (time.perf_counter() - start) / steps


def diagnosis_time(form, fault):
    """Against the first `jit` call. The process must be new, so that every compile counts."""
    step, state = workloads.transformer()

    def spoiled(state):
        params, moments = step(state)
        return jax.tree.map(jnp.sqrt, params), moments

    fn = spoiled if fault == "at the end" else step
    if fn is step:
        state = jax.tree.map(lambda x: x * 1e19, state[0]), state[1]
    start, jitted = time.perf_counter(), jax.jit(fn)
    jax.block_until_ready(jitted(state))
    first_call = time.perf_counter() - start
    jax.clear_caches()
    start = time.perf_counter()
    assert toolkit.why(jitted if form == "jitted" else fn, state)
    return (time.perf_counter() - start) / first_call


def cost():
    print("\nA Transformer's training step. `why`, against its first jit call, in three processes:")
    for case in itertools.product(("jitted", "un-jitted"), ("in the first layer", "at the end")):
        command = [sys.executable, "-m", __spec__.name, "--child", *case]
        ratio = statistics.median(float(subprocess.check_output(command)) for _ in range(3))
        print(f"{case[0]:>10}, with the fault {case[1]:20}{ratio:.2f}", flush=True)


def watch(rounds=11):
    step, state = workloads.transformer()
    print(f"\n{'Against the jitted step':28}jit, ms   watch")
    for label, donated in ("not donated", ()), ("donated", (0,)):
        fn = jax.jit(step, donate_argnums=donated)
        ways = fn, toolkit.watch(fn)
        for awaited in False, True:
            times = np.array(
                [[seconds_a_step(f, state, awaited) for f in ways] for _ in range(rounds)]
            )
            row = f"{label + ', each awaited' * awaited:28}{1e3 * np.median(times[:, 0]):7.1f}"
            print(f"{row}{np.median(times[:, 1] / times[:, 0]):8.2f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(diagnosis_time(*sys.argv[2:]))
    for part in score, cost, watch:
        if sys.argv[1:] in ([], [part.__name__]):
            part()
