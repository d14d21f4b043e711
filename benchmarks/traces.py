"""Time loading a long log beside a bare `json.loads` pass, then the questions, and see how they scale.

Run it as `python benchmarks/traces.py [--events N]`. Times are CPU seconds, the best of three.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path

from checks import Workload, simulate

import kvscope
from kvscope.log.store import EventLog
from kvscope.trace.cutting import cut


def row(title: str, events: int, work: Callable[[], object], bare: float | None = None) -> float:
    seconds = min(timeit.repeat(work, timer=time.process_time, repeat=3, number=1))
    ratio = f"{seconds / bare:.2f}x" if bare else ""
    print(f"| {title} | {events:,} | {seconds:.2f} | {ratio} |", flush=True)
    return seconds


def write_log(path: Path, load: Workload) -> Path:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(line)}\n" for line in islice(simulate(load), load.events))
    return path


def parse(path: Path) -> None:
    with path.open() as file:
        for line in file:
            json.loads(line)


def start_up(path: Path) -> None:
    for title, arguments in (
        ("Python alone", ["-c", ""]),
        ("`kvscope check`", ["-m", "kvscope", "check", path]),
    ):
        times = timeit.repeat(
            lambda: subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True),  # noqa: B023
            repeat=5,
            number=1,
        )
        print(f"| start {title}, by the clock | 100 | {min(times):.2f} | |", flush=True)


def costs(load: Workload) -> dict[str, tuple[float, int]]:
    """The CPU seconds and peak bytes of each task."""
    with tempfile.TemporaryDirectory() as folder:
        trace = kvscope.load(write_log(Path(folder, "log.jsonl"), load))
    *_, (_, last) = trace.events("write")
    tasks: dict[str, Callable[[], object]] = {
        "`check`": lambda: kvscope.Trace(trace.log).check(),
        "`why`": lambda: trace.why(last.request, 0),
        "`why_miss`": lambda: trace.why_miss(last.request),
        "`to_xarray`, last step": lambda: trace.to_xarray(slice(last.step, None)),
        "`merge`": lambda: kvscope.merge([trace, trace]),
        "cut in half": lambda: cut(trace.log, len(trace) // 2, len(trace), EventLog()),
    }
    found = {}
    for title, task in tasks.items():
        seconds = min(timeit.repeat(task, timer=time.process_time, repeat=2, number=1))
        tracemalloc.start()
        task()
        found[title] = seconds, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return found


def scaling(small: Workload) -> None:
    """More events bring more requests with them."""
    base = costs(small)
    print(f"\n| time / memory, at 10x the | {' | '.join(base)} |\n|---|{'---|' * len(base)}")
    for title, load in {
        "events": replace(small, events=10 * small.events),
        "context": replace(small, prompt=10 * small.prompt, output=10 * small.output),
        "blocks": replace(small, blocks=10 * small.blocks),
    }.items():
        pairs = zip(costs(load).values(), base.values(), strict=True)
        cells = (f"{new[0] / old[0]:.1f}x / {new[1] / old[1]:.1f}x" for new, old in pairs)
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000, help="to load; questions get a tenth")
    events = parser.parse_args().events
    print("| what | events | seconds | of `json.loads` |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        log, binary = write_log(Path(folder, "long.jsonl"), Workload(events)), Path(folder, "long.kvtrace")
        kvscope.load(log).save(binary)
        bare = row("a bare `json.loads` pass", events, lambda: parse(log))
        for path, form in (log, "log"), (binary, "trace file"):
            title = f"load a {form} of {path.stat().st_size / 1e6:.0f} MB"
            row(title, events, lambda path=path: kvscope.load(path), bare)
            row(f"load the {form} and check it", events, lambda path=path: kvscope.load(path).check(), bare)
        start_up(write_log(Path(folder, "tiny.jsonl"), Workload(100)))
        trace = kvscope.load(write_log(Path(folder, "short.jsonl"), Workload(events // 10)))
    *_, (_, last) = trace.events("write")
    row("`why`", len(trace), lambda: trace.why(last.request, 0))
    row("`why_miss`", len(trace), lambda: trace.why_miss(last.request))
    row("`holders`", len(trace), lambda: trace.holders("device", 0))
    row("`plot.occupancy`", len(trace), trace.plot.occupancy)
    row("`to_xarray`, every 20th step", len(trace), lambda: trace.to_xarray(slice(None, None, 20)))
    scaling(Workload(events // 100))


if __name__ == "__main__":
    main()
