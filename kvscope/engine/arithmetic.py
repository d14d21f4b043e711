"""torch's global switches that change how results are rounded.

They can be flipped at any time, so each step records those that are not at their defaults. Without that,
`compare` would see equal work give unequal bytes, and call it corruption.
"""

import sys
from typing import Any

import torch

_CUBLAS_DEFAULTS = {
    "allow_fp16_accumulation": False,
    "allow_fp16_reduced_precision_reduction": True,
    "allow_fp16_reduced_precision_reduction_split_k": True,
    "allow_bf16_reduced_precision_reduction": True,
    "allow_bf16_reduced_precision_reduction_split_k": True,
}


def changed_switches(device: torch.device, threads: int) -> dict[str, Any]:
    """Those that bear on this device, and differ from torch's defaults or from `threads` threads."""
    cuda = torch.backends.cuda
    switches: dict[str, tuple[Any, Any]] = {  # each one's value, and its default
        "fp32_precision": (_fp32_precision(device), "ieee"),
        "deterministic_algorithms": (torch.are_deterministic_algorithms_enabled(), False),
        "flash_sdp": (cuda.flash_sdp_enabled(), True),  # these two choose a CPU's attention kernel too
        "math_sdp_reduction": (cuda.fp16_bf16_reduction_math_sdp_allowed(), False),
    }
    if device.type == "cuda":
        switches["mem_efficient_sdp"] = cuda.mem_efficient_sdp_enabled(), True
        switches["cudnn_sdp"] = cuda.cudnn_sdp_enabled(), True
        switches["blas_library"] = str(cuda.preferred_blas_library()).partition(".")[2], "Cublas"
        for name, default in _CUBLAS_DEFAULTS.items():
            switches[name] = getattr(cuda.matmul, name, default), default
    else:
        switches["mkldnn"] = torch.backends.mkldnn.enabled, True
        switches["threads"] = torch.get_num_threads(), threads
        switches["flush_denormal"] = sys.float_info.min / 2 == 0, False  # torch has no getter for it
    return {name: value for name, (value, default) in switches.items() if value != default}


def _fp32_precision(device: torch.device) -> str:
    """What a float32 product is computed in: "ieee", "tf32" or "bf16"."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    # `set_float32_matmul_precision` and `allow_tf32` both set this, in a torch that has it.
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if precision is None:
        return {"highest": "ieee", "high": "tf32", "medium": "bf16"}[torch.get_float32_matmul_precision()]
    return "ieee" if precision == "none" else str(precision)
