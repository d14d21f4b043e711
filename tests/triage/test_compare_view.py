import pytest
from lab_driver import View, chromium, expect

import kvscope
from kvscope import cases

HOSTILE = "</script><img src=x onerror=alert(1)>"


def test_saved_html_jumps_to_each_difference_and_links_the_cursors(tmp_path):
    fixed = cases.run("onboard-race", "fixed")
    engine = cases.start("onboard-race", delay="onboard", max_batch_tokens=14)
    engine.generate("I am dave.", names=[HOSTILE], max_tokens=2)
    result = kvscope.compare(fixed, engine)
    path = tmp_path / "comparison.html"
    path.write_text(f'<!doctype html><meta charset="utf-8">{result._repr_html_()}', "utf-8")
    with chromium() as browser:
        page, problems = browser.new_context(offline=True).new_page(), []
        page.on("pageerror", problems.append)
        page.goto(path.as_uri())
        a, b = (View(page.locator(".kv-runs"), side) for side in (0, 1))
        expect(page.locator(".kv-reason strong")).to_have_text("corruption")
        expect(page.locator(".kv-notes")).to_contain_text(HOSTILE)
        for what in ("decisions", "bytes", "tokens"):
            page.click(f"[data-jump={what}]")
            first = getattr(result, what)
            assert (a.cursor, b.cursor) == (first.a.index, first.b.index)

        def move(side, index):
            page.evaluate("([n, i]) => [...kvscopeStores.values()][n].moveTo(i)", [side, index])
            page.wait_for_timeout(50)
            assert (a, b)[side].cursor == index

        index, finish = list(engine.trace.events("finish"))[1]
        move(1, index)
        assert (fixed[a.cursor].op, fixed[a.cursor].request) == ("finish", finish.request)
        page.get_by_text("by step", exact=True).click()
        move(0, 200)
        assert engine.trace[b.cursor].step == fixed[200].step
        page.get_by_text("off", exact=True).click()
        before = b.cursor
        move(0, 100)
        assert (b.cursor, problems) == (before, [])


def test_a_view_opens_only_at_a_difference_that_there_is():
    same = kvscope.compare(*[cases.run("onboard-race", "fixed")] * 2)
    assert "kv-runs" in same.view().data
    with pytest.raises(ValueError, match="no difference in bytes"):
        same.view("bytes")
    with pytest.raises(ValueError, match="choose from"):
        same.view("logits")
