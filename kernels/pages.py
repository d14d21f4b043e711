"""A pool's tensor together with the layout that says what its bytes mean."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch

from kvscope.layouts import AXES, Layout


class PerAxis(NamedTuple):
    """One number for each logical axis. Kernels take strides in this form, so that they read them by name."""

    layer: int
    kv: int
    block: int
    token: int
    head: int
    dim: int


def raw_bits(tensor: torch.Tensor) -> np.ndarray:
    """A CPU tensor's own memory as unsigned integers. numpy has no bfloat16, and a copy needs none."""
    return tensor.view(torch.uint32 if tensor.itemsize == 4 else torch.uint16).numpy()


@dataclass(frozen=True, eq=False)
class Pages:
    """`tensor` has the layout's shape and strides, in memory order. Every launcher checks that it does."""

    tensor: torch.Tensor
    layout: Layout

    @classmethod
    def allocate(cls, layout: Layout, device: torch.device, pinned: bool = False) -> Self:
        """A pool of zeros. `pinned` has no effect on a machine without CUDA."""
        memory = torch.zeros(
            layout.nbytes // layout.itemsize,
            dtype=getattr(torch, layout.dtype),
            device=device,
            pin_memory=pinned and torch.cuda.is_available(),
        )
        return cls(memory.as_strided(layout.shape, layout.strides), layout)

    @cached_property
    def logical(self) -> torch.Tensor:
        """A view with its axes in `AXES` order."""
        return self.tensor.permute([self.layout.order.index(name) for name in AXES])

    @cached_property
    def bits(self) -> np.ndarray:
        """`logical` as raw bits, for the twins: numpy indexes small arrays far faster than torch."""
        return raw_bits(self.logical)

    @cached_property
    def sizes(self) -> PerAxis:
        return PerAxis(**{axis.name: axis.size for axis in self.layout.axes})

    @cached_property
    def strides(self) -> PerAxis:
        """In elements."""
        return PerAxis(**dict(zip(self.layout.order, self.layout.strides, strict=True)))

    def locate(self, slots: torch.Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of these CPU `slots` lie inside the pool, and the block and token of each that does."""
        values = slots.numpy()
        inside = (values >= 0) & (values < self.sizes.block * self.sizes.token)
        blocks, tokens = np.divmod(values[inside], self.sizes.token)
        return inside, blocks, tokens
