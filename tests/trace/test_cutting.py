"""A stretch cut from a log raises no false alarm, and keeps what its own reads would show."""

from random import Random

import pytest
from checks.logs import events, everything
from checks.oracle import Oracle
from checks.randomlogs import random_log
from workloads import run_workload

import kvscope
from kvscope.analysis.history import History
from kvscope.log import events as ev
from kvscope.log.store import EventLog
from kvscope.trace import Trace
from kvscope.trace.cutting import cut, span

CULPRIT = {"foreign-read": 1, "corrupt-bytes": 1, "use-after-free": -1}


def reopened(log, start, stop, tmp_path):
    cut(log, start, stop, into := EventLog())
    into.save(tmp_path / "cut.kvtrace", force=True)
    return kvscope.load(tmp_path / "cut.kvtrace")


def unchecked(log, start):
    """The cut without the findings that it was given, to show what its own events give."""
    cut(log, start, len(log), into := EventLog())
    bare = EventLog()
    bare.extend([event for event in into if not isinstance(event, ev.Checked | ev.Note)])
    return Trace(bare)


def test_random_logs_against_the_oracle_of_the_whole(full):
    due = kept = 0
    for seed in range(2000 if full else 200):
        lines, log = random_log(seed), EventLog()
        for event in events(lines):
            log.append(event)
        start, oracle = Random(seed).randrange(len(lines) // 3, len(lines)), Oracle(lines)
        trace = unchecked(log, start)
        shift, found = len(log) - len(trace), set()
        for finding in everything(trace.findings):
            if finding.kind == "race":
                assert tuple(site.index + shift for site in finding.sites[:2]) in oracle.races, seed
            elif finding.kind != "leak":
                found.add((finding.kind, finding.sites[CULPRIT.get(finding.kind, 0)].index + shift))
        assert not found - oracle.must - oracle.may, f"false alarm with seed {seed}"
        must = {(kind, index) for kind, index in oracle.must if index >= start and kind != "leak"}
        # Only content can be lost: what no write could bring back is adopted, and the report says so.
        if must - found:
            assert {kind for kind, _ in must - found} <= {*CULPRIT, "unwritten-read", "stray-write"}, seed
            assert trace.check().summary["adopted_blocks"] or "corrupt-bytes" in dict(must - found), seed
        due, kept = due + len(must), kept + len(must & found)
    assert kept > 0.75 * due > 0


@pytest.mark.parametrize("seed", range(6))
def test_a_correct_run_stays_clean_and_looks_the_same(seed, tmp_path):
    log = run_workload(seed)[0].trace.log
    start, stop = span(log, log[-1].step // 2, None)
    trace = reopened(log, start, stop, tmp_path)
    report = trace.check()
    assert (report.findings, report.summary["adopted_blocks"]) == ([], 0)
    assert any("Earlier steps were cut" in sentence for sentence in report.not_observed)
    ours, theirs = History(trace.log).seek(len(trace) - 1), History(log).seek(len(log) - 1)
    assert {n: (v.parent, v.tokens, v.blocks) for n, v in ours.nodes.items()} == {
        n: (v.parent, v.tokens, v.blocks) for n, v in theirs.nodes.items()
    }
    for pool, blocks in theirs.blocks.items():
        assert {n: b.holders for n, b in ours.blocks[pool].items()} == {
            n: b.holders for n, b in blocks.items()
        }


def test_a_race_inside_the_range_stays_and_so_does_one_before_it(tmp_path):
    whole = kvscope.cases.run("onboard-race")
    race = whole.findings[0]
    steps = [whole[site.index].step for site in race.sites[:2]]
    assert reopened(whole.log, *span(whole.log, min(steps), max(steps)), tmp_path).findings[0].kind == "race"
    later = reopened(whole.log, *span(whole.log, whole[-1].step, None), tmp_path)
    assert list(map(str, later.findings)) == list(map(str, whole.findings))
    with pytest.raises(ValueError, match=r"no step of this trace is in that range: its steps are 1 to"):
        span(whole.log, 900, None)


@pytest.mark.parametrize(("values", "found"), [((1, 2, 3), []), ((1, 2, 4), ["rank-divergence"])])
def test_ranks_cut_at_different_decisions_still_line_up(values, found):
    log = EventLog()
    for event in [
        *(ev.Decide("g", "n", value, rank=0) for value in (1, 2, 3)),
        *(ev.Decide("g", "n", value, rank=1) for value in values),
        ev.End(),
    ]:
        log.append(event)
    assert [f.kind for f in unchecked(log, 2).findings] == found
