"""Import this before SGLang. It stands in for modules that need a GPU or are not installed."""

import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

from transformers.utils import is_torchvision_available

WORKLOAD = json.loads((Path(__file__).parents[1] / "data/workload.json").read_text())

# SGLang imports these, and a text model on a CPU calls none of them.
UNUSED = ("torchvision", "sgl_kernel", "uvicorn", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class Absent:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(UNUSED) else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


is_torchvision_available()  # transformers remembers the answer, and so never uses the stand-in
sys.meta_path.insert(0, Absent())
os.environ.update(SGLANG_USE_CPU_ENGINE="1", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"  # or it wants a NUMA node for each rank


def sample(recording, cache, **more):
    """How long the trace is now, and how many pages SGLang's own allocators have out."""
    allocator = cache.token_to_kv_pool_allocator
    allocator = getattr(allocator, "full_attn_allocator", allocator)
    used = {"device": (allocator.size - allocator.available_size()) // allocator.page_size}
    if cache.cache_controller:
        host = cache.cache_controller.mem_pool_host
        used["host"] = (host.size - host.available_size()) // allocator.page_size
    return {"events": len(recording.trace), "used": used, **more}
