"""How many silent faults `check` finds, beside JAX's own tools, and what it costs.

The programs are the project's own, and their labels are model-labelled. Give `score` or `cost` to
run one half.
"""

import subprocess
import sys
import time

import jax
from jax.experimental import checkify

import toolkit
from tests.check import models, programs, reported

from . import debugger, workloads

TARGET = 3


def with_check(fn, args):
    return bool(toolkit.check(fn, *args))


def with_checkify(fn, args):
    arrays, rest = split(args)
    checked = checkify.checkify(lambda a: fn(*join(a, rest)), errors=checkify.all_checks)
    return checked(arrays)[0].get() is not None


def with_key_reuse(fn, args):
    try:
        with jax.debug_key_reuse(True):
            jax.block_until_ready(fn(*args))
    except jax.errors.KeyReuseError:
        return True
    return False


def with_rank_promotion(fn, args):
    try:
        with jax.numpy_rank_promotion("raise"):
            jax.block_until_ready(fn(*args))
    except ValueError as error:
        if "jax_numpy_rank_promotion" not in str(error):
            raise
        return True
    return False


TOOLS = {
    "toolkit.check": with_check,
    "checkify": with_checkify,
    "jax_debug_key_reuse": with_key_reuse,
    "jax_numpy_rank_promotion": with_rank_promotion,
}


def split(args):
    """`checkify` takes only arrays."""
    leaves, tree = jax.tree.flatten(args)
    arrays = [x if hasattr(x, "dtype") else None for x in leaves]
    return arrays, (leaves, tree)


def join(arrays, rest):
    leaves, tree = rest
    return tree.unflatten([old if x is None else x for x, old in zip(arrays, leaves)])


def suites():
    """Each set of programs: its name, the faulty ones and the innocent ones."""
    yield (
        "small programs",
        [program for program, *_ in programs.FAULTS.values()],
        list(programs.TWINS.values()),
    )
    pairs = [
        (model, rule)
        for model, groups in models.PLANTED.items()
        for rule in " ".join(groups).split()
    ]
    yield (
        "Flax and Equinox steps",
        [lambda model=model, rule=rule: model({rule}) for model, rule in pairs],
        [lambda model=model: model(set()) for model in models.PLANTED],
    )
    cases = [entry.program for entry in reported.REPORTED.values()]
    yield (
        "from public trackers",
        [lambda case=case: case(False) for case in cases],
        [lambda case=case: case(True) for case in cases],
    )


def alarms(tool, makers):
    """On how many programs a tool raises an alarm, and on how many it cannot run."""
    raised = failed = 0
    for make in makers:
        # JAX would mark the programs' shared key as used, and blame the next program.
        programs.KEY = models.KEY = reported.KEY = jax.random.key(0)
        fn, *args = make()
        try:
            raised += tool(fn, args)
        except Exception:
            failed += 1
    return raised, failed


def score():
    print("An alarm of any kind counts as finding the fault. The tests check our rule and line.")
    for name, faulty, innocent in suites():
        print(f"\n{name:<28}{'found':>10}{'false alarms':>16}{'cannot run':>12}")
        for label, tool in TOOLS.items():
            (found, failed), (wrong, more) = alarms(tool, faulty), alarms(tool, innocent)
            shares = f"{found} of {len(faulty)}", f"{wrong} of {len(innocent)}"
            print(f"{label:<28}{shares[0]:>10}{shares[1]:>16}{failed + more:>12}", flush=True)


STEPS = {"transformer": workloads.transformer, "10,000 tensors": debugger.training}


def measure(name, who):
    """Each is timed in a process of its own, so that neither finds anything compiled."""
    step, *args = STEPS[name]()
    jax.block_until_ready(args)
    check, jitted, start = toolkit.check, jax.jit(step), time.perf_counter()
    if who == "jit":
        jax.block_until_ready(jitted(*args))
    elif report := check(jitted, *args):
        sys.exit(f"A healthy step has findings:\n{report}")
    print(time.perf_counter() - start)


def cost():
    for name in STEPS:
        command = [sys.executable, "-m", "benchmarks.check", "measure", name]
        first, ours = (float(subprocess.check_output([*command, who])) for who in ("jit", "check"))
        print(
            f"check on {name}: {ours:.1f} s, {ours / first:.2f} x the first jit call of "
            f"{first:.1f} s (target {TARGET})"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(*sys.argv[2:])
    else:
        for half in score, cost:
            if half.__name__ in (sys.argv[1:] or ["score", "cost"]):
                half()
