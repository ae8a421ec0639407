import pytest

import toolkit


@pytest.fixture(autouse=True)
def closed_afterwards():
    yield
    toolkit.viz.close_widgets()
