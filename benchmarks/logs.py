"""Event logs of a correct, busy engine, made up at any size."""

import json
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import Any

Line = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    events: int
    batch: int = 16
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
        if len(running) < load.batch:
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


def write_log(path: Path, load: Workload) -> Path:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(line)}\n" for line in islice(simulate(load), load.events))
    return path


def parse(path: str | Path) -> int:
    """The floor for reading JSON Lines. Returns how many there are."""
    with open(path) as file:
        return sum(1 for _ in map(json.loads, file))
