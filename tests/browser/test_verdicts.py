"""The verdict as a page draws it."""

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

import kvscope

LOOKS = "(line) => ['backgroundColor', 'color'].map((name) => getComputedStyle(line)[name])"


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("panes", [None, ["blocks"]])
def test_incomplete_does_not_look_clean(show, panes, theme):
    rec, looks = kvscope.Recorder(), []
    rec.pool("gpu", 4, 2)
    rec.alloc("gpu", [0], "cache")
    rec.write("gpu", slots=[0], anonymous=True)
    for verdict in ("clean", "incomplete"):
        view = show(rec.trace, panes=panes)
        view.root.evaluate("(_, theme) => document.body.setAttribute('theme', theme)", theme)
        report = rec.trace.check()
        assert report.verdict == verdict
        expect(view(".kv-headline:visible")).to_have_text(report.headline)
        expect(view(".kv-gap:visible")).to_have_text(report.gaps)
        looks.append(view(".kv-findings summary").evaluate(LOOKS))
        rec.error("out of <b>memory")
    assert all(clean != incomplete for clean, incomplete in zip(*looks, strict=True))


@pytest.mark.parametrize("case", ["onboard-race", "connector-layout"])
def test_a_finding_that_has_outlived_its_events_is_shown(show, case, monkeypatch):
    """In a trace that was cut, its sites are a bookkeeping event, and its request may be undeclared."""
    report = kvscope.cases.run(case, device="cpu").check()
    sites = [replace(site, index=1) for site in report.findings[0].sites]
    finding = replace(report.findings[0], index=1, sites=sites)
    rec = kvscope.Recorder()
    rec.pool(finding.pool, 16, 4)
    rec.note("cut", "here")
    monkeypatch.setattr(rec.trace, "check", lambda: replace(report, findings=[finding]))
    view = show(rec.trace)
    view.press("n")
    expect(view(".kv-finding.kv-open")).to_contain_text(finding.message)
    expect(view("[data-arrow=missing], .kv-notice:visible")).to_have_count(0)
