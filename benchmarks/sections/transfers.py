"""Moving scattered blocks: within a pool's device, to the host and back, and beside a running decode."""

from functools import partial
from math import ceil
from typing import Any

import torch

from benchmarks import pools
from benchmarks.harness import Run, Took, Work
from benchmarks.pools import BLOCK_SIZE, OURS, TRITON, Kernel, Model
from kvscope.kernels.attention import paged_attention
from kvscope.kernels.move import move_blocks

LARGE, LOOP, ALONE = "one large copy", "a `copy_` loop", "the step alone"
SEQUENCES, CONTEXT, STEPS = 64, 1024, 3


def movers(model: Model, vllm: Any, kind: str, blocks: int) -> tuple[dict[str, Kernel], int, int]:
    """The contenders, the bytes in a page, and the bytes in all."""
    src = model.pool("NHD", model.layers, 2 * blocks, pinned=kind == "onboard")
    dst = model.pool("NHD", model.layers, 2 * blocks, pinned=kind == "offload")
    sources, targets = (torch.randperm(2 * blocks, device=model.device)[:blocks] for _ in range(2))
    pages = [
        (src.logical[layer, kv, source], dst.logical[layer, kv, target])
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True)
        for layer in range(model.layers)
        for kv in range(2)
    ]
    page_bytes, half = pages[0][0].nbytes, src.tensor.numel() // 2
    calls: dict[str, Work] = {
        OURS: partial(move_blocks, src, dst, sources, targets, torch.full_like(sources, BLOCK_SIZE)),
        LOOP: lambda: [target.copy_(source, non_blocking=True) for source, target in pages],
    }
    if vllm and kind != "move":
        jobs = [(source.data_ptr(), target.data_ptr(), page_bytes) for source, target in pages]
        columns = torch.tensor(jobs, device=model.device).T.contiguous()
        kernel = vllm.swap._swap_blocks_kernel[(vllm.swap.NUM_SMS,)]
        calls[TRITON] = partial(kernel, *columns, len(jobs), BYTES_PER_CHUNK=min(page_bytes, 8192))
    wanted = src.logical.to(model.device)[:, :, sources]

    def right() -> bool:
        return dst.logical.to(model.device)[:, :, targets].equal(wanted)

    kernels = {name: Kernel(call, dst.tensor, right) for name, call in calls.items()}
    kernels[LARGE] = pools.plain_copy(src.tensor.view(-1)[:half], dst.tensor.view(-1)[:half])
    return kernels, page_bytes, len(pages) * page_bytes


def decode_step(model: Model, sequences: int, context: int) -> tuple[Work, torch.Tensor]:
    """For each layer, paged attention and a product with a layer's weights. Both far outgrow the L2 cache."""
    pages = model.pool("NHD", 1, sequences * context // BLOCK_SIZE)
    tables = torch.randperm(pages.sizes.block, device=model.device).view(sequences, -1)
    starts = torch.arange(sequences + 1, device=model.device)
    batch = (tables, starts[:-1], starts, torch.full_like(starts[1:], context))
    query, width = model.vectors(sequences, model.heads), model.heads * model.dim
    attended, weights = torch.empty_like(query), query.new_empty(width, 13 * width).normal_(std=0.02)
    out = query.new_empty(sequences, 13 * width)

    def step() -> None:
        for _ in range(model.layers):
            paged_attention(pages, 0, query, attended, *batch, max_query=1, scale=model.dim**-0.5)
            torch.mm(attended.flatten(1), weights, out=out)

    return step, out


def beside_a_decode(
    run: Run, kernels: dict[str, Kernel], seconds: dict[str, float], kind: str, case: str
) -> None:
    """The GPU's own time for a graphed step, while another stream does nothing but transfer."""
    step, out = decode_step(pools.llama_on_gpu(), SEQUENCES, CONTEXT)
    step()
    wanted, replay = out.clone(), pools.graph_of(step, 1)
    alone = pools.time_calls(replay, STEPS)
    # Not the default stream, which would wait for others.
    compute, side = torch.cuda.Stream(), torch.cuda.Stream()

    def timed(name: str) -> Took:
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        out.zero_()
        calls = 0
        if name != ALONE:
            kernels[name].output.zero_()
            calls = ceil(8 * STEPS * alone / seconds[name]) + 1  # enough to outlast much slower steps
        pools.wait()
        with torch.cuda.stream(side):
            for _ in range(calls):
                kernels[name].call()
        with torch.cuda.stream(compute):
            began.record()
            for _ in range(STEPS):
                replay()
            ended.record()
        ended.synchronize()
        overlapped = not side.query()
        pools.wait()
        assert overlapped or name == ALONE, (
            f"{name} ended before the decode did, so they did not run together"
        )
        return Took(began.elapsed_time(ended) / 1e3 / STEPS)

    def right(name: str, _: None) -> object:
        return (out - wanted).float().norm() < 0.01 * wanted.float().norm() and (
            name == ALONE or kernels[name].right()
        )

    names = [name for name in kernels if name != LOOP]  # the host cannot issue that one fast enough
    times = run.race({name: partial(timed, name) for name in [ALONE, *names]}, right, warm=True)
    for name in names:
        what, goal = f"A decode step beside an {kind} by {name}", f"beside {kind}" if name == OURS else ""
        run.add(times.row(what, case, name, ALONE, goal=goal))


def transfer(run: Run, model: Model, vllm: Any, kind: str, blocks: int) -> None:
    kernels, page_bytes, nbytes = movers(model, vllm, kind, blocks)
    times = pools.race(run, kernels, graphed=False)
    what = kind.capitalize() + (", CPU twin" if model.device.type == "cpu" else "")
    case = f"{blocks} blocks, pages of {page_bytes // 1024} KiB"
    run.add(*pools.rows(times, what, case, nbytes, {} if kind == "move" else {LARGE: kind}))
    if kind != "move":
        beside_a_decode(run, kernels, {name: times.median(name) for name in times}, kind, case)


def measure(run: Run) -> None:
    torch.manual_seed(0)
    if not pools.has_gpu():
        transfer(run, pools.SMOLLM, None, "move", 8)
    model, vllm = pools.llama_on_gpu(), pools.load_vllm(run)
    sized = [model._replace(kv_heads=1, dim=64), model._replace(kv_heads=2), model]
    for kind, shape in [
        ("move", model),
        *((kind, shape) for kind in ("offload", "onboard") for shape in sized),
    ]:
        with run.part(kind):
            transfer(run, shape, vllm, kind, 256)
