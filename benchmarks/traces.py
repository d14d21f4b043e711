"""Time loading a long log beside a bare `json.loads` pass, and the questions on a shorter one.

Run it as `python benchmarks/traces.py [--events N]`. Times are CPU seconds, the best of three.
"""

import argparse
import json
import tempfile
import time
import timeit
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from checks import Workload, simulate

import kvscope


def row(title: str, events: int, work: Callable[[], object], bare: float | None = None) -> float:
    seconds = min(timeit.repeat(work, timer=time.process_time, repeat=3, number=1))
    ratio = f"{seconds / bare:.2f}x" if bare else ""
    print(f"| {title} | {events:,} | {seconds:.2f} | {ratio} |", flush=True)
    return seconds


def write_log(path: Path, events: int) -> Path:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(line)}\n" for line in islice(simulate(Workload(events)), events))
    return path


def parse(path: Path) -> None:
    with path.open() as file:
        for line in file:
            json.loads(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000, help="to load; questions get a tenth")
    events = parser.parse_args().events
    print("| what | events | seconds | of `json.loads` |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        log, binary = write_log(Path(folder, "long.jsonl"), events), Path(folder, "long.kvtrace")
        kvscope.load(log).save(binary)
        bare = row("a bare `json.loads` pass", events, lambda: parse(log))
        for path, form in (log, "log"), (binary, "trace file"):
            title = f"load a {form} of {path.stat().st_size / 1e6:.0f} MB"
            row(title, events, lambda path=path: kvscope.load(path), bare)
        row("load the log and check it", events, lambda: kvscope.load(log).check(), bare)
        trace = kvscope.load(write_log(Path(folder, "short.jsonl"), events // 10))
    *_, (_, last) = trace.events("write")
    row("`why`", len(trace), lambda: trace.why(last.request, 0))
    row("`why_miss`", len(trace), lambda: trace.why_miss(last.request))
    row("`holders`", len(trace), lambda: trace.holders("device", 0))
    row("`plot.occupancy`", len(trace), trace.plot.occupancy)
    row("`to_xarray`, every 20th step", len(trace), lambda: trace.to_xarray(slice(None, None, 20)))


if __name__ == "__main__":
    main()
