import sys

import pytest
from lab_driver import Lab, chromium, lab_server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    with lab_server(sys.executable, home) as url:
        yield url, home


@pytest.fixture
def lab(browser, server):
    lab = Lab(browser, *server)
    yield lab
    lab.close()
    assert lab.problems == []
