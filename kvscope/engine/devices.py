"""Choosing the device. A GPU is used only once a kernel has run on it and given the right answer."""

import logging
import re
import sysconfig
from functools import cache
from pathlib import Path
from subprocess import CalledProcessError

import torch

from kvscope.kernels.launch import has_triton
from kvscope.kernels.pages import Pages
from kvscope.kernels.write import write_cache
from kvscope.layouts import named_layout

CPU = torch.device("cpu")
logger = logging.getLogger("kvscope")


def choose_device(name: str | torch.device | None = None, turn: int | None = None) -> torch.device:
    """The device that `name` asks for. With no name, a GPU that works, or else the CPU.

    Unless one is named, the GPU is the current one. Processes that give a `turn` take the GPUs in turn.
    """
    kind = str(name or "cuda")
    if kind == "cpu" or not (name or torch.cuda.is_available()):
        return CPU
    if not re.fullmatch(r"cuda(:\d+)?", kind):
        raise ValueError(f'device={kind!r} is not supported; use "cpu" or "cuda"')
    if not torch.cuda.is_available():
        raise ValueError(f'device={kind!r} needs a CUDA GPU, and torch finds none; use device="cpu"')
    gpus = torch.cuda.device_count()
    if ":" in kind:
        index = int(kind.partition(":")[2])
    elif turn is not None:
        index = turn % gpus
    else:  # to ask torch would start CUDA, which may fail too
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if index >= gpus:
        raise ValueError(f"device={kind!r} does not exist: the last is cuda:{gpus - 1}")
    device = torch.device("cuda", index)
    problem = gpu_problem(device)
    if problem is None:
        return device
    if name:
        raise ValueError(f'device={kind!r} does not work: {problem}. Mend that, or use device="cpu"')
    warn_once(f"kvscope: using the CPU, because {device} does not work: {problem}.")
    return CPU


@cache
def gpu_problem(device: torch.device) -> str | None:
    """Why kernels cannot run on this GPU, or None if they can. Each GPU is tried once in a process."""
    if not has_triton():
        return "Triton is not installed"
    try:
        got = _sample_write(device)
    except Exception as error:  # the driver, the C compiler and Triton each fail in their own ways
        return _explain(error)
    return None if got.equal(_sample_write(CPU)) else "a test kernel gave a wrong result"


@cache
def warn_once(message: str) -> None:
    logger.warning(message)


def _sample_write(device: torch.device) -> torch.Tensor:
    """A small pool after one launch: of the Triton kernel on a GPU, and of its torch twin on the CPU."""
    layout = named_layout("NHD", layers=1, blocks=2, block_size=4, heads=2, head_dim=16, dtype="float32")
    pages = Pages.allocate(layout, device)
    key = torch.arange(1, 97, dtype=torch.float32, device=device).view(3, 2, 16)
    write_cache(pages, 0, key, -key, torch.tensor([6, -1, 1], device=device))
    return pages.tensor.cpu()


def _explain(error: Exception) -> str:
    # Triton builds a C extension at its first launch. If that fails, it raises only the compiler's status.
    if isinstance(error, CalledProcessError):
        if not Path(sysconfig.get_config_var("INCLUDEPY") or "", "Python.h").exists():
            return "Triton needs Python.h, which a package such as python3-dev provides"
        return f"Triton could not build its launcher, as {error.cmd[0]} exited with status {error.returncode}"
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"a test kernel raised {type(error).__name__}: {first_line}"
