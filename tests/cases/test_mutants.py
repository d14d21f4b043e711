"""Take each wait, sync, hold and release out of the engine in turn. The trace must show it.

The calls are found in the engine's source, so a new one is covered without a change here.
`pytest tests/cases/test_mutants.py -s` prints what caught each.
"""

import time
from contextlib import suppress
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from cases.mutation import MUTANTS
from storage.runs import ALICE, make
from windows.hybrid import run_hybrid
from workloads import run_workload

import kvscope
from kvscope.engine.pipeline.mixins import StageStorage
from kvscope.engine.runner import Runner
from kvscope.engine.storage.stores import Folder
from kvscope.engine.streams import STREAMS, Streams

WORKLOADS = 60
PLANNED = "a planned failure"


class Spy(Streams):
    """Keeps the trace of an engine that raises."""

    trace = None

    def __init__(self, *args):
        super().__init__(*args)
        Spy.trace = self.recorder.trace

    def staging(self, size):
        # A new buffer holds leftovers. Make them the same in every run, and harmless as token ids.
        return super().staging(size).fill_(len(Spy.trace) % 256)


def random_workload(seed, run=run_workload):
    # A delay makes a wait that was recorded, but not made, show in the bytes.
    return lambda: run(seed, parts=[Spy], delay=(None, *STREAMS)[seed % 4])


def replay_on_a_slower_stream():
    """The recorded polls saw copies done that this run, left alone, would not have begun."""
    engine, _ = run_workload(0, parts=[Spy], write_policy="write-through", host_blocks=64)
    kvscope.reproduce(engine.trace, delay="offload")


def a_full_host(**options):
    run_workload(0, parts=[Spy], device_blocks=512, host_blocks=4, write_policy="write-through", **options)


def one_eviction():
    """Ends the run before a second eviction can trip over a block that the first one kept."""

    def stop(engine):
        if count("evict", [engine.trace]):
            raise StopIteration

    with suppress(StopIteration):
        a_full_host(on_step=stop)


def run_stored(seed, **options):
    """A workload on a cold store, and then on the warm one."""
    options = {"host_blocks": 6, "storage_latency": 0, **options}
    with TemporaryDirectory() as folder:
        return [run_workload(seed, storage=folder, **options) for _ in range(2)][-1]


def a_failed_step():
    """The second step raises while the first one's puts are under way."""

    class Failing(Runner):
        def launch(self, batch):
            if batch[0].start:
                raise RuntimeError(PLANNED)
            return super().launch(batch)

    with (
        TemporaryDirectory() as folder,
        make(folder, parts=[Spy, Failing], storage_latency=100) as engine,
        pytest.raises(RuntimeError, match=PLANNED),
    ):
        engine.generate(ALICE)


def a_hand_off():
    """Its puts start at once, while their offloads are in flight."""
    with TemporaryDirectory() as folder, make(folder, parts=[Spy], delay="offload") as engine:
        engine.hand_off(ALICE)


CORE_SCENARIOS = {
    **{f"workload {seed}": random_workload(seed) for seed in range(4)},
    "a replay": replay_on_a_slower_stream,
    "a large pool": lambda: run_workload(0, parts=[Spy], device_blocks=512),  # a leak does not exhaust it
    "a full host": a_full_host,
    "one eviction": one_eviction,
    **{f"workload {seed}": random_workload(seed) for seed in range(4, WORKLOADS)},
}
HYBRID_SCENARIOS = {
    "large pools": lambda: run_hybrid(0, parts=[Spy], device_blocks=512, window_blocks=512),
    **{f"hybrid workload {seed}": random_workload(seed, run_hybrid) for seed in range(WORKLOADS)},
}
STORAGE_SCENARIOS = {
    "a hand-off": a_hand_off,
    "a failed step": a_failed_step,
    **{
        f"stored workload {seed}": lambda seed=seed: run_stored(seed, parts=[Spy], delay="offload")
        for seed in range(WORKLOADS)
    },
}
SCENARIOS = {"windows": HYBRID_SCENARIOS, "storage": STORAGE_SCENARIOS}


def findings_before_any_crash(trace):
    """A crash in mid-step leaks blocks whatever its cause, so what comes after one does not count."""
    crash = next(
        (index for index, error in trace.events("error") if PLANNED not in error.message), len(trace)
    )
    return [finding for finding in trace.findings if finding.index < crash]


def count(op, traces):
    return sum(1 for trace in traces for _ in trace.events(op))


def untimed(traces):
    launches = {(i, e.launch) for i, trace in enumerate(traces) for _, e in trace.events("copy")}
    return len(
        launches - {(i, e.launch) for i, trace in enumerate(traces) for _, e in trace.events("timing")}
    )


def noted(traces, what):
    return [note.value for trace in traces for _, note in trace.events("note") if note.what == what]


def puts_left_for_close(traces):
    return sum(note["count"] for note in noted(traces, "flush"))


def many_workloads(full):
    runs = [random_workload(seed)() for seed in range(WORKLOADS if full else 12)]
    return [engine.trace for engine, _ in runs]


def a_slow_store(full):
    """A cold run, a warm one and its replay, as a pipeline's stage would see the store."""

    def slowly(call):
        return lambda *args: time.sleep(0.03) or call(*args)

    with (
        TemporaryDirectory() as folder,
        patch.multiple(Folder, get=slowly(Folder.get), put=slowly(Folder.put)),
    ):
        traces = []
        for parts in ([StageStorage], []):
            with make(folder, parts=parts, storage_latency=0) as engine:
                engine.generate(ALICE)
            traces.append(engine.trace)
        with kvscope.reproduce(engine.trace, storage=folder) as again:
            return [*traces, again.trace]


LATE_PUTS = ("a put keeps its host block until close", a_slow_store, puts_left_for_close)
# For a call that safety does not need: why not, the runs that show it, and a count of what it saves.
REDUNDANT = {
    "Engine._step: parts.streams.poll()": (
        "an event that is not known to be done is waited for",
        many_workloads,
        lambda traces: count("wait", traces),
    ),
    "Engine.close: self.parts.streams.sync(stream)": (
        "no access follows; it lets the last copies finish and be timed",
        many_workloads,
        untimed,
    ),
    "StorageScheduler.schedule: self.storage.poll()": LATE_PUTS,
    "Storage.poll: self.writer.poll()": LATE_PUTS,
    "StageStorage.poll: super().poll()": LATE_PUTS,
    "Writer.consume: self.access.link.wait(job)": (
        "a put has its own copy of the bytes, and one that is dropped is a later miss",
        a_slow_store,
        lambda traces: sum(note["failed"] for note in noted(traces, "flush")),
    ),
    "Prefetcher.progress: link.wait(get.job)": (
        "in a replay, a get that is not over is a miss",
        a_slow_store,
        lambda traces: sum(note["end"] == "unreachable" for note in noted(traces, "prefetch")),
    ),
}
FOR_PROGRESS = "Prefetcher.progress: link.wait(get.job, prefetch.deadline)"
EXPLAINED = {*REDUNDANT, FOR_PROGRESS}


def test_the_search_finds_the_calls_that_a_trace_shows():
    found = {f"{m.module.replace('.', '/')}.py:{m.call.lineno}" for m in MUTANTS}
    traces = [run_workload(seed)[0].trace for seed in range(8)]
    traces += [run_hybrid(seed)[0].trace for seed in range(4)]
    traces += [run_stored(seed, delay="offload")[0].trace for seed in range(2)]
    calls = [event for trace in traces for _, event in trace.events("wait", "sync", "hold", "release")]
    # A get's sync with its put is no call: an entry that was found had been written.
    shown = {event.at for event in calls if not str(getattr(event, "event", "")).startswith("put:")}
    assert len(shown) > 10
    assert shown <= found
    assert set(map(str, MUTANTS)) >= EXPLAINED


@pytest.mark.parametrize("mutant", [m for m in MUTANTS if str(m) not in EXPLAINED], ids=str)
def test_a_finding_catches_the_removal(mutant, monkeypatch):
    for name, scenario in SCENARIOS.get(mutant.package, CORE_SCENARIOS).items():
        with monkeypatch.context() as context, suppress(Exception):
            mutant.apply(context)
            Spy.trace = None
            scenario()
        if findings := findings_before_any_crash(Spy.trace):
            print(f"\n{mutant} | {findings[0].kind} | {name}")
            scenario()
            assert Spy.trace.findings == [], "the engine as it is must pass the same scenario"
            return
    pytest.fail("nothing caught it: add a scenario that needs the call, or show it to be redundant")


@pytest.mark.parametrize("mutant", [m for m in MUTANTS if str(m) in REDUNDANT], ids=str)
def test_a_redundant_call_only_saves_work(mutant, monkeypatch, full):
    def replies(traces):
        return [[(e.request, e.tokens) for _, e in trace.events("append")] for trace in traces]

    reason, run, cost = REDUNDANT[str(mutant)]
    before = run(full)
    mutant.apply(monkeypatch)
    after = run(full)
    print(f"\n{mutant} | redundant: {reason} | {cost(before)} -> {cost(after)} in {len(after)} runs")
    assert replies(after) == replies(before)
    assert [finding for trace in after for finding in trace.findings] == []
    assert cost(after) > cost(before)


def test_an_idle_engine_that_does_not_wait_for_its_prefetch_raises(tmp_path, monkeypatch):
    next(mutant for mutant in MUTANTS if str(mutant) == FOR_PROGRESS).apply(monkeypatch)
    with make(tmp_path) as engine, pytest.raises(RuntimeError, match="no request can run"):
        engine.generate(ALICE)
    assert count("read", [engine.trace]) == 0
    assert engine.trace.findings == []
