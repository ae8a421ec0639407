"""Each rule finds its faults at their lines, and leaves their innocent twins alone."""

import inspect

import jax
import pytest

import toolkit
from toolkit.analysis import RULES

from . import models, reported
from .programs import FAULTS, TWINS, marked_line

# These go another way outside `jit`, where lazy mode's tape differentiates them.
UNJITTED = [
    *("column_minus_vector", "one_key_for_the_whole_vmap", "rounding_stops_the_gradient"),
    *("result_never_used", "parameter_never_read", "frozen_by_stop_gradient", "gradient_is_added"),
    *("backward_rule_lacks_a_factor", "tangent_rule_has_the_wrong_power"),
    *("rules_that_are_right_or_differ_on_purpose", "straight_through_estimators"),
]
# No rule knows these: see docs/check.md.
MISSED = {"decoding_mask_is_inverted", "quantiles_on_the_wrong_axis", "counter_state_is_reused"}
# Before this, JAX gives the code of a backward rule the line of the forward call.
RULES_HAVE_LINES = jax.__version_info__ >= (0, 12)


def cases(programs):
    return [*((name, True) for name in programs), *((n, False) for n in UNJITTED if n in programs)]


def check(program, jitted):
    fn, *args = program()
    return toolkit.check(jax.jit(fn) if jitted else fn, *args)


def assert_blames(report, program, names):
    line = marked_line(program)
    assert line or names
    assert line is None or line in [finding.line for finding in report]
    assert names is None or any(names in " ".join([f.reason, *f.tensors]) for f in report)


@pytest.mark.parametrize(("name", "jitted"), cases(FAULTS))
def test_a_fault_is_found_by_its_rule_alone(name, jitted):
    program, rule, names = FAULTS[name]
    report = check(program, jitted and rule != "stale-jit")
    assert {finding.rule for finding in report} == {rule}
    if RULES_HAVE_LINES or name != "backward_rule_lacks_a_factor":
        assert_blames(report, program, names)
    assert report[0].debugger.graph.tensor(report[0].tensor)


@pytest.mark.parametrize(("name", "jitted"), cases(TWINS))
def test_an_innocent_twin_is_left_alone(name, jitted):
    assert list(check(TWINS[name], jitted and "jitted" not in name)) == []


@pytest.mark.parametrize("name", sorted(reported.REPORTED.keys() - MISSED))
def test_a_reported_fault_is_found_and_its_repair_is_clean(name):
    program, _, names = reported.REPORTED[name]
    assert_blames(toolkit.check(*program(False)), program, names)
    assert list(toolkit.check(*program(True))) == []


@pytest.mark.parametrize(
    ("model", "rules"),
    [(model, group) for model, groups in models.PLANTED.items() for group in ["", *groups]],
)
def test_faults_are_found_in_a_realistic_step(model, rules):
    report = toolkit.check(*model(set(rules.split())))
    assert {finding.rule for finding in report} == set(rules.split())
    found = {(finding.rule, finding.line) for finding in report}
    for number, line in enumerate(inspect.getsource(models).splitlines(), 1):
        if (rule := line.partition("# <- ")[2]) in rules.split():
            assert (rule, number) in found or (rule == "wrong-derivative" and not RULES_HAVE_LINES)


def test_every_rule_has_a_small_fault_and_a_planted_one():
    planted = {rule for groups in models.PLANTED.values() for rule in " ".join(groups).split()}
    assert planted == {rule for _, rule, _ in FAULTS.values()} == set(RULES)
