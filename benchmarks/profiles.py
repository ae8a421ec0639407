"""Counted FLOPs against XLA's cost analysis: `python -m benchmarks.profiles`."""

import jax

import toolkit

from . import workloads


def main():
    print(f"{'workload':12} {'counted':>15} {'/ XLA, lowered':>15} {'/ XLA, compiled':>16}")
    for name in "mlp", "lstm", "transformer":
        step, state = workloads.ALL[name]()
        flops, lowered = toolkit.trace(step, state).profile().flops, jax.jit(step).lower(state)
        before, after = (stage.cost_analysis()["flops"] for stage in (lowered, lowered.compile()))
        print(f"{name:12} {flops:15,} {flops / before:15.3f} {flops / after:16.3f}")


if __name__ == "__main__":
    main()
