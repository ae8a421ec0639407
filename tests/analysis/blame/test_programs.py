"""Every kind of fault gets its line, its phase and its iteration."""

import jax
import numpy as np
import pytest

import toolkit

from . import programs


def as_it_is(fn, args):
    return toolkit.why(fn, *args)


def jitted(fn, args):
    return toolkit.why(jax.jit(fn), *args)


def lazily(fn, args):
    with toolkit.lazy():
        result = fn(*args)
    return toolkit.why(result)


ASKED = [(name, ask) for name in programs.CASES for ask in (as_it_is, jitted)]
ASKED += [(name, lazily) for name in list(programs.CASES)[::3]]  # It records as `as_it_is` does.


@pytest.mark.parametrize(("name", "ask"), ASKED)
def test_the_cause_is_found(name, ask):
    case = programs.CASES[name]
    found = ask(*case.build())
    if case.phase is None:
        assert found is None
        return
    assert (found.line, found.phase, found.iteration) == (case.line, case.phase, case.iteration)
    assert found.file == (programs.__file__ if case.line else None)
    value = found.debugger.value(found.tensor, found.iterations or None)
    assert not np.isfinite(np.asarray(value)[found.index])
