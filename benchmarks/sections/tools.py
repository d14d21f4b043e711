"""What watching costs: one decode loop, bare and under each tool."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch.cuda._sanitizer import CUDASanitizerDispatchMode

import kvscope
from benchmarks.harness import Run, process
from kvscope.engine.devices import choose_device
from kvscope.testing import assert_clean

LAYERS, BLOCKS, BLOCK_SIZE, HEADS, DIM, BATCH, CONTEXT = 4, 256, 16, 4, 64, 8, 8
DEVICE = choose_device().type
sanitizer = cache(CUDASanitizerDispatchMode)  # each new one adds callbacks that stay


@cache
def tensors() -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    pool = [torch.randn(2, BLOCKS, BLOCK_SIZE, HEADS, DIM, device=DEVICE) for _ in range(LAYERS)]
    table = torch.randperm(BLOCKS, device=DEVICE)[: BATCH * CONTEXT].view(BATCH, CONTEXT)
    return pool, table, torch.randn(HEADS * DIM, 3 * HEADS * DIM, device=DEVICE) / 16


def tool(name: str, pool: list[torch.Tensor]) -> AbstractContextManager[Any]:
    if name == "kvscope.watch":
        return kvscope.watch(pool, "kv block token head dim")
    if name == "torch.profiler":
        return torch.profiler.profile()
    return sanitizer() if name == "torch's CUDA sanitizer" else nullcontext()


def decode(name: str, steps: int) -> tuple[float, Any]:
    """The sum of the outputs, and the tool. Its start and end count."""
    pool, table, weight = tensors()
    for layer in pool:
        layer[:, table[:, -1]] = 0  # so that every run gives the same
    total = 0.0
    with torch.no_grad(), tool(name, pool) as running:
        for step in range(steps):
            state = torch.ones(BATCH, HEADS * DIM, device=DEVICE)
            slots = table[:, -1] * BLOCK_SIZE + step % BLOCK_SIZE
            for layer in pool:
                rows = (state @ weight).view(BATCH, 3, HEADS, DIM).transpose(0, 1)
                layer.flatten(1, 2)[:, slots] = rows[1:]
                keys, values = layer[:, table].flatten(2, 3).transpose(2, 3)
                state = torch.nn.functional.scaled_dot_product_attention(rows[0, :, :, None], keys, values)
                state = state.flatten(1)
            total += state.abs().sum().item()
    return total, running


def output(name: str, steps: int) -> float:
    return decode(name, steps)[0]


@cache
def expected(steps: int) -> float:
    return output("nothing", steps)


def is_right(total: float, watch: Any, steps: int) -> bool:
    if watch is not None:
        summary = assert_clean(watch).summary
        if not summary["reads"] == summary["writes"] == steps * LAYERS:
            return False
    return abs(total / expected(steps) - 1) < 1e-4


def measure(run: Run) -> None:
    steps = run.size(50, 2)
    names = ["kvscope.watch", "torch.profiler", *["torch's CUDA sanitizer"] * (DEVICE == "cuda")]
    with ExitStack() as stack:
        # torch's GPU trace cannot be turned off again, so there each tool keeps a process of its own.
        def contender(name: str) -> Any:
            if DEVICE == "cpu":
                return partial(output, name, steps)
            worker = stack.enter_context(process())
            return lambda: worker.submit(output, name, steps).result()

        contenders = {name: contender(name) for name in ["nothing", *names]}
        times = run.race(contenders, lambda _, total: is_right(total, None, steps), seconds=5, warm=True)
    for name in names:
        run.add(times.row(f"A decode loop under {name}", f"{steps} steps on {DEVICE}", name, "nothing"))
