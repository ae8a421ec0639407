"""The pytest plugin. `pytest --why` runs each test in lazy mode, and diagnoses those that fail."""

from __future__ import annotations

import warnings
from collections.abc import Generator

import pytest

from ._runner import LazyMode


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "run each test in JAX's lazy mode, and say where the NaN of a failing one came from"
    parser.getgroup("toolkit").addoption("--why", action="store_true", help=text)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("why"):
        config.pluginmanager.register(_Why(), "toolkit-why")


class _Why:
    _lazy_mode: LazyMode

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with LazyMode() as self._lazy_mode:  # Around the fixtures too, which make arrays.
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo.value if report.failed and call.excinfo else None
        mode = self._lazy_mode
        if error is not None and mode.is_on and (text := _diagnosis_of(error, mode)):
            if add_section := getattr(report.longrepr, "addsection", None):
                add_section("why", text)
            else:
                report.sections.append(("why", text))
        return report


def _diagnosis_of(error: BaseException, mode: LazyMode) -> str | None:
    from .debugger import Ending

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = Ending(error, mode.latest).why()
        return str(found) if found else None
    except Exception as failure:  # The test's own failure is what matters.
        return f"There is no diagnosis: {type(failure).__name__}: {failure}"
