"""A production request trace, run through the engine's cache manager with no model. See docs/replay.md."""

from kvscope.replay.results import Result, Sweep
from kvscope.replay.runs import run, sweep
from kvscope.replay.workload import Workload, read

__all__ = ["Result", "Sweep", "Workload", "read", "run", "sweep"]
