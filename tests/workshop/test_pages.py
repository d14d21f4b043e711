"""`kvscope workshop`. Building the pages also runs every lesson from top to bottom, in a real kernel."""

import pytest
from lab_driver import View, chromium
from playwright.sync_api import expect

from kvscope.cli import main


def test_a_page_of_the_users_is_not_replaced(tmp_path, capsys):
    (tmp_path / "index.html").write_text("mine")
    assert main(["workshop", "-o", str(tmp_path)]) == 2
    assert "index.html is not from kvscope workshop" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"index.html": "mine"}


@pytest.mark.full
def test_every_lesson_runs_and_then_steps_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    site = tmp_path / "site"
    assert main(["workshop", "-o", str(site)]) == 0
    walk(site)
    # A second build may replace these pages, so it gets as far as running a lesson.
    monkeypatch.setattr("kvscope.workshop.pages._execute", lambda name, notebook: None)
    assert main(["workshop", "-o", str(site)]) == 0


def walk(site):
    problems = []
    with chromium() as browser:
        page = browser.new_context(offline=True).new_page()
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("request", lambda asked: asked.url.startswith(site.as_uri()) or problems.append(asked.url))
        page.goto((site / "index.html").as_uri())
        expect(page.locator("main")).to_contain_text("Your secret is red fox.")
        links = page.locator("table a").evaluate_all(
            "links => links.map((link) => link.getAttribute('href'))"
        )
        assert sorted([*links, "index.html"]) == sorted(path.name for path in site.iterdir())
        page.get_by_role("link", name="1. Paged blocks").click()
        for number in range(1, 11):
            expect(page.locator("h1")).to_contain_text(f"{number}. ")
            expect(page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0)
            expect(page.locator(".workshop-verdict")).to_contain_text(["No prediction yet", "Not yet"])
            expect(page.locator("details:not(.kvscope *)[open]")).to_have_count(0)
            expect(page.locator("details", has_text="Solution").locator("pre")).to_be_hidden()
            view = View(page.locator("main"))
            start, said = view.cursor, view.event.inner_text()
            view.press("ArrowLeft")
            assert view.cursor < start
            assert view.event.inner_text() != said
            page.get_by_role("link", name=f"{number + 1}. " if number < 10 else "All lessons").click()
        expect(page.locator("h1")).to_contain_text("Inside a KV cache")
    assert problems == []
