"""How often `why` names the right line, beside JAX's own tools, and what watching costs.

The cases are the project's own, and their labels are model-labelled. Give `score` or `cost` to
run one half.
"""

import contextlib
import io
import statistics
import sys
import time
import traceback

import jax
import jax.numpy as jnp
from jax.experimental import checkify

import toolkit
from tests.debugger.blame import programs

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


def seconds_a_step(step, state, mode, steps=12):
    state = jax.tree.map(jnp.copy, state)
    with mode():
        for done in range(steps + 3):
            if done == 3:
                jax.block_until_ready(state)
                start = time.perf_counter()
            state = step(state)
            toolkit.barrier()
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / steps


def cost(rounds=5):
    step, state = workloads.transformer()
    start = time.perf_counter()
    jitted = jax.jit(step)
    jax.block_until_ready(jitted(state))
    first_call = time.perf_counter() - start

    def spoiled(state):
        params, moments = step(state)
        return jax.tree.map(jnp.sqrt, params), moments

    print("\nA Transformer's training step")
    large = jax.tree.map(lambda x: x * 1e19, state[0]), state[1]
    for label, fn, given in ("in the first layer", jitted, large), ("at the end", spoiled, state):
        start = time.perf_counter()
        assert toolkit.why(fn, given)
        ratio = (time.perf_counter() - start) / first_call
        print(
            f"why, for a fault {label}: {ratio:.2f} times the first jit call ({first_call:.1f} s)"
        )
        jax.clear_caches()

    for label, fn in ("not donated", jitted), ("donated", jax.jit(step, donate_argnums=0)):
        ways = {
            "jit": (fn, contextlib.nullcontext),
            "watch": (toolkit.watch(fn), contextlib.nullcontext),
            "lazy, history=0": (fn, lambda: toolkit.lazy(history=0)),
            "lazy, flight recorder": (fn, toolkit.lazy),
        }
        times = [
            [seconds_a_step(f, state, mode) for f, mode in ways.values()] for _ in range(rounds)
        ]
        medians = dict(zip(ways, map(statistics.median, zip(*times))))
        print(f"\n{label:24}ms a step   against jit   against history=0")
        for way, seconds in medians.items():
            ratios = seconds / medians["jit"], seconds / medians["lazy, history=0"]
            print(f"{way:24}{1e3 * seconds:9.1f}{ratios[0]:14.2f}{ratios[1]:20.2f}")


if __name__ == "__main__":
    for half in score, cost:
        if sys.argv[1:] in ([], [half.__name__]):
            half()
