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


@pytest.fixture(scope="module")
def notebook(lab, request):
    """A notebook that has run the module's `PROGRAM`."""
    with lab.open([request.module.PROGRAM]) as notebook:
        notebook.run_all()
        yield notebook
        assert notebook.errors == []
