"""Argument checks shared by the launchers. They read metadata only, so they never wait for a device."""

from functools import lru_cache

import torch

from kvscope.kernels.pages import Pages
from kvscope.layouts import AXES, Layout
from kvscope.layouts.named import ITEMSIZES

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
    if not _supported(layout):
        raise LaunchError(
            name,
            f"needs a layout with the axes {', '.join(AXES)}, kv of size 2, and {' or '.join(ITEMSIZES)}; "
            f"{layout.name} has {dict(zip(layout.order, layout.shape, strict=True))} in {layout.dtype}",
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise LaunchError(name, f"must be on a CPU or a CUDA device, not on {tensor.device}")
    _check_tensor(name, tensor, layout.shape, getattr(torch, layout.dtype), tensor.device)
    strides = tensor.stride()
    # torch gives an axis of size 1 whatever stride it likes, and nothing is ever multiplied by it.
    if strides != layout.strides and any(
        axis.size > 1 and stride * layout.itemsize != axis.stride
        for axis, stride in zip(layout.axes, strides, strict=True)
    ):
        raise LaunchError(name, f"has strides {strides}, but its layout {layout.name} says {layout.strides}")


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
def _supported(layout: Layout) -> bool:
    return (
        sorted(layout.order) == sorted(AXES)
        and layout.axis("kv").size == 2
        and ITEMSIZES.get(layout.dtype) == layout.itemsize
    )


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
