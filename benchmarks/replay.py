"""Time a replay of a request trace, and see how the time grows with ten times the requests or blocks.

Run it as `python benchmarks/replay.py FILE [--repeats N]`. Times are CPU seconds, the best of the repeats.
"""

import argparse
import json
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from kvscope import replay


def seconds(work: Callable[[], object], repeats: int) -> float:
    setup = "gc.enable(); gc.collect()"  # or a short run pays for freeing the tree of the long one before it
    return min(timeit.repeat(work, setup, timer=time.process_time, repeat=repeats, number=1))


def scaled(workload: replay.Workload, path: Path, copies: int = 1, split: int = 1) -> Path:
    """The workload `copies` times over with new ids, and each block cut into `split` blocks."""
    with path.open("w") as file:
        for copy in range(copies):
            first = copy * len(workload.hash_ids)
            for prompt in workload.prompts:
                ids = [(first + block) * split + part for block in prompt.blocks for part in range(split)]
                print(json.dumps({"input_length": len(ids), "hash_ids": ids}), file=file)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a request trace in Mooncake's format")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    def timed(path: str | Path, **options: Any) -> float:
        return seconds(partial(replay.run, path, progress=False, **options), args.repeats)

    workload = replay.read(args.file)
    print(f"| {len(workload.prompts):,} requests | seconds |\n|---|---|")
    for title, options in {
        "unbounded": {},
        "10,000 device blocks": {"device_blocks": 10_000},
        "and 50,000 host blocks": {"device_blocks": 10_000, "host_blocks": 50_000},
        "and a trace": {"device_blocks": 10_000, "host_blocks": 50_000, "record": True},
    }.items():
        print(f"| {title} | {timed(args.file, **options):.2f} |", flush=True)

    tenth = replay.read(args.file, limit=max(1, len(workload.prompts) // 10))
    print("\n| a tenth of the file | seconds | ratio |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        base = None
        for title, copies, split, pools in (
            ("as it is", 1, 1, 1),
            ("10× the requests", 10, 1, 1),
            ("10× the pools", 1, 1, 10),
            ("10× the requests and pools", 10, 1, 10),
            ("10× the blocks a request, and pools", 1, 10, 10),
        ):
            path = scaled(tenth, Path(folder, "requests.jsonl"), copies, split)
            took = timed(path, block_size=1, device_blocks=1000 * pools, host_blocks=3000 * pools)
            base = base or took
            print(f"| {title} | {took:.2f} | {took / base:.1f} |", flush=True)


if __name__ == "__main__":
    main()
