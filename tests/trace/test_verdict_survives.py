"""Whatever is cut, trimmed, hidden, merged or truncated: a broken run is never clean, and a correct one
never has a finding. What a check has found stays found."""

from random import Random

import pytest
from checks.logs import everything, log_of
from checks.randomlogs import random_log
from msgspec.structs import replace
from workloads import run_workload

import kvscope
from kvscope.log import events as ev
from kvscope.log.store import EventLog
from kvscope.trace import Trace
from kvscope.trace.cutting import cut, span

KEY = b"one key for every rank"


class Abuse:
    """The things that people do to a trace. `lossless` says whether all so far must keep every finding."""

    def __init__(self, seed, folder):
        self.rng, self.folder, self.lossless, self.done = Random(seed), folder, True, []

    def apply(self, trace, times):
        for _ in range(times):
            action = self.rng.choice([self.cut, self.trim, self.hide, self.truncate, self.save])
            self.done.append(action.__name__)
            if (trace := action(trace)) is None:
                break
        return trace

    def path(self):
        return self.folder / f"{self.rng.random()}{self.rng.choice(['.kvtrace', '.jsonl'])}"

    def steps(self, trace):
        return sorted({event.step for event in trace} - {None})

    def export(self, trace, **options):
        return kvscope.load(kvscope.export(trace, self.path(), **options))

    def cut(self, trace):
        steps = self.steps(trace)
        return (
            self.export(trace, steps=sorted(self.rng.choices(steps, k=2)), prompts=True) if steps else trace
        )

    def hide(self, trace):
        return self.export(trace, key=KEY)

    def save(self, trace):
        trace.save(path := self.path())
        return kvscope.load(path)

    def trim(self, trace):
        """As `--last-steps` does: steps are dropped, and then come events that no check has seen."""
        steps = self.steps(trace)
        if not steps or any(event.op in ("cut", "checked") for event in trace):
            return trace
        self.lossless = False
        events, log, given = list(trace), EventLog(), 0
        for last in sorted(self.rng.choices(steps, k=self.rng.randint(1, 3))):
            stop = span(trace.log, None, last)[1]
            log.extend(events[given:stop])
            first, given = self.rng.choice([step for step in self.steps(log) if step <= last]), stop
            cut(log, span(log, first, None)[0], len(log), log := EventLog(), growing=True)
        log.extend(events[given:])
        log.notes += trace.log.notes
        return Trace(log)

    def truncate(self, trace):
        """Often just where a line or a chunk ends, which leaves nothing torn to see."""
        self.lossless = False
        log = EventLog()
        for event in trace:
            log.append(event)
            if self.rng.random() < 0.02:
                log.flush()
        log.notes += trace.log.notes
        log.save(path := self.path())
        data = path.read_bytes()
        ends = [chunk.offset for chunk in log._chunks] if path.suffix == ".kvtrace" else []
        size = self.rng.randrange(len(data) - 1)
        size = self.rng.choice([size, *self.rng.choices(ends or [data.rfind(b"\n", 0, size) + 1])])
        path.write_bytes(data[:size])
        try:
            short = kvscope.load(path)
        except kvscope.TraceError:  # too little is left
            return None
        assert short.check().verdict != "clean"
        return short


def causes(trace):
    return [
        (one.kind, one.block, one.position, one.repeats, len(one.sites)) for one in everything(trace.findings)
    ]


def judge(whole, result, abuse):
    if result is None:
        return
    before, after = whole.check(), result.check()
    story = f"{abuse.done}\n{before.headline}\n{after}"
    if before.findings or before.gaps:
        assert after.verdict != "clean", story
    assert {one.kind for one in after.findings} <= {one.kind for one in everything(before.findings)}, story
    if abuse.lossless:
        assert causes(result) == causes(whole), story
        assert (after.verdict, after.covered) == (before.verdict, before.covered), story


def careless(seed):
    lines = random_log(seed, Random(seed).choice([20, 60, 150]))
    return Trace(log_of(line | {"step": number // 7} for number, line in enumerate(lines)))


def test_random_logs(full, tmp_path):
    verdicts = []
    for seed in range(4000 if full else 400):
        whole, abuse = careless(seed), Abuse(seed, tmp_path)
        judge(whole, abuse.apply(whole, 1 + seed % 4), abuse)
        verdicts.append(whole.check().verdict)
    assert min(verdicts.count("clean"), verdicts.count("findings")) > len(verdicts) / 20


@pytest.mark.parametrize("run", ["onboard-race", "partial-reuse-race", "connector-layout", 0, 1, 2])
def test_runs_of_the_engine(run, full, tmp_path):
    whole = run_workload(run)[0].trace if isinstance(run, int) else kvscope.cases.run(run)
    assert whole.check().verdict == ("clean" if isinstance(run, int) else "findings")
    for seed in range(60 if full else 8):
        abuse = Abuse(f"{run} {seed}", tmp_path)
        judge(whole, abuse.apply(whole, 1 + seed % 3), abuse)


def rank_lines(rank, size, steps, fault, when):
    yield {"op": "pool", "pool": "gpu", "blocks": 4, "block_size": 2}
    yield {"op": "group", "group": "tp", "ranks": list(range(size))}
    for step in range(steps):
        name, now = f"client {step}", fault if step == when else None
        blocks = {"pool": "gpu", "blocks": [3 if now == "leak" else step % 3], "holder": name}
        access = {"pool": "gpu", "request": name, "start": 0, "length": 2, "blocks": blocks["blocks"]}
        lines = {
            "step": {},
            "request": {"request": name, "tokens": [step, step]},
            "decide": {"group": "tp", "what": "batch", "value": [name, now == "decide"]},
            "alloc": blocks,
            "write": access,
            "read": access,
            "release": blocks,
            "finish": {"request": name},
        }
        lines.pop({"leak": "release", "unwritten": "write"}.get(now), None)
        yield from ({"op": op, "step": step, **fields} for op, fields in lines.items())
    yield {"op": "end", "step": steps - 1}


def test_ranks_merged_in_any_order(full, tmp_path):
    verdicts = []
    for seed in range(3000 if full else 300):
        rng, abuse = Random(seed), Abuse(seed, tmp_path)
        size, steps = rng.randint(2, 3), rng.randint(2, 8)
        fault, culprit = rng.choice([None, None, "decide", "leak", "unwritten"]), rng.randrange(size)
        ranks = []
        for rank in range(size):
            lines = rank_lines(rank, size, steps, fault if rank == culprit else None, rng.randrange(steps))
            ranks.append(Trace(log_of(line | {"rank": rank} for line in lines)))
        whole = kvscope.merge(ranks)
        assert whole.check().verdict == ("findings" if fault else "clean")
        parts = [part for rank in ranks if (part := abuse.apply(rank, rng.randrange(3))) is not None]
        rng.shuffle(parts)
        try:
            merged = kvscope.merge(parts[rng.random() < 0.1 :])
        except ValueError as error:
            assert "one key" in str(error) or "no logs" in str(error)  # noqa: PT017
            continue
        if fault in ("leak", "unwritten") and abuse.lossless and len({e.rank for e in merged}) == size:
            assert [one.kind for one in merged.findings] == [whole.findings[0].kind], (seed, abuse.done)
        abuse.lossless = False
        judge(whole, abuse.apply(merged, rng.randrange(2)), abuse)
        verdicts.append(merged.check().verdict)
    assert min(map(verdicts.count, ("clean", "findings", "incomplete"))) > len(verdicts) / 20


@pytest.mark.parametrize("differs", [None, 1, 6])
def test_ranks_that_drop_old_steps_apart_are_still_compared(differs):
    parts = []
    for rank, first in enumerate((3, 5)):
        lines = rank_lines(rank, 2, 8, "decide" if rank else None, differs)
        log = log_of(line | {"rank": rank} for line in lines)
        cut(log, *span(log, first, None), into := EventLog())
        parts.append(Trace(into))
    report = kvscope.merge(parts).check()
    assert ([one.kind for one in report.findings], report.gaps) == (["rank-divergence"] * bool(differs), [])


def test_a_race_with_a_dropped_access_is_a_gap_and_a_synced_one_is_none():
    def trimmed(*between):
        log = EventLog()
        head = ev.Pool("gpu", 2, 1), ev.Request("a", [1]), ev.Alloc("gpu", [0], "a")
        log.extend([*head, ev.Write("gpu", "a", 0, [0], "copy", step=0), ev.Step(step=1)])
        log.extend([replace(event, step=1) for event in between])
        cut(log, span(log, 1, None)[0], len(log), into := EventLog(), growing=True)
        into.append(ev.Read("gpu", "a", 0, [0], "compute", step=2))
        return Trace(into).check().verdict

    assert trimmed() == "incomplete"
    assert trimmed(ev.Sync(stream="copy")) == "clean"
    assert trimmed(ev.Record("done", "copy"), ev.Wait("done", "compute")) == "clean"


def test_a_race_that_goes_on_after_a_trim_is_one_finding():
    whole = kvscope.cases.run("onboard-race")
    events, (race,) = list(whole), whole.findings
    for last in range(events[race.index].step, events[-1].step):
        stop, log = span(whole.log, None, last)[1], EventLog()
        log.extend(events[:stop])
        cut(log, span(log, last, None)[0], stop, log := EventLog(), growing=True)
        log.extend(events[stop:])
        assert [finding.message for finding in Trace(log).findings] == [race.message], last
