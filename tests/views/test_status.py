"""The verdict that a view is given, and a view's checks as they fail or are cut short."""

import subprocess
import sys
import threading

import pytest

import kvscope
from kvscope.widgets import status
from kvscope.widgets.snapshot import snapshot


def clean_recorder():
    rec = kvscope.Recorder()
    rec.pool("gpu", 4, 2)
    rec.alloc("gpu", [0], "cache")
    rec.write("gpu", slots=[0], anonymous=True)
    return rec


def test_live_and_saved_views_get_the_reports_verdict():
    rec = clean_recorder()
    view = kvscope.debug(rec)
    changes = {
        "clean": lambda: None,
        "incomplete": lambda: rec.error("out of memory"),
        "findings": lambda: rec.write("gpu", slots=[99]),
    }
    for verdict, change in changes.items():
        change()
        view.refresh()
        report = rec.trace.check()
        for shown in (view._status, snapshot(rec.trace)["_status"]):
            assert (shown["verdict"], shown["headline"]) == (verdict, report.headline)
            assert [*shown["gaps"], *shown["notObserved"]] == report.not_observed


def test_only_an_engine_that_may_yet_run_is_excused_for_showing_nothing():
    with kvscope.Engine(device="cpu") as engine:
        view = kvscope.debug(engine)
        assert view._status["unstarted"]
    view.refresh()
    assert not view._status["unstarted"]
    assert not kvscope.debug(kvscope.Recorder())._status["unstarted"]


def test_a_clean_view_has_no_verdict_while_new_events_are_checked(monkeypatch):
    rec, go = clean_recorder(), threading.Event()
    view = kvscope.debug(rec)
    monkeypatch.setattr(status, "AT_ONCE", 0)
    monkeypatch.setattr(rec.trace, "check", go.wait)
    rec.record("e")
    view.refresh()
    assert view._status["headline"] == "no verdict yet: the checks have not finished"
    monkeypatch.undo()
    go.set()


@pytest.mark.parametrize("error", [kvscope.TraceError, OSError])
def test_checks_that_give_up_are_not_shown_as_clean(monkeypatch, error):
    def refuse():
        raise error("line 2: it takes too long")

    rec = clean_recorder()
    view = kvscope.debug(rec)
    monkeypatch.setattr(rec.trace, "check", refuse)
    rec.error("recorded all the same")
    view.refresh()
    assert view._status["verdict"] == "failed"
    assert view._status["headline"] == "no verdict: the checks stopped (line 2: it takes too long)"
    assert view.sentence.endswith("all the same")


def test_a_view_that_stops_following_does_not_stay_clean(monkeypatch):
    rec = clean_recorder()
    view = kvscope.debug(rec)
    monkeypatch.setattr(view.feed, "cover", lambda *_, **__: 1 / 0)
    rec.write("gpu", slots=[99])
    assert view._status["headline"].startswith("no verdict: the view stopped following")


EXITS_DURING_THE_CHECKS = """
import atexit, threading

def finish_checks():  # registered first, so it runs after everything else has been cleaned up
    exiting.set()
    for thread in threading.enumerate():
        if thread.name == "kvscope-check":
            thread.join()

exiting = threading.Event()
atexit.register(finish_checks)

import kvscope

rec = kvscope.Recorder("long.kvtrace")
for _ in range(60_000):
    rec.record("e")
check = rec.trace.check
rec.trace.check = lambda: exiting.wait() and print(check().summary["events"])
view = kvscope.debug(rec.trace)
"""


def test_a_script_that_opens_a_long_trace_exits_quietly(tmp_path):
    command = [sys.executable, "-c", EXITS_DURING_THE_CHECKS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "60000\n")
