"""Lazy mode's speed against its targets, in one table: `python -m benchmarks`.

It runs `whole` and then `lazy`, which print each program's figures, and takes about ten minutes.
"""

import statistics

from . import lazy, whole

TINY_JITTED_CALLS = {"tiny_jitted_calls"}
DERIVATIVES = {"mapped_recurrence", "newton", "line_search"}


def rows(timings, warm):
    """Each measure, its result, and the most that it should be."""

    def worst(title, names, target):
        name = max(names, key=lambda name: timings[name].ratio)
        within = sum(timings[name].ratio <= target for name in names)
        return f"{title} ({within} of {len(names)} within; `{name}`)", timings[name].ratio, target

    def median(name, ratio):
        return statistics.median(map(ratio, warm[name]))

    others = timings.keys() - TINY_JITTED_CALLS
    yield worst("The worst whole program, against eager", others, 1.5 if lazy.IS_OLD else 1.25)
    yield worst("The same, of tiny jitted calls", TINY_JITTED_CALLS, 1.75)
    yield worst("The same, of un-jitted derivatives", DERIVATIVES, 0.4)
    yield "Un-jitted `transformer`, warm, against jit", median("transformer", lazy.against_jit), 1.5
    yield "Un-jitted `mlp`, warm, against jit", median("mlp", lazy.against_jit), 4
    yield "`mapped_cell`, warm, against eager", median("mapped_cell", lazy.against_eager), 1 / 6
    yield "Fused compiles of `every_seventh`", timings["every_seventh"].fused, 10
    yield "Its warnings", timings["every_seventh"].warnings, 0


if __name__ == "__main__":
    timings = whole.main(())  # It forks, so it must come before JAX has started.
    print()
    warm = lazy.main(())
    print(f"\n{'':84}{'result':>8}{'at most':>9}")
    for title, result, target in rows(timings, warm):
        print(f"{title:84}{result:8.3g}{target:9.3g}{'' if result <= target else '  MISSED'}")
