import pytest

from tests.browser import harness


@pytest.fixture(scope="package")
def browser():
    with harness.chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def lab(browser, tmp_path_factory):
    with harness.Lab.start(browser, tmp_path_factory.mktemp("lab")) as lab:
        yield lab
