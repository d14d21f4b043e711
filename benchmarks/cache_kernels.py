"""Time each kernel beside its peers and ceilings, all in one run. Without a GPU, time the twins.

Run it as `python benchmarks/cache_kernels.py [--vllm PATH]`. A ratio above 1 means that kvscope is faster.
"""

import argparse
import importlib.util
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
from torch.nn.functional import scaled_dot_product_attention

from kvscope.kernels.attention import paged_attention
from kvscope.kernels.digest import digest_slots
from kvscope.kernels.move import move_blocks
from kvscope.kernels.pages import Pages
from kvscope.kernels.write import write_cache
from kvscope.layouts import named_layout

BLOCK_SIZE = 16
CPU = torch.device("cpu")
Run = Callable[[], object]


class Row(NamedTuple):
    title: str
    nbytes: int
    ours: Run
    peers: dict[str, Run]
    graphed: bool = True
    """On a GPU, time replays of a CUDA graph, which leaves out the cost of launching."""


class Model(NamedTuple):
    device: torch.device
    dtype: str
    layers: int
    heads: int
    kv_heads: int
    dim: int

    def pool(self, name: str, layers: int, blocks: int, pinned: bool = False) -> Pages:
        sizes = {"layers": layers, "blocks": blocks, "heads": self.kv_heads, "head_dim": self.dim}
        layout = named_layout(name, **sizes, block_size=BLOCK_SIZE, dtype=self.dtype)
        pages = Pages.allocate(layout, CPU if pinned else self.device, pinned)
        if not pinned:
            pages.tensor.normal_()
        return pages

    def vectors(self, tokens: int, heads: int) -> torch.Tensor:
        return torch.randn(tokens, heads, self.dim, dtype=getattr(torch, self.dtype), device=self.device)

    def copy(self, nbytes: int) -> Run:
        """The ceiling: one copy that reads and writes `nbytes` in all."""
        source, target = torch.zeros(2, nbytes // 2, dtype=torch.uint8, device=self.device)
        return partial(target.copy_, source)


def load_vllm(root: Path) -> SimpleNamespace:
    """Run the kernels' files from an unzipped wheel, with stand-ins for the rest of vLLM."""
    import triton

    rest = MagicMock(triton=triton, tl=triton.language, VLLM_BATCH_INVARIANT=False)
    rest.envs = rest
    rest.KVQuantMode.NONE = 0
    rest.get_fp8_min_max.return_value = (-448.0, 448.0)
    rest.is_quantized_kv_cache.return_value = False
    platform = rest.current_platform
    platform.is_rocm.return_value = platform.is_xpu.return_value = False
    platform.fp8_dtype.return_value = torch.float8_e4m3fn
    platform.is_device_capability_family = lambda code: torch.cuda.get_device_capability()[0] == code // 10
    files = {
        "helpers": "vllm.v1.attention.ops.triton_attention_helpers",
        "attention": "vllm.v1.attention.ops.triton_unified_attention",
        "write": "vllm.v1.attention.ops.triton_reshape_and_cache_flash",
        "swap": "vllm.v1.kv_offload.cpu.platforms.cuda",
    }
    loaded = SimpleNamespace()
    sys.modules["vllm"] = rest
    for key, name in files.items():
        path = root / f"{name.replace('.', '/')}.py"
        for imported in re.findall(r"^(?:from|import) (vllm\S*)", path.read_text(), re.MULTILINE):
            sys.modules.setdefault(imported, rest)
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = vars(loaded)[key] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    try:
        torch.ops.load_library(root / "vllm/_C_stable_libtorch.abi3.so")
        loaded.cuda_write = torch.ops._C_cache_ops.reshape_and_cache_flash
    except OSError as error:
        print(f"vLLM CUDA op: not measured ({error.__cause__ or error})")
    return loaded


def write_row(model: Model, vllm: Any, name: str, tokens: int) -> Row:
    pages = model.pool(name, 1, 2 * tokens // BLOCK_SIZE + 1)
    key, value = (model.vectors(tokens, model.kv_heads) for _ in range(2))
    slots = torch.randperm(2 * tokens, device=model.device)[:tokens]
    keys, values = pages.logical[0]
    where, nbytes = (slots // BLOCK_SIZE, slots % BLOCK_SIZE), 4 * key.nbytes
    peers: dict[str, Run] = {
        "torch indexing": lambda: (keys.index_put_(where, key), values.index_put_(where, value)),
        "plain copy": model.copy(nbytes),
    }
    if vllm:
        one = torch.ones((), device=model.device)
        arguments = (key, value, keys, values, slots, "auto", one, one)
        peers["vLLM Triton"] = partial(vllm.write.triton_reshape_and_cache_flash, *arguments)
        if hasattr(vllm, "cuda_write"):
            peers["vLLM CUDA op"] = partial(vllm.cuda_write, *arguments)
    return Row(
        f"write {tokens} tokens, {name}", nbytes, partial(write_cache, pages, 0, key, value, slots), peers
    )


def attention_row(model: Model, vllm: Any, sequences: int, queries: int, length: int) -> Row:
    pages = model.pool("NHD", 1, sequences * length // BLOCK_SIZE)
    tables = torch.randperm(pages.sizes.block, device=model.device).view(sequences, -1)
    query = model.vectors(sequences * queries, model.heads)
    out, scale = torch.empty_like(query), model.dim**-0.5
    starts = torch.arange(sequences + 1, device=model.device) * queries
    rows, lengths = starts[:-1] // queries, torch.full_like(starts[1:], length)

    def gather() -> torch.Tensor:
        return pages.logical[0][:, tables].flatten(2, 3).transpose(2, 3)

    def attend(cache: torch.Tensor) -> torch.Tensor:
        batch = query.unflatten(0, (sequences, queries)).transpose(1, 2)
        return scaled_dot_product_attention(batch, cache[0], cache[1], is_causal=queries > 1, enable_gqa=True)

    peers: dict[str, Run] = {
        "gather + SDPA": lambda: attend(gather()),
        "SDPA, not paged": partial(attend, gather().contiguous()),
    }
    if queries == 1:
        peers["plain copy"] = model.copy(pages.layout.nbytes)
    if vllm:
        # As vLLM's Triton backend sets it up: 16 segments for a decode too small to fill 128 programs.
        threshold = 128 // model.kv_heads
        scratch = partial(torch.empty, device=model.device)
        shape = (threshold, model.heads, 16)
        peers["vLLM Triton"] = partial(
            vllm.attention.unified_attention,
            *(query, *pages.logical[0], out, starts.int(), queries, lengths.int(), length, scale),
            *(True, (-1, -1), tables.int(), 0, None, None, None),
            *(threshold, 16, scratch(*shape, model.dim), scratch(shape), scratch(shape)),
        )
    batch = (tables, rows, starts, lengths)
    ours = partial(paged_attention, pages, 0, query, out, *batch, max_query=queries, scale=scale)
    return Row(
        f"{'decode' if queries == 1 else 'prefill'} {sequences} x {length}", pages.layout.nbytes, ours, peers
    )


def move_row(model: Model, vllm: Any, kind: str, blocks: int) -> Row:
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
    peers: dict[str, Run] = {
        "copy_ loop": lambda: [target.copy_(source, non_blocking=True) for source, target in pages],
        "one large copy": partial(
            dst.tensor.view(-1)[:half].copy_, src.tensor.view(-1)[:half], non_blocking=True
        ),
    }
    if vllm and kind != "move":
        jobs = [(source.data_ptr(), target.data_ptr(), page_bytes) for source, target in pages]
        columns = torch.tensor(jobs, device=model.device).T.contiguous()
        kernel = vllm.swap._swap_blocks_kernel[(vllm.swap.NUM_SMS,)]
        peers["vLLM Triton"] = partial(kernel, *columns, len(jobs), BYTES_PER_CHUNK=min(page_bytes, 8192))
    ours = partial(move_blocks, src, dst, sources, targets, torch.full_like(sources, BLOCK_SIZE))
    title = f"{kind} {blocks} blocks, {page_bytes // 1024} KiB pages"
    return Row(title, len(pages) * page_bytes, ours, peers, graphed=False)


def digest_row(model: Model, tokens: int) -> Row:
    pages = model.pool("NHD", model.layers, tokens // BLOCK_SIZE + 1)
    slots = torch.randperm(tokens, device=model.device)
    nbytes = tokens * pages.logical[:, :, 0, 0].nbytes
    ours = partial(digest_slots, pages, slots, torch.empty_like(slots))
    return Row(f"digest {tokens} slots", nbytes, ours, {"plain copy": model.copy(nbytes)})


def cpu_rows() -> Iterator[Row]:
    model = Model(CPU, "float32", layers=30, heads=9, kv_heads=3, dim=64)  # SmolLM2-135M
    yield from (write_row(model, None, "NHD", tokens) for tokens in (8, 2048))
    yield from (attention_row(model, None, *shape) for shape in ((1, 1, 160), (8, 1, 160), (1, 160, 160)))
    yield move_row(model, None, "move", 8)
    yield from (digest_row(model, tokens) for tokens in (8, 160))


def gpu_rows(model: Model, vllm: Any) -> Iterator[Row]:
    for name in ("NHD", "HND"):
        yield from (write_row(model, vllm, name, tokens) for tokens in (32, 2048, 65536))
    for shape in ((1, 1, 65536), (8, 1, 16384), (64, 1, 4096), (64, 1, 384), (4, 2048, 2048)):
        yield attention_row(model, vllm, *shape)
    yield move_row(model, vllm, "move", 256)
    for kind in ("offload", "onboard"):
        yield from (move_row(sized, vllm, kind, 256) for sized in (model._replace(kv_heads=1, dim=64), model))
    yield from (digest_row(model, tokens) for tokens in (64, 4096))


def seconds(run: Run, on_gpu: bool, graphed: bool) -> float:
    """The median time of one call."""
    wait = torch.cuda.synchronize if on_gpu else lambda: None

    def timed(work: Run, calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    run()  # compiles
    captured = 1
    if on_gpu and graphed:
        graph, captured = torch.cuda.CUDAGraph(), 20
        with torch.cuda.graph(graph):
            for _ in range(captured):
                run()
        run = graph.replay
    calls = max(int(0.02 / timed(run, 1)), 1)
    return statistics.median(timed(run, calls) for _ in range(9)) / captured


def report(heading: str, rows: Iterator[Row], on_gpu: bool) -> None:
    print(heading)
    for row in rows:
        ours = seconds(row.ours, on_gpu, row.graphed)
        print(f"  {row.title:<36}{ours * 1e6:>10.1f} us {row.nbytes / ours / 1e9:>8.1f} GB/s")
        for name, peer in row.peers.items():
            theirs = seconds(peer, on_gpu, row.graphed)
            print(f"    {name:<34}{theirs * 1e6:>10.1f} us {theirs / ours:>8.2f} x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--vllm", type=Path, metavar="PATH", help="an unzipped vLLM 0.36.0 wheel, for GPU peers"
    )
    root = parser.parse_args().vllm
    if root and not (root / "vllm").is_dir():
        parser.error(f"{root} holds no vllm folder")
    torch.manual_seed(0)
    if torch.cuda.is_available():
        dtype = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
        model = Model(torch.device("cuda"), dtype, layers=32, heads=32, kv_heads=8, dim=128)  # Llama-3-8B
        report(f"{torch.cuda.get_device_name()}, {dtype}", gpu_rows(model, root and load_vllm(root)), True)
    else:
        report(f"CPU twins, float32, threads: {torch.get_num_threads()}", cpu_rows(), False)
        for title in ("write", "decode", "prefill", "move", "offload", "onboard", "digest"):
            print(f"  {'GPU ' + title:<36}not measured")


if __name__ == "__main__":
    main()
