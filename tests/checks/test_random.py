"""The checker against the oracle, on random logs."""

import random
from collections import Counter

import pytest
from checks.logs import check, events, everything
from checks.oracle import Oracle, lane
from checks.randomlogs import random_log

from kvscope.analysis.checks import KINDS, Checker
from kvscope.analysis.checks.rereads import Run
from kvscope.log.store import EventLog

CULPRIT = {"foreign-read": 1, "corrupt-bytes": 1, "use-after-free": -1}
"""The site that the oracle flags, where it is not the first."""


@pytest.fixture(scope="module")
def verdicts(full):
    logs = [random_log(seed) for seed in range(4000 if full else 400)]
    return [(lines, list(everything(check(lines).findings)), Oracle(lines)) for lines in logs]


def test_races_agree_with_reachability(verdicts):
    for seed, (lines, findings, oracle) in enumerate(verdicts):
        pairs = {(race.sites[0].index, race.sites[1].index) for race in findings if race.kind == "race"}
        assert pairs <= oracle.races, seed
        # Of one lane's accesses to a slot, only the latest is named: a wait for it covers the others.
        latest = {(later, lane(lines[earlier])): earlier for earlier, later in sorted(oracle.races)}
        assert {(earlier, later) for (later, _), earlier in latest.items()} <= pairs, seed
    racy = sum(bool(oracle.races) for _, _, oracle in verdicts)
    assert 0.2 < racy / len(verdicts) < 0.8


def test_other_findings_agree_with_a_shadow_of_every_slot(verdicts):
    logs_with = Counter()
    for seed, (_, findings, oracle) in enumerate(verdicts):
        found = {
            (f.kind, f.index if f.kind == "leak" else f.sites[CULPRIT.get(f.kind, 0)].index)
            for f in findings
            if f.kind != "race"
        }
        assert not oracle.must - found, f"missed with seed {seed}"
        assert not found - oracle.must - oracle.may, f"false alarm with seed {seed}"
        logs_with.update({kind for kind, _ in found})
    for kind in set(KINDS) - {"race", "layout-mismatch", "rank-divergence"}:
        assert 0.1 < logs_with[kind] / len(verdicts) < 0.9, kind


@pytest.mark.parametrize("keep_at", [True, False])
def test_asking_along_the_way_changes_no_report(keep_at, full):
    for seed in range(600 if full else 60):
        lines = [line if keep_at else line | {"at": None} for line in random_log(seed)]
        rng, log = random.Random(seed), EventLog()
        checker, earlier = Checker(log), []
        for event in events(lines):
            log.append(event)
            if rng.random() < 0.3:
                earlier.append(checker.report())
            if rng.random() < 0.02:
                log.flush()
        assert checker.report() == check(lines), seed
        middle = rng.choice(earlier)
        assert middle == check(lines[: middle.summary["events"]]), seed


def test_ignoring_loses_no_occurrence():
    def total(findings):
        return sum(1 + finding.repeats + total(finding.consequences) for finding in findings)

    for seed in range(60):
        rng = random.Random(seed)
        report = check([line | {"at": f"engine.py:{rng.randrange(3)}"} for line in random_log(seed)])
        rules = [f"{kind}@engine.py:{rng.randrange(3)}" for kind in rng.sample(KINDS, 6)]
        rest = report.ignoring(rules)
        assert total(rest.findings) + total(rest.ignored) == total(report.findings), seed
        assert rest.ignoring(rules) == rest == report.ignoring(rules + rules), seed
        assert all(str(finding) in str(rest) for finding in rest.findings)


def test_skipping_blocks_that_were_judged_changes_no_count(monkeypatch):
    """A context that is wrong throughout, read again at each step, as it slides, shrinks and is mended."""

    def log(rng):
        lines = [{"op": "pool", "pool": "p", "blocks": 9, "block_size": 2}]
        for name in "ab":
            lines.append({"op": "request", "request": name, "tokens": [ord(name)] * 18})
        lines.append({"op": "alloc", "pool": "p", "blocks": list(range(9)), "holder": "a"})
        for _ in range(60):
            start, stop = rng.choice([0, 0, 0, 2, 5]), rng.choice([18, 18, 18, 11])
            line = {"op": "read", "start": start, "slots": list(range(start, stop))}
            if rng.random() < 0.2:
                slot = rng.randrange(16)
                line = {"op": "write", "start": slot + rng.randrange(2), "slots": [slot, slot + 1]}
            lines.append(line | {"pool": "p", "request": "a", "at": f"x.py:{rng.random() < 0.1}"})
        return lines

    logs = [log(random.Random(seed)) for seed in range(40)]
    quick = [check(lines) for lines in logs]
    monkeypatch.setattr(Run, "extend", lambda *_: None)
    assert quick == [check(lines) for lines in logs]
    assert all(report.findings[0].repeats > 10 for report in quick)
