"""Ten times the events, requests, context or blocks. A goal's row is the task that grew most."""

import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch

import kvscope
from benchmarks.harness import Row, Run, Work, mean_of_ten, timed
from benchmarks.logs import Workload, write_log
from benchmarks.prompts import possible_hits, write_requests
from kvscope.engine.cache import Pass
from kvscope.engine.runner import Runner
from kvscope.testing import assert_clean

BASE = "itself at 1×"


class Task(NamedTuple):
    title: str
    sizes: dict[str, Work]  # the base, and each axis that has been made ten times as long
    right: Callable[[str, Any], object]


class NoCompute(Runner):
    """Lays out and records every pass, and runs none of the model's kernels."""

    def forward(self, plan: Pass, logits: torch.Tensor, max_query: int) -> None:
        super().forward(plan, logits, max_query)
        plan.thunks.clear()
        logits.zero_()


def seek(path: Path, _: Any) -> str:
    view = kvscope.debug(path)
    try:
        view.cursor = len(view.trace) // 2
        return view.sentence
    finally:
        view.close()


def trace_tasks(run: Run) -> Iterator[Task]:
    # Short replies, so that even the base has several waves of requests: a first wave alone is cheaper.
    base = Workload(run.size(5000, 100), output=run.size(16, 128))
    loads = {
        BASE: base,
        "events": replace(base, events=10 * base.events),
        # Ten times as many at once. A step then has ten times the events.
        "requests": replace(base, events=10 * base.events, batch=10 * base.batch),
        "context": replace(base, prompt=10 * base.prompt, output=10 * base.output),
        "blocks": replace(base, blocks=10 * base.blocks),
    }
    inputs = {}
    for number, (axis, load) in enumerate(loads.items()):
        path = write_log(run.folder / f"{number}.jsonl", load)
        *_, (_, last) = kvscope.load(path).events("write")
        inputs[axis] = path, last
    tasks: dict[str, tuple[Callable[[Path, Any], Any], Callable[[Any], object]]] = {
        "check": (lambda path, _: kvscope.load(path).check(), lambda report: not report.findings),
        "debug and seek": (seek, bool),
        "why": (lambda path, last: kvscope.load(path).why(last.request, 0), lambda why: why.verdict == "own"),
        "why_miss": (lambda path, last: kvscope.load(path).why_miss(last.request), lambda why: why.hit == 0),
        "to_xarray of the last step": (
            lambda path, last: kvscope.load(path).to_xarray(slice(last.step, None)),
            lambda dataset: dataset.references.any(),
        ),
        "merge": (
            lambda path, _: kvscope.merge([kvscope.load(path), kvscope.load(path)]),
            lambda trace: len(trace) > base.events,
        ),
    }
    for title, (work, right) in tasks.items():
        sizes: dict[str, Work] = {axis: partial(work, *given) for axis, given in inputs.items()}
        yield Task(title, sizes, lambda _, result, right=right: right(result))


def replay_task(run: Run) -> Task:
    count = run.size(500, 20)
    shapes = {BASE: (count, 24, 1), "requests": (10 * count, 24, 1), "context": (count, 240, 10)}
    sizes, most = {}, {}
    for number, (axis, (requests, blocks, pools)) in enumerate({**shapes, "blocks": (count, 24, 10)}.items()):
        path = write_requests(run.folder / f"requests-{number}.jsonl", requests, blocks)
        tiers = {"device_blocks": 200 * pools, "host_blocks": 600 * pools}
        sizes[axis], most[axis] = (
            partial(kvscope.replay.run, path, progress=False, **tiers),
            possible_hits(path),
        )
    return Task(
        "replay", sizes, lambda axis, result: 0 < sum(result.hit_blocks_by_tier.values()) <= most[axis]
    )


def engine_task(run: Run) -> Task:
    def serve(requests: int = run.size(8, 1), length: int = run.size(12, 2), blocks: int = 512) -> Any:
        rng, tiers = Random(0), {"device_blocks": blocks, "host_blocks": blocks}
        with kvscope.Engine(device="cpu", parts=[NoCompute], block_size=4, **tiers) as engine:
            prompts = [rng.choices(range(256), k=length) for _ in range(requests)]
            engine.generate(prompts, max_tokens=length, ignore_eos=True)
        return engine.trace

    sizes: dict[str, Work] = {
        BASE: serve,
        "requests": partial(serve, requests=run.size(80, 10)),
        "context": partial(serve, length=run.size(120, 20)),
        "blocks": partial(serve, blocks=5120),
    }
    return Task("the engine, less its model", sizes, lambda _, trace: assert_clean(trace).summary["writes"])


def allocated(work: Work) -> int:
    """The peak of what Python and numpy allocate. Unlike resident memory, it is exact for a small task."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure(run: Run) -> None:
    found: dict[str, list[Row]] = {}
    for title, sizes, right in [*trace_tasks(run), replay_task(run), engine_task(run)]:
        with run.part(title):
            sizes[BASE]()  # imports what it needs
            times = run.race(
                sizes | {BASE: partial(mean_of_ten, partial(timed, sizes[BASE]))}, right, seconds=10
            )
            peaks = {axis: allocated(work) for axis, work in sizes.items()}
            for axis in list(sizes)[1:]:
                time = times.row(f"10× the {axis}", title, axis, BASE)
                memory = time._replace(ours=peaks[axis], theirs=peaks[BASE], unit="B")
                run.add(time, memory)
                found.setdefault(f"{axis} time", []).append(time)
                found.setdefault(f"{axis} memory", []).append(memory)
    for goal, rows in found.items():
        worst = max(rows, key=lambda row: row.ours / row.theirs)
        run.add(worst._replace(case=f"{worst.case}, the worst of {len(rows)} tasks", goal=goal))
