"""What watching costs: one decode loop, bare and under each tool.

    python benchmarks/watch.py [--device cuda] [--steps 50]

Each tool runs in a process of its own, since torch's GPU trace cannot be turned off again.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from multiprocessing import get_context
from time import perf_counter
from typing import Any

import torch
from torch.cuda._sanitizer import CUDASanitizerDispatchMode

import kvscope
from kvscope.testing import assert_clean

LAYERS, BLOCKS, BLOCK_SIZE, HEADS, DIM, BATCH, CONTEXT = 4, 256, 16, 4, 64, 8, 8
ROUNDS = 5


def tool(name: str, pool: list[torch.Tensor]) -> AbstractContextManager[Any]:
    if name == "kvscope.watch":
        return kvscope.watch(pool, "kv block token head dim")
    if name == "torch.profiler":
        return torch.profiler.profile()
    return CUDASanitizerDispatchMode() if name == "CUDA sanitizer" else nullcontext()


def measure(name: str, device: str, steps: int) -> float:
    """The best round's seconds a step, with the tool's start and end."""
    torch.manual_seed(0)
    pool = [torch.randn(2, BLOCKS, BLOCK_SIZE, HEADS, DIM, device=device) for _ in range(LAYERS)]
    table = torch.randperm(BLOCKS, device=device)[: BATCH * CONTEXT].view(BATCH, CONTEXT)
    weight = torch.randn(HEADS * DIM, 3 * HEADS * DIM, device=device) / 16
    best = float("inf")
    for _ in range(ROUNDS):
        began = perf_counter()
        with torch.no_grad(), tool(name, pool) as running:
            for step in range(steps):
                state = torch.ones(BATCH, HEADS * DIM, device=device)
                slots = table[:, -1] * BLOCK_SIZE + step % BLOCK_SIZE
                for layer in pool:
                    rows = (state @ weight).view(BATCH, 3, HEADS, DIM).transpose(0, 1)
                    layer.flatten(1, 2)[:, slots] = rows[1:]
                    keys, values = layer[:, table].flatten(2, 3).transpose(2, 3)
                    state = torch.nn.functional.scaled_dot_product_attention(
                        rows[0, :, :, None], keys, values
                    )
                    state = state.flatten(1)
                state.sum().item()
        best = min(best, perf_counter() - began)
    if name == "kvscope.watch":
        summary = assert_clean(running).summary
        assert summary["reads"] == summary["writes"] == steps * LAYERS
    return best / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    cuda = options.device.startswith("cuda")
    names = ["nothing", "kvscope.watch", "torch.profiler", *["CUDA sanitizer"] * cuda]
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name(options.device) if cuda else 'a CPU'}\n")
    print("| under | ms a step | ratio | added for each pool access |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        times = [processes.submit(measure, name, options.device, options.steps).result() for name in names]
    for name, seconds in zip(names, times, strict=True):
        added = (seconds - times[0]) / (2 * LAYERS)
        print(f"| {name} | {seconds * 1e3:.2f} | {seconds / times[0]:.2f} | {added * 1e6:.0f} µs |")


if __name__ == "__main__":
    main()
