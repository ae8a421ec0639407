"""Eager, lazy and `jit` side by side: `python -m benchmarks.lazy [PROGRAM ...]`.

Modes take turns in one process. A step ends in a barrier and is awaited, with history on.
A round gives each mode's median step, and a figure is the median over rounds. Ratios are taken
within each round, since a shared machine's speed drifts.
"""

import contextlib
import statistics
import subprocess
import sys
import time
import warnings

import jax

import toolkit

from . import programs, workloads

FEWEST_ROUNDS, PROGRAM_SECONDS, ROUND_SECONDS, FEWEST_STEPS = 9, 8, 0.05, 5
COLD_RUNS, STEPS_AHEAD = 3, 50


def faster_than_eager(times):
    return times["eager"] / times["lazy"]


def faster_than_both(times):
    return min(times["eager"], times["jit"]) / times["lazy"]


def against_jit(times):
    return times["lazy"] / times["jit"]


def against_both(times):
    return 1 / faster_than_both(times)


def against_eager(times):
    return 1 / faster_than_eager(times)


def jit_in_lazy(times):
    return times["jit in lazy"] / times["jit"]


MEANING = {
    faster_than_eager: ("times as fast as eager", True),
    faster_than_both: ("times as fast as the better of eager and jit", True),
    against_jit: ("times jit's time", False),
    against_both: ("times the better of eager and jit", False),
    against_eager: ("times eager's time", False),
    jit_in_lazy: ("times jit's time, for the jitted step in lazy mode", False),
}
TARGETS = {
    workloads.small_ops: [(faster_than_eager, 2)],
    workloads.large_ops: [(against_jit, 1.15)],
    workloads.stencil: [(faster_than_both, 3)],
    programs.stencil_pads: [(against_both, 1.15)],
    programs.stencil_slices: [(against_both, 1.15)],
    programs.stencil_convolution: [(against_both, 1.15)],
    workloads.lstm: [(against_both, 1.1)],
    workloads.mlp: [(faster_than_eager, 3), (against_jit, 4)],
    workloads.transformer: [(faster_than_eager, 3), (against_jit, 1.5), (jit_in_lazy, 1.1)],
    programs.recurrent: [(faster_than_eager, 1)],
    programs.mapped_cell: [(faster_than_eager, 6)],
    programs.mapped_gru: [(faster_than_eager, 6)],
    programs.newton: [(faster_than_eager, 2.5)],
    programs.curvature_fit: [(faster_than_eager, 2.5)],
    programs.decoding: [(faster_than_eager, 1)],
    programs.read_each: [(against_eager, 2)],
    programs.never_repeats: [(against_eager, 2)],
}
IS_OLD, ON_OLD_JAX = jax.__version_info__ < (0, 8), [(faster_than_eager, 1)]
NOT_FOR_JIT = programs.decoding, programs.read_each, programs.never_repeats


def step_times(step, state, mode, enough):
    times = []
    with mode():
        while not enough(times):
            start = time.perf_counter()
            state = step(state)
            toolkit.barrier()
            jax.block_until_ready(state)
            times.append(time.perf_counter() - start)
    return times


def round_is_over(times):
    return len(times) >= FEWEST_STEPS and (len(times) >= 400 or sum(times) > ROUND_SECONDS)


def measure(program):
    step, state = program()
    modes = {"eager": (step, contextlib.nullcontext), "lazy": (step, toolkit.lazy)}
    if program not in NOT_FOR_JIT:
        jitted = jax.jit(step)
        modes |= {"jit": (jitted, contextlib.nullcontext), "jit in lazy": (jitted, toolkit.lazy)}

    def one_round():
        return {
            name: statistics.median(step_times(fn, state, mode, round_is_over))
            for name, (fn, mode) in modes.items()
        }

    one_round()  # It compiles.
    rounds, deadline = [], time.perf_counter() + PROGRAM_SECONDS
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append(one_round())
    return rounds


def measure_ahead(name):
    """As in a loop that reads nothing: the next step is recorded while the last one runs."""
    step, start = workloads.ALL[name]()
    modes = {"lazy": (step, toolkit.lazy), "jit": (jax.jit(step), contextlib.nullcontext)}

    def mean_step(fn, mode):
        state, began = start, time.perf_counter()
        with mode():
            for _ in range(STEPS_AHEAD):
                state = fn(state)
        jax.block_until_ready(state)
        return (time.perf_counter() - began) / STEPS_AHEAD

    rounds = [{m: mean_step(*modes[m]) for m in modes} for _ in range(1 + FEWEST_ROUNDS)]
    return rounds[1:]


def first_ten_steps(name, mode):
    """Seconds in this process, which must be new, so that every compile counts."""
    step, state = workloads.ALL[name]()
    mode = toolkit.lazy if mode == "lazy" else contextlib.nullcontext
    return sum(step_times(step, jax.block_until_ready(state), mode, lambda times: len(times) == 10))


def measure_cold(name):
    def seconds(mode):
        command = [sys.executable, "-m", __spec__.name, "--cold", name, mode]
        return float(subprocess.check_output(command))

    return [{mode: seconds(mode) for mode in ("eager", "lazy")} for _ in range(COLD_RUNS)]


def report(name, rounds, targets):
    times = {mode: statistics.median(r[mode] for r in rounds) for mode in rounds[0]}
    cells = (
        f"{times[m] * 1e3:10.2f}" if m in times else " " * 10 for m in ("eager", "lazy", "jit")
    )
    start = f"{name:26}{''.join(cells)}"
    for ratio, bound in targets:
        words, at_least = MEANING[ratio]
        figure = statistics.median(map(ratio, rounds))
        met = figure >= bound if at_least else figure <= bound
        target = f"{'met' if met else 'MISSED'}: at {'least' if at_least else 'most'} {bound}"
        print(f"{start:56}  {figure:5.2f} {words} ({target})", flush=True)
        start = ""


def main(chosen):
    warnings.simplefilter("ignore", toolkit.RecompileWarning)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, in milliseconds")
    print(f"{'':26}{'eager':>10}{'lazy':>10}{'jit':>10}")
    warm = {}
    for program, targets in TARGETS.items():
        if not chosen or program.__name__ in chosen:
            bounds = ON_OLD_JAX if IS_OLD and program.__name__ in workloads.ALL else targets
            warm[program.__name__] = rounds = measure(program)
            report(program.__name__, rounds, bounds)
    for name in ("mlp", "transformer") if not chosen or "ahead" in chosen else ():
        bounds = [pair for pair in TARGETS[workloads.ALL[name]] if pair[0] is against_jit]
        report(f"{name}, not awaited", measure_ahead(name), bounds)
    for name in ("mlp", "transformer") if not chosen or "cold" in chosen else ():
        report(f"{name}, first ten", measure_cold(name), [(faster_than_eager, 1.5)])
    return warm


if __name__ == "__main__":
    if sys.argv[1:2] == ["--cold"]:
        print(first_ten_steps(*sys.argv[2:]))
    else:
        main(sys.argv[1:])
