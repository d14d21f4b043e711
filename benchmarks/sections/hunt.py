"""A hunt on the correct engine, which searches to its end."""

from benchmarks.harness import Run
from benchmarks.interfaces import Feature, Floor, kernel, time_feature

SETUP = """
import kvscope
from functools import partial
make = partial(kvscope.Engine, device="cpu")
"""
HUNT = Feature(
    "hunt",
    "kvscope.hunt(make, examples=examples, quiet=True)",
    "not result and result.examples == examples",
    Floor(
        "as many new engines, each answering one prompt",
        "all(make().generate('Hi', max_tokens=8)[0].finished for _ in range(examples))",
    ),
)


def measure(run: Run) -> None:
    with kernel(run) as cell:
        for examples in run.size((3, 30), (2,)):
            time_feature(
                run, cell, HUNT, f"{examples} workloads", SETUP, small=examples < 10, examples=examples
            )
