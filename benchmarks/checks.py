"""Time the checker beside a bare `json.loads` pass over the same log, and see how it scales.

Run it as `python benchmarks/checks.py [--events N]`. The logs are those of a correct, busy engine.
Each is checked in a process of its own, so that its peak memory can be read.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from kvscope.analysis.checks import Checker
from kvscope.log.store import EventLog

BATCH = 16
Line = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    events: int
    prompt: int = 256
    output: int = 128
    blocks: int = 4096
    block_size: int = 16
    form: str = "table"  # how reads give their slots: "table", "blocks" or "slots"
    digests: bool = True
    by_layer: bool = False
    waits: bool = True  # without them, every write-through copy races
    shifted: bool = False  # each write claims to start one position late, so every read is wrong


@dataclass
class Running:
    name: str
    length: int
    done: int = 0
    blocks: list[int] = field(default_factory=list)


class Timing(NamedTuple):
    parse: float
    check: float
    megabytes: float
    findings: int


def slots(blocks: list[int], size: int, start: int, stop: int) -> list[int]:
    return [blocks[position // size] * size + position % size for position in range(start, stop)]


def simulate(load: Workload) -> Iterator[Line]:
    """Continuous batching, with each full block written through to the host."""
    rng, names = random.Random(0), count()
    free = deque(range(load.blocks))
    running: list[Running] = []
    for pool in "device", "host":
        yield {
            "op": "pool",
            "pool": pool,
            "blocks": load.blocks,
            "block_size": load.block_size,
            "layers": [0, 1, 2, 3],
        }
    for step in count():
        if len(running) < BATCH:
            running.append(Running(f"r{next(names)}", load.prompt))
            tokens = [rng.randrange(50000) for _ in range(load.prompt)]
            yield {"op": "request", "request": running[-1].name, "tokens": tokens}
        lines = list(_step(load, running, free, rng, names))
        yield from (
            line | {"step": step, "t": step / 64, "at": f"engine/{line['op']}.py:42"} for line in lines
        )


def _step(
    load: Workload, running: list[Running], free: deque[int], rng: random.Random, ids: Iterator[int]
) -> Iterator[Line]:
    late: list[Line] = []
    size = load.block_size
    for request in running:
        name, blocks, length = request.name, request.blocks, request.length
        if new := [free.popleft() for _ in range(len(blocks), -(-length // size))]:
            for pool in "device", "host":
                yield {"op": "alloc", "pool": pool, "blocks": new, "holder": name}
            yield {"op": "table", "pool": "device", "request": name, "start": len(blocks), "blocks": new}
            blocks += new
        where: Line = (
            {"slots": slots(blocks, size, 0, length)} if load.form == "slots" else {"length": length}
        )
        if load.form == "blocks":
            where["blocks"] = blocks[:]
        for layers in [{"layers": [layer]} for layer in range(4)] if load.by_layer else [{}]:
            access = {"pool": "device", "request": name, "stream": "compute", **layers}
            write = {
                "op": "write",
                **access,
                "start": request.done + load.shifted,
                "slots": slots(blocks, size, request.done, length),
            }
            if load.digests:
                write["id"] = next(ids)
                late.append(
                    {
                        "op": "digest",
                        "of": write["id"],
                        "digests": [rng.getrandbits(63) for _ in write["slots"]],
                    }
                )
            yield write
            yield {"op": "read", **access, "start": 0, **where}
    yield {"op": "record", "stream": "compute", "event": "forward"}
    if load.waits:
        yield {"op": "wait", "stream": "offload", "event": "forward"}
    for request in running:
        if full := slots(request.blocks, size, request.done // size * size, request.length // size * size):
            yield {
                "op": "copy",
                "stream": "offload",
                "src": "device",
                "dst": "host",
                "src_slots": full,
                "dst_slots": full,
            }
    yield from ({"op": "sync", "stream": stream} for stream in ("compute", "offload"))
    yield from late
    for request in running[:]:
        yield {"op": "append", "request": request.name, "tokens": [rng.randrange(50000)]}
        request.done, request.length = request.length, request.length + 1
        if request.length == load.prompt + load.output:
            yield {"op": "finish", "request": request.name}
            for pool in "device", "host":
                yield {"op": "release", "pool": pool, "blocks": request.blocks, "holder": request.name}
            free += request.blocks
            running.remove(request)


def time_file(path: Path) -> Timing:
    """CPU seconds, which other work on the machine disturbs less than it does the clock."""
    began = time.process_time()
    with path.open() as file:
        for line in file:
            json.loads(line)
    parse = time.process_time() - began
    log = EventLog.open(path)
    began = time.process_time()
    findings = len(Checker(log).report().findings)
    check = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Timing(parse, check, peak / (1 << 20 if sys.platform == "darwin" else 1 << 10), findings)


def measure(title: str, load: Workload, base: Timing | None = None) -> Timing:
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
        path = Path(folder, "log.jsonl")
        with path.open("w") as file:
            file.writelines(f"{json.dumps(line)}\n" for line in islice(simulate(load), load.events))
        timing = pool.apply(time_file, (path,))
    if (load.waits and not load.shifted) == bool(timing.findings):
        raise SystemExit(f"{title}: the log gave {timing.findings} findings")
    growth = f"{timing.check / base.check:.1f}x" if base else ""
    print(
        f"{title:<28}{load.events:>10,}{timing.parse:>10.2f} s{timing.check:>7.2f} s"
        f"{timing.check / timing.parse:>7.1f}x{timing.megabytes:>6.0f} MB{growth:>10}",
        flush=True,
    )
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--events", type=int, default=1_000_000, help="in the largest log; the rest get a tenth"
    )
    events = parser.parse_args().events
    small = Workload(events // 10)
    print(f"{'log':<28}{'events':>10}{'json.loads':>12}{'check':>9}{'ratio':>8}{'peak':>9}{'of base':>10}")
    base = measure("base", small)
    for title, load in {
        "10x the events": replace(small, events=events),
        "10x the context": replace(small, prompt=2560, output=1280),
        "10x the blocks": replace(small, blocks=40960),
        "no digests": replace(small, digests=False),
        "reads list their blocks": replace(small, form="blocks"),
        "reads list their slots": replace(small, form="slots"),
        "an access a layer": replace(small, by_layer=True),
        "short replies": replace(small, output=4),
        "blocks of one slot": replace(small, blocks=65536, block_size=1),
        "every copy races": replace(small, waits=False),
        "every read is wrong": replace(small, shifted=True),
    }.items():
        measure(title, load, base)


if __name__ == "__main__":
    main()
