"""Driving real JupyterLab, as `kvscope lab` starts it, in Chromium."""

import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)
SLOW = 180_000


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        names = ("chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path)
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up("needs Chromium: put it on PATH, or run `playwright install chromium`")
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def lab_server(python, home):
    """Yields the address with its token. The notebooks are in `home`/kvscope-notebooks."""
    port = _free_port()
    private = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "HF_HOME")
    environment = os.environ | {name: str(home / name.lower()) for name in private} | {"HF_HUB_OFFLINE": "1"}
    # The product must need no network: a kernel that tried one would find only this dead proxy.
    environment |= dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{_free_port()}")
    environment["no_proxy"] = "127.0.0.1"
    command = [python, "-m", "kvscope", "lab", "--no-browser", "--port", str(port)]
    with (home / "lab.log").open("w") as log:
        server = subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log)
    try:
        for _ in range(1200):
            output = (home / "lab.log").read_text()
            if found := re.search(r"token=([0-9a-f]+)", output):
                break
            assert server.poll() is None, output
            time.sleep(0.1)
        assert found, output
        yield f"http://127.0.0.1:{port}/?token={found[1]}"
    finally:
        server.terminate()
        server.wait(60)


class Lab:
    """One browser tab. Anything that it asks of another host is refused, and noted in `problems`."""

    def __init__(self, browser, url, home, width=1280, height=1200):
        self.url = url
        self.folder = Path(home) / "kvscope-notebooks"
        self.page = browser.new_context(viewport={"width": width, "height": height}).new_page()
        self.problems = []
        self.page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), self._refuse)
        self.page.on("pageerror", self._note)
        self.page.on("dialog", lambda dialog: dialog.accept())

    def _refuse(self, route):
        self.problems.append(f"asked for {route.request.url}")
        route.abort()

    def _note(self, error):
        if "/static/lab/" not in (error.stack or "").partition("\n")[2].partition("\n")[0]:
            self.problems.append(f"{error.message}\n{error.stack}")

    def open(self, name=None):
        """With no name, whatever `kvscope lab` opens."""
        address = urlsplit(self.url)
        self.page.goto(
            address._replace(path=f"/lab/tree/{name}", query=f"{address.query}&reset").geturl()
            if name
            else self.url
        )
        expect(self.page.locator(".jp-Notebook .jp-Cell").first).to_be_visible(timeout=SLOW)
        self.idle()

    def new(self, name, *sources):
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.folder / name)
        self.open(name)

    def idle(self):
        expect(self.page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle", timeout=SLOW)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def cell(self, number):
        """The code cell of that number, from 0."""
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(number)

    def run(self, number, wait=True):
        cell = self.cell(number)
        prompt = cell.locator(".jp-InputPrompt")
        prompt.scroll_into_view_if_needed()
        before = prompt.inner_text()
        cell.locator(".cm-line").first.click()
        self.page.keyboard.press("Control+Enter")
        if wait:
            expect(prompt).not_to_have_text(before)
            expect(prompt).to_have_text(re.compile(r"\[\d+\]"), timeout=SLOW)
        return cell

    def assert_calm(self):
        """No traceback, no red refusal and no broken widget is on the page."""
        red = self.page.locator(".kv-notice:visible, [data-mime-type$='stderr']:visible")
        assert [text for text in red.all_inner_texts() if text] == []
        expect(self.page.get_by_text("Error displaying widget").locator("visible=true")).to_have_count(0)

    def menu(self, *labels):
        self.page.locator(".lm-MenuBar-itemLabel", has_text=labels[0]).click()
        for label in labels[1:]:
            self.page.locator(".lm-Menu-itemLabel").get_by_text(label, exact=True).click()

    def theme(self, name):
        self.menu("Settings", "Theme", f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def save(self):
        self.page.wait_for_timeout(1000)  # a view updates its saved copy half a second after a click
        self.idle()
        with self.page.expect_response(
            lambda response: response.request.method == "PUT" and ".ipynb" in response.url
        ):
            self.page.keyboard.press("Control+s")

    def stop_kernels(self):
        address = urlsplit(self.url)
        sessions = f"http://{address.netloc}/api/sessions"
        for session in self.page.request.get(f"{sessions}?{address.query}").json():
            assert self.page.request.delete(f"{sessions}/{session['id']}?{address.query}").ok

    def close(self):
        self.stop_kernels()
        self.page.context.close()


class View:
    """What a debugger or a lone pane shows in a cell."""

    def __init__(self, cell, number=0):
        self.root = cell.locator(".kvscope").nth(number)
        expect(self.root).to_have_attribute("data-cursor", re.compile(r"\d"))
        self.event = self.root.locator(".kv-event-line")
        self.step = self.root.locator(".kv-step-line")

    def __call__(self, selector):
        return self.root.locator(selector)

    @property
    def cursor(self):
        self.root.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        return int(self.root.get_attribute("data-cursor"))

    def do(self, name):
        self(f"[data-do={name}]").first.click()

    def press(self, key, times=1):
        for _ in range(times):
            self.root.press(key)

    def until(self, key, text):
        for _ in range(120):
            self.press(key)
            if self.cursor >= 0 and text in self.event.inner_text():
                return
        raise AssertionError(f"no event says {text!r}")

    def block(self, pool, block):
        return self(f'.kv-pool[data-pool="{pool}"] .kv-cell[data-block="{block}"]')

    def totals(self, pool):
        text = self(f'.kv-pool[data-pool="{pool}"] .kv-totals').inner_text().replace(",", "")
        capacity, *parts = map(int, re.findall(r"\d+", text))
        assert capacity == sum(parts), text
        return dict(zip(("free", "held", "cached", "in flight", "sink"), parts, strict=False))

    def node(self, text):
        return self(".kv-node").filter(has_text=text).first

    def picture(self):
        """All that the block table and the tree say, to compare two visits to one event."""
        assert self.cursor >= 0
        return self(".kv-blocks").inner_text(), self(".kv-tree").inner_text()
