"""Argument checks shared by the launchers. They read metadata only, so they never wait for a device."""

from functools import lru_cache

import torch

from kvscope.kernels.pages import Pages
from kvscope.layouts import AXES, Layout

_DTYPES = {"float32": 4, "float16": 2, "bfloat16": 2}
_DIGITS = {"head": 2, "dim": 2}

Shape = tuple[int | None, ...]
"""An expected shape, in which None stands for any size."""


class LaunchError(ValueError):
    """A launcher refused its arguments. `argument` names the one at fault."""

    def __init__(self, argument: str, problem: str) -> None:
        super().__init__(argument, problem)
        self.argument = argument

    def __str__(self) -> str:
        return " ".join(self.args)


def check_pages(name: str, pages: Pages) -> None:
    tensor, layout = pages.tensor, pages.layout
    if (wanted := _tensor_of(layout)) is None:
        raise LaunchError(
            name,
            f"needs a layout with the axes {', '.join(AXES)}, kv of size 2, only head or dim split in two, "
            f"and {' or '.join(_DTYPES)}; got {layout}",
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise LaunchError(name, f"must be on a CPU or a CUDA device, not on {tensor.device}")
    shape, strides = wanted
    _check_tensor(name, tensor, shape, getattr(torch, layout.dtype), tensor.device)
    actual = tensor.stride()
    # torch gives an axis of size 1 whatever stride it likes, and nothing is ever multiplied by it.
    if actual != strides and any(
        size > 1 and a != b for size, a, b in zip(shape, actual, strides, strict=True)
    ):
        raise LaunchError(name, f"has strides {actual}, but its layout {layout.name} says {strides}")


def check_layer(layer: int, pages: Pages) -> None:
    if not isinstance(layer, int) or not 0 <= layer < pages.sizes.layer:
        raise LaunchError("layer", f"must be an int in 0..{pages.sizes.layer - 1}, got {layer!r}")


def check_positive(name: str, value: int) -> None:
    if not isinstance(value, int) or value < 1:
        raise LaunchError(name, f"must be an int of at least 1, got {value!r}")


def check_vectors(name: str, tensor: torch.Tensor, shape: Shape, pages: Pages) -> None:
    """Head vectors of the pool's dtype, on its device. Only the last axis has to be contiguous."""
    _check_tensor(name, tensor, shape, pages.tensor.dtype, pages.tensor.device)
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        raise LaunchError(name, f"must be contiguous along its last axis, but has strides {tensor.stride()}")


def check_indices(name: str, tensor: torch.Tensor, shape: Shape, device: torch.device) -> None:
    _check_tensor(name, tensor, shape, torch.int64, device)
    if not tensor.is_contiguous():
        raise LaunchError(name, f"must be contiguous, but has strides {tensor.stride()}")


@lru_cache(maxsize=64)
def _tensor_of(layout: Layout) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shape and strides of a pool's tensor, or None if the kernels cannot address this layout."""
    supported = (
        _DTYPES.get(layout.dtype) == layout.itemsize
        and len(layout.parts) <= layout.size("kv") == 2
        and all(axis.name in AXES and axis.stride % layout.itemsize == 0 for axis in layout.axes)
        and all(layout.size(name, 0) == layout.size(name, 1) for name in AXES)
        and all(1 <= len(layout.digits(name, kv)) <= _DIGITS.get(name, 1) for name in AXES for kv in (0, 1))
    )
    return (layout.shape, layout.strides) if supported else None


def _check_tensor(
    name: str, tensor: torch.Tensor, shape: Shape, dtype: torch.dtype, device: torch.device
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise LaunchError(name, f"must be a tensor, not {type(tensor).__name__}")
    actual = tensor.shape
    if len(actual) != len(shape):
        raise LaunchError(name, f"must have rank {len(shape)}, but has shape {tuple(actual)}")
    for size, expected in zip(actual, shape, strict=True):
        if expected is not None and size != expected:
            wanted = str(shape).replace("None", "any")
            raise LaunchError(name, f"must have shape {wanted}, but has {tuple(actual)}")
    if tensor.dtype != dtype:
        raise LaunchError(name, f"must have dtype {dtype}, but has {tensor.dtype}")
    if tensor.device != device:
        raise LaunchError(name, f"must be on {device}, but is on {tensor.device}")
