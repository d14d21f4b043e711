import sys

import pytest
from lab_driver import Lab, View, chromium, lab_server

from kvscope.widgets.snapshot import trace_html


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


@pytest.fixture
def show(browser):
    """Opens a trace in a page that has no kernel."""
    page, errors = browser.new_page(viewport={"width": 1280, "height": 1100}), []
    page.on("pageerror", lambda error: errors.append(error.stack))

    def show(trace, *where, **options):
        page.goto("about:blank")  # or the old window would think that it still had the styles
        page.set_content(trace_html(trace, *where, **options))
        return View(page)

    yield show
    assert page.evaluate("window.ran") is None
    assert page.locator("img").count() == 0
    page.close()
    assert errors == []
