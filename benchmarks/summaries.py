"""What summaries cost: `python -m benchmarks.summaries`."""

import contextlib
import resource
import statistics
import tempfile
import time

import jax
import tensorboardX

import toolkit

from . import workloads


def seconds_per_scalar(kind, logdir, count):
    """Until they are on disk."""
    start = time.perf_counter()
    with kind(logdir) as writer:
        for step in range(count):
            writer.add_scalar("loss", 1 / (1 + step), step)
    return (time.perf_counter() - start) / count


def scalars(logdir):
    peaks = []
    for count in 100_000, 1_000_000:
        ours = seconds_per_scalar(toolkit.SummaryWriter, logdir, count)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    theirs = seconds_per_scalar(tensorboardX.SummaryWriter, logdir, 20_000)
    print(f"A scalar: {ours * 1e6:.1f} us, {theirs / ours:.1f} times as fast as tensorboardX")
    print(f"Peak memory, a million events against 100,000: {peaks[1] / peaks[0]:.3f}")


def overhead(name, variants, state, mode=contextlib.nullcontext):
    """Time `plain` and `logged` loops in turn, so that drift affects both alike."""
    times = [[], []]
    with mode():
        for _ in range(7):
            for spent, run in zip(times, variants):
                start = time.perf_counter()
                for step in range(8):
                    state = run(state, step)
                    if mode is toolkit.lazy:
                        toolkit.barrier()
                jax.block_until_ready(state)
                toolkit.summary.flush_all()
                spent.append((time.perf_counter() - start) / 8)
    plain, logged = (statistics.median(spent[1:]) for spent in times)
    print(f"{name}: {logged / plain:.3f} times the transformer's {plain * 1e3:.1f} ms a step")


def steps(writer):
    train, state = workloads.transformer()

    def measured(state):
        state = train(state)
        return state, [leaf.sum() for leaf in jax.tree.leaves(state[0])[:10]]

    def logging(measured):
        def run(state, step):
            state, numbers = measured(state)
            for i, number in enumerate(numbers):
                writer.add_scalar(f"sum/{i}", number, step)
            return state

        return run

    jitted = jax.jit(measured)
    plain = lambda state, step: jitted(state)[0]  # noqa: E731
    overhead("Ten scalars after a jitted step", [plain, logging(jitted)], state)
    overhead("Ten scalars inside jit", [plain, jax.jit(logging(measured))], state)
    lazy = [lambda state, step: measured(state)[0], logging(measured)]
    overhead("Ten scalars in lazy mode", lazy, state, toolkit.lazy)


def main():
    with tempfile.TemporaryDirectory() as logdir:
        scalars(logdir)
        with toolkit.SummaryWriter(logdir) as writer:
            steps(writer)


if __name__ == "__main__":
    main()
