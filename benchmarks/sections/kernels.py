"""Cache write, paged attention and digests, beside their peers and ceilings. With no GPU, their twins."""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import pools
from benchmarks.harness import NotMeasured, Run, Work
from benchmarks.pools import BLOCK_SIZE, OURS, TRITON, Kernel, Model
from kvscope.kernels.attention import paged_attention
from kvscope.kernels.digest import digest_slots
from kvscope.kernels.pages import Pages
from kvscope.kernels.write import write_cache

CUDA_OP, COPY = "vLLM's CUDA op", "a plain copy"
LONG = 4096  # tokens of context


def report(run: Run, model: Model, what: str, case: str, kernels: dict, nbytes: int, goals: dict) -> None:
    on_gpu = model.device.type == "cuda"
    times = pools.race(run, kernels, graphed=on_gpu)
    run.add(
        *pools.rows(times, what if on_gpu else f"{what}, CPU twin", case, nbytes, goals if on_gpu else {})
    )


def write(run: Run, model: Model, vllm: Any, layout: str, tokens: int) -> None:
    pages = model.pool(layout, 1, 2 * tokens // BLOCK_SIZE + 1)
    key, value = (model.vectors(tokens, model.kv_heads) for _ in range(2))
    slots = torch.randperm(2 * tokens, device=model.device)[:tokens]
    keys, values = pages.logical[0]
    where, nbytes = (slots // BLOCK_SIZE, slots % BLOCK_SIZE), 4 * key.nbytes
    calls: dict[str, Work] = {
        OURS: partial(write_cache, pages, 0, key, value, slots),
        "torch indexing": lambda: (keys.index_put_(where, key), values.index_put_(where, value)),
    }
    if vllm:
        one = torch.ones((), device=model.device)
        arguments = (key, value, keys, values, slots, "auto", one, one)
        calls[TRITON] = partial(vllm.write.triton_reshape_and_cache_flash, *arguments)
        if hasattr(vllm, "cuda_write"):
            calls[CUDA_OP] = partial(vllm.cuda_write, *arguments)

    def right() -> bool:
        return keys[where].equal(key) and values[where].equal(value)

    kernels = {name: Kernel(call, pages.tensor, right) for name, call in calls.items()}
    kernels[COPY] = pools.bandwidth(model, nbytes)
    goals = {CUDA_OP: "write, CUDA op", TRITON: "write, Triton"} if tokens >= 2048 else {}
    if tokens >= 65536:  # no longer within the L2 cache
        goals[COPY] = "write, copy"
    report(run, model, "Cache write", f"{tokens:,} tokens, {layout}", kernels, nbytes, goals)


def attention(run: Run, model: Model, vllm: Any, sequences: int, queries: int, length: int) -> None:
    pages = model.pool("NHD", 1, sequences * length // BLOCK_SIZE)
    tables = torch.randperm(pages.sizes.block, device=model.device).view(sequences, -1)
    query = 4 * model.vectors(sequences * queries, model.heads)  # or a long context would average out to 0
    out, scale = torch.empty_like(query), model.dim**-0.5
    starts = torch.arange(sequences + 1, device=model.device) * queries
    rows, lengths = starts[:-1] // queries, torch.full_like(starts[1:], length)
    by_head = query.unflatten(0, (sequences, queries)).transpose(1, 2)
    out_by_head = out.unflatten(0, (sequences, queries)).transpose(1, 2)

    def gather() -> torch.Tensor:
        return pages.logical[0][:, tables].flatten(2, 3).transpose(2, 3)

    def attend(cache: torch.Tensor, query: torch.Tensor = by_head) -> torch.Tensor:
        return scaled_dot_product_attention(query, cache[0], cache[1], is_causal=queries > 1, enable_gqa=True)

    dense, batch = gather().contiguous(), (tables, rows, starts, lengths)
    wanted = torch.cat([attend(dense[:, [i]].float(), by_head[[i]].float()) for i in range(sequences)])
    calls: dict[str, Work] = {
        OURS: partial(paged_attention, pages, 0, query, out, *batch, max_query=queries, scale=scale),
        "gather and SDPA": lambda: out_by_head.copy_(attend(gather())),
        "SDPA, not paged": lambda: out_by_head.copy_(attend(dense)),
    }
    if vllm:
        # As vLLM's Triton backend sets it up: 16 segments for a decode too small to fill 128 programs.
        threshold = 128 // model.kv_heads
        scratch, shape = partial(torch.empty, device=model.device), (threshold, model.heads, 16)
        calls[TRITON] = partial(
            vllm.attention.unified_attention,
            *(query, *pages.logical[0], out, starts.int(), queries, lengths.int(), length, scale),
            *(True, (-1, -1), tables.int(), 0, None, None, None),
            *(threshold, 16, scratch(*shape, model.dim), scratch(shape), scratch(shape)),
        )

    def right() -> bool:
        return bool((out_by_head - wanted).norm() < 0.03 * wanted.norm())

    kernels = {name: Kernel(call, out, right) for name, call in calls.items()}
    if queries == 1:
        kernels[COPY] = pools.bandwidth(model, pages.layout.nbytes)
    goals = {COPY: "decode, copy", TRITON: "decode, Triton"} if queries == 1 and length >= LONG else {}
    what = "Paged decode attention" if queries == 1 else "Paged prefill attention"
    report(run, model, what, f"{sequences} × {length:,} tokens", kernels, pages.layout.nbytes, goals)


def digest(run: Run, model: Model, tokens: int) -> None:
    pages = model.pool("NHD", model.layers, tokens // BLOCK_SIZE + 1)
    slots = torch.randperm(tokens, device=model.device)
    out, wanted = torch.empty_like(slots), torch.empty_like(slots[:8], device="cpu")
    digest_slots(Pages(pages.tensor.cpu(), pages.layout), slots[:8].cpu(), wanted)
    nbytes = tokens * pages.logical[:, :, 0, 0].nbytes

    def right() -> bool:
        return out[:8].cpu().equal(wanted) and len(out.unique()) == tokens

    kernels = {
        OURS: Kernel(partial(digest_slots, pages, slots, out), out, right),
        COPY: pools.bandwidth(model, nbytes),
    }
    report(run, model, "Digest", f"{tokens:,} slots", kernels, nbytes, {})


def with_cuda_op(run: Run) -> Any:
    vllm = pools.load_vllm(run)
    if vllm and run.vllm:
        with run.part(CUDA_OP):
            try:
                torch.ops.load_library(run.vllm / "vllm/_C_stable_libtorch.abi3.so")
            except OSError as error:
                raise NotMeasured(f"{CUDA_OP} does not load: {error.__cause__ or error}") from None
            vllm.cuda_write = torch.ops._C_cache_ops.reshape_and_cache_flash
    return vllm


def measure(run: Run) -> None:
    torch.manual_seed(0)
    if pools.has_gpu():
        model, vllm = pools.llama_on_gpu(), with_cuda_op(run)
        writes = [(layout, tokens) for layout in ("NHD", "HND") for tokens in (32, 2048, 65536)]
        reads = [(1, 1, 65536), (8, 1, 16384), (64, 1, 4096), (64, 1, 384), (4, 2048, 2048)]
        digests = [64, 4096]
    else:
        model, vllm = pools.SMOLLM, None
        writes, reads, digests = (
            [("NHD", 8), ("NHD", 2048)],
            [(1, 1, 160), (8, 1, 160), (1, 160, 160)],
            [8, 160],
        )
    for part in [
        *(partial(write, run, model, vllm, *shape) for shape in writes),
        *(partial(attention, run, model, vllm, *shape) for shape in reads),
        *(partial(digest, run, model, tokens) for tokens in digests),
    ]:
        with run.part(part.func.__name__):
            part()
    pools.gpu_dtype()  # gives the reason, if the goals could not be measured
