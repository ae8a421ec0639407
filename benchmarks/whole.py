"""Whole programs with and without lazy mode: `python -m benchmarks.whole [PROGRAM ...]`.

Each run is a new process, so every compile counts. Imports do not. The two modes take turns, and a
figure is the median of the pairs' ratios.
"""

import contextlib
import gc
import multiprocessing
import statistics
import sys
import time
import warnings
from typing import NamedTuple

import numpy as np

import toolkit

from . import more_programs, whole_programs

PAIRS = 3
PROGRAMS = *whole_programs.ALL, *more_programs.ALL


class Timing(NamedTuple):
    eager: float  # Seconds.
    lazy: float
    ratio: float
    fused: int  # Segments that were compiled.
    warnings: int


def run(program, is_lazy):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", toolkit.RecompileWarning)
        start = time.perf_counter()
        with toolkit.lazy() if is_lazy else contextlib.nullcontext():
            result = np.asarray(program())
        return time.perf_counter() - start, result, len(toolkit.metrics().compiled), len(caught)


def in_new_process(program, is_lazy):
    with multiprocessing.get_context("fork").Pool(1) as pool:  # JAX has not started yet.
        return pool.apply(run, (program, is_lazy))


def measure(program):
    pairs = [[in_new_process(program, on) for on in (False, True)] for _ in range(PAIRS)]
    (_, expected, *_), (_, result, fused, warned) = pairs[0]
    np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-4)
    eager, lazy = (statistics.median(pair[i][0] for pair in pairs) for i in (0, 1))
    return Timing(eager, lazy, statistics.median(b[0] / a[0] for a, b in pairs), fused, warned)


def main(chosen):
    toolkit.metrics()  # It imports the package.
    gc.collect()  # Or the imports' garbage would be collected in one of the runs.
    print(f"{'':24}{'eager, s':>10}{'lazy, s':>10}{'ratio':>8}{'fused':>8}{'warnings':>10}")
    timings = {}
    for program in PROGRAMS:
        if not chosen or program.__name__ in chosen:
            timings[program.__name__] = timing = measure(program)
            print("{:24}{:10.2f}{:10.2f}{:8.2f}{:8}{:10}".format(program.__name__, *timing))
            sys.stdout.flush()
    return timings


if __name__ == "__main__":
    main(sys.argv[1:])
