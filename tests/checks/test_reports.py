"""Folding, ignoring, and what a report says about itself."""

import gc
import json
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from checks.logs import Log, check, events, slots
from checks.randomlogs import random_log

from kvscope.analysis.checks import Checker
from kvscope.analysis.checks.accesses import Accesses
from kvscope.analysis.checks.races import Races
from kvscope.log.events import Read
from kvscope.log.store import CHUNK_EVENTS, EventLog


def outline(findings):
    return [(finding.kind, finding.repeats, *outline(finding.consequences)) for finding in findings]


def event_log(lines):
    log = EventLog()
    for event in events(lines):
        log.append(event)
    return log


def onboard(log, block, *readers, at=None, stream="onboard"):
    log.prefill("a", block, pool="cpu", digests=[1, 2])
    log.alloc("a", block)
    log.copy("cpu", slots(block), "gpu", slots(block), stream=stream, at=at)
    for reader in readers:
        log.read("a", slots(block), stream="compute", at=reader)


@pytest.mark.parametrize("at", ["engine.py:1", None])
def test_repeats_are_counted(at):
    log = Log()
    for block in range(4):
        onboard(log, block, at, at=at)
    assert outline(log.report().findings) == [("race", 3)]
    assert "(3 more like it)" in str(log.only())


def test_races_of_other_lines_or_streams_are_other_causes():
    log = Log()
    onboard(log, 0, "runner.py:1", at="tiers.py:1")
    onboard(log, 1, "runner.py:1", at="tiers.py:2")
    onboard(log, 2, "runner.py:2", at="tiers.py:1")
    onboard(log, 3, "runner.py:1", at="tiers.py:1", stream="prefetch")
    assert outline(log.report().findings) == [("race", 0)] * 4


def test_one_line_that_copies_for_two_reasons_lacks_one_wait():
    log = Log()
    log.alloc("a", 0, 1, 2)
    log.alloc("a", 0, 1, 2, pool="cpu")
    for block, source in enumerate(["gpu", "cpu"]):
        log.copy("gpu", slots(block), "cpu", slots(block), stream="out", reason="write-back", at="tiers.py:1")
        log.copy(source, slots(2), "gpu", slots(block), stream="in", at="tiers.py:2")
    assert log.only().message == "in may overwrite gpu block 0 before the write-back copy on out has read it"


def test_one_line_that_copies_from_two_tiers_lacks_one_wait():
    log = Log()
    for block, source in enumerate(["gpu", "cpu"]):
        log.prefill("a", 7, pool=source)
        log.alloc("a", block)
        log.copy(source, slots(7), "gpu", slots(block), stream="in", at="transfers.py:1")
        log.read("a", slots(block), stream="compute", at="runner.py:1")
    assert outline(log.report().findings) == [("race", 1)]


def test_the_same_lines_on_another_rank_are_a_repeat():
    log = Log()
    for rank in range(3):
        log.pool(f"gpu{rank}")
        log.prefill("a", 0, pool=f"gpu{rank}", stream=f"load{rank}", rank=rank, at="tiers.py:1")
        log.read("a", slots(0), pool=f"gpu{rank}", stream=f"compute{rank}", rank=rank, at="runner.py:1")
    assert log.only().repeats == 2
    assert "The repeats also involve gpu1 and gpu2." in str(log.only())


def test_one_missing_wait_is_one_finding_with_what_follows_under_it():
    log = Log()
    onboard(log, 0, "runner.py:1", at="tiers.py:1")
    log.read("a", slots(0), stream="compute", at="indexer.py:2", digests=[7, 8])
    assert outline(log.report().findings) == [("race", 1, ("corrupt-bytes", 0))]
    assert "The repeats also involve indexer.py:2." in str(log.only())


def test_bytes_spoiled_by_a_race_are_traced_to_it_through_later_copies():
    log = Log()
    log.prefill("a", 0, digests=[1, 2])
    log.alloc("cache", 0, pool="cpu")
    log.copy("gpu", slots(0), "cpu", slots(0), stream="offload")
    log.release("a", 0)
    log.prefill("b", 0, stream="compute", digests=[3, 4])
    log.add("sync", stream="offload")
    log.alloc("a", 1)
    log.copy("cpu", slots(0), "gpu", slots(1))
    log.read("a", slots(1), digests=[3, 4])
    assert outline(log.report().findings) == [("race", 0, ("corrupt-bytes", 0))]
    assert 'request "b"' in log.only().consequences[0].details[0]


def test_a_race_does_not_explain_wrong_content_nor_other_slots_bytes():
    log = Log()
    log.prefill("b", 5, digests=[3, 4])
    onboard(log, 0, None)
    log.read("b", slots(0), stream="compute")
    log.read("b", slots(5), digests=[7, 8])
    assert log.kinds() == ["race", "foreign-read", "corrupt-bytes"]


def test_an_early_read_does_not_explain_the_bytes_that_an_ordered_one_finds():
    log = Log()
    onboard(log, 0)
    log.read("a", slots(0), stream="compute", digests=[2, 1])
    log.fence("onboard", "compute")
    log.read("a", slots(0), stream="compute", digests=[2, 1])
    assert outline(log.report().findings) == [("race", 0, ("corrupt-bytes", 0)), ("corrupt-bytes", 0)]


def stray():
    log = Log()
    log.prefill("b", 0)
    log.alloc("a", 1)
    log.write("a", slots(0), at="runner.py:1")
    log.read("b", slots(0), at="runner.py:2")
    log.read("a", slots(1), at="runner.py:2")
    return log


def test_a_stray_write_explains_what_both_requests_read_and_nothing_else():
    log = stray()
    log.prefill("a", 2)
    log.read("b", slots(2), at="runner.py:2")
    log.alloc("b", 3)
    log.read("b", slots(3), at="runner.py:2")
    assert outline(log.report().findings) == [
        ("stray-write", 0, ("foreign-read", 0), ("unwritten-read", 0)),
        ("foreign-read", 0),
        ("unwritten-read", 0),
    ]


def test_a_double_alloc_explains_the_block_until_it_is_free_again():
    log = Log()
    log.prefill("a", 0)
    log.prefill("b", 0)
    log.read("a", slots(0))
    for request in "ab":
        log.release(request, 0)
    log.prefill("b", 0)
    log.read("a", slots(0))
    assert outline(log.report().findings) == [("bad-refcount", 0, ("foreign-read", 0)), ("foreign-read", 0)]


def test_unlike_misreads_stay_apart_without_source_lines():
    log = Log()
    log.prefill("a", 0, 1)
    log.request("salted", [1, 2], identity={"salt": 1})
    log.read("salted", slots(0))
    log.read("a", slots(1, 0))
    log.read("b", slots(0))
    assert log.kinds() == ["foreign-read"] * 3


def test_one_wrong_block_is_one_finding_whoever_filled_its_slots():
    log = Log()
    log.alloc("a", 0)
    log.write("a", [0], at="prefill.py:1")
    log.write("a", [1], 1, at="decode.py:1")
    log.read("b", slots(0))
    assert log.only().message.endswith(
        'reads positions 0-1 from gpu block 0, which holds positions 0-1 of request "a"'
    )


@pytest.mark.parametrize(
    ("rule", "ignored"),
    [
        ("race", True),
        ("race@engine/tiers.py", True),
        ("race@tiers.py:88", True),
        ("race@runner.py:1", True),
        ("race@tiers.py:8", False),
        ("race@iers.py", False),
        ("leak@tiers.py:88", False),
    ],
)
def test_rules(rule, ignored):
    log = Log()
    onboard(log, 0, "runner.py:1", at="engine/tiers.py:88")
    report = log.report().ignoring([rule])
    assert (len(report.ignored), len(report.findings)) == (ignored, not ignored)
    assert (report.summary["ignored"], report.summary["findings"]) == (ignored, not ignored)
    assert ("Ignored:\n  race: compute" in str(report)) == ignored


@pytest.mark.parametrize(
    ("rule", "words"), [("racy", "unknown kind 'racy'; choose from race"), ("race@", "file")]
)
def test_a_bad_rule_is_refused(rule, words):
    with pytest.raises(ValueError, match=words):
        Log().report().ignoring([rule])


def test_ignoring_one_line_leaves_the_repeats_at_others():
    log = Log()
    onboard(log, 0, "runner.py:1", "runner.py:1", "indexer.py:2", at="tiers.py:1")
    report = log.report().ignoring("race@runner.py:1")
    assert outline(report.ignored) == [("race", 1)]
    assert [(finding.sites[1].at, finding.repeats) for finding in report.findings] == [("indexer.py:2", 0)]


def test_consequences_go_with_their_cause_but_not_the_cause_with_them():
    report = stray().report()
    assert report.ignoring(["stray-write"]).ignored == report.findings
    assert outline(report.ignoring(["foreign-read"]).findings) == [("stray-write", 0, ("unwritten-read", 0))]


def test_the_dict_is_json_and_gives_consequences_their_kinds():
    report = stray().report()
    data = json.loads(json.dumps(report.to_dict()))
    (finding,) = data["findings"]
    assert (finding["kind"], finding["message"]) == ("stray-write", report.findings[0].message)
    assert [other["kind"] for other in finding["consequences"]] == ["foreign-read", "unwritten-read"]
    assert (data["summary"]["reads"], data["summary"]["slots_checked"]) == (2, 8)
    assert data["not_observed"] == report.not_observed


def test_a_log_that_shows_nothing_says_so():
    log = Log()
    log.add("adopt", pool="gpu", blocks=[0, 1], holder="cache")
    stored = event_log(log.lines)
    stored.notes.append("the file is cut off")
    text = str(Checker(stored).report())
    assert text.startswith("incomplete: the file is cut off (and 1 more gap)\n\nIncomplete:\n")
    for words in (
        "no `end`",
        "no reads",
        "a stream",
        "2 adopted blocks",
        "No digests",
        "no decisions",
        "a layout",
    ):
        assert words in text


def test_a_log_that_shows_everything_has_nothing_to_add():
    log = Log(layout="NHD")
    log.prefill("a", 0, stream="compute", layout="NHD", digests=[1, 2])
    log.read("a", slots(0), stream="compute", digests=[1, 2])
    log.release("a", 0)
    for rank in 0, 1:
        log.decide(rank, "batch", 1)
    log.add("end")
    assert str(log.report()) == "clean: checked bounds, contents, order, bytes, layouts, leaks and ranks"


def test_reads_without_digests_are_counted():
    log = Log()
    log.prefill("a", 0, digests=[1, 2])
    log.read("a", slots(0))
    log.read("a", slots(0), id=7)
    for offset in 0, 1:
        log.add("digest", of=7, digests=[1 + offset], offset=offset)
    assert "1 of 2 reads came with no digests" in str(log.report())


def test_an_event_that_names_nothing_declared_is_counted():
    log = event_log(Log().lines)
    for fields in {"pool": "tpu"}, {"pool": "gpu", "request": "z"}, {"pool": "gpu", "layers": [9]}:
        log.append(Read(slots=[0], **fields))
    assert "Skipped: 3 events" in str(Checker(log).report())


def test_accesses_chunks_apart_are_named():
    log = Log()
    onboard(log, 0, at="tiers.py:1")
    log.lines += [{"op": "step"}] * (2 * CHUNK_EVENTS)
    log.read("a", slots(0), stream="compute", at="runner.py:2")
    assert [site.at for site in log.only().sites[:2]] == ["tiers.py:1", "runner.py:2"]
    assert gc.isenabled()  # a long check pauses it


def test_an_interrupted_check_loses_nothing(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    lines = stray().lines
    checker = Checker(event_log(lines))
    with monkeypatch.context() as patch:
        patch.setattr(Races, "read", interrupt)
        with pytest.raises(KeyboardInterrupt):
            checker.report()
    assert checker.report() == check(lines)


def test_threads_that_ask_at_once_check_each_event_once(monkeypatch):
    checked, read = [], Accesses.read

    def slowly(self, index, event):
        checked.append(index)
        time.sleep(0.02)
        read(self, index, event)

    lines = stray().lines
    expected, checker = check(lines), Checker(event_log(lines))
    monkeypatch.setattr(Accesses, "read", slowly)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(Checker.report, [checker] * 4)) == [expected] * 4
    assert len(checked) == expected.summary["reads"]


def test_a_dropped_checker_is_freed():
    log = event_log(random_log(3))
    checker = Checker(log)
    assert checker.report().findings
    reference = weakref.ref(log)
    del checker, log
    gc.collect()
    assert reference() is None


def test_memory_follows_the_blocks_touched():
    log = Log(blocks=1 << 26, layers=list(range(1000)), heads=list(range(1000)))
    log.prefill("a", (1 << 26) - 1)
    log.read("a", slots((1 << 26) - 1), layers=[7])
    stored = event_log(log.lines)
    tracemalloc.start()
    findings = Checker(stored).report().findings
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (findings, peak < 1 << 20) == ([], True)
