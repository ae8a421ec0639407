"""Plain JAX is the oracle: each case must give the same under lazy mode."""

import contextlib

import pytest

import toolkit
from tests.runtime import parity_cases
from tests.runtime.support import assert_same

CASES = [
    pytest.param(case, id=name.removeprefix("case_"), marks=getattr(case, "pytestmark", ()))
    for name, case in vars(parity_cases).items()
    if name.startswith("case_")
]


@pytest.mark.parametrize("case", CASES)
def test_lazy_matches_eager(case):
    assert_same(case(toolkit.lazy), case(contextlib.nullcontext))
