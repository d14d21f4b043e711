"""The goals. A section's rows name one by its key."""

from typing import Literal, NamedTuple

from benchmarks.harness import Row


class Goal(NamedTuple):
    section: str
    what: str
    peer: str
    kind: Literal["speed", "cost", "under", "reported"]
    bound: float = 0.0
    """The least ratio of speeds, the greatest ratio of costs, or the bytes to stay under."""

    def ratio(self, row: Row) -> float:
        return row.theirs / row.ours if self.kind == "speed" and row.unit == "s" else row.ours / row.theirs

    def met(self, row: Row) -> bool:
        if self.kind == "under":
            return row.ours < self.bound
        return self.ratio(row) >= self.bound if self.kind == "speed" else self.ratio(row) <= self.bound


GOALS = {
    "move": Goal("views", "Move to a painted frame", "four FigureWidgets", "speed", 10),
    "first cell": Goal("views", "First cell to a usable view", "`import torch`", "cost", 2),
    "saved": Goal("saving", "Saved notebook with the tour's view", "four FigureWidgets", "under", 1e6),
    "log time": Goal("logs", "Load and check a log", "`json.loads`", "cost", 10),
    "log memory": Goal("logs", "Load and check a log, peak memory", "`json.loads`", "under", 1e9),
    "trace file": Goal("logs", "Load and check a trace file", "the same log as text", "speed", 1),
    **{
        f"{axis} {cost}": Goal("scaling", f"10× the {axis}, {cost}", "itself at 1×", "cost", 12)
        for axis in ("events", "requests", "context", "blocks")
        for cost in ("time", "memory")
    },
    "recording": Goal("engine", "Recording our engine", "not recording", "cost", 1.05),
    "digests": Goal("engine", "Recording our engine, with digests", "not recording", "cost", 1.15),
    "attached": Goal("attached", "Recording vLLM as it runs a model", "not recording", "cost", 1.05),
    "gpu recording": Goal("gpu_engine", "Recording our engine on a GPU", "not recording", "cost", 1.05),
    "gpu digests": Goal("gpu_engine", "Recording on a GPU, with digests", "not recording", "cost", 1.15),
    "cpu engine": Goal("engine", "Engine on a CPU", "transformers' `generate`", "speed", 2),
    "gpu engine": Goal("gpu_engine", "Engine on a GPU", "transformers' continuous batching", "speed", 10),
    "write, CUDA op": Goal("kernels", "Cache write", "vLLM's CUDA op", "speed", 2),
    "write, Triton": Goal("kernels", "Cache write", "vLLM's Triton kernel", "speed", 1.2),
    "write, copy": Goal("kernels", "Cache write, large", "a plain copy", "speed", 0.9),
    "offload": Goal("transfers", "Offload", "one large pinned copy", "speed", 0.9),
    "onboard": Goal("transfers", "Onboard", "one large pinned copy", "speed", 0.9),
    "beside offload": Goal("transfers", "A decode step beside an offload", "the step alone", "reported"),
    "beside onboard": Goal("transfers", "A decode step beside an onboard", "the step alone", "reported"),
    "decode, copy": Goal("kernels", "Paged decode attention", "a plain copy", "speed", 0.75),
    "decode, Triton": Goal("kernels", "Paged decode attention", "vLLM's Triton kernel", "speed", 1),
}
