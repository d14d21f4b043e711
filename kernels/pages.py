"""A pool's tensor together with the layout that says what its bytes mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch

from kvscope.kernels.addressing import Strides, kernel_strides
from kvscope.layouts import AXES, Layout


class PerAxis(NamedTuple):
    """One number for each logical axis."""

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

    def viewed_as(self, layout: Layout) -> Self:
        """The same bytes, taken to be in another layout. Nothing moves, so a wrong one scrambles them."""
        if layout.dtype != self.layout.dtype or layout.nbytes > self.layout.nbytes:
            raise ValueError(
                f"cannot view {self.layout.nbytes:,} bytes of {self.layout.dtype} as {layout.name}, "
                f"which is {layout.nbytes:,} bytes of {layout.dtype}"
            )
        return type(self)(self.tensor.as_strided(layout.shape, layout.strides), layout)

    @cached_property
    def halves(self) -> tuple[torch.Tensor, ...]:
        """Views of the keys and of the values: (layer, block, token, head, dim), with split axes split."""
        return tuple(self._view([name for name in AXES if name != "kv"], kv) for kv in range(2))

    @cached_property
    def bits(self) -> tuple[np.ndarray, ...]:
        """`halves` as raw bits, for the twins: numpy indexes small arrays far faster than torch."""
        return tuple(map(raw_bits, self.halves))

    @property
    def logical(self) -> torch.Tensor:
        """The pool with its axes in `AXES` order: a view, or a read-only copy if no strides can give that."""
        if len(self.layout.axes) == len(AXES):
            return self._view(AXES, 0)
        with torch.inference_mode():  # so that a write to the copy raises, instead of being lost
            return torch.stack([half.reshape(self.sizes[0], *self.sizes[2:]) for half in self.halves], dim=1)

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        """A copy of what these slots hold: (layer, kv, slot, head, dim)."""
        blocks, tokens = slots // self.sizes.token, slots % self.sizes.token
        shape = (self.sizes.layer, len(slots), self.sizes.head, self.sizes.dim)
        return torch.stack([half[:, blocks, tokens].reshape(shape) for half in self.halves], dim=1)

    @cached_property
    def sizes(self) -> PerAxis:
        return PerAxis(*map(self.layout.size, AXES))

    @cached_property
    def strides(self) -> Strides:
        return kernel_strides(self.layout)

    def _view(self, names: Sequence[str], kv: int) -> torch.Tensor:
        layout = self.layout
        axes = [axis for name in names for axis in layout.digits(name, kv)]
        start = self.tensor.storage_offset() + layout.offset({"kv": kv}) // layout.itemsize
        strides = [axis.stride // layout.itemsize for axis in axes]
        return self.tensor.as_strided([axis.size for axis in axes], strides, start)

    def locate(self, slots: torch.Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of these CPU `slots` lie inside the pool, and the block and token of each that does."""
        values = slots.numpy()
        inside = (values >= 0) & (values < self.sizes.block * self.sizes.token)
        blocks, tokens = np.divmod(values[inside], self.sizes.token)
        return inside, blocks, tokens
