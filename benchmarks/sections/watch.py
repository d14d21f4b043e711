"""`kvscope.watch` on a decode loop, through each interface."""

from benchmarks.harness import Run
from benchmarks.interfaces import Feature, Floor, kernel, time_feature

SETUP = "from benchmarks.sections.tools import decode, is_right"
WATCH = Feature(
    "watch",
    "decode('kvscope.watch', steps)",
    "is_right(*result, steps)",
    Floor("the loop alone", "decode('nothing', steps)[0]"),
)


def measure(run: Run) -> None:
    with kernel(run) as cell:
        for steps in run.size((10, 200), (2,)):
            time_feature(run, cell, WATCH, f"{steps} decode steps", SETUP, small=steps < 100, steps=steps)
