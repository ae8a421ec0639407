"""The programs in `faults` and `healthy`, which may import libraries that are not installed.

Each fault was written for this project after a public bug report, and is model-labelled. Its
`build()` gives a function and its arguments, `# <- origin` marks the line to blame, and `EXPECTED`
has the phase, the iteration where only one can be right, and words that the reason must hold.
"""

import importlib
import pathlib

import jax

import toolkit
from toolkit._runner import LazyMode
from toolkit.debugger import Ending

HERE = pathlib.Path(__file__).parent
# Their Python reads values, or a jitted form is another program, which cannot raise.
NOT_JITTED = {
    "clipped_level_in_scan",
    "invalid_scale",
    "observation_outside_support",
    "overlap_of_empty_masks",
    "own_layer_norm_in_fit",
}


def names(folder):
    return sorted(path.stem for path in (HERE / folder).glob("[a-z]*.py"))


def source(folder, name):
    return (HERE / folder / f"{name}.py").read_text("utf-8")


def load(folder, name):
    return importlib.import_module(f"{__package__}.{folder}.{name}")


def build(name, jitted):
    module = load("faults", name)
    fn, args = module.build()
    return (getattr(module, "nnx", jax).jit(fn) if jitted else fn), args


def at_the_end(fn, *args):
    """The runner's diagnosis of a script that prints the result, and keeps nothing."""
    error = None
    with LazyMode() as mode:
        try:
            str(fn(*args))
        except Exception as raised:
            error = raised
        return Ending(error, mode.latest).why()


def expected_and_found(name, jitted, why=toolkit.why):
    """What is expected of a fault's diagnosis, and the same fields of the one that `why` gives."""
    fn, args = build(name, jitted)
    found = why(fn, *args)
    lines = enumerate(source("faults", name).splitlines(), 1)
    line = next((number for number, text in lines if "# <- origin" in text), None)
    expected = {"line": line, "sure": True, **load("faults", name).EXPECTED}
    if jitted and name == "mcmc_finds_no_valid_start":  # Under `jit` every attempt is in the loop.
        expected["iteration"] = 99
    fields = {key: getattr(found, key, None) for key in expected}
    if found and expected["reason"] in found.reason:
        fields["reason"] = expected["reason"]
    return expected, fields
