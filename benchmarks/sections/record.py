"""Recording vLLM's scheduler with no model behind it, which leaves only the cost of the hooks to see."""

import gc
import os
import sys
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Run, Took
from benchmarks.serving import busy, is_whole, recording

# vLLM's environment has no Jupyter, so it borrows ours. That comes last, and after vLLM has looked around.
BORROW = f"sys.path.append({os.environ['BENCHMARKS_PACKAGES']!r})"
LAUNCHER = (
    f"import sys, benchmarks.serving; {BORROW}; import ipykernel.kernelapp as k; k.launch_new_instance()"
)
IMPORTS = "from benchmarks.serving import is_whole, serve"
GPU_STEP = 0.020  # seconds
LOADS = {
    "decode only, context 4,096": {"prompt": 4096, "reply": 4000},
    "prompts of 1,024, replies of 256": {"prompt": 1024, "reply": 256},
    "the same, async": {"prompt": 1024, "reply": 256, "depth": 2},
}


def stepping(running: int, steps: int, load: dict[str, int], path: Path | None) -> Generator[Any, None, Took]:
    rig, step = busy(running, steps=2 * steps, **load)
    for _ in range(steps):
        step()  # the prefills are over by now
    with recording(rig.scheduler, path):
        gc.freeze()  # as vLLM's engine does
        yield Took(0)
        for number in range(steps):
            step()
            if number % 5 == 4:
                yield
    return Took(0, rig.hits)  # closing is no part of a step


def a_step(run: Run, title: str, load: dict[str, int]) -> None:
    running, steps = run.size((256, 150), (4, 5))
    path, seen = run.folder / "steps.kvtrace", []

    def right(name: str, hits: dict) -> bool:
        seen.append(hits)
        return hits == seen[0] and (name != "recording" or is_whole(path, steps))

    paths = {"recording": path, "not recording": None}
    try:
        times = run.race(
            {name: partial(stepping, running, steps, load, to) for name, to in paths.items()}, right, rounds=1
        )
    finally:
        path.unlink(missing_ok=True)
    row = times.row("A step of vLLM's scheduler, recorded", f"{running} requests, {title}", *times)
    note = f"adds {(row.ours - row.theirs) / steps / GPU_STEP:.1%} to a step of {GPU_STEP * 1e3:.0f} ms"
    run.add(row._replace(ours=row.ours / steps, theirs=row.theirs / steps, note=note))


def measure(run: Run) -> None:
    for title, load in LOADS.items():
        with run.part(title):
            a_step(run, title, load)

    sys.path.append(os.environ["BENCHMARKS_PACKAGES"])
    from benchmarks.interfaces import Feature, Floor, kernel, time_feature

    feature = Feature(
        "attach, record",
        "serve(steps, out)",
        "is_whole(out, steps)",
        Floor("vLLM's scheduler, not recorded", "serve(steps) > steps", IMPORTS),
        ["record", "-o", "{out}", "--", sys.executable, "-c", f"{IMPORTS}; serve({{steps}})"],
    )
    with kernel(run, "-c", LAUNCHER) as cell:
        for steps in run.size((10, 500), (5,)):
            case, out = f"{steps} steps of 64 requests", str(run.folder / "served.kvtrace")
            time_feature(run, cell, feature, case, "", small=steps < 100, steps=steps, out=out)
