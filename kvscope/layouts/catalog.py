"""The layouts that have names, written in these symbols:

    L layers   2 keys and values   B blocks   N tokens of a block   H KV heads   D head size
    x  elements in 16 bytes        D/x and D%x are the outer and inner digit of D
    G  groups of heads             g heads of a group

Where an engine allocates layers, halves or chunks one by one, they are described as if laid end to end.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    """A layout without its sizes. Orders and shapes list axes outermost first, and `*` merges them."""

    order: str
    source: str
    parts: dict[str, str] = field(default_factory=dict)  # what follows `order` in keys, and in values
    views: tuple[str, ...] = ()  # shapes in which the engine shows it, with the strides of `order`
    shapes: tuple[str, ...] = ()  # shapes of contiguous tensors that hold it, whatever their axes suggest
    itemsize: int | None = None
    unchecked: str = ""  # what was not confirmed in the engine's source

    @property
    def symbols(self) -> list[str]:
        return " ".join([self.order, *self.parts.values()]).split()

    def __str__(self) -> str:
        return ", ".join([self.order, *(f"{part}: {order}" for part, order in self.parts.items())])


_HALVES = ("2 B N H D",)
_BLOCKS = ("B 2 N H D",)
_FUSED = ("B H N 2*D", "L B H N 2*D")
_CROSS = (*_HALVES, *_BLOCKS, "L 2 B N H D", "L B 2 N H D")
_PACKED_KEYS = "H D/x N D%x"

CATALOG = {
    "NHD": Family("L 2 B N H D", "vLLM FlashAttention to 0.22", views=_HALVES),
    "HND": Family("L 2 B H N D", "vLLM FlashAttention to 0.22", views=_HALVES),
    "block-NHD": Family("L B 2 N H D", "vLLM FlashInfer and Triton, FlashAttention 0.23-0.25", views=_BLOCKS),
    "block-HND": Family("L B 2 H N D", "vLLM FlashInfer and Triton, FlashAttention 0.23-0.25", views=_BLOCKS),
    "fused": Family("L B N H 2 D", "vLLM from 0.26, as NHD or LBNHC", views=_FUSED),
    "fused-HND": Family("L B H N 2 D", "vLLM from 0.26, as HND or LBHNC", views=_FUSED),
    "LHBNC": Family("L H B N 2 D", "vLLM from 0.30", views=_FUSED),
    "BLHNC": Family("B L H N 2 D", "vLLM from 0.30", views=_FUSED),
    "BLNHC": Family("B L N H 2 D", "vLLM from 0.30, and cross-layer NHD in 0.26", views=_FUSED),
    "BHLNC": Family("B H L N 2 D", "vLLM from 0.30, and cross-layer HND in 0.26", views=_FUSED),
    "cross-NHD": Family("B L 2 N H D", "vLLM cross-layer blocks before 0.26", views=_CROSS),
    "cross-HND": Family("B H L 2 N D", "vLLM cross-layer FlashAttention before 0.26", views=_CROSS),
    "cross-HND-flashinfer": Family(
        "B 2 H L N D", "vLLM cross-layer FlashInfer before 0.26", views=(*_BLOCKS, "L B 2 N H D")
    ),
    "x-packed": Family(
        "L 2 B",
        "vLLM PagedAttention, on ROCm and older GPUs",
        parts={"K": _PACKED_KEYS, "V": "H D N"},
        views=("2 B N H D", "B 2 N H*D"),
        shapes=("L 2 B H*D*N", "2 B H*D*N", "B H*D*N", f"B {_PACKED_KEYS}", "B H D N"),
    ),
    "block-x-packed": Family(
        "L B 2",
        "vLLM 0.36 on ROCm, as LBHNC",
        parts={"K": _PACKED_KEYS, "V": "H D N"},
        views=("B 2 N H*D",),
        shapes=("L B 2*H*D*N",),
    ),
    "vllm-cpu": Family(
        "L B H 2 N D",
        "vLLM CPU back end",
        shapes=("B H N 2*D", "B H 2*N D"),
        unchecked="the order within one head's keys, which is up to the CPU's kernel",
    ),
    "MLA": Family(
        "L B N D",
        "vLLM, SGLang, and HiCache layer_first",
        views=("B 1 N D", "B*N 1 D", "L B*N 1 D"),
        unchecked="the three-axis shape of older vLLM",
    ),
    "indexer": Family(
        "L B 2",
        "the sparse-attention indexer of SGLang and vLLM",
        parts={"keys": "N D", "scales": "N D/32"},  # a float32 for each 128 one-byte values
        shapes=("L B N*D*33/32", "B N*D*33/32", "B N D*33/32", "B 1 N D*33/32"),
        itemsize=1,
        unchecked="that vLLM, like SGLang, keeps a page's keys before its scales",
    ),
    "sglang-NHD": Family("2 L B N H D", "SGLang device pool", views=("B*N H D",)),
    "sglang-HND": Family("2 L B H N D", "SGLang device pool", views=("B H N D",)),
    "sglang-vectorized": Family(
        "2 L B",
        "SGLang on ROCm, as vectorized_5d",
        parts={"K": _PACKED_KEYS, "V": "H N/x D N%x"},
        shapes=(f"B {_PACKED_KEYS}", "B H N/x D N%x"),
    ),
    "layer_first": Family("2 L B N H D", "SGLang HiCache host pool", views=("2 L B*N H D",)),
    "page_first": Family("2 B N L H D", "SGLang HiCache host pool", views=("2 B*N L H D",)),
    "page_first_direct": Family("2 B L N H D", "SGLang HiCache host pool"),
    "page_head": Family("2 B H N L D", "SGLang HiCache host pool"),
    "page_unified": Family("B G L 2 N g D", "SGLang HiCache host pool"),
    "page_first-MLA": Family("B N L D", "SGLang HiCache host pool", views=("B*N L 1 D",)),
    "page_first_direct-MLA": Family(
        "B L N D", "SGLang HiCache, also as page_unified; vLLM cross-layer", views=("B L N 1 D", "B 1 N D")
    ),
    "trtllm": Family("B L 2 H N D", "TensorRT-LLM", views=("B L 2 H*N*D",)),
    "trtllm-K": Family("B L H N D", "TensorRT-LLM, keys only", views=("B L 1 H*N*D",)),
    "KV_2LTD": Family("B 2 L N H D", "LMCache chunk", views=("2 L N H*D",)),
    "KV_T2D": Family("L B N 2 H D", "LMCache chunk of one layer", views=("N 2 H*D",)),
    "KV_2TD": Family("L B 2 N H D", "LMCache chunk of one layer", views=("2 N H*D",)),
    "KV_MLA_FMT": Family("B L N D", "LMCache chunk", views=("1 L N D",)),
}

ALIASES = {"LBNHC": "fused", "LBHNC": "fused-HND"}
