"""What the kernels' sections share: pools to work on, vLLM's kernels, and timing a call of microseconds."""

import importlib.util
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch

from benchmarks.harness import NotMeasured, Row, Run, Times, Took, Work
from kvscope.engine.devices import choose_device
from kvscope.kernels.pages import Pages
from kvscope.layouts import named_layout

BLOCK_SIZE = 16
CPU = torch.device("cpu")
OURS, TRITON = "kvscope", "vLLM's Triton kernel"
GRAPHED_CALLS = 20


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
        pages.tensor.copy_(torch.randn_like(pages.tensor, device=self.device))
        return pages

    def vectors(self, tokens: int, heads: int) -> torch.Tensor:
        return torch.randn(tokens, heads, self.dim, dtype=getattr(torch, self.dtype), device=self.device)


SMOLLM = Model(CPU, "float32", layers=30, heads=9, kv_heads=3, dim=64)


@cache
def has_gpu() -> bool:
    return choose_device().type == "cuda"


def gpu_dtype() -> str:
    if not has_gpu():
        raise NotMeasured("no CUDA device that works" if torch.cuda.is_available() else "no CUDA device")
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def llama_on_gpu() -> Model:
    """Llama-3-8B's shape."""
    return Model(torch.device("cuda"), gpu_dtype(), layers=32, heads=32, kv_heads=8, dim=128)


class Kernel(NamedTuple):
    call: Work
    output: torch.Tensor  # all that it writes to
    right: Callable[[], object]  # whether `output` is as it should be


def plain_copy(source: torch.Tensor, target: torch.Tensor) -> Kernel:
    call = partial(target.copy_, source, non_blocking=True)
    return Kernel(call, target, lambda: target.to(source.device).equal(source))


def bandwidth(model: Model, nbytes: int) -> Kernel:
    """The ceiling: one copy that reads and writes `nbytes` in all."""
    source = torch.ones(nbytes // 2, dtype=torch.uint8, device=model.device)
    return plain_copy(source, torch.empty_like(source))


def wait() -> None:
    if has_gpu():
        torch.cuda.synchronize()


def graph_of(call: Work, times: int) -> Work:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(times):
            call()
    return graph.replay


def time_calls(call: Work, calls: int) -> float:
    wait()
    began = perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (perf_counter() - began) / calls


def race(run: Run, kernels: dict[str, Kernel], graphed: bool) -> Times:
    """Seconds for one call. Replaying a graph leaves out the cost of launching."""

    def contender(kernel: Kernel) -> Work:
        kernel.call()  # compiles
        call, each = (graph_of(kernel.call, GRAPHED_CALLS), GRAPHED_CALLS) if graphed else (kernel.call, 1)
        calls = run.size(max(int(0.02 / time_calls(call, 1)), 1), 1)

        def timed() -> Took:
            wait()
            kernel.output.zero_()  # or the last contender's result would pass for this one's
            return Took(time_calls(call, calls) / each)

        return timed

    contenders = {name: contender(kernel) for name, kernel in kernels.items()}
    return run.race(contenders, lambda name, _: kernels[name].right(), rounds=9, seconds=4)


def rows(times: Times, what: str, case: str, nbytes: int, goals: dict[str, str]) -> list[Row]:
    """One for each peer. `goals` says which of them has one."""
    peers = [name for name in times if name != OURS]
    note = f"{times.median(OURS) * 1e6:,.1f} µs a call"
    return [
        times.rate(what, case, OURS, peer, nbytes, "B/s", note=note, goal=goals.get(peer, ""))
        for peer in peers
    ]


def load_vllm(run: Run) -> SimpleNamespace | None:
    """vLLM's Triton kernels, from its own files, with stand-ins for the rest of vLLM."""
    with run.part("vLLM's kernels"):
        if run.vllm is None:
            raise NotMeasured("no vLLM: give --vllm")
        import triton

        rest = MagicMock(triton=triton, tl=triton.language, VLLM_BATCH_INVARIANT=False)
        rest.envs = rest
        rest.KVQuantMode.NONE = 0
        rest.get_fp8_min_max.return_value = (-448.0, 448.0)
        rest.is_quantized_kv_cache.return_value = False
        platform = rest.current_platform
        platform.is_rocm.return_value = platform.is_xpu.return_value = False
        platform.fp8_dtype.return_value = torch.float8_e4m3fn
        platform.is_device_capability_family = lambda code: (
            torch.cuda.get_device_capability()[0] == code // 10
        )
        files = {
            "helpers": "vllm.v1.attention.ops.triton_attention_helpers",
            "attention": "vllm.v1.attention.ops.triton_unified_attention",
            "write": "vllm.v1.attention.ops.triton_reshape_and_cache_flash",
            "swap": "vllm.v1.kv_offload.cpu.platforms.cuda",
        }
        loaded = SimpleNamespace()
        sys.modules["vllm"] = rest
        for key, name in files.items():
            path = run.vllm / f"{name.replace('.', '/')}.py"
            for imported in re.findall(r"^(?:from|import) (vllm\S*)", path.read_text(), re.MULTILINE):
                sys.modules.setdefault(imported, rest)
            spec: Any = importlib.util.spec_from_file_location(name, path)
            sys.modules[name] = vars(loaded)[key] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        return loaded
    return None
