"""Loading and checking a long log, as text and as a trace file, and logs of other shapes."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

import kvscope
from benchmarks.harness import Row, Run, Took, mean_of_ten, peak_bytes, process
from benchmarks.logs import Workload, parse, write_log

BARE = "`json.loads`"
SHAPES = {
    "no digests": {"digests": False},
    "reads list their blocks": {"form": "blocks"},
    "reads list their slots": {"form": "slots"},
    "an access a layer": {"by_layer": True},
    "short replies": {"output": 4},
    "blocks of one slot": {"blocks": 65536, "block_size": 1},
    "every copy races": {"waits": False},
    "every read is wrong": {"shifted": True},
}


def check(path: Path) -> tuple[int, bool]:
    report = kvscope.load(path).check()
    return report.summary["events"], bool(report.findings)


def _measured(path: Path, bare: bool) -> tuple[float, tuple[int, bool], int]:
    began = perf_counter()
    result = (parse(path), False) if bare else check(path)
    return perf_counter() - began, result, peak_bytes()


def long_log(run: Run, events: int) -> None:
    log, tenth = (write_log(run.folder / f"{n}.jsonl", Workload(n)) for n in (events, events // 10))
    kvscope.load(log).save(binary := run.folder / "long.kvtrace")
    paths, peaks = {BARE: log, "log": log, "trace file": binary, "a tenth of it": tenth}, {}

    def apart(name: str) -> Took:
        """In a new process, so that its peak memory can be read."""
        with process() as worker:
            seconds, result, peaks[name] = worker.submit(_measured, paths[name], name == BARE).result()
        return Took(seconds, result)

    contenders = {name: partial(apart, name) for name in paths}
    times = run.race(
        contenders | {"a tenth of it": partial(mean_of_ten, contenders["a tenth of it"])},
        lambda name, result: result == (events // 10 if paths[name] == tenth else events, False),
        rounds=2,
    )
    text, packed = (f"{events:,} events, {path.stat().st_size / 1e6:.0f} MB" for path in (log, binary))
    run.add(
        times.row("", text, "log", BARE, goal="log time"),
        Row("", text, peaks["log"], peaks[BARE], BARE, "B", goal="log memory"),
        times.row("", packed, "trace file", "log", goal="trace file"),
    )
    case = f"load and check, from {events // 10:,} events"
    run.add(
        times.row("", case, "log", "a tenth of it", goal="events time"),
        Row("", case, peaks["log"], peaks["a tenth of it"], "", "B", goal="events memory"),
    )


def shaped_log(run: Run, title: str, load: Workload) -> None:
    path = write_log(run.folder / "shaped.jsonl", load)
    wanted = {BARE: load.events, "check": (load.events, load.shifted or not load.waits)}
    contenders = {BARE: partial(parse, path), "check": partial(check, path)}
    times = run.race(contenders, lambda name, result: result == wanted[name], rounds=3, seconds=1)
    run.add(times.row(f"Load and check {load.events:,} events", title, "check", BARE))


def measure(run: Run) -> None:
    with run.part("the long log"):
        long_log(run, run.size(1_000_000, 3000))
    for title, changes in SHAPES.items():
        with run.part(title):
            shaped_log(run, title, replace(Workload(run.size(20_000, 300)), **changes))
